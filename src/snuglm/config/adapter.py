"""LoRA (Hu et al. 2021): a frozen matrix W computes as W + scale * B A, and only A and B are trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snuglm.config.settings import setting

Matrix = tuple[int, int]  # Outputs and inputs.


@dataclass(frozen=True)
class AdapterFlags:
    """Adapters (left out: every weight is trained)."""

    lora_rank: int | None = setting(None, "Train adapters of this rank on a frozen base.", minimum=1)


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()  # The last parts of matrices' names, such as q_proj. Empty for all.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, matrix_name: str) -> bool:
        return not self.targets or any(f".{matrix_name}".endswith(f".{target}") for target in self.targets)

    def shapes(self, outputs: int, inputs: int) -> tuple[Matrix, Matrix]:
        """Of A and B."""
        return (self.rank, inputs), (outputs, self.rank)

    def parameters(self, matrices: Mapping[str, Matrix]) -> int:
        adapted = (self.shapes(*shape) for name, shape in matrices.items() if self.adapts(name))
        return sum(math.prod(a) + math.prod(b) for a, b in adapted)

    def describe(self) -> str:
        return f"LoRA rank {self.rank}"

    def peft_config(self) -> dict[str, Any]:
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "lora_dropout": 0.0}


@dataclass(frozen=True, kw_only=True)
class AdapterRecipe:
    """The adapter's part of a `Recipe`, under the names of its flags. 0 stands for no adapter."""

    lora_rank: int = 0

    @property
    def adapter(self) -> Adapter | None:
        return Adapter(self.lora_rank, 2 * self.lora_rank) if self.lora_rank else None


def is_adapter(weight_name: str) -> bool:
    return weight_name.endswith((".lora_a", ".lora_b"))
