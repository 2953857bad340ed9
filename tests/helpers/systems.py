"""Linear systems whose small entries matter, and their errors entry by entry."""

import math
from typing import NamedTuple

import torch
from support import FP32, FP64

import finegemm as fg

STRUCTURES = ["dominant", "sparse", "banded", "graded", "poisson", "dense M"]
SCALINGS = ["none", "rows", "columns", "both"]
_ROWS_AT_A_TIME = 1024


def _poisson(side, shift, device):
    """On a square grid, with the points shuffled."""
    width, points = math.isqrt(side), torch.randperm(side, device=device)
    x, y = points % width, points // width
    a = -((x[:, None] - x).abs() + (y[:, None] - y).abs() == 1).to(FP64)
    return a.fill_diagonal_(4 + shift)


def _matrix(structure, side, device, symmetric):
    if structure == "poisson":
        return _poisson(side, 100 if side < 1000 else 2, device)
    a, places = torch.randn(side, side, dtype=FP64, device=device), torch.arange(side, device=device)
    distance = (places[:, None] - places).abs()
    if structure == "sparse":
        a *= torch.rand_like(a) < 4 / side
    elif structure == "banded":
        a *= distance < side // 4
    elif structure != "dominant":
        a *= torch.exp2(distance * (-60 / side))
    a = (a + a.mT) / 2 if symmetric else a
    if structure == "dominant":
        return (0.48 / side**0.5 * a).add_(4 * torch.eye(side, device=device))
    a = -a.abs() if structure == "dense M" else a
    a.fill_diagonal_(0).diagonal().copy_(1 + 2 * a.abs().sum(1))
    return a


def _halves(x):
    high = (scaled := x * (2**27 + 1)) - (scaled - x)
    return high, x - high


def _residual(a, x, b):
    """b - a @ x in twice FP64's precision, by products and sums that keep their rounding errors."""
    (a1, a2), (x1, x2), terms = _halves(a), _halves(-x), a * -x
    lost = (a1 * x1 - terms + a1 * x2 + a2 * x1 + a2 * x2).sum(1)
    terms = torch.cat([terms, b[:, None]], 1)
    while terms.shape[1] > 1:
        p, q = torch.nn.functional.pad(terms, (0, terms.shape[1] % 2)).chunk(2, 1)
        part = (terms := p + q) - p
        lost += ((p - (terms - part)) + (q - part)).sum(1)
    return terms[:, 0] + lost


class System(NamedTuple):
    """A well-conditioned one in FP64, and the powers of two on the rows and columns of the one that is solved."""

    plain: torch.Tensor
    plain_b: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor
    dtype: torch.dtype
    is_positive: bool  # an M-matrix with a point source, so each entry of x is positive and well-conditioned

    @property
    def a(self):
        return (self.rows[:, None] * self.plain * self.columns).to(self.dtype)

    @property
    def b(self):
        return (self.rows * self.plain_b).to(self.dtype)[:, None]

    def errors(self, *solutions):
        """The forward and the componentwise backward error of each, and at least a rounding."""
        a, b, found = self.plain, self.plain_b, []
        factors, magnitudes = torch.linalg.lu_factor(a), a.abs()
        for solution in solutions:
            x = solution[:, 0].double() * self.columns
            pieces = zip(a.split(_ROWS_AT_A_TIME), b.split(_ROWS_AT_A_TIME), strict=True)
            residual = torch.cat([_residual(rows, x, part) for rows, part in pieces])
            error = torch.linalg.lu_solve(*factors, residual[:, None])[:, 0]
            sizes = (x + error).abs() if self.is_positive else (x + error).abs().max()
            both = error.abs() / sizes, residual.abs() / (magnitudes @ x.abs() + b.abs())
            found.append([max(y.nan_to_num(math.inf).max().item(), torch.finfo(self.dtype).eps / 2) for y in both])
        return found


def system(structure, scaling, side, dtype, device, name):
    """For the routine `name`. Cholesky gets a symmetric one, and QR its heaviest rows first, as it needs them."""
    reach, is_positive = 20 if dtype == FP32 else 30, structure in ("poisson", "dense M")
    row_reach = reach if structure == "dominant" else reach // 4  # with more, pivoting on the others goes astray
    rows, columns = (
        torch.randint(-most, most + 1, (side,), device=device).double().mul(scaling in (axis, "both")).exp2()
        for axis, most in (("rows", row_reach), ("columns", reach))
    )
    rows = columns if name == "cholesky" else rows.sort(descending=True).values if name == "qr" else rows
    b = torch.eye(1, side, device=device)[0] if is_positive else torch.randn(side, dtype=FP64, device=device)
    a = _matrix(structure, side, device, name == "cholesky")
    return System(a.to(dtype).double(), b.to(dtype).double(), rows, columns, dtype, is_positive and name != "qr")


def solved(name, library, a, b, **where):
    """By one routine of the library, and torch's triangular solves."""
    if name == "solve":
        return library.solve(a, b, **where)
    if name == "lu":
        return torch.linalg.lu_solve(*library.lu_factor(a, **where), b)
    if name == "cholesky":
        return torch.cholesky_solve(b, library.cholesky(a, **where))
    q, r = library.qr(a, **where)
    return torch.linalg.solve_triangular(r, q.mT @ b, upper=True)


def assert_as_accurate_as_torch(name, case, **where):
    """Gives the monitor's row."""
    a, b = case.a, case.b
    with fg.monitor() as report:
        x = solved(name, fg.linalg, a, b, **where)
    (row,), expected = report.rows, solved(name, torch.linalg, a, b)
    assert row.kernel.startswith("blocks")
    ours, torchs = case.errors(x, expected)
    print(f"forward and backward error: {ours}; torch's: {torchs}; {row.kernel}; {row.moduli} moduli")
    assert ours[0] <= 10 * torchs[0] < 0.1
    assert ours[1] <= 10 * torchs[1]
    assert not case.is_positive or (x > 0).all() or not (expected > 0).all()
    return row


def assert_weighted_rows_fit_as_with_torch(shape, dtype, device, **where):
    """Least squares, with the first ninth of the rows far heavier than the rest."""
    a, truth = (torch.randn(sides, dtype=dtype, device=device) for sides in (shape, (shape[1], 1)))
    a[: len(a) // 9] *= 1e6 if dtype == FP32 else 1e12
    b = (a.double() @ truth.double()).to(dtype)
    found = solved("qr", fg.linalg, a, b, **where), solved("qr", torch.linalg, a, b)
    ours, torchs = ((x - truth).abs().max().item() for x in found)
    print(f"error: {ours}; torch's: {torchs}")
    assert ours <= 10 * torchs
