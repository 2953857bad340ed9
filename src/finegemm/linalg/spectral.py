"""The routines for eigenvalues and singular values, with the arguments and results of torch's operators."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from finegemm.base.torch_private import check_linalg_errors
from finegemm.linalg import band, config, polar
from finegemm.linalg.algebra import Algebra, scale, together
from finegemm.linalg.eigensolver import ONE_LEAF, Eigensolver, widened
from finegemm.linalg.job import Job
from finegemm.linalg.polishing import polish
from finegemm.linalg.spread import Spread

NOT_CONVERGED, NOT_FINITE = 1, -4  # LAPACK's info. Only the SVD has the second.
DIAGONAL = "diagonal"  # the route of such a matrix


def _fail(name: str, info: int) -> NoReturn:
    check_linalg_errors(torch.tensor(info, dtype=torch.int32, device="cpu"), name, is_matrix=True)
    raise AssertionError(f"torch has no error for {name}'s info {info}")


def _normalize(algebra: Algebra, a: Spread, name: str, info: int) -> tuple[float, float]:
    """Brings the largest entry near 1. Gives two powers of two that undo this, since one might overflow."""
    largest = algebra.norms(a, math.inf).max().item() if a.rows * a.cyclic.columns else 0
    if not math.isfinite(largest):
        _fail(name, info)
    exponent = math.frexp(largest)[1]
    powers = 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)
    for power in powers:
        scale(a, 1 / power)
    return powers


def _values(job: Job, values: Tensor, powers: tuple[float, float], like: Tensor) -> Tensor:
    return job.team.replicated((values * powers[0] * powers[1]).to(job.team.home), like)


def _centre(algebra: Algebra, a: Spread) -> float:
    """The mean eigenvalue, if taking it off halves the norm, and with that the reduction's rounding."""
    mean = algebra.diagonal(a).real.mean().item()
    return mean if mean**2 >= 0.75 * algebra.norms(a, 2).square().mean().item() else 0


def _eigenpairs(algebra: Algebra, a: Spread, vectors: bool) -> tuple[Tensor, Spread | None]:
    """In any order. It may overwrite the matrix, unless several parts find its vectors."""
    job = algebra.job
    if algebra.is_diagonal(a):
        job.route = DIAGONAL
        return algebra.diagonal(a).real, algebra.identity(a.rows, a.rows) if vectors else None
    if not vectors:
        algebra.add_to_diagonal(a, -(shift := _centre(algebra, a)))
        return band.eigenvalues(algebra, a) + shift, None
    smallest = config.SMALLEST_SPLIT if job.settings.emulate == "always" else config.smallest("eigh", a.dtype)
    if job.team.size == 1 and a.rows >= smallest:
        return band.eigenpairs(algebra, a)
    pairs, job.route = (solver := Eigensolver(algebra)).solve(a), solver.route
    return pairs


def _hermitian(algebra: Algebra, a: Tensor, triangle: str) -> tuple[Spread, tuple[float, float]]:
    algebra.mirror(matrix := algebra.spread(a, adjoint=triangle.upper() == "U"))
    return matrix, _normalize(algebra, matrix, "linalg.eigh", NOT_CONVERGED)


def _eigh(job: Job, a: Tensor, triangle: str, vectors: bool) -> tuple[Tensor, ...]:
    matrix, powers = _hermitian(algebra := Algebra(job), a, triangle)
    values, found = _eigenpairs(algebra, matrix, vectors)
    if found and job.route not in (DIAGONAL, ONE_LEAF):
        matrix = matrix if job.team.size > 1 else _hermitian(algebra, a, triangle)[0]
        values = polish(algebra, matrix, found, values, found)
    values, order = values.sort(stable=True)  # even cuSOLVER's may be out of order by a rounding
    return _values(job, values, powers, a), *([job.team.collect(algebra.columns([found], order), a)] if found else [])


def eigh(job: Job, a: Tensor, UPLO: str) -> tuple[Tensor, ...]:  # noqa: N803
    return _eigh(job, a, UPLO, vectors=True)


def eigvalsh(job: Job, a: Tensor, UPLO: str) -> tuple[Tensor, ...]:  # noqa: N803
    return _eigh(job, a, UPLO, vectors=False)


def _diagonalized(algebra: Algebra, a: Spread, vectors: bool) -> tuple[Tensor, list[Spread]]:
    """The diagonal D for which A = U D V^H, and the unitary U and V if wanted."""
    if algebra.is_diagonal(a):
        algebra.job.route = DIAGONAL
        return algebra.diagonal(a), [algebra.identity(a.rows, a.rows)] * 2 if vectors else []
    unitary = a.map(torch.clone)
    if (steps := polar.to_polar_factor(algebra, unitary)) is None:
        _fail("linalg.svd", NOT_CONVERGED)
    algebra.symmetrize(hermitian := algebra.inner(unitary, a))
    values, v = _eigenpairs(algebra, hermitian, vectors)
    algebra.job.route = f"{steps} polar steps, {algebra.job.route}"
    if not v:
        return values, []
    u = algebra.times(unitary, v)
    del unitary, hermitian
    return polish(algebra, a, u, values, v), [u, v]


def _square_svd(algebra: Algebra, a: Spread, vectors: bool) -> tuple[Tensor, list[Spread]]:
    """The values on the host, and U and V if wanted."""
    if a.rows < config.SMALLEST_SPLIT:
        left, values, right = torch.linalg.svd(widened(algebra.gathered(a)))
        algebra.job.route = ONE_LEAF
        bases = [algebra.scattered(x.to(a.dtype)) for x in (left, right.mH.resolve_conj())]
        return algebra.team.agreed(values.to(a.dtype.to_real())).cpu(), bases
    signed, bases = _diagonalized(algebra, a, vectors)
    values, order = signed.abs().sort(descending=True, stable=True)  # rounding may leave the smallest negative
    if not vectors:
        return values, []
    (u, v), signs = (algebra.columns([basis], order) for basis in bases), signed[order].sgn().where(values > 0, 1)
    for part, share in u.shares.items():
        share.mul_(signs[u.cyclic.owned(part, signs.device)].to(share.device))
    return values, [u, v]


def _svd(job: Job, a: Tensor, vectors: bool, full: bool) -> tuple[Tensor, ...]:
    """A wide matrix is the adjoint of a tall one, and that has the singular values of its R."""
    algebra, is_wide, (side, rows) = Algebra(job), a.shape[0] < a.shape[1], sorted(a.shape)
    matrix = algebra.spread(a, adjoint=is_wide)
    powers = _normalize(algebra, matrix, "linalg.svd", NOT_FINITE)
    tau = algebra.geqrf(matrix) if rows > side else None
    values, bases = _square_svd(algebra, matrix if tau is None else algebra.r_of(matrix, side), vectors)
    values = _values(job, values, powers, a)
    if not vectors:
        return (values,)
    if tau is not None:
        small, bases[0] = bases[0], algebra.identity(rows, rows if full else side)
        for share, top in together(bases[0], algebra.team.redistributed(small, bases[0].cyclic._replace(columns=side))):
            share[:side, : top.shape[1]] = top
        algebra.reflect(matrix, tau, bases[0])
    u, v = bases[:: -1 if is_wide else 1]
    return job.team.collect(u, a), values, job.team.collect(v, a, adjoint=True)


def svd(job: Job, a: Tensor, full_matrices: bool, **_: Any) -> tuple[Tensor, ...]:
    return _svd(job, a, vectors=True, full=full_matrices)


def svdvals(job: Job, a: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return _svd(job, a, vectors=False, full=False)
