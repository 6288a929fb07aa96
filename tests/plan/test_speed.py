import dataclasses
import math

import pytest

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.plan import measuring
from snuglm.plan.speed import SpeedModel
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.runtime.rates import nominal_rates

SPEC, RECIPE = Shape(preset="385m").resolve(32768), Recipe(64, 1024, steps=100)
EXECUTION = Execution(16, "cuda", "bf16", "bf16")


@pytest.mark.parametrize("overlap", [max, math.hypot])
@pytest.mark.parametrize("card", ["RTX 4090", "H100"])
def test_a_gpus_prediction_follows_the_card_and_not_the_host(monkeypatch, card, overlap):
    hardware = named(card)

    def predicted(launch_seconds, slowness):
        def timed(spec, recipe, execution, *_):
            work = slowness * SpeedModel(hardware).work_seconds(spec, recipe, execution)
            return overlap(work, 200 * spec.layers * launch_seconds), 300 * launch_seconds

        monkeypatch.setattr(measuring, "_timed_steps", timed)
        return measuring.measure(SPEC, RECIPE, EXECUTION, hardware, 1.0).step_seconds(SPEC, RECIPE, EXECUTION)

    usual = predicted(12e-6, 1.0)
    assert [predicted(each, 1.0) for each in (4e-6, 40e-6)] == pytest.approx([usual] * 2, rel=0.05)
    assert predicted(12e-6, 2.0) == pytest.approx(2 * usual, rel=0.1)


def test_a_stand_in_that_stays_all_launches_says_nothing(monkeypatch):
    monkeypatch.setattr(measuring, "_timed_steps", lambda *_: (0.05, 0.01))
    hardware = dataclasses.replace(named("H100"), memory=2**32)
    assert measuring.measure(SPEC, RECIPE, EXECUTION, hardware, 1.0) == SpeedModel(hardware)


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
