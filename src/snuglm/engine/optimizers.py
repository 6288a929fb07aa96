"""Which optimizer, rate and decay each parameter gets."""

from collections.abc import Mapping

from torch import Tensor

from snuglm.config.adapter import block_of
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import BLOCK_ROLES, ModelSpec
from snuglm.engine.fused_muon import FusedMuon
from snuglm.engine.fused_polyak import FusedPolyak
from snuglm.optim.adamw import AdamW
from snuglm.optim.base import Optimizer, Trainable
from snuglm.optim.lion import Lion
from snuglm.optim.muon import Muon
from snuglm.optim.polyak import Polyak
from snuglm.runtime import policy
from snuglm.runtime.device import DTYPES
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware

SMALL_BATCH_TOKENS = 16384


def build_optimizers(
    parameters: Mapping[str, Tensor],
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    lanes: int,
    group: Group = Group(),  # noqa: B008
    fused: bool = False,
) -> list[Optimizer]:
    """`fused` is as in the model's `Kernels`."""
    hidden, rest, roles = {}, {}, spec.roles()
    for name, parameter in parameters.items():
        role = "matrix" if name.endswith((".lora_a", ".lora_b")) else roles.get(name, "vector")
        is_matrix = role in (*BLOCK_ROLES, "head")
        # Not a router, whose few rows must be free to differ in size, nor a stack of experts.
        if role in ("matrix", "transposed") and recipe.optimizer == "muon":
            hidden[name] = Trainable(parameter, recipe.muon_lr, recipe.weight_decay)
        elif role == "embedding":
            rest[name] = Trainable(parameter, recipe.embedding_lr)
        else:
            lr = recipe.lr * recipe.lora_spread ** (name.endswith(".lora_b") - name.endswith(".lora_a"))
            if recipe.rates_by_depth:
                lr *= (block_of(name) + 1) / spec.layers
            rest[name] = Trainable(parameter, lr, recipe.weight_decay if is_matrix else 0.0)
    trained = sum(parameter.numel() for parameter in parameters.values())
    bucket = policy.bucket_elements(hardware, trained, execution.in_backward)
    stack = policy.muon_stack_elements(hardware, trained, execution.in_backward)
    if recipe.optimizer == "lion":
        return [Lion(rest, recipe.seed, bucket_elements=bucket)]
    # A small batch needs a longer memory of the squares. Beside Muon, AdamW has mostly the two tables, whose
    # rows are hit rarely and do better with little momentum.
    small = recipe.batch_tokens <= SMALL_BATCH_TOKENS
    usual = (0.7 if small else 0.8) if hidden else 0.9
    betas = (usual if recipe.beta1 is None else recipe.beta1, 0.99 if small else 0.95)
    if recipe.polyak_cap:
        kind = FusedPolyak if fused and policy.fused_polyak(spec, execution, hardware) else Polyak
        return [kind(rest, recipe.polyak_cap, betas, stack, (group if execution.shard else Group()).sum)]
    optimizers: list[Optimizer] = []
    if hidden:
        is_fused = fused and policy.fused_muon(spec, recipe, execution, hardware)
        muon = (FusedMuon if is_fused else Muon)(
            hidden,
            recipe.seed,
            dtype=DTYPES[execution.muon_precision],
            stack_elements=stack,
            bucket_elements=bucket,
            processes=execution.nproc,
            lanes=lanes,
            sharded=execution.shard,
        )
        optimizers.append(muon)
    if rest:
        optimizers.append(
            AdamW(rest, recipe.seed, betas, fused=policy.fused_adamw(hardware), bucket_elements=bucket)
        )
    return optimizers
