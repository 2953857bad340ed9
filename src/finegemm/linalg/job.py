"""One call on a team: the steps that the routines share, and the route that the monitor is told of."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.panels import Method
from finegemm.base import monitoring
from finegemm.base.integers import ceil_div
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.jit.cache import seconds_compiling
from finegemm.linalg import config, lookahead
from finegemm.linalg.lookahead import Chosen, Listener
from finegemm.linalg.spread import Spread
from finegemm.linalg.sweeps import PartsUpdates, Sides, updates_for
from finegemm.linalg.teams import Team
from finegemm.linalg.updates import Updates


class Job:
    def __init__(self, team: Team, settings: Settings, dtype: torch.dtype) -> None:
        self.team, self.settings, self.dtype = team, settings, dtype
        self.route = "panel by panel"
        self._used: list[Updates] = []

    def fresh(self) -> "Job":
        """For another matrix, or for the backward pass."""
        return Job(self.team, self.settings, self.dtype)

    @functools.cached_property
    def updates(self) -> PartsUpdates:
        """Each part's products, outside a factorization."""
        found = updates_for(self.team, self.dtype, self.settings)
        self._used += found.values()
        return found

    @contextmanager
    def monitored(self, work: Work, device: torch.device) -> Iterator[None]:
        if not monitoring.active:
            yield
            return
        before, parts = seconds_compiling(), self.team.size
        with monitoring.timed(work, device) as timing:
            yield
            route = self.route + ", with updates refused by the guard" * any(x.was_refused for x in self._used)
            timing.work = work._replace(
                backend=backends.choose(self.settings.backend, self.team.home).name,
                kernel=route + f", {parts} parts" * (parts > 1),
                moduli=max((x.moduli for x in self._used), default=0),
            )
        monitoring.note_compilation(timing.work, seconds_compiling() - before)

    def block(self, method: Method, a: Tensor) -> int:
        return config.block_for(method, a.shape[0], a.shape[1], self.team.size)

    def factor(
        self, a: Tensor, method: type[Chosen], adjoint: bool = False, listener: Listener | None = None
    ) -> Chosen:
        matrix = self.team.spread(a, self.block(method.METHOD, a), adjoint, method.READS_ABOVE_THE_DIAGONAL)
        return self.factor_in_place(matrix, method, listener)

    def factor_in_place(self, matrix: Spread, method: type[Chosen], listener: Listener | None = None) -> Chosen:
        return self.noted(lookahead.factor(self.team, matrix, method, self.settings, listener))

    def noted(self, worker: Chosen, how: str = "") -> Chosen:
        self.route = f"blocks of {worker.matrix.cyclic.block}{how}"
        self._used.append(worker.updates)
        return worker

    def sides_of(self, b: Tensor, left: bool = True) -> Sides:
        """A copy of b, or for `left=False` of its adjoint."""
        team, count = self.team, b.shape[left]
        if count > config.FEW_COLUMNS and not team.is_whole(b):
            return team.spread(b, ceil_div(count, team.size), adjoint=not left)
        x = team.whole(b)
        return (x if left else x.mH).clone(memory_format=torch.contiguous_format)

    def result_of(self, sides: Sides, b: Tensor, left: bool = True) -> Tensor:
        """The inverse of `sides_of`, which may take over their memory."""
        if isinstance(sides, Spread):
            return self.team.collect(sides, b, adjoint=not left)
        return self.team.replicated(sides if left else sides.conj_physical_().mT, b)
