"""Each routine on one matrix and a team, with the arguments and results of the torch operator that it stands for."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.panels import Method
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.linalg import config, lookahead, sweeps
from finegemm.linalg.lookahead import Chosen
from finegemm.linalg.methods import Cholesky, EmulatedLu, Lu, Qr
from finegemm.linalg.refinement import LOW_PRECISION, Refiner
from finegemm.linalg.spread import BlockCyclic, Spread
from finegemm.linalg.sweeps import Sides
from finegemm.linalg.system import System
from finegemm.linalg.teams import Team
from finegemm.ops.emulation import devices
from finegemm.ops.emulation.product import Refusal


def _first(failures: Tensor) -> Tensor:
    """LAPACK's info: the first index, counted from 1, or 0."""
    index = failures.nonzero()[0, 0].item() + 1 if failures.any() else 0
    return torch.tensor(index, dtype=torch.int32, device="cpu")


class Job:
    """One call's team and settings, and the route that the monitor is told of."""

    def __init__(self, team: Team, settings: Settings) -> None:
        self.team, self.settings, self.route, self.moduli = team, settings, "panel by panel", 0

    def block(self, method: Method, a: Tensor) -> int:
        return config.block_for(method, a.shape[0], a.shape[1], self.team.size)

    def factor(self, a: Tensor, method: type[Chosen], adjoint: bool = False) -> Chosen:
        matrix = self.team.spread(a, self.block(method.METHOD, a), adjoint, method.READS_ABOVE_THE_DIAGONAL)
        return self.noted(lookahead.factor(self.team, matrix, method, self.settings))

    def noted(self, worker: Chosen, how: str = "") -> Chosen:
        self.route, self.moduli = f"blocks of {worker.matrix.cyclic.block}{how}", worker.updates.moduli
        self.route += ", with updates refused by the guard" * worker.updates.was_refused
        return worker

    def on_sides(self, b: Tensor, left: bool, act: Callable[[Sides], None]) -> Tensor:
        """Acts on the columns of a copy of b, or for `left=False` of its adjoint."""
        team, count = self.team, b.shape[left]
        if count > config.FEW_COLUMNS and not team.is_whole(b):
            act(sides := team.spread(b, ceil_div(count, team.size), adjoint=not left))
            return team.collect(sides, b, adjoint=not left)
        x = team.whole(b)
        act(x := (x if left else x.mH).clone(memory_format=torch.contiguous_format))
        return team.replicated(x if left else x.conj_physical_().mT, b)


