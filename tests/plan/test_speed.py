import dataclasses
import math

import pytest

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.config.spec import Foreign
from snuglm.plan import measuring
from snuglm.plan.memory import Load, predict
from snuglm.plan.speed import CACHED_READ_RATE, SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.rates import nominal_rates

SPEC, RECIPE = Shape(preset="385m").resolve(32768), Recipe(64, 1024, steps=100)
EXECUTION = Execution(16, "cuda", "bf16", "bf16")


@pytest.mark.parametrize("overlap", [max, math.hypot])
@pytest.mark.parametrize("card", ["RTX 4090", "H100"])
@pytest.mark.parametrize(("of_host", "of_card"), [(0.3, 1.0), (3.0, 1.0), (1.0, 2.0)])
def test_a_slow_host_is_told_from_a_slow_card(monkeypatch, card, overlap, of_host, of_card):
    def timed(spec, recipe, execution, hardware, *_):
        counted, step = SpeedModel(hardware), (spec, recipe, execution)
        return overlap(of_card * counted.work_seconds(*step), of_host * counted.launch_seconds(*step)), 0.0

    monkeypatch.setattr(measuring, "_timed_steps", timed)
    found = measuring.measure(SPEC, RECIPE, EXECUTION, named(card), 1.0)
    assert (found.launches, found.passes) == pytest.approx((of_host, of_card), rel=0.12)


# Milliseconds of a step on an H100, without graphs and with them. It took 1.13 and 1.27 times the count.
@pytest.mark.parametrize(
    ("preset", "rows", "micro_batch", "measured"),
    [("135m", 4, 4, (111, 45)), ("135m", 32, 32, (206, 206)), ("385m", 8, 2, (486, 194))],
)
def test_the_count_agrees_with_an_h100(preset, rows, micro_batch, measured):
    spec, execution = Shape(preset=preset).resolve(32768), Execution(micro_batch, "cuda", "bf16", "bf16")
    for graphs, milliseconds in zip((False, True), measured, strict=True):
        model = SpeedModel(dataclasses.replace(named("H100"), graphs=graphs), 1.13, 1.13, launches=1.27)
        seconds = model.step_seconds(spec, Recipe(rows, 1024, steps=100), execution)
        assert 1000 * seconds == pytest.approx(milliseconds, rel=0.25)


def test_the_timing_takes_no_more_memory_than_the_run(monkeypatch):
    peaks, card, small = [], named("H100"), Recipe(2, 1024, steps=100)

    def timed(*step):
        peaks.append(predict(*step[:4]).peak)
        return 0.05, 0.01

    monkeypatch.setattr(measuring, "_timed_steps", timed)
    measuring.measure(SPEC, small, EXECUTION, card, 1.0)
    assert len(peaks) > 3 and max(peaks) <= predict(SPEC, small, EXECUTION, card).peak


def test_on_uneven_rows_the_timing_stays_under_a_usual_batch_with_the_longest(monkeypatch):
    peaks, card = [], named("H100")
    step = (
        SPEC,
        Recipe(8, 2000, steps=100, optimizer="adamw", lora_rank=16),
        Execution(8, "cuda", "bf16", "bf16"),
    )
    monkeypatch.setattr(
        measuring, "_timed_steps", lambda *step: peaks.append(predict(*step[:4]).peak) or (1, 1)
    )
    measuring.measure(*step, card, 1.0, usual_share=0.03)
    assert len(peaks) > 2 and max(peaks) <= predict(*step, card, load=Load(2420, 1, 1), usual_share=0.03).peak


def test_a_stand_in_that_stays_all_launches_says_nothing_of_the_card(monkeypatch):
    monkeypatch.setattr(measuring, "_timed_steps", lambda *_: (0.05, 0.01))
    hardware = dataclasses.replace(named("H100"), memory=2**32)
    found = measuring.measure(SPEC, RECIPE, EXECUTION, hardware, 1.0)
    assert found.passes == found.update == 1 < found.launches


@pytest.mark.parametrize(("of_products", "of_rest"), [(0.5, 3.0), (2.0, 0.7)])
def test_a_wide_model_is_predicted_on_a_cpu_whose_products_and_memory_err_differently(
    monkeypatch, of_products, of_rest
):
    hardware = dataclasses.replace(detect("cpu"), native=("fp32",))
    truth = SpeedModel(hardware, of_rest, of_rest, products=of_products)

    def timed(spec, recipe, execution, hardware, seconds, between):
        between()
        return truth.passes_seconds(spec, recipe, execution), truth.update_seconds(spec, recipe, execution)

    def rates(device, dtype, side, seconds):
        return [nominal_rates(hardware).products("fp32", side, side) / of_products]

    monkeypatch.setattr(measuring, "_timed_steps", timed)
    monkeypatch.setattr(measuring, "matmul_rates", rates)
    step = Shape(preset="1.5b").resolve(32768), Recipe(4, 256, steps=100), Execution(4)
    found = measuring.measure(*step, hardware, 1.0)
    assert found.step_seconds(*step) == pytest.approx(truth.step_seconds(*step), rel=0.1)


