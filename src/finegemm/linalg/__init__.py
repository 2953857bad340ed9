"""Factorizations, solves, eigenvalues and the SVD on one GPU or several, with torch's arguments, results and errors.

NumPy, CuPy or JAX arrays may stand for the tensors. Each function also takes:
    devices: a list of devices to spread the work over. One may repeat, and may be "cpu".
    process_group: the group of a DTensor whose columns are sharded.
    **settings: as in `finegemm.settings`, for this call.
"""

from typing import Any

import torch
from torch import Tensor

from finegemm.base import arrays
from finegemm.linalg import table
from finegemm.linalg.calls import Call, Routine
from finegemm.linalg.placement import Devices
from finegemm.linalg.routing import run

__all__ = [
    "cholesky", "cholesky_inverse", "cholesky_solve", "eigh", "eigvalsh", "geqrf", "inv", "lstsq", "lu_factor",
    "lu_solve", "ormqr", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals",
]  # fmt: skip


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
    if not isinstance(tensors[0], Tensor) and arrays.library_of(tensors[0]):
        return _of_arrays(call, out, devices, process_group, settings)
    if not torch.compiler.is_compiling():
        return run(call, out, devices, process_group, settings)
    if devices is None and process_group is None:
        return call.by_torch(out)
    eagerly = torch.compiler.disable(run) if torch.compiler.is_dynamo_compiling() else run
    return eagerly(call, out, devices, process_group, settings)


def _of_arrays(call: Call, out: Any, devices: Devices | None, group: Any, settings: dict[str, Any]) -> Any:
    def of_tensors(*tensors: Tensor) -> Any:
        return run(call._replace(tensors=tensors), None, devices, group, settings)

    def work(*tensors: Tensor) -> tuple[float, int]:
        given = call._replace(tensors=tensors).with_columns()
        if devices is not None or not given.is_valid():
            return 0, 0
        return given.work.flops / (8 if given.matrix.is_complex() else 2), given.matrix.numel()

    return arrays.call(of_tensors, dict(zip(call.routine.axes, call.tensors, strict=True)), out, work, settings)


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
    return _call(table.SOLVE, (A, B), {"left": left}, out=out, **where)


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


def inv(A: Tensor, *, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.linalg.inv."""
    return _call(table.INV, (A,), {}, out=out, **where)


def cholesky_inverse(L: Tensor, upper: bool = False, *, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.cholesky_inverse."""
    return _call(table.CHOLESKY_INVERSE, (L,), {"upper": upper}, out=out, **where)


def slogdet(A: Tensor, *, out: Any = None, **where: Any) -> Any:
    """(sign, logabsdet), as torch.linalg.slogdet."""
    return _call(table.SLOGDET, (A,), {}, out=out, **where)


def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None, out: Any = None, **where: Any
) -> Any:
    """(solution, residuals, rank, singular_values), as torch.linalg.lstsq. Ours is the driver "gels", for full rank."""
    return _call(table.LSTSQ, (A, B), {"rcond": rcond, "driver": driver}, out=out, **where)


def eigh(A: Tensor, UPLO: str = "L", *, out: Any = None, **where: Any) -> Any:
    """(eigenvalues, eigenvectors), as torch.linalg.eigh. It reads one triangle."""
    return _call(table.EIGH, (A,), {"UPLO": UPLO}, out=out, **where)


def eigvalsh(A: Tensor, UPLO: str = "L", *, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.linalg.eigvalsh. It reads one triangle."""
    return _call(table.EIGVALSH, (A,), {"UPLO": UPLO}, out=out, **where)


def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Any = None, **where: Any) -> Any:
    """(U, S, Vh), as torch.linalg.svd. A `driver` is one of torch's, so it leaves the call to torch."""
    return _call(table.SVD, (A,), {"full_matrices": full_matrices, "driver": driver}, out=out, **where)


def svdvals(A: Tensor, *, driver: str | None = None, out: Tensor | None = None, **where: Any) -> Tensor:
    """As torch.linalg.svdvals."""
    return _call(table.SVDVALS, (A,), {"driver": driver}, out=out, **where)
