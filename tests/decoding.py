"""Decoding without sampling, for tests that look at logits or have no values at all."""

import torch

from snuglm.config.sampling import Sampling
from snuglm.core.events import silent
from snuglm.infer.generator import Generator
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler


class Reader:
    def __init__(self, loaded, context, sequences=1):
        self.decoder = Generator.of(loaded, context, silent, sequences).decoder

    @torch.inference_mode()
    def logits_after(self, *sequences):
        """Of the last sequence to be read to its end."""
        waiting = [Request(list(ids), Sampler(Sampling(1)), (), None) for ids in sequences]
        while waiting:
            planned = self.decoder.plan(waiting)
            logits = self.decoder.logits([piece for _, piece in planned])
            read = [request for request, piece in planned if piece.outputs]
            waiting = [request for request in waiting if request not in read]
        return logits[-1]
