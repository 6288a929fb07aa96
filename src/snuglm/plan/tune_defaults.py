"""What `tune` chooses from the data and the model. docs/tune.md and docs/feedback.md have the experiments."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.data.batches import Example, common_to_all
from snuglm.data.chat.labels import are_labels

# A task is learned in about so many steps, however few its rows. Short rows teach less, and get more.
FEWEST_STEPS, MOST_STEPS, TOKENS_TO_LEARN = 200, 400, 80_000
MOST_EPOCHS = 10
USUAL_PASSES = 2  # Of a run that ends early.
# The recent steps are one of so many windows of a pass, and have at least so many rows.
WINDOWS, FEWEST_RECENT_ROWS = 10, 24
# With fewer such rows, a step is mostly the cost of reading the weights and starting the operators.
SHORT_ROW, BATCH_OF_SHORT_ROWS = 100, 8
PASSAGE_TOKENS = 512
PROMPTS_PER_STEP = 4
# For an adapter under AdamW, on conversations.
QUICK_ADAPTER = {"beta1": 0.3, "lora_spread": 3.0}
QUICK_WARMUP = 3
# Each of these turns Polyak steps off.
FLAGS_FOR_ADAMW = frozenset({"lr", "optimizer", "weight_decay", "lora_alpha", "lora_targets"})
# Means, in tokens. A row's own come after the beginning that all share, and several rows must fit one pass.
LONGEST_EXACT_REPLY, LONGEST_EXACT_ROW = 48, 128
AGREEING = 0.9
# For an example. Steps still widen the margin on known rows, so passing over more of them costs fresh rows.
KNOWN_NATS = 0.002
# Polyak steps end after a pass or two, in which a label with a handful of rows is not learned.
RARE_TURNS = 3
# More rows than this may repay every block, and gentler steps.
MOST_ROWS_OF_A_SMALL_TASK, FEWEST_BLOCKS = 2000, 16
LLAMAS_NORMS = {"input_layernorm.weight", "post_attention_layernorm.weight"}


class Defaults(NamedTuple):
    batch_size: int
    epochs: float
    lr: float  # Of an adapter.


def for_conversations(
    examples: int, mean_length: float, given_batch: int | None, spec: ModelSpec
) -> Defaults:
    is_short = examples >= 100 and mean_length < SHORT_ROW
    batch = given_batch or max(_batch_size(examples), BATCH_OF_SHORT_ROWS * is_short)
    steps = min(MOST_STEPS, max(FEWEST_STEPS, TOKENS_TO_LEARN / (batch * mean_length)))
    epochs = min(MOST_EPOCHS, max(1.0, round(steps * batch / examples, 1), 2.0 * (examples < 5000)))
    return Defaults(batch, epochs, _rate(8e-4, spec))


def is_small_task(examples: int, spec: ModelSpec) -> bool:
    """The rules for labels and for exact replies were found only on such."""
    return _is_like_llama(spec) and spec.layers >= FEWEST_BLOCKS and examples <= MOST_ROWS_OF_A_SMALL_TASK


def _is_like_llama(spec: ModelSpec) -> bool:
    """Attention and one MLP, each behind a norm without a bias. Pythia gets fewer rows right by the rules."""
    if not (foreign := spec.foreign):
        return True
    first = f"{foreign.blocks}.0."
    names = (name.removeprefix(first) for name in spec.shapes() if name.startswith(first))
    norms = {name for name in names if name.count(".") == 1}
    return foreign.packs and norms == LLAMAS_NORMS and not spec.count("router", "experts")


def layers_for(examples: Sequence[Example], spec: ModelSpec) -> int | None:
    """How many of the last blocks get adapters, if not all.

    The lower half already tells what a prompt is about, and that is what a label needs.
    """
    return spec.layers // 2 if is_small_task(len(examples), spec) and are_labels(examples) else None


def are_short(examples: Sequence[Example]) -> bool:
    common = common_to_all(examples)
    return (
        statistics.fmean(each.targets for each in examples) <= LONGEST_EXACT_REPLY
        and statistics.fmean(len(each.tokens) for each in examples) - common <= LONGEST_EXACT_ROW
    )


def for_exact_replies(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """Open replies end worse with this.

    A step's length is shared. At one rate the lower blocks would take most of it, and disturb the upper ones.
    A row that is wrong or unclear keeps the steps long, and each would undo others, so the peak is short.
    """
    by_depth = (recipe.lora_layers or spec.layers) > spec.layers // 2
    recipe = replace(recipe, beta1=0.5, polyak_cap=2.5, whitened=True, known_nats=KNOWN_NATS)
    return replace(recipe, rates_by_depth=by_depth, peak_steps=21)


def turns(example: Example) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each reply, the tokens before it and its own."""
    assert example.trained is not None
    spans = np.flatnonzero(np.diff(example.trained, prepend=False, append=False)).reshape(-1, 2)
    return [(example.tokens[:start], example.tokens[start:end]) for start, end in spans]


