"""Many sequences at once give what each gives alone, in transformers."""

import dataclasses
import functools
import gc
import itertools
import math
import random
import sys
import types

import pytest
import torch
from gpu_stand_ins import with_graphs
from models import edit_json, in_transformers, logits_of, reference_model, small_tokenizer

from snuglm.config.model_jobs import Loading
from snuglm.config.sampling import Sampling
from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Progress, silent
from snuglm.infer import completions, decoder
from snuglm.infer.completions import complete_all
from snuglm.infer.generator import Generator
from snuglm.infer.loading import load_stored
from snuglm.infer.request import Request
from snuglm.infer.room import Room
from snuglm.infer.sampler import Sampler
from snuglm.model import graphs, loans, row_caches, together
from snuglm.runtime.host import resident_sizes
from snuglm.weights.locate import open_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def made(kind):
        folder = tmp_path_factory.mktemp(kind)
        return reference_model(folder, kind), loaded_from(folder)

    return made


def loaded_from(folder, **flags):
    return load_stored(open_model(str(folder)), Loading("cpu", **{"dtype": "fp32"} | flags), silent)


def request_for(prompt, max_tokens=6, temperature=0, seed=None, **options):
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    return Request(prompt, Sampler(sampling), (), small_tokenizer(), **options)


def some_prompts(count, seed=0, longest=40):
    """Of any length, and many with a common beginning."""
    draw = random.Random(seed)
    common = [draw.randrange(3, 380) for _ in range(longest)]
    return [
        common[: draw.choice([0, 0, 12, longest // 2])]
        + [draw.randrange(3, 380) for _ in range(draw.choice([1, 2, 9, longest // 2]))]
        for _ in range(count)
    ]


def assert_greedy(reference, request):
    """Each token is the reference's likeliest, with the reference's log-probability."""
    logprobs = logits_of(reference, request.prompt + request.reply).log_softmax(-1)[:-1]
    own = logprobs[len(request.prompt) - 1 :]
    assert request.reply == own.argmax(-1).tolist() and len(request.scores) == len(request.reply)
    scored = request.prompt_scores + request.scores
    expected = [
        float(row[each.token])
        for row, each in zip(logprobs if request.scores_prompt else own, scored, strict=True)
    ]
    assert [each.logprob for each in scored] == pytest.approx(expected, abs=2e-4)


def come_and_go(generator, seed, count=14, longest=40):
    """Requests join at random passes, and some leave early. Returns them all."""
    draw = random.Random(seed)
    requests = [
        request_for(prompt, draw.randint(1, 12), likeliest=1, scores_prompt=draw.random() < 0.2)
        for prompt in some_prompts(count, seed, longest)
    ]
    coming, room = list(requests), generator.decoder.room
    while coming or generator.queue:
        for _ in range(min(len(coming), draw.choice([0, 1, 4]))):
            generator.add(coming.pop())
        moved = generator.step()
        assert len(generator.decoder.rows) * generator.decoder.length <= room.tokens
        if moved and draw.random() < 0.1:
            generator.remove(draw.choice(moved))
    return requests


@pytest.mark.parametrize("kind", ["qwen3-windowed", "qwen2", "llama-scaled"])
@pytest.mark.parametrize(
    "way",
    [
        "roomy",
        "cramped",
        "other library",
        "a call for each row",
        "few shapes",
        "replayed",
        "lent",
        "cramped, lent",
        "fused",
        "cramped, lent, fused",
    ],
)
def test_sequences_that_join_and_leave_equal_transformers(models, kind, way, monkeypatch):
    reference, loaded = models(kind)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 19)
    monkeypatch.setattr(decoder, "SCORED_TOKENS", 7)
    if "lent" in way:
        monkeypatch.setattr(row_caches, "fewest_lent", lambda spec, _: math.inf if spec.window else 10)
        monkeypatch.setattr(loans, "LOANS_TO_GAIN", 0)
    if "cramped" in way:
        monkeypatch.setattr(decoder, "LOOKAHEAD", 0)
    if way == "a call for each row":
        monkeypatch.setattr(together, "CALL_ELEMENTS", 64)
    if way == "other library":
        kernels = loaded.network.kernels
        kernels = dataclasses.replace(kernels, onednn_rows=0 if kernels.onednn_rows else 64)
        monkeypatch.setattr(loaded.network, "kernels", kernels)
    if "fused" in way:
        if not loaded.hardware.fused:
            pytest.skip("needs Linux, AVX2 and g++")
        monkeypatch.setattr(
            loaded.network, "kernels", dataclasses.replace(loaded.network.kernels, fused=True)
        )
    if way == "few shapes":
        monkeypatch.setattr(
            loaded.network, "kernels", dataclasses.replace(loaded.network.kernels, few_shapes=True)
        )
    if way == "replayed":
        tapes, loaded = with_graphs(monkeypatch), dataclasses.replace(loaded, one_token=None)
        kernels = dataclasses.replace(loaded.network.kernels, replayed_decoding=True)
        monkeypatch.setattr(loaded.network, "kernels", kernels)
    room = Room(64, 7, 130 if "cramped" in way else 10_000)
    for request in come_and_go(Generator(loaded.network, CPU, room, loaded.one_token), len(kind + way)):
        assert_greedy(reference, request)
    assert way != "replayed" or tapes


@pytest.mark.parametrize("seed", range(4))
def test_a_draft_is_scored_as_by_transformers_and_changes_no_reply(models, seed, monkeypatch):
    (reference, loaded), draw = models("qwen3-windowed" if seed else "qwen2"), random.Random(seed)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", draw.choice([5, 19]))
    monkeypatch.setattr(decoder, "SCORED_TOKENS", draw.choice([2, 7]))
    monkeypatch.setattr(decoder, "LOOKAHEAD", 0)
    monkeypatch.setattr(together, "CALL_ELEMENTS", 320)  # Beginnings of 10 tokens are lent.
    generator = Generator(loaded.network, CPU, Room(64, 7, 130 if seed % 2 else 10_000), loaded.one_token)
    plain = list(generator.in_order(request_for(prompt, 8) for prompt in some_prompts(14, seed)))
    # Each begins as the reply does, for none of it, some or all.
    drafts = [each.reply[: draw.choice([0, 1, 3, 8])] for each in plain]
    drafts = [each + [draw.randrange(3, 380)] * (draw.choice([0, 4]) or not each) for each in drafts]
    drafted = (request_for(each.prompt, 8, draft=draft) for each, draft in zip(plain, drafts, strict=True))
    for ours, wanted in zip(generator.in_order(drafted), plain, strict=True):
        logprobs = logits_of(reference, ours.prompt + ours.draft).log_softmax(-1)[len(ours.prompt) - 1 :]
        expected = [float(row[token]) for row, token in zip(logprobs, ours.draft, strict=False)]
        assert [each.logprob for each in ours.draft_scores] == pytest.approx(expected, abs=2e-4)
        assert ours.reply == wanted.reply


def test_a_right_draft_takes_one_pass_and_a_wrong_one_reads_nothing_again(models, monkeypatch):
    loaded, read = models("qwen2")[1], []
    prompt, logits = list(range(3, 33)), decoder.Decoder.logits
    reply = next(complete_all(loaded, [prompt], Sampling(4, temperature=0), ())).tokens

    def counting(self, pieces):
        read.append(sum(len(piece.tokens) for piece in pieces))
        return logits(self, pieces)

    monkeypatch.setattr(decoder.Decoder, "logits", counting)
    for draft in (reply, [reply[0], reply[1] + 1, 5], [5] * 9):
        (found,) = complete_all(loaded, [prompt], Sampling(4, temperature=0), (), drafts=[draft])
        assert found.tokens == reply and (found.draft_nats is None) == (len(draft) > 4)
    assert read == [33, 32, 1, 1, 30, 1, 1, 1]


def test_the_rate_counts_every_token_of_a_right_draft(models, monkeypatch):
    loaded, prompts, events = models("qwen2")[1], [list(range(3, 33))] * 2, []
    reply = next(complete_all(loaded, prompts, Sampling(4, temperature=0), ())).tokens
    clock = itertools.chain([0], itertools.repeat(1))
    monkeypatch.setattr(completions, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    list(
        complete_all(
            loaded, prompts, Sampling(4, temperature=0), (), events.append, drafts=[reply, reply[:2]]
        )
    )
    assert events[-1].detail == "2 of 2, 8 tokens a second"
    monkeypatch.setattr(completions.time, "perf_counter", itertools.chain([0], clock).__next__)
    list(complete_all(loaded, prompts, Sampling(4, temperature=0), reply[:1], events.append))
    assert events[-1].detail == "2 of 2, 2 tokens a second"  # Their stop tokens.


def test_right_drafts_take_turns_in_a_few_rows(models, monkeypatch):
    monkeypatch.setattr(decoder, "DRAFTS_AT_ONCE", 3)
    loaded, prompts = models("qwen2")[1], [[*range(3, 33), 40 + at] for at in range(12)]
    plain, drafted = (Generator(loaded.network, CPU, Room(64, 12, 10_000), None) for _ in range(2))
    replies = [each.reply for each in plain.in_order(request_for(prompt, 2) for prompt in prompts)]
    requests = (request_for(prompt, 2, draft=reply) for prompt, reply in zip(prompts, replies, strict=True))
    assert [each.reply for each in drafted.in_order(requests)] == replies
    assert [sum(bool(row.held) for row in each.decoder.rows) for each in (plain, drafted)] == [12, 3]


@pytest.mark.parametrize("flags", [{"dtype": "nf4"}, {"offload": "disk"}])
def test_quantized_and_streamed_weights_decode_together_as_they_do_alone(tmp_path, flags):
    reference_model(tmp_path)
    loaded, prompts, sampling = loaded_from(tmp_path, **flags), some_prompts(5), Sampling(5, temperature=0)
    alone = [next(complete_all(loaded, [prompt], sampling, ())) for prompt in prompts]
    assert list(complete_all(loaded, prompts, sampling, ())) == alone


def test_a_common_beginning_is_read_once(models, monkeypatch):
    network, read = models("qwen2")[1].network, []
    hidden = network.hidden
    monkeypatch.setattr(
        network, "hidden", lambda ids, **rest: read.append(ids.numel()) or hidden(ids, **rest)
    )
    prompts = [[*range(3, 53), 100 + number, 7] for number in range(8)]
    list(Generator(network, CPU, Room(64, 8, 512)).in_order(request_for(prompt, 3) for prompt in prompts))
    assert sum(read) == 50 + 8 * (2 + 2) and len(read) == 4


@pytest.mark.parametrize(
    ("dtype", "widened", "error"), [("fp32", 768, 2e-4), ("bf16", 768, 0.1), ("bf16", 0, 0.1)]
)
def test_a_long_beginning_is_held_once(tmp_path, monkeypatch, dtype, widened, error):
    reference = reference_model(tmp_path, "qwen2")
    monkeypatch.setattr(together, "CALL_ELEMENTS", 1024)
    monkeypatch.setattr(together, "MOST_WIDENED_KEYS", widened)
    loaded = loaded_from(tmp_path, dtype=dtype)
    generator = Generator(loaded.network, CPU, Room(128, 8, 1024), loaded.one_token)
    prompts = [[*range(3, 53 + number % 2), 100 + number, 7] for number in range(8)]
    for request in generator.in_order(request_for(prompt, 5, likeliest=0) for prompt in prompts):
        logprobs = logits_of(reference, request.prompt + request.reply).log_softmax(-1)[-6:-1]
        expected = logprobs[range(5), request.reply].tolist()
        assert [each.logprob for each in request.scores] == pytest.approx(expected, abs=error)
    assert all(part[:, :, :50].flatten(1).any(1).sum() == 1 for part in generator.decoder.caches.parts)


def test_a_seeded_reply_does_not_depend_on_its_neighbours(models):
    loaded, prompts = models("qwen2")[1], some_prompts(6)

    def replies(sequences):
        generator = Generator(loaded.network, CPU, Room(64, sequences, 512), loaded.one_token)
        requests = (request_for(prompt, 10, at % 3, seed=at) for at, prompt in enumerate(prompts))
        return [request.reply for request in generator.in_order(requests)]

    assert replies(1) == replies(4) == replies(6)


def test_fewer_are_decoded_at_once_after_running_out_of_memory(models, monkeypatch):
    reference, loaded = models("qwen2")
    resize = row_caches.RowCaches.resize

    def small(caches, rows, *rest):
        if rows > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        resize(caches, rows, *rest)

    monkeypatch.setattr(row_caches.RowCaches, "resize", small)
    requests = [request_for(prompt, likeliest=0) for prompt in some_prompts(8)]
    for request in Generator(loaded.network, CPU, Room(64, 8, 512)).in_order(requests):
        assert_greedy(reference, request)
    assert all(len(request.reply) == 6 for request in requests)


def test_decoding_goes_on_without_a_graph_that_has_no_room(models, monkeypatch):
    (reference, loaded), tries = models("qwen2"), []

    def record(*_):
        tries.append(gc.isenabled())
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(graphs.Graph, "_record", record)
    kernels = dataclasses.replace(loaded.network.kernels, replayed_decoding=True)
    monkeypatch.setattr(loaded.network, "kernels", kernels)
    (request,) = Generator(loaded.network, CPU, Room(64, 1, 64)).in_order(
        [request_for([3, 4], 9, likeliest=1)]
    )
    assert_greedy(reference, request)
    assert tries == [False] and gc.isenabled()


def test_a_graph_gives_its_memory_to_a_prompt_that_needs_it(models, monkeypatch):
    (reference, loaded), tapes = models("qwen2"), with_graphs(monkeypatch)
    kernels = dataclasses.replace(loaded.network.kernels, replayed_decoding=True)
    monkeypatch.setattr(loaded.network, "kernels", kernels)
    generator, hidden = Generator(loaded.network, CPU, Room(64, 1, 64)), row_caches.RowCaches.hidden

    def beside_a_graph(caches, pieces):
        if generator.decoder.replayed and generator.decoder.replayed.graph:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return hidden(caches, pieces)

    monkeypatch.setattr(row_caches.RowCaches, "hidden", beside_a_graph)
    for request in generator.in_order(request_for([first, 4, 5], 9, likeliest=1) for first in (3, 6, 7)):
        assert_greedy(reference, request)
    assert len(tapes) == 1


def test_a_sequence_that_is_not_finite_fails_alone(tmp_path):
    reference = reference_model(tmp_path)
    network = loaded_from(tmp_path).network
    network.model.embed_tokens.weight[383] = torch.nan
    generator = Generator(network, CPU, Room(64, 2, 512))
    requests = [request_for(ids, likeliest=0) for ids in ([5] * 9 + [383] * 9, [6] * 30, [7])]
    for request in requests:
        generator.add(request)
    while generator.queue:
        generator.step()
    assert isinstance(requests[0].error, SnugError)
    for request in requests[1:]:
        assert len(request.reply) == 6
        assert_greedy(reference, request)


def test_complete_all_keeps_the_order_the_end_of_a_long_prompt_and_the_context(models):
    (reference, loaded), events = models("qwen2"), []
    long = [3 + at % 300 for at in range(200)]
    prompts = [*some_prompts(4), long, long[:126]]
    seen = [*prompts[:4], long[-120:], long[:126]]
    expected = [
        reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :].tolist()
        for ids in seen
    ]
    expected[5], stop = expected[5][:3], expected[1][2]
    found = list(complete_all(loaded, prompts, Sampling(8, temperature=0), {stop}, events.append))
    assert [each.tokens for each in found] == [
        ids[: ids.index(stop)] if stop in ids else ids for ids in expected
    ]
    assert [each.stopped for each in found] == [stop in ids for ids in expected]
    assert [each.fraction for each in events if isinstance(each, Progress)][-1] == 1
    assert "1 of 6 prompts" in next(each.text for each in events if isinstance(each, Notice))


def test_the_models_own_defaults_hold_where_no_flag_is_given(tmp_path):
    reference_model(tmp_path)
    edit_json(tmp_path / "generation_config.json", do_sample=False, repetition_penalty=3.0)
    theirs, prompt = in_transformers(tmp_path), list(range(3, 120))
    edit_json(tmp_path / "generation_config.json", top_k=-1)
    loaded, replies = loaded_from(tmp_path), []
    for flags in ({}, {"repetition_penalty": 1.0}):
        replies.append(next(complete_all(loaded, [prompt], Sampling(10, **flags), ())).tokens)
        assert (
            replies[-1]
            == theirs.generate(torch.tensor([prompt]), max_new_tokens=10, **flags)[0, 117:].tolist()
        )
    assert replies[0] != replies[1]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is known to lend a page of zeros.")
def test_reading_unused_places_of_the_cache_takes_no_memory():
    cache = row_caches._zeros((64, 2**18), torch.float32, CPU)
    before = resident_sizes()[0]
    cache[:, :100] = 1
    assert cache.sum() == 6400 and resident_sizes()[0] - before < cache.nbytes / 4
