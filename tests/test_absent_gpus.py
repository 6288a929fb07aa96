"""Every path that touches a GPU, on every kind of card. A new path is one more line in `PATHS`."""

import dataclasses
import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from decoding import Reader
from engines import whitened
from meta_guard import Guard, absent

from snuglm.config.execution import Execution
from snuglm.config.model_jobs import Loading
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.events import silent
from snuglm.data.batches import Example
from snuglm.engine.engine import Engine
from snuglm.engine.objectives import Objective
from snuglm.infer import loading
from snuglm.infer.rollouts import roll_out
from snuglm.methods.dpo import DpoLoss, sides
from snuglm.methods.grpo_loss import GrpoLoss, Rollout
from snuglm.model import nf4
from snuglm.model.attention import Packing, attend_packed
from snuglm.runtime import policy
from snuglm.store.tensors import StoredTensor
from snuglm.weights import holding
from snuglm.weights.hf_config import read_spec

CARDS = {
    name: absent(name) for name in ("T4", "RTX 4060", "H100", "RX 7900 XTX", "Strix Halo", "M2", "Arc A770")
}
CARDS["RTX 3060 on Windows"] = absent("RTX 3060", flash=False, collectives=False)
# Qwen3-0.6B, and two of its layers.
LARGE = ModelSpec(151936, 28, 1024, 16, 8, 128, 3072, 512, tie=True)
SMALL = dataclasses.replace(LARGE, layers=2)
# Of its head.
TWO_PIECES = dataclasses.replace(SMALL, vocab_size=40000, layers=1)


def absent_tensor(shape, dtype="bfloat16"):
    """On the host, and taking no memory."""

    def read(start, stop, buffer):
        return torch.zeros((), dtype=getattr(torch, dtype)).expand(stop - start, made.columns)

    made = StoredTensor(shape, dtype, read)
    return made


def absent_model(spec):
    return SimpleNamespace(
        spec=spec,
        tensor=lambda name: absent_tensor(spec.shapes()[name]),
        dtype="bf16",
        run=None,
        fingerprint="",
    )


