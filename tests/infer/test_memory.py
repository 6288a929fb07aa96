"""A context too long for the memory is shortened or refused, and one that fits is left alone."""

import dataclasses
import itertools
import json
import re

import pytest
import torch
from engines import loss_of
from models import reference_model
from support import prose, snug

from snuglm.config.model_jobs import Loading
from snuglm.core.events import silent
from snuglm.core.units import MIB
from snuglm.infer import loading, memory
from snuglm.infer.generator import Generator
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.weights.locate import open_model

CONTEXT = 2**17


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    reference_model(folder, "llama", max_position_embeddings=CONTEXT)
    (folder / "long.txt").write_text(prose(1, 500))
    (folder / "short.txt").write_text(prose(1, 5))
    return folder


@pytest.fixture
def free(monkeypatch):
    def leave(size):
        cpu = detect("cpu")
        small = dataclasses.replace(cpu, memory=size + policy.fixed_memory(cpu, False, 1))
        monkeypatch.setattr(loading, "detect", lambda device: small)

    return leave


def test_eval_shortens_its_default_window_and_refuses_a_given_one(model, free):
    long, short = (["eval", model, "--text", model / name, "--json"] for name in ("long.txt", "short.txt"))
    free(2000 * MIB)
    whole = snug(*short)
    assert whole.json["context"] == CONTEXT and "warning" not in whole.err

    free(12 * MIB)
    shortened = snug(*long)
    window = shortened.json["context"]
    assert window < shortened.json["tokens"] and f"windows of {window:,}" in shortened.err
    assert snug(*long, "--context", window).json == shortened.json
    assert snug(*short, "--context", CONTEXT).json == whole.json
    refused = snug(*long, "--context", CONTEXT)
    assert refused.code == 2
    assert snug(*long, "--context", re.search(r"Give --context (\d+)", refused.err)[1]).code == 0


def test_eval_refuses_a_row_that_does_not_fit_and_its_advice_works(model, free, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Go on.", "response": prose(1, 500)}))
    line = ["eval", model, "--data", tmp_path / "rows.jsonl", "--max-tokens", 1]
    free(12 * MIB)
    refused = snug(*line, "--context", CONTEXT)
    assert refused.code == 2
    assert snug(*line, "--context", re.search(r"Give --context (\d+)", refused.err)[1]).code == 0


@pytest.mark.parametrize("flags", [["generate", "--max-tokens", 10**9], ["chat", "--context", CONTEXT]])
def test_the_cache_is_no_larger_than_the_memory(model, free, monkeypatch, flags):
    sizes = []

    def step(generator):
        room, caches = generator.decoder.room, generator.decoder.caches
        caches.resize(room.sequences, room.context, [])
        sizes.append(sum(part.nbytes for part in caches.parts))
        raise KeyboardInterrupt

    monkeypatch.setattr(Generator, "step", step)
    free(12 * MIB)
    assert "remembers at most" in snug(flags[0], model, "--prompt", "A", *flags[1:]).err
    free(2000 * MIB)
    assert "remembers" not in snug(flags[0], model, "--prompt", "A", *flags[1:]).err
    assert sizes[0] < 12 * MIB < sizes[1]


def test_a_prompt_longer_than_the_memory_is_cut_and_generation_goes_on(model, free):
    free(1 * MIB)
    outcome = snug(
        "generate", model, "--prompt", prose(1, 100), "--max-tokens", 5, "--temperature", 0, "--json"
    )
    assert outcome.json["tokens"] == 5 and f"its last {memory.ALWAYS_TRIED}" in outcome.err


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"intermediate_size": 512}), ("qwen3-tied", {}), ("qwen3-windowed", {"sliding_window": 1024})],
)
def test_the_estimate_covers_what_the_profiler_sees(tmp_path, kind, changes):
    reference_model(tmp_path, kind, max_position_embeddings=2048, **changes)
    loaded = loading.load_stored(open_model(str(tmp_path)), Loading("cpu"), silent, use="scoring")
    tokens = torch.zeros(1, 2048, dtype=torch.long)
    with torch.profiler.profile(profile_memory=True) as profiled, torch.inference_mode():
        loss_of(loaded.network, tokens, tokens)
    events = [each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = max(
        itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    )
    assert peak <= memory.scoring_bytes(loaded, 2048, 2048) <= 2 * peak
