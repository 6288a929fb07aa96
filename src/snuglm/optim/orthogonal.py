"""Newton-Schulz iterations, which push every singular value of a matrix towards 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Coefficients = Sequence[tuple[float, float, float]]

# Jordan et al. 2024, as in torch.optim.Muon.
CLASSIC: Coefficients = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype, coefficients: Coefficients = CLASSIC) -> Tensor:
    """`matrices` is fp32 (count, rows, columns) and is overwritten. The result has type `dtype`."""
    # Row by row first, so that the sum's order does not depend on how many matrices there are.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2), dim=1)
    # Before the cast, since fp16 cannot hold a raw gradient.
    x = matrices.div_(norms.clamp_(min=1e-20)[:, None, None]).to(dtype)
    tall = x.shape[1] > x.shape[2]
    exact = dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    if exact and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        factor = _factor_from_gram(_gram(x, tall), coefficients)
        return x @ factor if tall else factor @ x
    for a, b, c in coefficients:
        gram = _gram(x, tall)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def orthogonalise_columns(
    matrices: Tensor, over_shards: Callable[[Tensor], Tensor], coefficients: Coefficients
) -> Tensor:
    """For narrow fp32 matrices, of which a process may hold only some rows."""
    gram = over_shards(_gram(matrices, tall=True))
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-30)[:, None, None]
    return matrices @ (_factor_from_gram(gram / squared_norms, coefficients) * squared_norms.rsqrt())


def _gram(x: Tensor, tall: bool) -> Tensor:
    return x.mT @ x if tall else x @ x.mT


def _factor_from_gram(gram: Tensor, coefficients: Coefficients) -> Tensor:
    """The same iterations on the small square alone: cheaper for oblong matrices, but stable only in fp32."""
    factor = None
    for turn, (a, b, c) in enumerate(coefficients, start=1):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        factor = polynomial if factor is None else polynomial @ factor
        if turn < len(coefficients):
            gram = polynomial @ gram @ polynomial
    assert factor is not None
    return factor


def flops(rows: int, columns: int, through_gram: bool, iterations: int = len(CLASSIC)) -> int:
    short, long = sorted((rows, columns))
    if through_gram and long >= 2 * short:
        return 2 * short**2 * (2 * long + (4 * iterations - 3) * short)
    return 2 * short**2 * (2 * long + short) * iterations
