"""How a run is carried out. Any of this may change at a resume without changing what is learned."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from snuglm.config.recipe import Recipe
from snuglm.config.settings import setting
from snuglm.core.errors import UserError
from snuglm.core.files import since_version

DeviceName = Literal["auto", "cpu", "cuda", "mps", "xpu"]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
OffloadName = Literal["none", "host", "disk"]
BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
# For each weight, in every way that frozen ones can be held.
FROZEN_BYTES: dict[str, float] = {**BYTES, "nf4": 36 / 64}
# A frozen matrix that must be converted is used in pieces of this many weights: on a CPU, and on a GPU.
CPU_PIECE, GPU_PIECE = 2**22, 2**25
ATTENTION_BAND = 128  # The queries that `attend_by_products` takes at once.
TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class ExecutionFlags:
    """How it runs (left out: chosen to fit and be fast)."""

    device: DeviceName = setting("auto", "Where to run; AMD GPUs are cuda too.")
    precision: PrecisionName = setting("auto", "Type of the matrix products.")
    muon_precision: PrecisionName = setting("auto", "Type of Muon's orthogonalisation.")
    micro_batch: int | None = setting(None, "Sequences per forward pass on one device.", minimum=1)
    grad_checkpoint: bool | None = setting(None, "Recompute blocks in backward, to save memory.")
    recompute_layers: int | None = setting(None, "Recompute only this many blocks.", minimum=0)
    compile: bool | None = setting(None, "Compile the blocks with torch.compile.")
    in_backward: bool | None = setting(None, "Update each weight as soon as its gradient is ready.")
    shard: bool | None = setting(None, "Split weights and optimizer state over the devices (FSDP2).")
    offload: OffloadName | None = setting(
        None,
        "Where an adapter's frozen weights wait until they are used. It changes nothing that is learned.",
    )
    nproc: int | None = setting(
        None, "Worker processes. Default: one per visible GPU.", minimum=1, maximum=256
    )
    memory_limit: int | None = setting(
        None, "Most memory to use per device, such as 8GiB.", metavar="SIZE", minimum=1
    )

    def __post_init__(self) -> None:
        if None not in (self.grad_checkpoint, self.recompute_layers) and (
            self.grad_checkpoint != bool(self.recompute_layers)
        ):
            raise UserError(
                "--recompute-layers contradicts --grad-checkpoint or its --no- form. Give only one."
            )


@dataclass(frozen=True)
class Execution:
    """The flags with every choice made."""

    micro_batch: int
    device: str = "cpu"
    precision: str = "fp32"
    muon_precision: str = "fp32"
    recompute_layers: int = 0
    compile: bool = False
    in_backward: bool = False
    shard: bool = False
    nproc: int = 1
    memory_limit: int | None = None
    offload: str = since_version(2, "none")

    def rows(self, batch_size: int) -> int:
        """Sequences in the largest forward pass."""
        return min(self.micro_batch, math.ceil(batch_size / self.nproc))

    def accumulation(self, batch_size: int) -> int:
        return math.ceil(math.ceil(batch_size / self.nproc) / self.micro_batch)

    def lighter(
        self, batch_size: int, layers: int, frozen: bool = False, can_shard: bool = True
    ) -> "Execution | None":
        """The next thing to try after really running out of memory. It never changes what is learned."""
        rows = self.rows(batch_size)
        if rows > 1 and not self.in_backward:
            # A recomputed block rules out CUDA graphs, which a shorter pass would bring with their memory.
            recomputed = max(self.recompute_layers, int(self.device == "cuda"))
            return replace(self, micro_batch=math.ceil(rows / 2), recompute_layers=recomputed)
        if self.recompute_layers < layers:
            return replace(self, recompute_layers=layers)
        if frozen and self.offload != "disk":
            return replace(self, offload="disk")
        if self.nproc > 1 and can_shard and not self.shard:
            return replace(self, shard=True)
        if self.compile:
            return replace(self, compile=False)
        if rows > 1:
            # Accumulating brings the gradients back, but in a large batch the activations weigh more.
            return replace(self, micro_batch=math.ceil(rows / 2), in_backward=False)
        return None

    def by_flag(self, recipe: Recipe) -> dict[str, object]:
        """The settings as results show them."""
        derived = {
            "grad_checkpoint": self.recompute_layers > 0,
            "accumulation": self.accumulation(recipe.batch_size),
            "optimizer": recipe.optimizer,
            "weights_dtype": recipe.weights_dtype,
            "base_dtype": recipe.frozen_dtype if recipe.adapter else None,
        }
        return vars(self) | derived | ({"polyak_cap": recipe.polyak_cap} if recipe.polyak_cap else {})

    def describe(self, batch_size: int) -> str:
        parts = {
            f"{self.nproc} x {self.device}" if self.nproc > 1 else self.device: True,
            "sharded with FSDP2" if self.shard else "DDP": self.nproc > 1,
            self.precision: True,
            f"micro-batch {self.micro_batch} x {self.accumulation(batch_size)}": True,
            f"recomputing {self.recompute_layers} blocks": self.recompute_layers,
            f"frozen weights streamed from {self.offload}": self.offload != "none",
            "updating in backward": self.in_backward,
            "compiled": self.compile,
        }
        return ", ".join(text for text, shown in parts.items() if shown)


@dataclass(frozen=True)
class Kernels:
    """What the model must know of the device. `runtime.policy.kernels` fills it in."""

    precision: str = "fp32"
    # Where the fused kernel lacks grouped heads, PyTorch would silently fall back to the quadratic one.
    grouped_attention: bool = True
    grouped_masked_attention: bool = True
    loss_rows: int = 512
    packed_attention: str | None = None  # "flash" or "efficient"; without one, a call for each example.
    # A Mac keeps a graph and its buffers for every shape that it meets, so sizes are rounded to a few.
    few_shapes: bool = False
    product_attention: bool = False  # Whether rows of whole bands are trained by `attend_by_products`.
    replayed_tokens: int = 0  # A training pass of up to so many is replayed as a CUDA graph.
    replayed_decoding: bool = False
    fused: bool = False  # Whether the kernels in `model/fused` are used.
    fused_keys: int = 0  # Up to so many, a CPU's attention is one of those.
    pass_cost: float = 0.0  # What a pass takes whatever its length, beside the blocks' work for a token.
    onednn_rows: int = 0  # In decoding, the fp32 products of up to so many rows are faster by oneDNN.
    copies_keys: bool = False  # Whether attention keeps shared keys and values for each example again.

    @property
    def shared_cost(self) -> float | None:
        """What a token takes of a pass's memory, if an earlier example has it too. None if it is not shared.

        A packed kernel keeps a copy of its queries and output too. A CPU keeps only masks.
        """
        if self.few_shapes:
            return None
        return 1 / 3 if self.packed_attention else 1 / 6 if self.copies_keys else 1 / 64
