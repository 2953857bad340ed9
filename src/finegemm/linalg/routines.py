"""Each routine on one matrix and a team, with the arguments and results of the torch operator that it stands for."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.torch_private import check_linalg_errors
from finegemm.linalg import config, sweeps
from finegemm.linalg.algebra import Algebra
from finegemm.linalg.job import Job
from finegemm.linalg.lookahead import diagonal_of, first_of, first_zero
from finegemm.linalg.methods import Cholesky, Lu, Message, Qr, Worker
from finegemm.linalg.solver import Solver
from finegemm.linalg.spread import Span, Spread
from finegemm.linalg.sweeps import Sides


def lu_factor(job: Job, a: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    worker = job.factor(a, Lu)
    info = first_zero(job.team, worker.matrix)
    return job.team.collect(worker.matrix, a), job.team.replicated(worker.pivots, a), info


def lu(job: Job, a: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    factors, pivots, _ = lu_factor(job, a, pivot)
    return tuple(torch.lu_unpack(factors, pivots))


def cholesky(job: Job, a: Tensor, upper: bool) -> tuple[Tensor, ...]:
    matrix = job.factor(a, Cholesky, adjoint=upper).matrix
    info = first_of(diagonal_of(job.team, matrix).isnan())
    return job.team.collect(matrix, a, adjoint=upper), info


def geqrf(job: Job, a: Tensor) -> tuple[Tensor, ...]:
    worker = job.factor(a, Qr)
    return job.team.collect(worker.matrix, a), job.team.replicated(worker.tau, a)


def qr(job: Job, a: Tensor, mode: str) -> tuple[Tensor, ...]:
    team, algebra, worker = job.team, Algebra(job), job.factor(a, Qr)
    inner = a.shape[0] if mode == "complete" else min(a.shape)
    if mode == "r":
        q = team.replicated(torch.empty(0, dtype=a.dtype, device=team.home), a)
    else:
        q = team.collect(algebra.q_of(worker.matrix, worker.tau, inner), a)
    return q, team.collect(algebra.r_of(worker.matrix, inner), a)


def _order_of(pivots: list[int]) -> Tensor:
    order = list(range(len(pivots)))
    for row, pivot in enumerate(pivots):
        if not 1 <= pivot <= len(order):
            raise RuntimeError(f"Pivots given to lu_solve must all be from 1 to LU.size(-2), but one is {pivot}")
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    return torch.tensor(order, dtype=torch.int64, device="cpu")


def lu_solve(job: Job, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> tuple[Tensor, ...]:
    team, block = job.team, job.block("lu", lu)
    order, factors = _order_of(team.whole(pivots).tolist()), team.lend(lu, block)
    sweeps.solve_by_lu(team, factors, order, sides := job.sides_of(b, left), block, adjoint == left, job.updates)
    return (job.result_of(sides, b, left),)


def cholesky_solve(job: Job, b: Tensor, factor: Tensor, upper: bool) -> tuple[Tensor, ...]:
    block = job.block("cholesky", factor)
    matrix, sides = job.team.lend(factor, block), job.sides_of(b)
    for adjoint in upper, not upper:
        sweeps.substitute(job.team, matrix, sides, block, upper, adjoint, False, job.updates)
    return (job.result_of(sides, b),)


def cholesky_inverse(job: Job, factor: Tensor, upper: bool) -> tuple[Tensor, ...]:
    """U^-1 U^-H for A = U^H U. Inverting the lower factor instead would leave a larger residual."""
    algebra = Algebra(job)
    triangle = algebra.lend(factor) if upper else algebra.adjoint(algebra.lend(factor))
    check_linalg_errors(first_zero(job.team, triangle), "cholesky_inverse", is_matrix=True)
    inverse = algebra.triangle_inverse(triangle, upper=True, unit=False)
    return (job.team.collect(algebra.gram_of_lower(algebra.adjoint(inverse)), factor),)


def solve_triangular(
    job: Job, a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool
) -> tuple[Tensor, ...]:
    team, block, sides = job.team, job.block("lu", a), job.sides_of(b, left)
    sweeps.substitute(team, team.lend(a, block), sides, block, upper, not left, unitriangular, job.updates)
    return (job.result_of(sides, b, left),)


def ormqr(job: Job, a: Tensor, tau: Tensor, other: Tensor, left: bool, transpose: bool) -> tuple[Tensor, ...]:
    team, block, sides = job.team, job.block("qr", a), job.sides_of(other, left)
    sweeps.reflect(team, team.lend(a, block), team.whole(tau), sides, block, transpose == left, job.updates)
    return (job.result_of(sides, other, left),)


def solve(job: Job, a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, ...]:
    solver = Solver(job, a)
    return solver.solve(b, left), solver.info


def inv(job: Job, a: Tensor) -> tuple[Tensor, ...]:
    solver = Solver(job, a)
    return solver.inverse(), solver.info


def slogdet(job: Job, a: Tensor) -> tuple[Tensor, ...]:
    return Solver(job, a).slogdet()


def _with_rows(sides: Sides, rows: int) -> Sides:
    """Cut, or padded with zeros."""

    def fitted(x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))

    return fitted(sides) if isinstance(sides, Tensor) else sides.map(fitted)._replace(rows=rows)


def _squared_norms(job: Job, sides: Sides, first: int) -> Tensor:
    """Of the columns, from that row down."""
    if isinstance(sides, Tensor):
        return torch.linalg.vector_norm(sides[first:], dim=0).square()
    return job.team.joined(sides.cyclic, {part: _squared_norms(job, x, first) for part, x in sides.shares.items()})


def lstsq(job: Job, a: Tensor, b: Tensor, **_: Any) -> tuple[Tensor, ...]:
    """LAPACK's gels: by the QR factorization of A, or of its adjoint if that is the tall one."""
    team, (rows, columns), sides = job.team, a.shape, job.sides_of(b)
    shares = sides.shares if isinstance(sides, Spread) else {next(iter(team.devices)): sides}

    def reflect(worker: Worker, span: Span, message: Message) -> None:
        """While the panel's V and T are at hand."""
        if worker.part in shares:
            worker.updates.reflect(message[0], message[1], shares[worker.part][span.first :])

    worker = job.factor(a, Qr, adjoint=rows < columns, listener=reflect if rows >= columns else None)
    packed = worker.matrix
    check_linalg_errors(first_zero(team, packed), "torch.linalg.lstsq", is_matrix=True)
    none = torch.empty(0, dtype=a.dtype.to_real(), device=team.home)
    residuals, sides = _squared_norms(job, sides, columns) if rows > columns else none, _with_rows(sides, columns)
    sweeps.substitute(team, packed, sides, packed.cyclic.block, True, rows < columns, False, job.updates)
    if rows < columns:
        # Forming a block's T takes as long as applying it to half its width of columns.
        block = config.INNER_BLOCK if b.shape[1] <= config.INNER_BLOCK else packed.cyclic.block
        sweeps.reflect(team, packed, worker.tau, sides, block, False, job.updates)
    rest = residuals, residuals.new_empty(0, dtype=torch.int64), residuals.new_empty(0)
    return job.result_of(sides, b), *(team.replicated(x, b) for x in rest)
