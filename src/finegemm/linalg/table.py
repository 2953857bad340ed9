"""Each routine beside torch's: what it takes, and what it costs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from finegemm.base.tracing import is_traced
from finegemm.linalg import config, formulas, routines, spectral
from finegemm.linalg.calls import Call, Routine
from finegemm.linalg.gradients import Shortcut
from finegemm.linalg.job import Job
from finegemm.linalg.routing import by_ourselves

_aten: Any = torch.ops.aten
_types: Any = torch.return_types


def _is_square(a: Size, **_: Any) -> bool:
    return a[0] == a[1]


def _is_system(a: Size, b: Size, left: bool = True, **_: bool) -> bool:
    return a[0] == a[1] == b[not left]


def _lu_flops(a: Size, **_: Any) -> float:
    return max(a) * min(a) ** 2 - min(a) ** 3 / 3


def _qr_flops(a: Size, mode: str = "r") -> float:
    rows, steps, columns = a[0], min(a), {"r": 0, "reduced": min(a), "complete": a[0]}[mode]
    forming_q = 4 * rows * columns * steps - 2 * (rows + columns) * steps**2 + 4 * steps**3 / 3 if columns else 0
    return 2 * _lu_flops(a) + forming_q


def _svd_flops(a: Size, vectors: bool) -> float:
    """The classical algorithm's, like every count here. Ours takes several times as many."""
    rows, side = max(a), min(a)
    return 6 * rows * side**2 + 20 * side**3 if vectors else 4 * rows * side**2 - 4 * side**3 / 3


def _eigvalsh_by_eigh(job: Job, a: Tensor, triangle: str) -> Sequence[Tensor]:
    """The values' gradient needs the vectors."""
    return by_ourselves(Call(EIGH, (a,), {"UPLO": triangle}), job)[:1]


def _svdvals_by_torch(a: Any, driver: str | None, **out: Any) -> Tensor:
    """With its faster driver."""
    is_one_matrix = not is_traced() and isinstance(a, Tensor) and a.is_cuda and a.ndim == 2 and not a.requires_grad
    if driver is None and is_one_matrix and min(a.shape) not in config.JACOBI_SIDES.get(a.dtype, ()):
        driver = "gesvd"
    return torch.linalg.svdvals(a, driver=driver, **out)


def _svdvals_by_svd(job: Job, a: Tensor, driver: None) -> Sequence[Tensor]:
    return by_ourselves(Call(SVD, (a,), {"full_matrices": False, "driver": driver}), job)[1:2]