def lu_factor(job: Job, a: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    worker = job.factor(a, Lu)
    info = _first(lookahead.diagonal_of(job.team, worker.matrix) == 0)
    return job.team.collect(worker.matrix, a), job.team.replicated(worker.pivots, a), info


def cholesky(job: Job, a: Tensor, upper: bool) -> tuple[Tensor, ...]:
    matrix = job.factor(a, Cholesky, adjoint=upper).matrix
    info = _first(lookahead.diagonal_of(job.team, matrix).isnan())
    return job.team.collect(matrix, a, adjoint=upper), info


def geqrf(job: Job, a: Tensor) -> tuple[Tensor, ...]:
    worker = job.factor(a, Qr)
    return job.team.collect(worker.matrix, a), job.team.replicated(worker.tau, a)


def _identity(team: Team, rows: int, cyclic: BlockCyclic, dtype: torch.dtype) -> Spread:
    eye = team.blank(rows, cyclic, dtype)
    for part, share in eye.shares.items():
        share.zero_().scatter_(0, cyclic.owned(part, share.device)[None], 1)
    return eye


def qr(job: Job, a: Tensor, mode: str) -> tuple[Tensor, ...]:
    team, worker = job.team, job.factor(a, Qr)
    packed, (rows, columns) = worker.matrix, a.shape
    inner, cyclic = rows if mode == "complete" else min(rows, columns), packed.cyclic
    if mode == "r":
        q = team.replicated(torch.empty(0, dtype=a.dtype, device=team.home), a)
    else:
        eye = _identity(team, rows, cyclic._replace(columns=inner), a.dtype)
        sweeps.reflect(team, packed, worker.tau, eye, cyclic.block, False, job.settings, eye=True)
        q = team.collect(eye, a)
    tops = {part: share[:inner].clone() if inner < rows else share for part, share in packed.shares.items()}
    r = packed._replace(rows=inner, shares=tops)
    for span in cyclic.spans():
        if span.owner in r.shares:
            r.view(span).triu_(-span.first)
    return q, team.collect(r, a)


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
    return (job.on_sides(b, left, lambda x: sweeps.solve_by_lu(team, factors, order, x, block, adjoint == left)),)


def cholesky_solve(job: Job, b: Tensor, factor: Tensor, upper: bool) -> tuple[Tensor, ...]:
    block = job.block("cholesky", factor)
    matrix = job.team.lend(factor, block)

    def act(sides: Sides) -> None:
        for adjoint in upper, not upper:
            sweeps.substitute(job.team, matrix, sides, block, upper, adjoint, unit=False)

    return (job.on_sides(b, True, act),)


def solve_triangular(
    job: Job, a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool
) -> tuple[Tensor, ...]:
    team, block = job.team, job.block("lu", a)
    matrix = team.lend(a, block)
    return (job.on_sides(b, left, lambda x: sweeps.substitute(team, matrix, x, block, upper, not left, unitriangular)),)


def ormqr(job: Job, a: Tensor, tau: Tensor, other: Tensor, left: bool, transpose: bool) -> tuple[Tensor, ...]:
    team, block, adjoint = job.team, job.block("qr", a), transpose == left
    packed, tau = team.lend(a, block), team.whole(tau)
    return (job.on_sides(other, left, lambda x: sweeps.reflect(team, packed, tau, x, block, adjoint, job.settings)),)


class Solver:
    """Solves with a matrix or its adjoint. It factors when it must, and keeps the factors."""

    def __init__(self, job: Job, a: Tensor) -> None:
        self.job, self._a = job, a
        self._refiner: Refiner | None = None
        self._full: Lu | None = None
        self.info = torch.zeros((), dtype=torch.int32, device="cpu")

    def _method_to_refine(self, count: int) -> type[Lu] | None:
        """How to factor in FP32, if that is faster. A smaller FP64 factorization is bound by its panels."""
        a, team, settings = self._a, self.job.team, self.job.settings
        fits = 0 < count <= config.FEW_COLUMNS and len(a) > config.NEVER_REFINED
        if self._full or a.dtype not in LOW_PRECISION or settings.emulate == "never" or not fits:
            return None
        backend = backends.choose(settings.backend, team.home)
        if team.size > 1 or settings.emulate == "always" or not backend.factorizes:
            return Lu
        rates = devices.rates_of(backend.name, team.home)
        if rates.fp32_flops > 4 * rates.fp64_flops:
            return Lu
        return EmulatedLu if len(a) >= config.SMALLEST_REFINED[count > 1] else None

    def _lent(self) -> Spread:
        return self.job.team.lend(self._a, self.job.block("lu", self._a))

    def _solve_by_refining(self, x: Tensor, method: type[Lu], adjoint: bool) -> None:
        """In place, from FP32 factors if they will do."""
        job = self.job
        with suppress(Refusal):  # not handled in an `except`, whose traceback would keep the FP32 matrix alive
            self._refiner = self._refiner or Refiner(job.team, self._lent(), method, job.settings)
        if not self._refiner:
            self._solve_in_full(x, adjoint)
            job.route += ", after the guard refused FP32"
        elif (solution := self._refiner.solve(x, adjoint)) is None:
            self._refiner = None
            error = self._solve_a_hard_system(x, adjoint)
            job.route += f", after refinement stalled; backward error {error:.0e}"
        else:
            job.noted(self._refiner.worker, f" in FP32, {self._refiner.iterations} GMRES iterations")
            x.copy_(solution)

    def _solve_in_full(self, sides: Sides, adjoint: bool) -> None:
        if self._full is None:
            self._full = self.job.factor(self._a, Lu)
            self.info = _first(lookahead.diagonal_of(self.job.team, self._full.matrix) == 0)
        factors = self._full.matrix
        sweeps.solve_by_lu(self.job.team, factors, self._full.order, sides, factors.cyclic.block, adjoint)

    def _solve_a_hard_system(self, b: Tensor, adjoint: bool) -> float:
        """In place, in full precision and refined. Gives the backward error."""

        def solved(sides: Tensor, _: object = None) -> Tensor:
            self._solve_in_full(x := sides.clone(memory_format=torch.contiguous_format), adjoint)
            return x

        x, system = solved(b), System(self.job.team, self._lent(), adjoint, self.job.settings)
        x, errors = system.refined(x, b, solved, torch.finfo(b.dtype).eps)
        b.copy_(x)
        return errors.max().item()

    def solve(self, b: Tensor, left: bool, adjoint: bool = False) -> Tensor:
        adjoint = adjoint == left

        def act(sides: Sides) -> None:
            if isinstance(sides, Tensor) and (method := self._method_to_refine(sides.shape[1])):
                self._solve_by_refining(sides, method, adjoint)
            else:
                self._solve_in_full(sides, adjoint)

        return self.job.on_sides(b, left, act)


def solve(job: Job, a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, ...]:
    solver = Solver(job, a)
    return solver.solve(b, left), solver.info