@pytest.fixture(autouse=True)
def absent_cache(monkeypatch):
    def blocks(tensor, *_):
        return absent_tensor((tensor.rows * tensor.columns // nf4.BLOCK, nf4.BLOCK_BYTES), "uint8")

    monkeypatch.setattr(holding, "cached_blocks", blocks)


@functools.cache
def gemma():
    sizes = {"vocab_size": 40000, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
    return read_spec({"model_type": "gemma3_text", "head_dim": 256} | sizes | kinds, "config.json", silent)


def engine_on(
    hardware,
    spec=SMALL,
    recompute_layers=0,
    in_backward=False,
    offload="none",
    objective=None,
    **recipe,
):
    spec = spec() if callable(spec) else spec
    # A wrapped model's half precision is autocast's, which the meta device lacks.
    precision = "fp32" if spec.foreign else policy.precision(hardware)[0]
    execution = Execution(
        4, hardware.device, precision, precision, recompute_layers, in_backward=in_backward, offload=offload
    )
    recipe = Recipe(4, SMALL.context, steps=10, **recipe)
    nothing = torch.empty((), device="meta")
    return Engine(
        spec,
        recipe,
        execution,
        hardware,
        weights=lambda name: nothing,
        base=absent_model(spec),
        objective=objective or Objective(),
    )


def conversations(lengths):
    return [Example(np.zeros(length, np.int32), np.arange(length) > length // 3) for length in lengths]


def training(examples, **settings):
    def prepare(hardware):
        engine = engine_on(hardware, **settings)
        return lambda: engine.step(engine.load(examples, 2, settings.get("negatives", 0)), 2)

    return prepare


def decoder_on(hardware, spec=SMALL, **flags):
    chosen = Loading(**{"dtype": policy.precision(hardware)[0]} | flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "detect", lambda device: hardware)
        return Reader(loading.load_stored(absent_model(spec), chosen, silent), 512)


def decoding(hardware, **flags):
    decoder = decoder_on(hardware, **flags)
    return lambda: [decoder.logits_after([0] * length) for length in (96, 97)]


def adapting(spec=TWO_PIECES, **settings):
    return training(CHATS[:2], spec=spec, optimizer="adamw", lora_rank=16, **settings)


def on_a_trunk(hardware):
    engine = engine_on(hardware, lora_layers=1, **LORA)
    engine.expect([CHATS[:3]])
    assert (engine.trunk is None) == (hardware.kind == "mps" or bool(engine.model.kernels.replayed_tokens))
    return lambda: engine.step(engine.load(CHATS, 2), 2)


def whitening(hardware):
    engine = engine_on(hardware, **LORA)
    return lambda: whitened(engine, CHATS)


def rolling_out(hardware):
    engine = engine_on(hardware, optimizer="adamw", lora_rank=16)
    tokenizer, prompts = (
        SimpleNamespace(token_bytes=lambda token: b"a"),
        [([1] * 40, seed) for seed in range(4)],
    )
    return lambda: roll_out(engine.model, engine.device, tokenizer, prompts, (), 2, 64, 4)


TEXT, CHATS = [Example(np.zeros(513, np.int32))] * 4, conversations((300, 290, 280, 270))
PAIRS = sides(CHATS, [-1.0] * 4, 0.5)
ROLLOUTS = [Rollout(each.tokens, each.trained, 0.5, np.zeros(each.targets)) for each in CHATS]
LORA = {"optimizer": "adamw", "lora_rank": 16}
# By name: what makes the call to guard for a card, and the most operations that it may launch.
PATHS = {
    "pretraining": (training(TEXT, dropout=0.1, negatives=4096), 1050),
    "full tuning": (training(CHATS, optimizer="adamw", weights_dtype="bf16"), 1100),
    "LoRA": (training(CHATS, optimizer="adamw", lora_rank=16, recompute_layers=1), 1100),
    "Polyak steps": (training(CHATS, polyak_cap=3.0, **LORA), 1100),
    "whitening": (whitening, 400),
    "the upper blocks": (on_a_trunk, 1100),
    "updating in backward": (training(TEXT, optimizer="adamw", in_backward=True, clip=0.0), 2300),
    "decoding": (decoding, 250),
    "DPO": (training(PAIRS, objective=DpoLoss(0.1), **LORA), 1100),
    "DPO of every weight": (training(PAIRS, objective=DpoLoss(0.1), optimizer="adamw"), 1100),
    "GRPO": (training(ROLLOUTS, objective=GrpoLoss(0.1), **LORA), 1100),
    "rollouts": (rolling_out, 1100),
}
FROZEN_PATHS = {
    "NF4": (adapting(base_dtype="nf4", lora_token_ids=(5, 39999)), 550),
    "streaming from the host": (adapting(offload="host", recompute_layers=1), 600),
    "streaming NF4 from disk": (adapting(base_dtype="nf4", offload="disk"), 550),
    # Without flash, each example attends in bands of its window, and here a call counts as its parts.
    "a wrapped family": (adapting(gemma, base_dtype="nf4", recompute_layers=1), 1100),
    "decoding a wrapped family": (lambda card: decoding(card, spec=gemma(), dtype="fp32"), 450),
    "decoding streamed NF4": (functools.partial(decoding, dtype="nf4", offload="disk"), 320),
}
# To read only the rows it needs of a streamed embedding, the host takes back the tokens of each pass.
READINGS = {
    "streaming from the host": 1,
    "streaming NF4 from disk": 1,
    "decoding streamed NF4": 3,
    "rollouts": 3,
    "whitening": 22,  # The host solves its small systems, once in a run.
}


@pytest.mark.parametrize(
    ("path", "card"),
    # Frozen weights differ by card only in what it lacks: bf16, writing to views, and fp64.
    [*itertools.product(PATHS, CARDS), *itertools.product(FROZEN_PATHS, ("T4", "M2", "Arc A770"))],
)
def test_the_path_suits_the_card(path, card):
    prepare, ceiling = (PATHS | FROZEN_PATHS)[path]
    call = prepare(CARDS[card])
    with Guard(CARDS[card], READINGS.get(path, 0)) as guard:
        call()
    assert 100 < guard.launches.total() <= ceiling, guard.launches


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda x: x + torch.ones(4), "on the CPU"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.sum().item(), "waits"),
        (lambda x: x.cpu(), "waits"),
        (lambda x: torch.mm(x[:2], x, out=torch.empty_like(x)[2:]), "offset"),
        (lambda x: torch.empty_like(x)[2:].addmm_(x[:2], x), "offset"),
        (lambda x: torch.empty_like(x)[2:].lerp_(x[:2], x[:2]), "offset"),
    ],
)
def test_the_guard_catches_a_planted_fault(fault, named):
    with pytest.raises(AssertionError, match=named), Guard(CARDS["M2"]):
        fault(torch.ones(4, 4, device="meta"))


@functools.cache
def update_launches(fused, muon_precision, optimizer, weights_dtype, lora_rank, polyak_cap=0.0):
    hardware = absent("H100" if fused else "M2", native=("fp32", muon_precision))
    engine = engine_on(
        hardware,
        LARGE,
        optimizer=optimizer,
        weights_dtype=weights_dtype,
        lora_rank=lora_rank,
        weight_decay=0.1,
        polyak_cap=polyak_cap,
    )
    for parameter in engine.parameters.values():
        parameter.grad = torch.empty_like(parameter)
    loss, known = torch.ones((), device="meta"), torch.ones((), dtype=torch.bool, device="meta")
    with Guard(hardware) as guard:
        engine._update(1, 1.0, loss, None, (), known)
    return guard.launches.total()


def test_a_polyak_step_of_a_large_model_is_under_a_thousand_operations():
    assert 10 < update_launches(False, "fp16", "adamw", "bf16", 16, polyak_cap=3.0) < 1000


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lion"])
@pytest.mark.parametrize(("weights_dtype", "lora_rank"), [("fp32", 0), ("bf16", 0), ("bf16", 16)])
def test_the_update_of_a_large_model_is_under_a_thousand_operations(
    card, optimizer, weights_dtype, lora_rank
):
    # The update knows a card by these decisions alone, so cards that share them share the count.
    hardware = CARDS[card]
    sizes = [policy.bucket_elements(each, LARGE.parameters, False) for each in (hardware, CARDS["H100"])]
    assert sizes[0] == sizes[1] and policy.muon_precision(hardware) != "fp32"
    assert (
        10 < update_launches(policy.fused_adamw(hardware), "fp16", optimizer, weights_dtype, lora_rank) < 1000
    )


@pytest.mark.parametrize("card", [name for name in CARDS if name not in ("M2", "Arc A770")])
def test_packed_attention_is_one_call_for_each_layer(card):
    engine = engine_on(CARDS[card], optimizer="adamw", lora_rank=16)
    with Guard(CARDS[card]) as guard, torch.no_grad():
        engine.objective.loss(engine.model, engine.load(conversations((300, 40, 77, 9)), 1).parts[0])
    kernel = "_flash_attention_forward" if CARDS[card].flash else "_efficient_attention_forward"
    assert guard.launches[kernel] == SMALL.layers and not guard.launches["bmm"]


def test_a_wrapped_family_is_packed_on_a_gpu_too():
    engine = engine_on(CARDS["T4"], gemma, **LORA)
    (part,) = engine.load(conversations((100, 40, 77, 9)), 1).parts
    with Guard(CARDS["T4"]) as guard, torch.no_grad():
        engine.objective.loss(engine.model, part)
    assert part.tokens.numel() < 120 and guard.launches["_efficient_attention_forward"] == 2


def test_flash_takes_gemmas_heads_of_256_and_those_of_512_are_ungrouped(monkeypatch):
    """Grouped, they would fall back to the kernel that keeps every score."""
    kernels, grouped = policy.kernels(CARDS["RTX 4060"], "bf16", 1000), []
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda q, *_, enable_gqa, **__: grouped.append(enable_gqa) or q,
    )
    for size in (256, 512):
        q, k = (torch.empty(1, heads, 30, size, dtype=torch.bfloat16, device="meta") for heads in (8, 1))
        with Guard(CARDS["RTX 4060"]) as guard:
            attend_packed(q, k, k, Packing.of([10, 20], kernels, q.device), 0, kernels)
        assert guard.launches["_flash_attention_forward"] == (size == 256)
    assert grouped == [False, False]


def test_a_mac_meets_few_shapes_however_long_it_tunes():
    engine, draw, seen = engine_on(CARDS["M2"], optimizer="adamw", lora_rank=16), random.Random(0), set()
    for step in range(500):
        examples = conversations([draw.randint(10, 513) for _ in range(4)])
        parts = engine.load(examples, step).parts
        assert all(part.lengths is None and part.tokens.numel() <= 4 * 512 for part in parts)
        seen |= {(part.tokens.shape, part.targets.shape) for part in parts}
    assert len({tokens for tokens, _ in seen}) <= 9 * 4 and len({targets for _, targets in seen}) <= 13


def test_a_mac_meets_few_shapes_however_long_it_decodes():
    decoder = decoder_on(CARDS["M2"])
    decoder.logits_after([0] * 100), decoder.logits_after([0] * 101)
    with Guard(CARDS["M2"]) as guard:
        decoder.logits_after([0] * 102)
        first = set(guard.shapes)
        decoder.logits_after([0] * 103), decoder.logits_after([0] * 104)
    assert guard.shapes == first
