import numpy as np
import pytest
import tiny_families as tiny
import torch
import torch.nn.functional as F
from engines import EXACT, differing, engine, examples, state, steps, whitened

from snuglm.config.adapter import Adapter
from snuglm.data.batches import Example
from snuglm.engine import whitening
from snuglm.runtime.group import Group


def test_a_first_matrix_is_damped_by_its_inputs_second_moment():
    trained, rows = engine(**EXACT), examples()
    before, model = state(trained), trained.model
    after = state(whitened(trained, rows))
    tokens = torch.tensor(np.concatenate([row.tokens[:-1] for row in rows]))
    x = F.normalize(model.model.embed_tokens.weight[tokens] * model.blocks[0].input_layernorm.weight).double()
    damping = torch.linalg.inv(torch.eye(32) + x.T @ x / len(x) / whitening.DAMPED_SHARE)
    for matrix in "qkv":
        name = f"model.layers.0.self_attn.{matrix}_proj.lora_a"
        torch.testing.assert_close(after[name], (whitening.GAIN * before[name].double() @ damping).float())
    assert differing(before, after) == [name for name in before if name.endswith(".lora_a")]


# Falcon's projections are a class of its own.
@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bf16"), ("falcon", "fp32")])
def test_a_family_that_transformers_runs_is_whitened_by_what_its_projections_read(
    family, precision, tmp_path
):
    reference, rows, seen = tiny.tiny_model(tmp_path, family), examples(), {}
    model = tiny.frozen_model(tmp_path, Adapter(rank=2, alpha=4), precision=precision)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    before = {name: each.detach().double() for name, each in trained.items()}
    whitening.whiten(model, trained, rows, Group(), False)
    for name in model.spec.matrices():
        reference.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, name=name: seen.update({f"{name}.lora_a": inputs[0].flatten(0, 1)})
        )
    reference(input_ids=torch.tensor(np.stack([row.tokens[:-1] for row in rows])))
    assert len(seen) == len(trained) / 2
    for name, inputs in seen.items():
        x = F.normalize(inputs).double()
        damping = torch.linalg.inv(torch.eye(x.shape[1]) + x.T @ x / len(x) / whitening.DAMPED_SHARE)
        expected = whitening.GAIN * before[name] @ damping
        assert (trained[name] - expected).norm() < (0.05 if precision == "bf16" else 1e-4) * expected.norm()


def test_the_model_is_still_its_base_and_only_adapted_blocks_are_touched():
    trained = engine(**EXACT, lora_layers=1)
    before, loss = state(trained), trained.loss(examples(1))
    assert len(differing(before, state(whitened(trained, examples())))) == 7
    assert trained.loss(examples(1)) == loss


@pytest.mark.parametrize("how", [{"micro_batch": 1}, {"recompute_layers": 2}, {"precision": "fp16"}])
def test_how_a_run_is_executed_does_not_change_its_steps(how, monkeypatch):
    monkeypatch.setattr("snuglm.optim.scaler.FIRST_SCALE", 64.0)
    moves = []
    for settings in ({}, how):
        trained = whitened(engine(**EXACT, **settings), examples())
        before = state(trained)
        assert all(each.applied for each in steps(trained, [examples(1), examples(2)]))
        moves.append(torch.cat([(state(trained)[n] - before[n]).flatten() for n in trained.parameters]))
    assert (moves[0] - moves[1]).norm() < (0.2 if "precision" in how else 1e-3) * moves[0].norm()


def test_the_cap_is_of_the_loss_and_gradient_before_clipping():
    """So short a step lowers the loss by what it was to, whatever the clip."""
    for clip in (1e-3, 1e3):
        trained = whitened(engine(**EXACT | {"polyak_cap": 1e-3}, clip=clip), examples())
        first, second = (float(each.loss) for each in steps(trained, [examples()] * 2))
        assert first - second == pytest.approx(1e-3 * first, rel=0.05)


def test_by_depth_the_first_of_two_blocks_moves_half_as_far():
    flat, by_depth = (
        whitened(engine(**EXACT | {"polyak_cap": 1e9}, rates_by_depth=each), examples())
        for each in (False, True)
    )
    for each in (flat, by_depth):
        steps(each, [examples()])
    for name in filter(lambda name: name.endswith(".lora_b"), flat.parameters):
        share = 0.5 if ".layers.0." in name else 1.0
        assert flat.parameters[name].any()
        torch.testing.assert_close(by_depth.parameters[name], share * flat.parameters[name])


def test_the_pass_is_bounded_and_a_shared_beginning_counts_once(monkeypatch):
    seen = []
    monkeypatch.setattr(whitening, "WHITENING_TOKENS", 20)
    monkeypatch.setattr(whitening, "_damp", lambda matrices, inputs: seen.append(len(inputs)))
    trained, (start,) = engine({"context": 64}, **EXACT), examples(lengths=[40])
    passes = []
    trained.model.blocks[0].register_forward_hook(lambda block, inputs, out: passes.append(len(out)))
    rows = [np.concatenate([start.tokens, np.full(7, at)]) for at in range(16)]
    rows[0] = rows[1] = np.arange(64)  # Long ones must not crowd out the others.
    whitened(trained, [Example(row, np.arange(len(row)) > 44) for row in rows])
    assert passes == [40 + 4 * 6] and set(seen) == {20}
