"""LoRA (Hu et al. 2021): a frozen matrix W computes as W + scale * B A, and only A and B are trained."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from snuglm.config.settings import given_values, setting
from snuglm.core.errors import UserError
from snuglm.core.files import since_version

Matrix = tuple[int, int]  # Outputs and inputs.
# Where no rank is given, the first of these that fits.
USUAL_RANKS = (16, 8, 4)
# The most in the pass that whitens new adapters. The tokens are beyond one example's, and cost their square.
WHITENING_EXAMPLES, WHITENING_TOKENS = 16, 768


@dataclass(frozen=True)
class AdapterFlags:
    """Adapters (left out: every weight is trained, if that fits)."""

    lora_rank: int | None = setting(
        None, "Train adapters of this rank on a frozen base.", minimum=1, maximum=4096
    )
    lora_alpha: float | None = setting(
        None, "An adapter counts alpha / rank times. Default: twice the rank.", metavar="A", above=0
    )
    lora_targets: tuple[str, ...] = setting(
        (), "The matrices to adapt, such as q_proj v_proj. Default: all in the blocks.", metavar="NAME..."
    )
    lora_layers: int | None = setting(
        None, "Adapt only the last N blocks, where the backward pass then stops.", metavar="N", minimum=1
    )
    lora_tokens: tuple[str, ...] = setting(
        (),
        "Also learn these tokens' embeddings. Default: the template's new or untrained ones; none for none.",
        metavar="TOKEN...",
    )
    base_dtype: Literal["fp32", "bf16", "fp16", "nf4"] | None = setting(
        None, "How the frozen weights are held; nf4 is 4 bits. Default: the fastest way that loses nothing."
    )

    @property
    def names_tokens(self) -> bool:
        return self.lora_tokens not in ((), ("none",))

    def recipe_values(self) -> dict[str, Any]:
        """What was given, as fields of a `Recipe`. The tokens' ids need the tokenizer."""
        return {name: value for name, value in given_values(self).items() if name != "lora_tokens"}

    def choices(self, wanted: bool = False) -> list[dict[str, Any]]:
        """The adapters to try in turn. Unless one is `wanted` or asked for, none at all comes first."""
        if self.lora_rank:
            return [self.recipe_values()]
        ranked = [self.recipe_values() | {"lora_rank": rank} for rank in USUAL_RANKS]
        asked = self.recipe_values() or self.names_tokens
        return ranked if wanted or asked else [{}, *ranked]


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()  # The last parts of matrices' names, such as q_proj. Empty for all.
    tokens: tuple[int, ...] = ()  # Their rows of the embedding and the head are learned too.
    layers: int | None = None  # Only so many of the last blocks.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapted(self, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """Those of a model's matrices that it applies to. Refuses a target that names none."""
        if self.layers:
            blocks = sorted(set(map(block_of, matrices)) - {-1})
            if self.layers > len(blocks):
                raise UserError(
                    f"--lora-layers {self.layers} is too many: this model has {len(blocks)} blocks."
                )
            last = blocks[-self.layers :]
            matrices = {name: shape for name, shape in matrices.items() if block_of(name) in last}
        if self.targets in ((), ("all-linear",)):
            return dict(matrices)
        found: dict[str, Matrix] = {}
        for target in self.targets:
            named = {name: shape for name, shape in matrices.items() if f".{name}".endswith(f".{target}")}
            if not named:
                known = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in matrices))
                raise UserError(
                    f"--lora-targets {target} names no matrix in this model's blocks. Choose from: {known}. "
                    "For the embedding and the head, use --lora-tokens. A mixture's experts get no adapter."
                )
            found |= named
        return found

    def blocks_skipped(self, matrices: Mapping[str, Matrix]) -> int:
        """How many of the first blocks the backward pass never reaches."""
        return 0 if self.tokens else max(0, min(map(block_of, self.adapted(matrices)), default=0))

    def shapes(self, outputs: int, inputs: int) -> tuple[Matrix, Matrix]:
        """Of A and B."""
        return (self.rank, inputs), (outputs, self.rank)

    def parameters(self, matrices: Mapping[str, Matrix]) -> int:
        pairs = (self.shapes(*shape) for shape in self.adapted(matrices).values())
        return sum(math.prod(a) + math.prod(b) for a, b in pairs)

    def describe(self) -> str:
        return f"LoRA rank {self.rank}" + (f" in {self.layers} of the blocks" if self.layers else "")

    def peft_config(self) -> dict[str, Any]:
        alpha = int(self.alpha) if self.alpha == int(self.alpha) else self.alpha
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": alpha, "lora_dropout": 0.0}


@dataclass(frozen=True, kw_only=True)
class AdapterRecipe:
    """The adapter's part of a `Recipe`, under the names of its flags. A rank of 0 stands for no adapter."""

    lora_rank: int = 0
    lora_alpha: float | None = since_version(2, None)
    lora_targets: tuple[str, ...] = since_version(2, ())
    lora_token_ids: tuple[int, ...] = since_version(2, ())
    base_dtype: str | None = since_version(2, None)  # None: as `weights_dtype`.
    lora_layers: int | None = since_version(5, None)

    @property
    def adapter(self) -> Adapter | None:
        if not self.lora_rank:
            return None
        alpha = self.lora_alpha or 2 * self.lora_rank
        return Adapter(self.lora_rank, alpha, self.lora_targets, self.lora_token_ids, self.lora_layers)


def block_of(module: str) -> int:
    """The first number among the parts of its name, as in peft. Without one it is taken to come first."""
    number = re.search(r"\.(\d+)\.", module)
    return int(number[1]) if number else -1


def is_adapter(weight_name: str) -> bool:
    return weight_name.endswith((".lora_a", ".lora_b", ".lora_tokens"))