@pytest.mark.parametrize(
    "how", [{}, {"micro_batch": 1}, {"recompute_layers": 8}, {"memory_limit": 3 * 2**30}], ids=str
)
def test_a_cpu_is_timed_as_the_run_will_use_its_cores_and_page_faults_are_counted_apart(monkeypatch, how):
    """Passes side by side are slower on this one than counted."""
    hardware = Hardware("cpu", "CPU", 1, 2**35, 2**35, threads=2)

    def truth(spec, recipe, execution, hardware):
        ratio = 5.0 if policy.lanes(spec, recipe, execution, hardware) > 1 else 2.0
        model = SpeedModel(hardware, ratio, 1.0, products=0.5)
        return model.passes_seconds(spec, recipe, execution), model.update_seconds(spec, recipe, execution)

    def timed(spec, recipe, execution, hardware, seconds, between):
        between()
        return truth(spec, recipe, execution, hardware)

    rate = 2 * nominal_rates(hardware).products("fp32", measuring.TIMED_SIDE, measuring.TIMED_SIDE)
    monkeypatch.setattr(measuring, "_timed_steps", timed)
    monkeypatch.setattr(measuring, "matmul_rates", lambda *_: [rate])
    execution = dataclasses.replace(Execution(4), **how)
    step = Shape(preset="135m").resolve(4096), Recipe(4, 256, steps=100, optimizer="adamw"), execution
    found = measuring.measure(*step, hardware, 1.0)
    assert found.step_seconds(*step) == pytest.approx(sum(truth(*step, hardware)), rel=0.01)
    is_lean = not policy.keeps_freed_memory(*step, hardware)
    assert (found.fault_seconds(*step) > 0) == is_lean == bool(how.keys() - {"micro_batch"})


def test_large_tables_that_are_trained_are_faulted_in_by_every_pass():
    speed = SpeedModel(Hardware("cpu", "CPU", 1, 2**36, 2**36, threads=2))

    def seconds(vocabulary, micro_batch, **recipe):
        spec = Shape(layers=2, width=512).resolve(vocabulary)
        return speed.fault_seconds(spec, Recipe(4, 64, **recipe), Execution(micro_batch))

    assert seconds(4096, 1) == seconds(65536, 1, lora_rank=8) == 0
    assert seconds(65536, 1) == pytest.approx(4 * seconds(65536, 4)) != 0


def test_with_the_own_products_a_large_head_costs_by_the_chunks_of_the_loss():
    speed = SpeedModel(Hardware("cpu", "CPU", 1, 2**36, 2**36, threads=2, fused=True, slow_blas=True))

    def seconds(vocabulary, rows, **recipe):
        spec = Shape(layers=2, width=512).resolve(vocabulary)
        return speed.fault_seconds(spec, Recipe(rows, 256, **recipe), Execution(rows))

    assert seconds(4096, 4) == seconds(65536, 4, lora_rank=8) == 0
    assert 4 * seconds(65536, 1) > seconds(65536, 4) > 2 * seconds(65536, 1)
    assert seconds(65536, 4, draws_errors=True) < seconds(65536, 4) / 2


def test_a_streamed_embedding_is_not_read_whole_and_the_head_only_once():
    recipe, streamed = Recipe(1, 256, lora_rank=8, base_dtype="bf16"), Execution(1, offload="disk")
    small, large = (
        SpeedModel(named("T4")).streaming_seconds(Shape(preset="30m").resolve(size), recipe, streamed)[0]
        for size in (1024, 2048)
    )
    assert (large - small) * CACHED_READ_RATE == pytest.approx(1024 * 512 * 2)


@pytest.mark.parametrize("offload", ["host", "disk"])
@pytest.mark.parametrize("locks_pages", [False, True])
def test_only_locked_host_memory_streams_at_the_rate_of_the_bus(offload, locks_pages):
    card = dataclasses.replace(named("T4"), locks_pages=locks_pages)
    recipe, execution = Recipe(1, 256, lora_rank=8, base_dtype="bf16"), Execution(1, offload=offload)
    slow, fast = (
        SpeedModel(card, upload_rate=rate).streaming_seconds(
            Shape(preset="30m").resolve(1024), recipe, execution
        )[0]
        for rate in (6e9, 24e9)
    )
    assert slow / fast == pytest.approx(4 if locks_pages and offload == "host" else 1)


