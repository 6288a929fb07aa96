"""Choosing the next token from its logits."""

import math

import torch
from torch import Tensor

from snuglm.config.sampling import Sampling
from snuglm.core.errors import SnugError


class Sampler:
    """Draws on the host, so that a seed means the same on every device."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if sampling.seed is None else sampling.seed)

    def __call__(self, logits: Tensor) -> int:
        temperature, top_k, top_p = self.sampling.temperature, self.sampling.top_k, self.sampling.top_p
        count = 1 if temperature == 0 else min(top_k or len(logits), len(logits))
        scores, tokens = (part.cpu() for part in logits.topk(count))
        if not math.isfinite(scores[0]):
            raise SnugError("The model's output is not finite. Try --dtype fp32, or check its weights.")
        if count == 1:
            return int(tokens[0])
        shares = torch.softmax((scores.double() - scores[0]) / temperature, dim=0)
        # The token that crosses the threshold is kept, so there is always one.
        shares[shares.cumsum(0) - shares >= top_p] = 0
        return int(tokens[torch.multinomial(shares, 1, generator=self.generator)])
