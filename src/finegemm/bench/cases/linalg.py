"""The factorizations and what is made of them, beside torch's with each of its libraries."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import finegemm as fg
from finegemm.bench.cases.high_precision import DTYPES
from finegemm.bench.contenders import Contender
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.reference.residuals import row_order

PROBES = 4
REFLECTORS = 4096  # at a time: cuSOLVER's ormqr refuses the largest matrices
SVD_DRIVERS = "gesvdj", "gesvd"

Pair = tuple[Tensor, Tensor]


class Problem(NamedTuple):
    cubes: float  # the classical algorithm's flops, over n^3
    run: Callable[..., Any]  # takes the library, the matrix, a few vectors and the keywords
    sides: Callable[[Tensor, Tensor, Any], Pair]  # of an equation that the matrix, the vectors and the result satisfy
    matrix: str = "general"  # or "symmetric", "definite" or "factor"
    drivers: tuple[str, ...] = ()  # of torch's, on a GPU


def _function(library: Any, name: str) -> Any:
    return getattr(library, name, None) or getattr(torch, name)


def _plainly(name: str) -> Callable[..., Any]:
    return lambda library, a, x, **where: _function(library, name)(a, **where)


def _lu_sides(a: Tensor, x: Tensor, result: Pair) -> Pair:
    upper = result[0].triu() @ x
    return result[0].tril(-1) @ upper + upper, (a @ x)[row_order(result[1], len(a))]


def _qr_sides(a: Tensor, x: Tensor, result: Pair) -> Pair:
    found = result[0].triu() @ x
    for first in reversed(range(0, len(a), REFLECTORS)):
        some = slice(first, first + REFLECTORS)
        found[first:] = torch.ormqr(result[0][first:, some], result[1][some], found[first:])
    return found, a @ x


def _squares(a: Tensor, x: Tensor, values: Tensor) -> Pair:
    """Another route to the singular values, so that torch's are not compared with themselves."""
    return values * values.abs(), torch.linalg.eigvalsh(a.mT @ a).flip(0)


def _shifted_squares(a: Tensor, x: Tensor, values: Tensor) -> Pair:
    """Likewise for eigenvalues. The shift makes them all positive, so that their signs and order count."""
    shifted, shift = a.clone(), 2 * values.abs().max()
    shifted.diagonal().add_(shift)
    return (values + shift).square(), torch.linalg.eigvalsh(shifted @ shifted)


def _likelihood_gradient(library: Any, a: Tensor, x: Tensor, **where: Any) -> Tensor:
    """Of a Gaussian process with that covariance, under `accelerate`."""
    a = a.detach().requires_grad_()
    with torch.enable_grad(), nullcontext() if library is torch.linalg else fg.accelerate():
        lower = library.cholesky(a, **where)
        fit = torch.linalg.solve_triangular(lower, x[:, :1], upper=False).square().sum()
        return torch.autograd.grad(fit + 2 * lower.diagonal().log().sum(), a)[0]


PROBLEMS = {
    "lu": Problem(2 / 3, _plainly("lu_factor"), _lu_sides),
    "cholesky": Problem(1 / 3, _plainly("cholesky"), lambda a, x, y: (y @ (y.mT @ x), a @ x), "definite"),
    "qr": Problem(4 / 3, _plainly("geqrf"), _qr_sides),
    "solve": Problem(
        2 / 3, lambda library, a, x, **where: library.solve(a, x[:, 0], **where), lambda a, x, y: (a @ y, x[:, 0])
    ),
    "inv": Problem(2, _plainly("inv"), lambda a, x, y: (a @ (y @ x), x)),
    "lstsq": Problem(
        4 / 3, lambda library, a, x, **where: library.lstsq(a, x, driver="gels", **where), lambda a, x, y: (a @ y[0], x)
    ),
    "cholesky_solve": Problem(
        2,
        lambda library, a, x, **where: _function(library, "cholesky_solve")(a + a.mT, a, **where),
        lambda a, x, y: (a @ (a.mT @ (y @ x)), a @ x + a.mT @ x),
        "factor",
    ),
    "likelihood": Problem(
        1, _likelihood_gradient, lambda a, x, y: (a @ (y @ (a @ x)), a @ x - x[:, :1] * (x[:, 0] @ x)), "definite"
    ),
    "eigh": Problem(4, _plainly("eigh"), lambda a, x, y: (y[1] @ (y[0][:, None] * (y[1].mT @ x)), a @ x), "symmetric"),
    "eigvalsh": Problem(4 / 3, _plainly("eigvalsh"), _shifted_squares, "symmetric"),
    "svd": Problem(
        26, _plainly("svd"), lambda a, x, y: (y.U @ (y.S[:, None] * (y.Vh @ x)), a @ x), drivers=SVD_DRIVERS
    ),
    "svdvals": Problem(8 / 3, _plainly("svdvals"), _squares, drivers=SVD_DRIVERS),
}


