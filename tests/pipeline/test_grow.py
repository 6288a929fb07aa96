import dataclasses

import pytest
import torch
from models import assert_close, in_transformers, logits_of, reference_model, some_ids
from support import snug

from snuglm.config.shape import Shape
from snuglm.core.errors import UserError
from snuglm.pipeline.grow import grow_to
from snuglm.weights.locate import open_model


def assert_same_function_and_all_of_it_learns(folder, reference):
    """Judged by transformers. After a few steps, no row or column of any weight is without a gradient."""
    grown, ids = in_transformers(folder), some_ids()
    assert_close(logits_of(grown, ids), logits_of(reference, ids))
    optimizer = torch.optim.SGD(grown.requires_grad_(True).parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        grown(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
    for name, weight in grown.named_parameters():
        moving = torch.atleast_2d(weight.grad) != 0
        assert moving.any(0).all() and ("embed" in name or moving.any(1).all()), name
    return grown


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("qwen3", ("--layers", 4)),
        ("qwen3", ("--width", 80)),
        ("qwen3", ("--mlp", 128)),
        ("qwen3-tied", ("--width", 100, "--layers", 3)),
        ("qwen3-windowed", ("--width", 128, "--layers", 5)),
        ("qwen2", ("--width", 96, "--layers", 3)),
        ("llama", ("--width", 112, "--layers", 3)),
    ],
)
def test_a_grown_model_computes_the_same_and_its_new_weights_learn(tmp_path, kind, flags):
    reference = reference_model(tmp_path / "small", kind)
    result = snug("grow", tmp_path / "small", "--out", tmp_path / "big", *flags, "--json").json
    grown = assert_same_function_and_all_of_it_learns(tmp_path / "big", reference)
    assert result["parameters"] == grown.num_parameters() > reference.num_parameters()
    assert all(result["spec"][flag[2:]] == value for flag, value in zip(flags[::2], flags[1::2], strict=True))


@pytest.mark.parametrize("kind", ["qwen3", "qwen2", "llama-scaled"])
@pytest.mark.parametrize(
    "shape",
    [Shape(preset="5m", layers=3), Shape(width=128, heads=8, kv_heads=2, tie=False)],
    ids=["longer heads, smaller groups", "larger groups"],
)
def test_growing_into_another_arrangement_of_heads(tmp_path, kind, shape):
    reference, stored = reference_model(tmp_path / "small", kind), open_model(str(tmp_path / "small"))
    grow_to(stored, shape.resolve(stored.spec.vocab_size, stored.spec), tmp_path / "big")
    assert_same_function_and_all_of_it_learns(tmp_path / "big", reference)


def test_what_cannot_keep_the_function_is_refused(tmp_path):
    reference_model(tmp_path / "small", "llama")
    cases = {
        (): "--layers",
        ("--layers", 1): "only grow",
        ("--width", 32): "only grow",
        ("--layers", 2): "already",
        ("--width", 70): "--width 80",
    }
    for flags, said in cases.items():
        outcome = snug("grow", tmp_path / "small", "--out", tmp_path / "big", *flags)
        assert outcome.code == 2 and said in outcome.err
    stored = open_model(str(tmp_path / "small"))
    for change in ({"head_dim": 24}, {"kv_heads": 1}, {"tie": True}, {"window": 4, "short_layers": (0,)}):
        with pytest.raises(UserError):
            grow_to(stored, dataclasses.replace(stored.spec, layers=3, **change), tmp_path / "big")
    assert not (tmp_path / "big").exists()
