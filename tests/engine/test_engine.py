import numpy as np
import pytest
import torch
from engines import differing, engine, examples, state, steps

from snuglm.data.batches import Example
from snuglm.engine.compiling import compiles
from snuglm.model import transformer
from snuglm.runtime.host import cpp_compiler

OPTIMIZERS = ["muon", "adamw", "lion"]
BATCHES = [examples(seed) for seed in range(3)]


def gradients(trained, batch):
    """As the optimizers get them, after a first step has made every weight matter."""
    steps(trained, BATCHES[:1])
    found = {}
    for optimizer in trained.optimizers:
        optimizer.step = lambda update: found.update(
            {n: p.grad.clone() for n, p in trained.parameters.items()}
        )
    return found | {"loss": steps(trained, [batch])[0].loss} | found


def assert_same_gradients(batch, first, second, **shared):
    pair = [gradients(engine(optimizer="adamw", **shared, **each), batch) for each in (first, second)]
    assert len(pair[0]) > 10
    torch.testing.assert_close(*pair, atol=2e-6, rtol=2e-3)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("micro_batch", [1, 3])
def test_accumulated_equals_whole_batch(micro_batch, dropout):
    assert_same_gradients(examples(9), {}, {"micro_batch": micro_batch}, dropout=dropout)


def test_replies_of_unequal_length_weigh_by_their_tokens():
    tokens = np.arange(100) % 90
    batch = [Example(tokens, np.arange(100) >= first) for first in (99, 1, 100)]
    assert [example.targets for example in batch] == [1, 99, 0]
    assert_same_gradients(batch, {}, {"micro_batch": 1}, shape={"context": 100})


def test_packed_examples_give_the_gradients_of_separate_ones():
    assert_same_gradients(examples(3, (17, 12, 10, 9)), {}, {"micro_batch": 1})


def test_a_batch_without_targets_adds_zero():
    found = gradients(engine(), [Example(np.arange(17), np.zeros(17, bool))])
    assert not any(tensor.any() for tensor in found.values())


@pytest.mark.parametrize("layers", [1, 2])
def test_recomputation_changes_nothing(layers):
    plain, recomputed = engine(dropout=0.1), engine(dropout=0.1, recompute_layers=layers)
    steps(plain, BATCHES), steps(recomputed, BATCHES)
    assert differing(state(plain), state(recomputed)) == []


@pytest.mark.parametrize("weights_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("tie", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_updating_in_backward_equals_the_ordinary_step(optimizer, tie, weights_dtype):
    shared = {"optimizer": optimizer, "weights_dtype": weights_dtype, "clip": 0.0, "weight_decay": 0.1}
    plain, early = (engine({"tie": tie}, in_backward=each, **shared) for each in (False, True))
    steps(plain, BATCHES), steps(early, BATCHES)
    assert differing(state(plain), state(early)) == []


def test_updating_in_backward_frees_each_gradient_at_once():
    trained, held = engine({"layers": 4}, in_backward=True, clip=0.0), []
    for parameter in trained.parameters.values():
        parameter.register_hook(
            lambda _: held.append(sum(p.grad is not None for p in trained.model.parameters()))
        )
    steps(trained, BATCHES[:1])
    assert len(held) == len(trained.parameters) and max(held) == 0


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_infinite_gradient_is_skipped(optimizer, in_backward):
    trained = engine(optimizer=optimizer, in_backward=in_backward, clip=float(not in_backward))
    spoiled, before = "model.layers.1.mlp.up_proj.weight", state(trained)
    hook = trained.parameters[spoiled].register_hook(lambda grad: grad + torch.inf)
    assert steps(trained, BATCHES[:1])[0].applied == 0
    changed = differing(before, state(trained))
    assert bool(changed) == in_backward and not any(spoiled in name for name in changed)
    hook.remove()
    assert steps(trained, BATCHES[:1])[0].applied == 1 and spoiled in differing(before, state(trained))


def test_clipping_scales_the_gradient_to_the_norm():
    clipped = engine(optimizer="adamw", clip=0.01)
    (outcome,) = steps(clipped, BATCHES[:1])
    (adamw,) = clipped.optimizers
    means = torch.cat([each["mean"].flatten() for each in adamw.state.values()])
    assert outcome.grad_norm > 0.1
    assert means.norm().item() / (1 - adamw.betas[0]) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_on_the_cpu(precision):
    narrow = engine(precision=precision, muon_precision=precision)
    losses = [
        [outcome.loss.item() for outcome in steps(each, BATCHES[:1] * 6)] for each in (narrow, engine())
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.03) and losses[0][-1] < 0.9 * losses[0][0]


def test_a_step_reads_no_value_back(monkeypatch):
    trained = engine(precision="fp16")
    with monkeypatch.context() as patched:
        for name in ("item", "tolist", "__bool__", "__float__"):
            patched.setattr(torch.Tensor, name, lambda self: pytest.fail("The step waited for the device."))
        outcomes = steps(trained, BATCHES)
    assert outcomes[-1].applied == 1


@pytest.mark.skipif(cpp_compiler() is None, reason="There is no C++ compiler.")
def test_compiled_blocks_follow_the_uncompiled_ones():
    plain, compiled = engine(optimizer="adamw"), engine(optimizer="adamw", compile=True)
    assert compiled.execution.compile
    with torch._dynamo.config.patch(error_on_recompile=True):
        steps(plain, BATCHES), steps(compiled, BATCHES)
    torch.testing.assert_close(state(compiled), state(plain), atol=1e-4, rtol=1e-3)


def test_a_failing_compiler_costs_one_line(monkeypatch):
    def broken(graph, inputs):
        raise OSError("the compiler crashed\nat length")

    compile, events = torch.compile, []
    monkeypatch.setattr(
        transformer, "_compiled_block", lambda: compile(transformer.Block.compute, backend=broken)
    )
    trained = engine()
    assert not compiles(trained.model, trained.recipe, 4, trained.device, events.append)
    assert len(events) == 1 and "uncompiled" in events[0].text and "\n" not in events[0].text


def test_the_gradient_of_bf16_weights_is_the_same_in_many_passes(monkeypatch):
    found = []

    def note(trained, *_):
        found.append(torch.cat([each.grad.float().flatten() for each in trained.parameters.values()]))
        return torch.ones(())

    monkeypatch.setattr("snuglm.engine.engine.Engine._update", note)
    batch = examples(lengths=[4] * 512)
    for rows in (512, 1):
        steps(
            engine({"layers": 1, "context": 3}, batch_size=512, micro_batch=rows, weights_dtype="bf16"),
            [batch],
        )
    assert (found[1] - found[0]).norm() < 0.01 * found[0].norm()