class Workload:
    """The shape is the side and the number of parts, which all lie on the one device. "qr" is geqrf.

    A "coupled" matrix holds two interleaved systems, with entries 2^-60 as large between them. So does every Schur
    complement, and the guard refuses each update.
    """

    copies = 1

    def __init__(self, case: Case, device: torch.device, seconds: float = 0) -> None:
        (name, dtype, *data), (side, parts) = case.kind.split(), case.shape
        generator = torch.Generator(device).manual_seed(0)
        self.a, self.x = (
            torch.randn(side, n, dtype=DTYPES[dtype], device=device, generator=generator) for n in (side, PROBES)
        )
        self.problem, self.is_coupled = PROBLEMS[name], data == ["coupled"]
        if self.is_coupled:
            self.a[::2, 1::2] *= 2.0**-60
            self.a[1::2, ::2] *= 2.0**-60
        if self.problem.matrix != "general":
            self.a = self.a + self.a.mT
        if self.problem.matrix in ("definite", "factor"):
            self.a.diagonal().add_(4 * side**0.5)
        if self.problem.matrix == "factor":
            self.a = torch.linalg.cholesky(self.a)
        self.where = {"devices": [device] * parts} if parts > 1 else {}
        self.flops, self.bytes = round(self.problem.cubes * side**3), 2 * self.a.nbytes

    def run(self, library: Any, **where: Any) -> Any:
        return self.problem.run(library, self.a, self.x, **where)

    def residual(self, result: Any) -> float:
        """Of a few vectors, in units of u."""
        found, expected = self.problem.sides(self.a, self.x, result)
        error = (found - expected).norm() / expected.norm() / (torch.finfo(self.a.dtype).eps / 2)
        return error.nan_to_num(torch.inf).item()


def _by_torch(work: Workload, library: str) -> Call:
    def call(i: int) -> Any:
        before = torch.backends.cuda.preferred_linalg_library()
        torch.backends.cuda.preferred_linalg_library(library)
        try:
            return work.run(torch.linalg)
        finally:
            torch.backends.cuda.preferred_linalg_library(before)

    return call


def _by_driver(work: Workload, driver: str) -> Call:
    return lambda i: work.run(torch.linalg, driver=driver)


def contenders(work: Workload) -> list[Contender]:
    """Each may have three times the residual of torch's default.

    MAGMA sits out the eigenproblems, where it takes over 20 times as long as that default.
    """
    allowed = 3 * max(work.residual(work.run(torch.linalg)), 1)
    calls: dict[str, Call] = {OURS: lambda i: work.run(fg.linalg, **work.where)}
    if work.is_coupled:
        calls["never emulated"] = lambda i: work.run(fg.linalg, **work.where, emulate="never")
    elif work.where:
        calls["one part"] = lambda i: work.run(fg.linalg)
    elif work.a.is_cuda and work.problem.drivers:
        calls |= {name: _by_driver(work, name) for name in work.problem.drivers}
    elif work.a.is_cuda and len(work.a) >= 8192 and torch.cuda.has_magma and work.problem.matrix != "symmetric":
        calls |= {name: _by_torch(work, name.lower()) for name in ("cuSOLVER", "MAGMA")}
    else:
        calls["torch"] = lambda i: work.run(torch.linalg)
    return [Contender(name, "plain", x, lambda call: work.residual(call(0)) / allowed) for name, x in calls.items()]
