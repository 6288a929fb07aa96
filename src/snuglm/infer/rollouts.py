"""Replies drawn from a model that is being trained, in the same process and from the same weights."""

from collections.abc import Collection, Sequence

import torch

from snuglm.config.sampling import Sampling
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.generator import Generator
from snuglm.infer.request import Request
from snuglm.infer.room import Room
from snuglm.infer.sampler import Unfiltered
from snuglm.model.causal_lm import CausalLM
from snuglm.model.shapes import size_above


def roll_out(
    network: CausalLM,
    device: torch.device,
    tokenizer: Tokenizer,
    prompts: Sequence[tuple[list[int], int]],
    stop_ids: Collection[int],
    max_tokens: int,
    context: int,
    at_once: int,
    temperature: float = 1.0,
) -> list[Request]:
    """A reply to each prompt and its seed. Equal prompts that follow each other are read once.

    The room is given and not measured, so that the passes, and with them the rounding, can be repeated.
    """
    generator = Generator(network, device, Room(context, at_once, at_once * size_above(context)))
    requests = (
        Request(
            prompt,
            Unfiltered(Sampling(min(max_tokens, context - len(prompt)), temperature, seed=seed)),
            stop_ids,
            tokenizer,
        )
        for prompt, seed in prompts
    )
    return list(generator.in_order(requests))