def agree(examples: Sequence[Example]) -> bool:
    """Whether a model could get nearly all replies right. It cannot where one prompt has many."""
    replies = defaultdict[bytes, Counter[bytes]](Counter)
    for prompt, reply in (turn for each in examples for turn in turns(each)):
        replies[prompt.tobytes()][reply.tobytes()] += 1
    counts = replies.values()
    return sum(max(each.values()) for each in counts) >= AGREEING * sum(each.total() for each in counts)


def rate_for_layers(lr: float, layers: int | None, spec: ModelSpec) -> float:
    """Fewer adapters must each move further."""
    return float(f"{lr * min(2, max(1, spec.layers / layers)):.2g}") if layers else lr


def steps_of_evidence(examples: int, batch_size: int, by_heart: bool = False) -> int:
    """For ending early. Among more rows there are rarer kinds, which must have their turn."""
    if by_heart:
        return 2 * math.ceil(examples / batch_size)
    return min(100, math.ceil(max(FEWEST_RECENT_ROWS, examples / WINDOWS) / batch_size))


def steps_of_a_pass(examples: int, batch_size: int) -> int:
    """For ending early. 0 where its windows add up to no more."""
    steps = math.ceil(max(WINDOWS * FEWEST_RECENT_ROWS, examples) / batch_size)
    return steps if steps < WINDOWS * steps_of_evidence(examples, batch_size) else 0


def for_text(examples: int, given_batch: int | None, spec: ModelSpec) -> Defaults:
    """Every token is a target, and a text is soon known by heart."""
    return Defaults(given_batch or _batch_size(examples), 2 if examples < 2000 else 1, _rate(2.5e-4, spec))


def for_pairs(pairs: int, given_batch: int | None, spec: ModelSpec) -> Defaults:
    batch = given_batch or _batch_size(pairs)
    return Defaults(batch, min(4.0, max(1.0, round(100 * batch / pairs, 1))), _rate(1e-4, spec))


def for_rewards(replies: int, given_batch: int | None, group_size: int, spec: ModelSpec) -> Defaults:
    """`replies` is what one pass over the prompts draws."""
    batch = given_batch or PROMPTS_PER_STEP * group_size
    steps = min(500, max(100, replies / batch))
    return Defaults(batch, steps * batch / replies, _rate(7e-4, spec))


def reply_tokens(spec: ModelSpec) -> int:
    """A small model gains nothing from room to reason, and would fill it."""
    return 64 if spec.parameters < 1e9 else 256


def _batch_size(examples: int) -> int:
    return min(examples, 32, 2 ** round(math.log2(max(4, examples**0.5 / 6))))


def _rate(at_width_576: float, spec: ModelSpec) -> float:
    return float(f"{at_width_576 * math.sqrt(576 / spec.width):.2g}")
