"""First matrices for new adapters that respond to what differs between tokens.

A few directions hold most of a block's inputs, whatever the token. A random matrix passes on mostly those,
which limit the rate and hide what tells one row from another. So they are damped, and the rest raised.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.adapter import WHITENING_EXAMPLES, WHITENING_TOKENS
from snuglm.data.batches import Example
from snuglm.engine import parallel
from snuglm.engine.microbatch import PassLimits, computed_tokens, split_batch
from snuglm.model.causal_lm import CausalLM
from snuglm.model.products import without_autocast
from snuglm.model.projection import Weights, watching
from snuglm.optim.base import local
from snuglm.runtime.group import Group

# A direction with this share of the inputs' variance is halved, and then all are raised by `GAIN`.
DAMPED_SHARE, GAIN = 0.006, 5.0


@torch.no_grad()
def whiten(
    model: CausalLM, trained: Mapping[str, Tensor], examples: Sequence[Example], group: Group, sharded: bool
) -> None:
    """By one pass over the first examples. It is the same pass in every process, whatever the micro-batch."""
    shortest, *others = sorted(examples[:WHITENING_EXAMPLES], key=lambda each: len(each.tokens))
    limits = PassLimits(WHITENING_EXAMPLES, max(len(each.tokens) for each in examples), shared_cost=0.0)
    chosen = [shortest]
    for each in others:
        if computed_tokens([*chosen, each], limits) <= len(shortest.tokens) + WHITENING_TOKENS:
            chosen.append(each)
    (part,) = split_batch(chosen, limits, Group(), next(iter(trained.values())).device)
    adapted = (name.removesuffix(".lora_a") for name in trained if name.endswith(".lora_a"))
    waiting = {name: model.get_submodule(name) for name in adapted}

    def see(inputs: Tensor, weights: Sequence[Weights]) -> None:
        firsts = {id(each.lora_a) for each in weights if each.lora_a is not None}
        if names := [name for name, module in waiting.items() if id(module.lora_a) in firsts]:
            with without_autocast(inputs.device):
                _damp([local(trained[f"{name}.lora_a"]) for name in names], inputs[-WHITENING_TOKENS:])
        for name in names:  # Some families use a block more than once.
            del waiting[name]

    with model.without_adapter(), watching(see):
        model(lambda model, part: part.hidden(model), replace(part, where=None))
    if sharded:
        model.reshard()  # type: ignore[operator]
    elif group.size > 1:  # Unlike devices may have rounded differently.
        for name in filter(lambda name: name.endswith(".lora_a"), trained):
            parallel.fill(own := local(trained[name]), own.shape, own.cpu, group, False)


def _damp(matrices: list[Tensor], inputs: Tensor) -> None:
    """Multiplies each by GAIN (1 + C / DAMPED_SHARE)^-1, where C is the unit inputs' second moment."""
    x = F.normalize(inputs.float().nan_to_num(0.0, 0.0, 0.0), dim=1)
    # By Woodbury's identity the system has a row for each token, however wide the model.
    gram = (x @ x.T).cpu()
    gram.diagonal().add_(DAMPED_SHARE * len(x))
    factor = torch.linalg.cholesky(gram)
    for matrix in matrices:
        shares = torch.cholesky_solve((x @ matrix.T).cpu(), factor).to(x.device)
        matrix.addmm_(shares.T, x, beta=GAIN, alpha=-GAIN)
