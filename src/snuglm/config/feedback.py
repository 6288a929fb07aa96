"""The settings of the methods that learn from feedback on replies, and not from ideal ones."""

from dataclasses import dataclass

from snuglm.config.settings import setting
from snuglm.core.errors import UserError

GROUP_SIZE = 8


@dataclass(frozen=True)
class Feedback:
    """Preferences (dpo) and rewards (grpo)."""

    beta: float | None = setting(
        None,
        "How closely to keep to the model as it was. Default: 0.1 for dpo, and 0 for grpo.",
        minimum=0,
        maximum=100,
    )
    likelihood_weight: float | None = setting(
        None, "For dpo: add the chosen reply's own loss, so many times. Default: 0.2.", minimum=0, maximum=100
    )
    reward: tuple[str, ...] = setting(
        (),
        "Learn to raise this: a metric, or FILE.py:NAME for a function of (reply, row). Several add up.",
        metavar="METRIC...",
    )
    reward_weights: tuple[float, ...] = setting(
        (), "One for each reward. Default: 1 each.", metavar="W...", minimum=-1e6, maximum=1e6
    )
    group_size: int | None = setting(
        None, f"Replies to each prompt, which are compared. Default: {GROUP_SIZE}.", minimum=2, maximum=1024
    )
    temperature: float | None = setting(
        None,
        "For grpo: how freely replies are drawn. Default: 1, or 0.7 where the reward compares with "
        "an answer.",
        metavar="T",
        minimum=0.05,
        maximum=5,
    )
    mask_truncated: bool | None = setting(None, "Do not learn from replies that --max-tokens cut short.")
    reward_changed: bool = setting(False, "Go on although the file of a reward has changed.")

    def __post_init__(self) -> None:
        if len(set(self.reward)) < len(self.reward):
            raise UserError("A --reward is given twice. To make it count more, use --reward-weights.")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise UserError(
                f"--reward-weights has {len(self.reward_weights)} numbers, and --reward names "
                f"{len(self.reward)}. Give one weight for each reward."
            )