LU_FACTOR = Routine(
    routines.lu_factor,
    torch.linalg.lu_factor,
    _aten.linalg_lu_factor_ex,
    axes={"A": 2},
    fits=lambda a, pivot: pivot,
    flops=_lu_flops,
    result=_types.linalg_lu_factor,
    result_dtypes=lambda dtype: [dtype, torch.int32],
    error_name="torch.linalg.lu_factor",
)
CHOLESKY = Routine(
    routines.cholesky,
    torch.linalg.cholesky,
    _aten.linalg_cholesky_ex,
    axes={"A": 2},
    fits=_is_square,
    flops=lambda a, upper: _lu_flops(a) / 2,
    error_name="linalg.cholesky",
    shortcut=Shortcut(formulas.cholesky),
)
GEQRF = Routine(
    routines.geqrf,
    torch.geqrf,
    _aten.geqrf,
    axes={"input": 2},
    fits=lambda a: True,
    flops=_qr_flops,
    result=_types.geqrf,
    result_dtypes=lambda dtype: [dtype] * 2,
)
QR = Routine(
    routines.qr,
    torch.linalg.qr,
    _aten.linalg_qr,
    axes={"A": 2},
    fits=lambda a, mode: mode in ("reduced", "complete", "r"),
    flops=_qr_flops,
    result=_types.linalg_qr,
    result_dtypes=lambda dtype: [dtype] * 2,
)
SOLVE = Routine(
    routines.solve,
    torch.linalg.solve,
    _aten.linalg_solve_ex,
    axes={"A": 2, "B": 2},
    fits=_is_system,
    flops=lambda a, b, left: _lu_flops(a) + 2 * a[0] * b.numel(),
    error_name="torch.linalg.solve",
    takes_vectors=True,
    with_gradient=formulas.Solve.apply,
)
LU_SOLVE = Routine(
    routines.lu_solve,
    torch.linalg.lu_solve,
    _aten.linalg_lu_solve,
    axes={"LU": 2, "pivots": 1, "B": 2},
    factors=False,
    fits=lambda lu, pivots, b, **options: _is_system(lu, b, **options) and pivots[0] == lu[0],
    flops=lambda lu, pivots, b, **_: 2 * lu[0] * b.numel(),
)
CHOLESKY_SOLVE = Routine(
    routines.cholesky_solve,
    torch.cholesky_solve,
    _aten.cholesky_solve,
    axes={"B": 2, "L": 2},
    factors=False,
    matrix=1,
    fits=lambda b, factor, upper: _is_system(factor, b),
    flops=lambda b, factor, upper: 2 * factor[0] * b.numel(),
    shortcut=Shortcut(formulas.cholesky_solve, keeps=slice(1, 2)),
)
SOLVE_TRIANGULAR = Routine(
    routines.solve_triangular,
    torch.linalg.solve_triangular,
    _aten.linalg_solve_triangular,
    axes={"A": 2, "B": 2},
    factors=False,
    fits=_is_system,
    flops=lambda a, b, **_: a[0] * b.numel(),
)
ORMQR = Routine(
    routines.ormqr,
    torch.ormqr,
    _aten.ormqr,
    axes={"input": 2, "tau": 1, "other": 2},
    factors=False,
    fits=lambda a, tau, other, left, transpose: other[not left] == a[0] and tau[0] == min(a),
    flops=lambda a, tau, other, left, transpose: (4 * a[0] - 2 * tau[0]) * tau[0] * other[left],
)
LU = Routine(
    routines.lu,
    torch.linalg.lu,
    _aten.linalg_lu,
    axes={"A": 2},
    fits=LU_FACTOR.fits,
    flops=_lu_flops,
    result=_types.linalg_lu,
    result_dtypes=lambda dtype: [dtype] * 3,
)
INV = Routine(
    routines.inv,
    torch.linalg.inv,
    _aten.linalg_inv_ex,
    axes={"A": 2},
    fits=_is_square,
    flops=lambda a: 2 * a[0] ** 3,
    error_name="linalg.inv",
)
SLOGDET = Routine(
    routines.slogdet,
    torch.linalg.slogdet,
    _aten.linalg_slogdet,
    axes={"A": 2},
    fits=_is_square,
    flops=_lu_flops,
    result=_types.linalg_slogdet,
    result_dtypes=lambda dtype: [dtype, dtype.to_real()],
    with_gradient=formulas.Slogdet.apply,
)
LSTSQ = Routine(
    routines.lstsq,
    torch.linalg.lstsq,
    _aten.linalg_lstsq,
    axes={"A": 2, "B": 2},
    fits=lambda a, b, rcond, driver: a[0] == b[0] and driver == "gels",
    flops=lambda a, b, **_: _qr_flops(a) + (4 * max(a) - min(a)) * min(a) * b[1],
    takes_vectors=True,
    gpu_defaults={"driver": "gels"},
    broadcasts=False,
    result=_types.linalg_lstsq,
    result_dtypes=lambda dtype: [dtype, dtype.to_real(), torch.int64, dtype.to_real()],
)
CHOLESKY_INVERSE = Routine(
    routines.cholesky_inverse,
    torch.cholesky_inverse,
    _aten.cholesky_inverse,
    axes={"L": 2},
    factors=False,
    fits=_is_square,
    flops=_lu_flops,
)
EIGH = Routine(
    spectral.eigh,
    torch.linalg.eigh,
    _aten.linalg_eigh,
    axes={"A": 2},
    fits=lambda a, **options: _is_square(a) and options["UPLO"].upper() in ("L", "U"),
    flops=lambda a, **_: 4 * a[0] ** 3,
    result=_types.linalg_eigh,
    result_dtypes=lambda dtype: [dtype.to_real(), dtype],
    has_phases=True,
)
EIGVALSH = Routine(
    spectral.eigvalsh,
    torch.linalg.eigvalsh,
    _aten.linalg_eigvalsh,
    axes={"A": 2},
    fits=EIGH.fits,
    flops=lambda a, **_: 4 * a[0] ** 3 / 3,
    result_dtypes=lambda dtype: [dtype.to_real()],
    with_gradient=_eigvalsh_by_eigh,
)
SVD = Routine(
    spectral.svd,
    torch.linalg.svd,
    _aten.linalg_svd,
    axes={"A": 2},
    fits=lambda a, driver, **_: driver is None,
    flops=lambda a, **_: _svd_flops(a, vectors=True),
    result=_types.linalg_svd,
    result_dtypes=lambda dtype: [dtype, dtype.to_real(), dtype],
    has_phases=True,
)
SVDVALS = Routine(
    spectral.svdvals,
    _svdvals_by_torch,
    _aten.linalg_svdvals,
    axes={"A": 2},
    fits=SVD.fits,
    flops=lambda a, **_: _svd_flops(a, vectors=False),
    result_dtypes=lambda dtype: [dtype.to_real()],
    with_gradient=_svdvals_by_svd,
)