@pytest.mark.parametrize("ratio", [1, 5])
def test_a_cpu_decodes_4_bits_at_its_own_rate_however_slow_the_rest_of_a_step_is(ratio):
    spec, cpu = Shape(preset="135m").resolve(1024), Hardware("cpu", "CPU", 1, 2**35, 2**35, threads=2)
    speed = SpeedModel(cpu, passes=ratio, products=1.0, decoding=1e-9)
    narrow, decoded = (
        speed.step_seconds(spec, Recipe(1, 64, lora_rank=8, base_dtype=dtype), Execution(1))
        for dtype in ("bf16", "nf4")
    )
    assert decoded - narrow == pytest.approx(2 * spec.layers * spec.block_parameters * 1e-9)


def wrapped(own, **counts):
    tensors = tuple((name, shape, own.roles()[name]) for name, shape in own.shapes().items())
    counts = {"multiplied": own.layers * own.block_parameters} | counts
    return dataclasses.replace(own, foreign=Foreign("any", "{}", "model.layers", tensors, **counts))


def test_the_attention_that_a_wrapped_block_was_timed_with_is_not_counted_again(monkeypatch):
    own, step = Shape(preset="30m").resolve(1024), (Recipe(1, 512, lora_rank=8), Execution(1))
    spec, model = wrapped(own), SpeedModel(detect("cpu"), 1e-9, products=1.0)
    block = 512 * (model.attention_seconds(spec, *step) + 1e-5)
    monkeypatch.setattr("snuglm.weights.foreign_probe.block_seconds", lambda *_: block)
    assert measuring._own_work(spec, *step, model, 1.0) == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("share", [0.25, 4])
def test_a_wrapped_blocks_timing_corrects_the_count_either_way(monkeypatch, share):
    own, step = Shape(preset="30m").resolve(1024), (Recipe(4, 256, lora_rank=8), Execution(1))
    spec, model = wrapped(own), SpeedModel(detect("cpu"), products=0.0)
    monkeypatch.setattr("snuglm.weights.foreign_probe.block_seconds", lambda *_: 0.0)
    counted = -measuring._own_work(spec, *step, model, 1.0)
    monkeypatch.setattr("snuglm.weights.foreign_probe.block_seconds", lambda *_: 256 * share * counted)
    timed = dataclasses.replace(model, own_work=measuring._own_work(spec, *step, model, 1.0))
    assert counted > 0
    assert (timed.passes_seconds(spec, *step) < model.passes_seconds(spec, *step)) == (share < 1)
    assert dataclasses.replace(timed, own_work=-1.0, products=1.0).passes_seconds(spec, *step) > 0


def test_a_wrapped_blocks_own_work_does_not_depend_on_the_machines_memory(monkeypatch):
    own, step = Shape(preset="135m").resolve(1024), (Recipe(1, 1024, lora_rank=8), Execution(1))
    monkeypatch.setattr("snuglm.weights.foreign_probe.block_seconds", lambda *_: 1.0)
    machines = (dataclasses.replace(detect("cpu"), total_memory=gib * 2**30) for gib in range(1, 32))
    spec = wrapped(own, multiplied=1, saved_per_token=10**4)
    assert len({measuring._own_work(spec, *step, SpeedModel(each), 1.0) for each in machines}) == 1


@pytest.mark.parametrize(("base_dtype", "gains"), [("bf16", False), ("nf4", True)])
def test_fused_kernels_speed_a_rollouts_weights_only_if_they_are_quantized(base_dtype, gains):
    recipe = Recipe(8, 128, steps=10, lora_rank=8, base_dtype=base_dtype, group_size=8, max_tokens=32)
    plain, fused = (
        SpeedModel(dataclasses.replace(named("T4"), fused=each)).rollout_seconds(
            SPEC, recipe, Execution(8, "cuda")
        )
        for each in (False, True)
    )
    assert fused < plain if gains else fused == plain


def test_the_own_products_spare_a_wrapped_family_narrowed_weights_but_not_widened_ones():
    spec = wrapped(Shape(layers=8, width=512).resolve(4096), saved_per_token=2**16)
    plain = Hardware("cpu", "CPU", 1, 2**36, 2**36, threads=2, native=("fp32", "bf16"), fused=True)

    def spared(precision, weights_dtype):
        step = spec, Recipe(1, 512, weights_dtype=weights_dtype), Execution(1, "cpu", precision)
        own = dataclasses.replace(plain, slow_blas=True)
        return predict(*step, plain).activations - predict(*step, own).activations

    assert spared("bf16", "fp32") == 2 * spec.layers * spec.block_parameters
    assert spared("fp32", "bf16") == 0
