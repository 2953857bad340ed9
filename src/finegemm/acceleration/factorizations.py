"""Stand-ins for torch's factorizations."""

from typing import Any

import torch
from torch import Tensor

from finegemm import linalg
from finegemm.base import options
from finegemm.linalg import table
from finegemm.linalg.routing import Call, Routine, places_for

SMALLEST_SIDE = 128


def _is_wanted(routine: Routine, *tensors: Any, **keywords: Any) -> bool:
    a = tensors[0]
    large = isinstance(a, Tensor) and a.ndim == 2 and min(a.shape) >= SMALLEST_SIDE
    return large and places_for(Call(routine, tensors, keywords), None, options.current()) is not None


def _lu_factor(A: Any, *, pivot: bool = True, out: Any = None) -> Any:
    return linalg.lu_factor(A, out=out) if _is_wanted(table.LU_FACTOR, A, pivot=pivot) else None


def _cholesky(A: Any, *, upper: bool = False, out: Any = None) -> Any:
    return linalg.cholesky(A, upper=upper, out=out) if _is_wanted(table.CHOLESKY, A, upper=upper) else None


def _geqrf(input: Any, *, out: Any = None) -> Any:
    return linalg.geqrf(input, out=out) if _is_wanted(table.GEQRF, input) else None


def _qr(A: Any, mode: str = "reduced", *, out: Any = None) -> Any:
    return linalg.qr(A, mode, out=out) if _is_wanted(table.QR, A, mode=mode) else None


def _solve(A: Any, B: Any, *, left: bool = True, out: Any = None) -> Any:
    wanted = B.ndim in (1, 2) and _is_wanted(table.SOLVE, A, B[:, None] if B.ndim == 1 and left else B, left=left)
    return linalg.solve(A, B, left=left, out=out) if wanted else None


REPLACED: dict[Any, tuple[Any, ...]] = {
    _lu_factor: (torch.linalg.lu_factor,),
    _cholesky: (torch.linalg.cholesky,),
    _geqrf: (torch.geqrf, Tensor.geqrf),
    _qr: (torch.linalg.qr,),
    _solve: (torch.linalg.solve,),
}
