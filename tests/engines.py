"""Tiny engines and batches."""

import dataclasses

import numpy as np
import pytest
import torch

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.data.batches import Example
from snuglm.engine.engine import Engine
from snuglm.engine.microbatch import MicroBatch
from snuglm.engine.objectives import Objective
from snuglm.engine.whitening import whiten
from snuglm.model.weights import empty_model, materialise
from snuglm.optim.base import local
from snuglm.runtime.detect import detect
from snuglm.runtime.group import Group

VOCABULARY = 97
EXACT = {"optimizer": "adamw", "lora_rank": 5, "polyak_cap": 3.0, "whitened": True}


def engine(shape=None, group=None, device="cpu", **settings):
    spec = Shape(**{"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "context": 16} | (shape or {}))
    spec = spec.resolve(VOCABULARY)
    how = {field.name for field in dataclasses.fields(Execution)}
    recipe = {"batch_size": 4, "context": spec.context, "steps": 10}
    recipe |= {name: value for name, value in settings.items() if name not in how}
    execution = {"micro_batch": 4} | {name: value for name, value in settings.items() if name in how}
    return Engine(spec, Recipe(**recipe), Execution(**execution), detect(device), group or Group())


def whitened(trained, rows):
    whiten(trained.model, trained.parameters, rows, trained.group, trained.execution.shard)
    return trained


def load_model(spec, weight, kernels):
    """In fp32 on the CPU, with `weight` giving each tensor by its name."""
    model = empty_model(spec, kernels, torch.float32).requires_grad_(False)
    materialise(model, torch.device("cpu"))
    for name, parameter in model.named_parameters():
        parameter.copy_(weight(name))
    return model


def examples(seed=0, lengths=(17,) * 4):
    draw = np.random.default_rng(seed)
    return [Example(draw.integers(VOCABULARY, size=length)) for length in lengths]


def loss_of(model, tokens, targets):
    return Objective().loss(model, MicroBatch([], tokens, targets.flatten(), None, None, None, None, None))


def steps(trained, batches, rate=1.0):
    return [
        trained.step(trained.load(batch, step), step, rate) for step, batch in enumerate(batches, start=1)
    ]


def state(trained):
    return {name: tensor.clone() for name, tensor in trained.state()}


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not torch.equal(ours[name], theirs[name])]


def polyak_steps_as_in_one_process():
    def after_steps(rank, **settings):
        trained = whitened(engine(**EXACT | {"polyak_cap": 0.01, "lora_rank": rank}, **settings), examples())
        steps(trained, [examples(1), examples(2)])
        return state(trained)

    group = Group(torch.distributed.get_rank(), 2, 2)
    for shard in (False, True):
        trained = engine(**EXACT, known_nats=1e3, group=group, shard=shard)
        before = state(trained)
        assert all(each.known for each in steps(trained, [examples(1), examples(2)]))
        assert differing(state(trained), before) == []
    for rank, shard in ((5, False), (5, True), (1, True)):  # The last leaves a process no row.
        alone = after_steps(rank)
        with pytest.MonkeyPatch.context() as patch:
            if group.rank and not shard:  # As if its device rounded very differently.
                patch.setattr("snuglm.engine.whitening.GAIN", 1.0)
            together = after_steps(rank, group=group, shard=shard)
        assert together.keys() == (alone.keys() if group.leads else set())
        for name, tensor in together.items():
            assert (tensor - alone[name]).norm() <= 2e-3 * alone[name].norm(), name


def overflow_on_the_last_process():
    group = Group(torch.distributed.get_rank(), 2, 2)
    for shard in (False, True):
        trained = engine(group=group, precision="fp16", shard=shard)
        steps(trained, [examples()])
        before, scale = [local(p).clone() for p in trained.parameters.values()], trained.scaler.scale.item()
        held = sum(tensor.numel() for tensor in before) / trained.model.spec.parameters
        assert 0.45 < held < 0.55 if shard else held == 1
        if group.rank == 1:
            trained.model.blocks[1].register_forward_hook(_overflow_in_backward)
        assert steps(trained, [examples()])[0].applied == 0
        assert trained.scaler.scale == scale / 2
        assert all(map(torch.equal, before, map(local, trained.parameters.values())))


def _overflow_in_backward(block, inputs, output):
    output.register_hook(lambda grad: grad * 1e9)
