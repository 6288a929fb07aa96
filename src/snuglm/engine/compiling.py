"""Finding out whether the blocks compile here."""

import dataclasses
import logging

import torch

from snuglm.config.recipe import Recipe
from snuglm.core.errors import first_line
from snuglm.core.events import Notice, Reporter
from snuglm.model.causal_lm import CausalLM
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.device import DTYPES
from snuglm.runtime.oom import is_out_of_memory


def compiles(model: CausalLM, recipe: Recipe, rows: int, device: torch.device, report: Reporter) -> bool:
    """Compile on a throwaway block, so that a failure cannot leave a step or a collective half done."""
    spec = dataclasses.replace(model.spec, layers=1, vocab_size=8)
    adapter = dataclasses.replace(recipe, lora_layers=None).adapter
    trial = empty_model(spec, model.kernels, DTYPES[recipe.weights_dtype], adapter)
    materialise(trial, device)
    for parameter in trial.parameters():
        parameter.detach().zero_()
    trial.dropout, trial.compiled = model.dropout, True
    tokens = torch.zeros(rows, recipe.context, dtype=torch.long, device=device)
    try:
        logging.getLogger("torch._inductor").setLevel(logging.ERROR)
        trial.hidden(tokens, noise=tokens.flatten()).sum().backward()
    except Exception as error:  # A missing or broken compiler shows up as almost anything.
        if is_out_of_memory(error):
            raise
        cause = first_line(error)[:160] or type(error).__name__
        report(Notice(f"Could not compile, so running uncompiled: {cause}", warning=True))
        return False
    return True
