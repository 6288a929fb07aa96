"""Making a model and giving it its weights, one tensor at a time, so that there is never a second copy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model.causal_lm import CausalLM
from snuglm.model.transformer import Transformer

# Gives the whole tensor, on the CPU, for a parameter's name.
WeightSource = Callable[[str], Tensor]
# By `ModelSpec.family`. transformers runs all others.
ARCHITECTURES: dict[str, Callable[[ModelSpec, Kernels], CausalLM]] = {
    "llama": Transformer,
    "qwen2": Transformer,
    "qwen3": Transformer,
}


def empty_model(
    spec: ModelSpec,
    kernels: Kernels,
    dtype: torch.dtype,
    adapter: Adapter | None = None,
    frozen: bool = False,
) -> CausalLM:
    """A model on the meta device. With an adapter, only that is trained, and it stays fp32."""
    architecture = ARCHITECTURES[spec.family] if spec.foreign is None else _wrapped()
    with torch.device("meta"):
        model = architecture(spec, kernels)
        model.store_as(dtype, frozen or adapter is not None)
        if adapter:
            model.add_adapter(adapter)
    return model


def _wrapped() -> type[CausalLM]:
    from snuglm.model.wrapped import Wrapped

    return Wrapped


def materialise(model: CausalLM, device: torch.device) -> None:
    """Allocate a meta model's parameters. `to_empty` would do, but spends a second importing sympy."""
    made: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            if meta not in made:
                made[meta] = nn.Parameter(
                    torch.empty(meta.shape, dtype=meta.dtype, device=device), meta.requires_grad
                )
            setattr(module, name, made[meta])
    model.make_buffers(device)
