"""Compiling the blocks, which all share one compiled function."""

import dataclasses
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from snuglm.config.errors import first_line
from snuglm.config.events import Notice, Report
from snuglm.config.recipe import Recipe
from snuglm.model.dropout import Dropout
from snuglm.model.transformer import Block, Transformer
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.device import DTYPES
from snuglm.runtime.oom import is_out_of_memory


def compile_block(
    model: Transformer, recipe: Recipe, rows: int, device: torch.device, report: Report
) -> Callable[..., Tensor] | None:
    """Compile on a throwaway block, so that a failure cannot leave a step or a collective half done."""
    spec = dataclasses.replace(model.spec, layers=1, vocab_size=8)
    trial = empty_model(spec, model.kernels, DTYPES[recipe.weights_dtype], recipe.lora_rank)
    materialise(trial, device)
    for parameter in trial.parameters():
        parameter.detach().zero_()
    tokens = torch.zeros(rows, recipe.context, dtype=torch.long, device=device)
    if recipe.dropout:
        trial.dropout = Dropout(recipe.dropout, spec.width, recipe.seed, device)
    try:
        compiled = trial.blocks[0].compiled = torch.compile(Block.compute, dynamic=False)
        logging.getLogger("torch._inductor").setLevel(logging.ERROR)
        trial(tokens, tokens, noise=tokens.flatten()).backward()
    except Exception as error:  # A missing or broken compiler shows up as almost anything.
        if is_out_of_memory(error):
            raise
        cause = first_line(error)[:160] or type(error).__name__
        report(Notice(f"Could not compile, so running uncompiled: {cause}", warning=True))
        return None
    return compiled
