"""Making a model and giving it its weights, one tensor at a time, so that there is never a second copy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model.causal_lm import CausalLM
from snuglm.model.projection import Projection
from snuglm.model.transformer import Transformer

# Gives the whole tensor, on the CPU, for a parameter's name.
WeightSource = Callable[[str], Tensor]
# By `ModelSpec.family`.
ARCHITECTURES: dict[str, Callable[[ModelSpec, Kernels], CausalLM]] = {
    "llama": Transformer,
    "qwen2": Transformer,
    "qwen3": Transformer,
}


def empty_model(
    spec: ModelSpec, kernels: Kernels, dtype: torch.dtype, adapter: Adapter | None = None
) -> CausalLM:
    """A model on the meta device. With an adapter, only that is trained, and it stays fp32."""
    with torch.device("meta"):
        model = ARCHITECTURES[spec.family](spec, kernels)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        if adapter:
            model.requires_grad_(False)
            for name, module in (each for block in model.blocks for each in block.named_modules()):
                if isinstance(module, Projection) and adapter.adapts(name):
                    module.add_adapter(adapter)
    return model


def materialise(model: nn.Module, device: torch.device) -> None:
    """Allocate a meta model's parameters. `to_empty` would do, but spends a second importing sympy."""
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            empty = torch.empty(meta.shape, dtype=meta.dtype, device=device)
            setattr(module, name, nn.Parameter(empty, meta.requires_grad))


def load_model(
    spec: ModelSpec, source: WeightSource, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> CausalLM:
    """A frozen model for inference."""
    model = empty_model(spec, kernels, dtype).requires_grad_(False)
    materialise(model, device)
    for name, parameter in model.named_parameters():
        parameter.copy_(source(name))
    return model
