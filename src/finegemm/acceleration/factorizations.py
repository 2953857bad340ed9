"""Stand-ins for torch's factorizations, solves and decompositions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm.base import options
from finegemm.base.torch_private import check_linalg_errors
from finegemm.linalg import table
from finegemm.linalg.calls import Call, Routine
from finegemm.linalg.routing import is_small, places_for, run

SMALLEST_SIDE = 128
SMALLEST_LISTED = 1024  # side from which the monitor is told why torch keeps a call

_types: Any = torch.return_types


def _routed(routine: Routine, out: Any, *tensors: Any, **keywords: Any) -> Any:
    matrix, settings = tensors[routine.matrix], options.current()
    if not isinstance(matrix, Tensor) or is_small(matrix, settings) or matrix.ndim < 2 or matrix.is_nested:
        return None
    if (side := min(matrix.shape[-2:])) < SMALLEST_SIDE:
        return None
    call = Call(routine, tensors, keywords)
    if isinstance(reason := places_for(call, None, settings), str):
        return reason if side >= SMALLEST_LISTED else None
    return run(call, out, None, None, {})


def _with_info(routine: Routine, torchs: Any, result_type: Any) -> Routine:
    """Its `_ex` form, which gives the info instead of raising."""

    def result(results: Sequence[Tensor]) -> Any:
        return result_type([x.to(results[0].device) for x in results])

    return routine._replace(
        torchs=torchs,
        result=result,
        result_dtypes=lambda dtype: [*routine.result_dtypes(dtype), torch.int32],
        error_name=None,
    )


_LU_FACTOR_EX = _with_info(table.LU_FACTOR, torch.linalg.lu_factor_ex, _types.linalg_lu_factor_ex)
_CHOLESKY_EX = _with_info(table.CHOLESKY, torch.linalg.cholesky_ex, _types.linalg_cholesky_ex)
_SOLVE_EX = _with_info(table.SOLVE, torch.linalg.solve_ex, _types.linalg_solve_ex)
_INV_EX = _with_info(table.INV, torch.linalg.inv_ex, _types.linalg_inv_ex)
_OLD_SLOGDET = table.SLOGDET._replace(torchs=torch.slogdet, result=_types.slogdet)


def _checked(results: Any, check_errors: bool, error_name: str) -> Any:
    if check_errors and isinstance(results, tuple):
        check_linalg_errors(results[-1], error_name, is_matrix=results[-1].ndim == 0)
    return results


def _lu_factor(A: Any, *, pivot: bool = True, out: Any = None) -> Any:
    return _routed(table.LU_FACTOR, out, A, pivot=pivot)


def _lu_factor_ex(A: Any, *, pivot: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    return _checked(_routed(_LU_FACTOR_EX, out, A, pivot=pivot), check_errors, "torch.linalg.lu_factor_ex")


def _lu(A: Any, *, pivot: bool = True, out: Any = None) -> Any:
    return _routed(table.LU, out, A, pivot=pivot)


def _cholesky(input: Any, *, upper: bool = False, out: Any = None) -> Any:
    return _routed(table.CHOLESKY, out, input, upper=upper)


def _cholesky_ex(input: Any, *, upper: bool = False, check_errors: bool = False, out: Any = None) -> Any:
    return _checked(_routed(_CHOLESKY_EX, out, input, upper=upper), check_errors, "linalg.cholesky_ex")


def _geqrf(input: Any, *, out: Any = None) -> Any:
    return _routed(table.GEQRF, out, input)


def _qr(A: Any, mode: str = "reduced", *, out: Any = None) -> Any:
    return _routed(table.QR, out, A, mode=mode)


def _solve(A: Any, B: Any, *, left: bool = True, out: Any = None) -> Any:
    return _routed(table.SOLVE, out, A, B, left=left)


def _solve_ex(A: Any, B: Any, *, left: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    return _checked(_routed(_SOLVE_EX, out, A, B, left=left), check_errors, "torch.linalg.solve_ex")


def _lu_solve(LU: Any, pivots: Any, B: Any, *, left: bool = True, adjoint: bool = False, out: Any = None) -> Any:
    return _routed(table.LU_SOLVE, out, LU, pivots, B, left=left, adjoint=adjoint)


def _cholesky_solve(input: Any, input2: Any, upper: bool = False, *, out: Any = None) -> Any:
    return _routed(table.CHOLESKY_SOLVE, out, input, input2, upper=upper)


def _solve_triangular(
    input: Any, B: Any, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Any = None
) -> Any:
    return _routed(table.SOLVE_TRIANGULAR, out, input, B, upper=upper, left=left, unitriangular=unitriangular)


def _inv(A: Any, *, out: Any = None) -> Any:
    return _routed(table.INV, out, A)


def _inv_ex(A: Any, *, check_errors: bool = False, out: Any = None) -> Any:
    return _checked(_routed(_INV_EX, out, A), check_errors, "linalg.inv_ex")


def _cholesky_inverse(input: Any, upper: bool = False, *, out: Any = None) -> Any:
    return _routed(table.CHOLESKY_INVERSE, out, input, upper=upper)


def _slogdet(A: Any, *, out: Any = None) -> Any:
    return _routed(table.SLOGDET, out, A)


def _old_slogdet(input: Any, *, out: Any = None) -> Any:
    return _routed(_OLD_SLOGDET, out, input)


def _lstsq(input: Any, b: Any, rcond: Any = None, *, driver: Any = None, out: Any = None) -> Any:
    return _routed(table.LSTSQ, out, input, b, rcond=rcond, driver=driver)


def _eigh(input: Any, UPLO: str = "L", *, out: Any = None) -> Any:
    return _routed(table.EIGH, out, input, UPLO=UPLO)


def _eigvalsh(input: Any, UPLO: str = "L", *, out: Any = None) -> Any:
    return _routed(table.EIGVALSH, out, input, UPLO=UPLO)


def _svd(A: Any, full_matrices: bool = True, *, driver: Any = None, out: Any = None) -> Any:
    return _routed(table.SVD, out, A, full_matrices=full_matrices, driver=driver)


def _svdvals(A: Any, *, driver: Any = None, out: Any = None) -> Any:
    return _routed(table.SVDVALS, out, A, driver=driver)


REPLACED: dict[Any, tuple[Any, ...]] = {
    _lu_factor: (torch.linalg.lu_factor,),
    _lu_factor_ex: (torch.linalg.lu_factor_ex,),
    _lu: (torch.linalg.lu,),
    _cholesky: (torch.linalg.cholesky,),
    _cholesky_ex: (torch.linalg.cholesky_ex,),
    _geqrf: (torch.geqrf, Tensor.geqrf),
    _qr: (torch.linalg.qr,),
    _solve: (torch.linalg.solve,),
    _solve_ex: (torch.linalg.solve_ex,),
    _lu_solve: (torch.linalg.lu_solve,),
    _cholesky_solve: (torch.cholesky_solve, Tensor.cholesky_solve),
    _solve_triangular: (torch.linalg.solve_triangular,),
    _inv: (torch.linalg.inv, torch.inverse, Tensor.inverse),
    _inv_ex: (torch.linalg.inv_ex,),
    _cholesky_inverse: (torch.cholesky_inverse, Tensor.cholesky_inverse),
    _slogdet: (torch.linalg.slogdet,),
    _old_slogdet: (torch.slogdet, Tensor.slogdet),
    _lstsq: (torch.linalg.lstsq,),
    _eigh: (torch.linalg.eigh,),
    _eigvalsh: (torch.linalg.eigvalsh,),
    _svd: (torch.linalg.svd,),
    _svdvals: (torch.linalg.svdvals,),
}
