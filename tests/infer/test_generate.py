import math

import pytest
import torch
from decoding import Reader
from models import KINDS, assert_close, logits_of, reference_model, small_tokenizer, some_ids
from support import prose, snug

from snuglm.config.model_jobs import Loading
from snuglm.config.sampling import Sampling
from snuglm.core.events import silent
from snuglm.evals import text as text_eval
from snuglm.infer import decoder
from snuglm.infer.loading import load_stored
from snuglm.infer.model import load
from snuglm.infer.request import ReplyText
from snuglm.infer.sampler import Choice, Sampler, choose
from snuglm.weights.locate import open_model


def loaded_from(folder, dtype="fp32"):
    return load_stored(open_model(str(folder)), Loading(dtype=dtype), silent)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("one_token_path", [True, False])
def test_cached_decoding_equals_uncached_also_after_going_back(tmp_path, kind, one_token_path, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 19)
    reference, ids = reference_model(tmp_path, kind), some_ids(60)
    cached = Reader(
        load_stored(
            open_model(str(tmp_path)), Loading("cpu"), silent, "decoding" if one_token_path else "scoring"
        ),
        64,
    )
    for tokens in (ids[:45], ids[:46], ids[:47], ids, ids, ids[:20] + ids[30:], ids[5:6]):
        assert_close(cached.logits_after(tokens).cpu(), logits_of(reference, tokens)[-1])


def test_greedy_text_equals_that_of_transformers(tmp_path):
    reference, tokenizer = reference_model(tmp_path), small_tokenizer()
    ids = tokenizer.encode("The miller")
    expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=30)[0, len(ids) :]
    flags = ("--prompt", "The miller", "--max-tokens", 30, "--temperature", 0)
    result = snug("generate", tmp_path, *flags, "--json").json
    assert result["text"] == tokenizer.decode(expected.tolist()) and result["tokens_per_second"] > 0
    assert snug("generate", tmp_path, *flags).out == result["text"] + "\n"


def test_a_seed_repeats_a_sample(tmp_path):
    reference_model(tmp_path)
    model = load(tmp_path)
    first, again, other, free, free_again = (
        model.generate(max_tokens=20, seed=s) for s in (1, 1, 2, None, None)
    )
    assert first == again != other and free != free_again


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    sample = Sampler(Sampling(**{"temperature": 1, "top_k": 0, "seed": 0} | options))
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    shares = (
        torch.bincount(torch.tensor(choose(logits.expand(1500, 4), [Choice(sample)] * 1500)), minlength=4)
        / 1500
    )
    assert shares.tolist() == pytest.approx(expected, abs=0.04)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_an_emoji_split_over_tokens_streams_whole():
    tokenizer = small_tokenizer()
    assert len(tokenizer.encode("𝄞")) > 2 < len(tokenizer.encode("🎉"))
    text, seen = ReplyText(), set()
    for token in tokenizer.encode("a🎉𝄞"):
        text.add(tokenizer.token_bytes(token))
        seen.add(text.certain)
    assert seen == {"a", "a🎉", "a🎉𝄞"}


def test_generation_goes_on_past_the_context(tmp_path):
    reference_model(tmp_path, max_position_embeddings=16)
    outcome = snug("generate", tmp_path, "--prompt", prose(3), "--max-tokens", 40, "--seed", 0, "--json")
    assert outcome.json["tokens"] == 40 and "sees its last 16" in outcome.err


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_generates_and_scores_like_fp32(tmp_path, dtype):
    reference = reference_model(tmp_path / "m", "qwen3-tied")
    network = loaded_from(tmp_path / "m", dtype).network
    assert sum(weight.nbytes for weight in network.parameters()) == 2 * reference.num_parameters()
    assert network.rotary(0, 4, torch.device("cpu"))[0].dtype == torch.float32
    assert snug("generate", tmp_path / "m", "--dtype", dtype, "--max-tokens", 9, "--seed", 0, "--json").json[
        "text"
    ]
    (tmp_path / "a.txt").write_text(prose(4))
    half, full = (
        snug("eval", tmp_path / "m", "--text", tmp_path / "a.txt", "--dtype", each, "--json").json["loss"]
        for each in (dtype, "fp32")
    )
    assert 0 < abs(half - full) < 0.1


@pytest.mark.parametrize(("context", "joined"), [(None, 2**20), (37, 1)])
def test_eval_equals_scoring_each_document_in_windows_with_transformers(
    tmp_path, context, joined, monkeypatch
):
    monkeypatch.setattr(text_eval, "JOINED_CHARS", joined)
    reference, tokenizer = reference_model(tmp_path / "m", "qwen3-windowed"), small_tokenizer()
    # With a context given, one document is long enough to be read in pieces.
    texts = [prose(5, 2400 if context else 40), prose(6, 2), "x", "naïve 🎉 <|endoftext|>"]
    (tmp_path / "text").mkdir()
    nats, tokens, size = 0.0, 0, context or 128
    for number, text in enumerate(texts):
        (tmp_path / f"text/{number}.txt").write_text(text, encoding="utf-8")
        ids = torch.tensor([tokenizer.start_id, *tokenizer.encode(text)])
        inputs, targets = (
            torch.nn.utils.rnn.pad_sequence(part.split(size), batch_first=True, padding_value=filler)
            for part, filler in ((ids[:-1], 0), (ids[1:], -100))
        )
        logits = reference(inputs).logits.flatten(0, 1)
        nats += torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum").item()
        tokens += len(ids) - 1
    flags = ["--context", context] if context else []
    result = snug("eval", tmp_path / "m", "--text", tmp_path / "text", *flags, "--json").json
    assert (result["tokens"], result["bytes"]) == (tokens, len("".join(texts).encode()))
    assert result["loss"] == pytest.approx(nats / tokens, abs=1e-4)
    assert result["perplexity"] == pytest.approx(math.exp(nats / tokens), rel=1e-3)
    assert result["bpb"] == pytest.approx(nats / math.log(2) / result["bytes"], abs=1e-4)


def test_eval_of_no_text_is_refused(tmp_path):
    reference_model(tmp_path / "m")
    (tmp_path / "empty.txt").touch()
    outcome = snug("eval", tmp_path / "m", "--text", tmp_path / "empty.txt")
    assert outcome.code == 2 and "empty.txt" in outcome.err
