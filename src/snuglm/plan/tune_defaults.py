"""What `tune` chooses from the data and the model. docs/tune.md has the experiments behind each number."""

import math

from snuglm.config.spec import ModelSpec

# A task is learned in about so many steps, however few its rows. Short rows teach less, and get more.
FEWEST_STEPS, MOST_STEPS, TOKENS_TO_LEARN = 200, 400, 80_000
MOST_EPOCHS = 10
PASSAGE_TOKENS = 512


def batch_size(examples: int) -> int:
    return min(examples, 32, 2 ** round(math.log2(max(4, examples**0.5 / 6))))


def epochs(examples: int, batch_size: int, mean_length: float, is_text: bool) -> float:
    if is_text:  # Every token is a target, and a text is soon known by heart.
        return 2 if examples < 2000 else 1
    steps = min(MOST_STEPS, max(FEWEST_STEPS, TOKENS_TO_LEARN / (batch_size * mean_length)))
    return min(MOST_EPOCHS, max(1.0, round(steps * batch_size / examples, 1), 2.0 * (examples < 5000)))


def adapter_lr(spec: ModelSpec, is_text: bool) -> float:
    return float(f"{5e-4 * math.sqrt(576 / spec.width) / (2 if is_text else 1):.2g}")
