"""How much goes into a step."""

import math
from dataclasses import replace

from snuglm.config.recipe import Recipe
from snuglm.plan import sizing
from snuglm.plan.fitting import Fitter
from snuglm.runtime import policy

LONGEST_AUTOMATIC_STEP = 5.0
# Of a step, the most that may go to the update and to other costs that do not grow with the batch.
LARGEST_FIXED_SHARE = 0.3
FEWEST_STEPS = 200
# Given so many steps, a batch of up to so many tokens learns as much from each. A CPU aims at this share.
AMPLE_STEPS, HARMLESS_TOKENS, SMALL_FIXED_SHARE = 1000, 4096, 0.1


def costs(fitter: Fitter, recipe: Recipe) -> tuple[float, float]:
    """Seconds for a step's passes and for its update, memory aside."""
    rows = max(1, policy.pass_tokens(fitter.spec, fitter.machine.hardware) // recipe.context)
    arguments = (fitter.spec, recipe, replace(fitter.plain(rows), compile=fitter.worth_compiling))
    return fitter.speed.passes_seconds(*arguments), fitter.speed.update_seconds(*arguments)


def sequences_per_step(fitter: Fitter, draft: Recipe, seconds: float, data_tokens: int | None) -> int:
    """`seconds` is the time for training, which counts only if the recipe has no number of steps."""
    nproc = fitter.machine.nproc
    large = replace(draft, batch_size=256 * nproc)
    passes, update = costs(fitter, large)
    per_token = passes / large.batch_tokens
    smallest_step = sum(costs(fitter, replace(draft, batch_size=nproc)))
    fixed = max(update, smallest_step - per_token * nproc * draft.context)
    efficient = fixed * (1 / LARGEST_FIXED_SHARE - 1) / per_token
    if draft.steps:
        tokens = max(efficient, sizing.batch_tokens(sizing.tokens_wanted(fitter.spec)))
        tokens = min(tokens, LONGEST_AUTOMATIC_STEP / per_token)
    else:
        total = seconds / per_token
        tokens = max(sizing.batch_tokens(total), min(efficient, total / FEWEST_STEPS))
        if fitter.machine.hardware.is_cpu:
            cheap = fixed * (1 / SMALL_FIXED_SHARE - 1) / per_token
            one_row = nproc * draft.context  # The rounding below must not go beyond what is harmless.
            harmless = one_row * 2 ** math.floor(math.log2(HARMLESS_TOKENS / one_row))
            tokens = max(tokens, min(cheap, harmless, total / AMPLE_STEPS))
    rows = max(1.0, min(tokens, (data_tokens or math.inf) / 8) / draft.context / nproc)
    return nproc * max(fitter.flags.micro_batch or 1, 2 ** round(math.log2(rows)))


def conversations_per_step(examples: int) -> int:
    return min(examples, 32, 2 ** round(math.log2(4 + examples**0.5 / 6)))


def tuning_steps(examples: int, batch_size: int, epochs: float | None) -> int:
    per_epoch = examples / batch_size
    if epochs:
        return math.ceil(epochs * per_epoch)
    usual = 3 if examples < 1000 else 2 if examples < 20_000 else 1
    # A handful of conversations needs more passes, or the model never learns to end its turn.
    return math.ceil(max(usual * per_epoch, min(100, 30 * per_epoch)))
