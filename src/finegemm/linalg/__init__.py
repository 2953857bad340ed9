"""LU, Cholesky and QR on one GPU or several, with the arguments, results and errors of torch's functions.

Each function also takes:
    devices: a list of devices to spread the work over. One may repeat, and may be "cpu".
    process_group: the group of a DTensor whose columns are sharded.
    **settings: as in `finegemm.settings`, for this call.
"""

from typing import Any

import torch
from torch import Tensor

from finegemm.linalg import table
from finegemm.linalg.placement import Devices
from finegemm.linalg.routing import Call, Routine, run

__all__ = ["cholesky", "cholesky_solve", "geqrf", "lu_factor", "lu_solve", "ormqr", "qr", "solve", "solve_triangular"]


def _call(
    routine: Routine,
    tensors: tuple[Any, ...],
    options: dict[str, Any],
    *,
    out: Any = None,
    devices: Devices | None = None,
    process_group: Any = None,
    **settings: Any,
) -> Any:
    call = Call(routine, tensors, options)
    if torch.compiler.is_compiling() and devices is None and process_group is None:
        return call.by_torch(out)
    eagerly = torch.compiler.disable(run) if torch.compiler.is_dynamo_compiling() else run
    return eagerly(call, out, devices, process_group, settings)


def lu_factor(A: Tensor, *, pivot: bool = True, out: Any = None, **where: Any) -> Any:
    """(LU, pivots), as torch.linalg.lu_factor."""
    return _call(table.LU_FACTOR, (A,), {"pivot": pivot}, out=out, **where)


def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.linalg.cholesky. It reads one triangle."""
    return _call(table.CHOLESKY, (A,), {"upper": upper}, out=out, **where)


def geqrf(input: Tensor, *, out: Any = None, **where: Any) -> Any:
    """(a, tau), as torch.geqrf."""
    return _call(table.GEQRF, (input,), {}, out=out, **where)


def qr(A: Tensor, mode: str = "reduced", *, out: Any = None, **where: Any) -> Any:
    """(Q, R), as torch.linalg.qr."""
    return _call(table.QR, (A,), {"mode": mode}, out=out, **where)


def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.linalg.solve. For a few right-hand sides in FP64, it factors in FP32 and refines."""
    are_tensors = isinstance(A, Tensor) and isinstance(B, Tensor)
    if not (are_tensors and left is True and (B.ndim == 1 or (A.ndim > 2 and B.shape == A.shape[:-1]))):
        return _call(table.SOLVE, (A, B), {"left": left}, out=out, **where)
    if out is not None and out.shape != A.shape[:-1]:  # it is resized only once the call has succeeded
        x = solve(A, B, out=out.new_empty(A.shape[:-1]), **where)
        return out.resize_(x.shape).copy_(x)
    column = B[..., None] if B.ndim > 1 else B[(None,) * max(A.ndim - 2, 0)][..., None]
    x = _call(table.SOLVE, (A, column), {"left": left}, out=None if out is None else out[..., None], **where)
    return x[..., 0] if out is None else out


def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
    out: Tensor | None = None,
    **where: Any,
) -> Tensor:
    """As torch.linalg.lu_solve."""
    return _call(table.LU_SOLVE, (LU, pivots, B), {"left": left, "adjoint": adjoint}, out=out, **where)


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False, *, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.cholesky_solve."""
    return _call(table.CHOLESKY_SOLVE, (B, L), {"upper": upper}, out=out, **where)


def solve_triangular(
    A: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
    **where: Any,
) -> Tensor:
    """As torch.linalg.solve_triangular."""
    options = {"upper": upper, "left": left, "unitriangular": unitriangular}
    return _call(table.SOLVE_TRIANGULAR, (A, B), options, out=out, **where)


def ormqr(
    input: Tensor,
    tau: Tensor,
    other: Tensor,
    left: bool = True,
    transpose: bool = False,
    *,
    out: Tensor | None = None,
    **where: Any,
) -> Tensor:
    """As torch.ormqr."""
    return _call(table.ORMQR, (input, tau, other), {"left": left, "transpose": transpose}, out=out, **where)
