"""Which settings go together. The flags are checked and the planner is filtered by this one rule."""

import math

from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import RecipeFlags
from snuglm.core.errors import UserError


def in_backward_conflict(
    *,
    clip: float | None,
    batch_size: int | None,
    micro_batch: int | None,
    nproc: int | None,
    shard: bool | None,
) -> str | None:
    """Why updating in backward cannot work with these settings. None stands for one not chosen yet.

    fp16 is allowed: an overflowing gradient is skipped by itself, and lowers the loss scale.
    """
    if clip:
        return (
            f"--in-backward cannot clip (--clip {clip:g}): a weight is updated before the whole gradient "
            "norm is known. Drop one of the two."
        )
    if nproc and nproc > 1 and shard is False:
        return (
            "--in-backward cannot be used with plain DDP (--no-shard), which averages gradients only after "
            "backward. Use --shard, or drop --in-backward."
        )
    if batch_size and micro_batch and nproc and micro_batch < math.ceil(batch_size / nproc):
        return (
            f"--in-backward cannot accumulate gradients, which --micro-batch {micro_batch} with --batch-size "
            f"{batch_size} needs. Drop --micro-batch, lower --batch-size, or drop --in-backward."
        )
    return None


def check_together(recipe: RecipeFlags, execution: ExecutionFlags, nproc: int | None) -> None:
    conflict = execution.in_backward and in_backward_conflict(
        clip=recipe.clip,
        batch_size=recipe.batch_size,
        micro_batch=execution.micro_batch,
        nproc=nproc,
        shard=execution.shard,
    )
    if conflict:
        raise UserError(conflict)
