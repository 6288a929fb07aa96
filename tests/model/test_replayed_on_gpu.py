"""CUDA graphs on a real GPU, against the CPU and against transformers."""

import pytest
import torch
from models import logits_of, reference_model, small_tokenizer
from replaying import CASES, assert_same_gradients, trainer

from snuglm.config.model_jobs import Loading
from snuglm.config.sampling import Sampling
from snuglm.core.events import silent
from snuglm.infer.generator import Generator
from snuglm.infer.loading import load_stored
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler
from snuglm.weights.locate import open_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs CUDA")


@pytest.fixture(autouse=True)
def graphs_on(monkeypatch):
    monkeypatch.setenv("SNUG_CUDA_GRAPHS", "1")


@pytest.mark.parametrize(("precision", "as_a_t4"), [("fp32", False), ("fp16", False), ("fp16", True)])
@pytest.mark.parametrize("case", CASES)
def test_replayed_passes_give_the_cpus_gradients(monkeypatch, case, precision, as_a_t4):
    if as_a_t4:
        monkeypatch.setattr("snuglm.runtime.detect._flash_runs", lambda index: False)
    replayed = trainer(case, "cuda", 2000, precision=precision)
    if not replayed.model.kernels.replayed_tokens:
        pytest.skip("Here a window takes a call for each example.")
    assert_same_gradients(replayed, trainer(case, "cpu", 0), case, 0.02)
    assert replayed.model.replayed.graphs


@pytest.mark.parametrize("kind", ["qwen3-windowed", "qwen2"])
def test_replayed_decoding_scores_as_transformers_does(tmp_path, kind):
    reference = reference_model(tmp_path, kind)
    loaded = load_stored(open_model(str(tmp_path)), Loading("cuda", dtype="fp32"), silent)
    # Two, so that one's graphs go while the other's are in use.
    generators = [Generator.of(loaded, 64, silent, 3) for _ in range(2)]
    requests = [
        Request(
            list(range(3, 5 + 3 * at)),
            Sampler(Sampling(30 - 2 * at, seed=at)),
            (),
            small_tokenizer(),
            likeliest=1,
        )
        for at in range(10)
    ]
    for at, request in enumerate(requests):
        generators[at % 2].add(request)
    while any(each.queue for each in generators):
        for each in generators:
            each.step()
    assert all(each.decoder.replayed.graph for each in generators)
    for request in requests:
        logprobs = logits_of(reference, request.prompt + request.reply).log_softmax(-1)
        own = logprobs[len(request.prompt) - 1 :]
        wanted = [float(row[token]) for row, token in zip(own, request.reply, strict=False)]
        assert request.done and [each.logprob for each in request.scores] == pytest.approx(wanted, abs=0.05)
