"""When pretraining starts from priors, samples its softmax, and draws its errors."""

from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.optim.schedule import SAMPLED_SHARE

# A run of fewer steps than this is a trial of the plain model, and gets neither.
FEWEST_STEPS = 1000
# Wider models are trained for long enough to find for themselves what the priors hold.
WIDEST_WITH_PRIORS = 512
# From this width and these tokens on, a run without them has caught up.
CATCHING_UP_WIDTH, CATCHING_UP_TOKENS = 320, 34e6
# Qwen3's own. It leaves half of the rotary pairs all but still, which the copying circuit needs.
PRIORS_ROPE_THETA = 1e6
LEAST_SAVING = 0.15


def _is_trial(recipe: Recipe) -> bool:
    return recipe.steps is not None and recipe.steps < FEWEST_STEPS


def priors(spec: ModelSpec, recipe: Recipe, tokens: float, asked: bool | None, continued: bool) -> bool:
    needs = {
        "a new model, without --init": not continued,
        "--optimizer muon": recipe.optimizer == "muon",
        "a separate head (--no-tie)": not spec.tie,
        "at least 2 layers": spec.layers >= 2,
        "a width of at least 32": spec.width >= 32,
        "heads of at least 16 (--head-dim)": spec.head_dim >= 16,
    }
    missing = [need for need, met in needs.items() if not met]
    if asked and missing:
        raise UserError(f"--priors needs {' and '.join(missing)}. Change that, or drop --priors.")
    if asked is not None:
        return asked
    catches_up = spec.width >= CATCHING_UP_WIDTH and tokens >= CATCHING_UP_TOKENS
    return not (missing or _is_trial(recipe) or catches_up) and spec.width <= WIDEST_WITH_PRIORS


def negatives(spec: ModelSpec, recipe: Recipe) -> int:
    """An eighth of the vocabulary, where that leaves out most of it and the head is much of the work."""
    count = spec.vocab_size // 8
    left_out = spec.vocab_size - _listed(recipe.batch_tokens, count)
    pays = left_out >= spec.vocab_size / 2 and left_out * spec.width >= LEAST_SAVING * spec.matmul_parameters
    return count if pays and not _is_trial(recipe) else 0


def draws_errors(spec: ModelSpec, recipe: Recipe) -> bool:
    """Where it spares a tenth of the products."""
    spared = 2 / 3 * scored_tokens(spec, recipe) * spec.width
    return spared >= spec.matmul_parameters / 10 and not _is_trial(recipe)


def scored_tokens(spec: ModelSpec, recipe: Recipe) -> float:
    """How much of the vocabulary a step scores, on average over the run."""
    listed = _listed(recipe.batch_tokens, recipe.negatives) if recipe.negatives else spec.vocab_size
    return spec.vocab_size - SAMPLED_SHARE * max(0, spec.vocab_size - listed)


def _listed(batch_tokens: int, negatives: int) -> float:
    """The distinct tokens of a batch grow by Heaps' law."""
    return 1.7 * batch_tokens**0.8 + negatives
