"""Each routine beside torch's: what it takes, and what it costs."""

from typing import Any

import torch
from torch import Size

from finegemm.linalg import gradients, routines
from finegemm.linalg.routing import Routine

_aten: Any = torch.ops.aten
_types: Any = torch.return_types


def _is_system(a: Size, b: Size, left: bool = True, **_: bool) -> bool:
    return a[0] == a[1] == b[not left]


def _lu_flops(a: Size, **_: Any) -> float:
    return max(a) * min(a) ** 2 - min(a) ** 3 / 3


def _qr_flops(a: Size, mode: str = "r") -> float:
    rows, steps, columns = a[0], min(a), {"r": 0, "reduced": min(a), "complete": a[0]}[mode]
    forming_q = 4 * rows * columns * steps - 2 * (rows + columns) * steps**2 + 4 * steps**3 / 3 if columns else 0
    return 2 * _lu_flops(a) + forming_q


LU_FACTOR = Routine(
    routines.lu_factor,
    torch.linalg.lu_factor,
    _aten.linalg_lu_factor_ex,
    axes={"A": 2},
    method="lu",
    fits=lambda a, pivot: pivot,
    flops=_lu_flops,
    result=_types.linalg_lu_factor,
    result_dtypes=(None, torch.int32),
    error_name="torch.linalg.lu_factor",
)
CHOLESKY = Routine(
    routines.cholesky,
    torch.linalg.cholesky,
    _aten.linalg_cholesky_ex,
    axes={"A": 2},
    method="cholesky",
    fits=lambda a, upper: a[0] == a[1],
    flops=lambda a, upper: _lu_flops(a) / 2,
    error_name="linalg.cholesky",
)
GEQRF = Routine(
    routines.geqrf,
    torch.geqrf,
    _aten.geqrf,
    axes={"input": 2},
    method="qr",
    fits=lambda a: True,
    flops=_qr_flops,
    result=_types.geqrf,
    result_dtypes=(None, None),
)
QR = Routine(
    routines.qr,
    torch.linalg.qr,
    _aten.linalg_qr,
    axes={"A": 2},
    method="qr",
    fits=lambda a, mode: mode in ("reduced", "complete", "r"),
    flops=_qr_flops,
    result=_types.linalg_qr,
    result_dtypes=(None, None),
    omits_first_result=lambda mode: mode == "r",
)
SOLVE = Routine(
    routines.solve,
    torch.linalg.solve,
    _aten.linalg_solve_ex,
    axes={"A": 2, "B": 2},
    method="lu",
    fits=_is_system,
    flops=lambda a, b, left: _lu_flops(a) + 2 * a[0] * b.numel(),
    error_name="torch.linalg.solve",
    with_gradient=gradients.Solve,
)
LU_SOLVE = Routine(
    routines.lu_solve,
    torch.linalg.lu_solve,
    _aten.linalg_lu_solve,
    axes={"LU": 2, "pivots": 1, "B": 2},
    fits=lambda lu, pivots, b, **options: _is_system(lu, b, **options) and pivots[0] == lu[0],
    flops=lambda lu, pivots, b, **_: 2 * lu[0] * b.numel(),
)
CHOLESKY_SOLVE = Routine(
    routines.cholesky_solve,
    torch.cholesky_solve,
    _aten.cholesky_solve,
    axes={"B": 2, "L": 2},
    matrix=1,
    fits=lambda b, factor, upper: _is_system(factor, b),
    flops=lambda b, factor, upper: 2 * factor[0] * b.numel(),
)
SOLVE_TRIANGULAR = Routine(
    routines.solve_triangular,
    torch.linalg.solve_triangular,
    _aten.linalg_solve_triangular,
    axes={"A": 2, "B": 2},
    fits=_is_system,
    flops=lambda a, b, **_: a[0] * b.numel(),
)
ORMQR = Routine(
    routines.ormqr,
    torch.ormqr,
    _aten.ormqr,
    axes={"input": 2, "tau": 1, "other": 2},
    fits=lambda a, tau, other, left, transpose: other[not left] == a[0] and tau[0] == min(a),
    flops=lambda a, tau, other, left, transpose: (4 * a[0] - 2 * tau[0]) * tau[0] * other[left],
)
