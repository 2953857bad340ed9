"""LAPACK's test ratios, in 1-norms. They use torch alone, and FP64 for FP32 results."""

import torch
from torch import Tensor

LAPACK_BOUND = 30


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_wide(x), 1, 0).max()


def _ratio(difference: Tensor, size: Tensor | float, count: int, dtype: torch.dtype) -> float:
    if not difference.any():
        return 0.0
    return (_norm(difference) / size / (count * torch.finfo(dtype).eps / 2)).nan_to_num(torch.inf).item()


def row_order(pivots: Tensor, rows: int) -> list[int]:
    """Row i of LU is row order[i] of A."""
    order = list(range(rows))
    for row, pivot in enumerate(pivots.tolist()):
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    return order


def lu_ratio(a: Tensor, lu: Tensor, pivots: Tensor) -> float:
    """‖LU - PA‖ / (n ‖A‖ u)."""
    steps, order = min(a.shape), row_order(pivots, len(a))
    lower = _wide(lu[:, :steps].tril(-1))
    lower.diagonal().fill_(1)
    return _ratio((lower @ _wide(lu[:steps].triu())).sub_(a[order]), _norm(a), a.shape[1], a.dtype)


def cholesky_ratio(a: Tensor, lower: Tensor) -> float:
    """‖L L^H - A‖ / (n ‖A‖ u)."""
    return _ratio((_wide(lower) @ _wide(lower).mH).sub_(a), _norm(a), len(a), a.dtype)


def qr_ratios(a: Tensor, q: Tensor, r: Tensor) -> tuple[float, float]:
    """‖QR - A‖ / (m ‖A‖ u) and ‖Q^H Q - I‖ / (m u)."""
    q = _wide(q)
    fit, gram = _ratio((q @ _wide(r)).sub_(a), _norm(a), len(a), a.dtype), q.mH @ q
    gram.diagonal().sub_(1)
    return fit, _ratio(gram, 1, len(a), a.dtype)


def solve_ratio(a: Tensor, x: Tensor, b: Tensor) -> float:
    """The worst column's ‖A x - b‖ / (‖A‖ ‖x‖ u)."""
    sizes = torch.linalg.vector_norm(_wide(x), 1, 0)
    return _ratio((_wide(a) @ _wide(x) - b) / sizes.where(sizes > 0, 1), _norm(a), 1, a.dtype)
