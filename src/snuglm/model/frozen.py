"""A matrix that is not trained. It is made dense where it is used, and the copy is dropped."""

import torch
import torch.nn.functional as F
from torch import Tensor

# With so few rows, reading the weight is all the cost, so it is used in the type it is stored in.
FEW_ROWS = 4
# Without gradients, a larger matrix is cast a slice at a time.
CAST_ELEMENTS = 2**23


class FrozenWeight:
    """Held as it is stored. Backward keeps this handle and not the dense matrix, and calls `dense` again."""

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.stored.to(dtype)

    def linear(self, x: Tensor) -> Tensor:
        weight = self.stored
        if weight.dtype == x.dtype or not torch.is_inference_mode_enabled():
            return F.linear(x, self.dense(x.dtype))
        if len(x) <= FEW_ROWS and weight.dtype != torch.float32:
            return F.linear(x.to(weight.dtype), weight).to(x.dtype)
        slices = weight.split(max(1, CAST_ELEMENTS // weight.shape[1]))
        parts = [F.linear(x, rows.to(x.dtype)) for rows in slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def dense(weight: Tensor | FrozenWeight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dense(dtype)
