"""A linear system whose matrix is spread over a team, and iterative refinement on it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from finegemm import backends
from finegemm.base.options import Settings
from finegemm.linalg.spread import Spread
from finegemm.linalg.teams import Team

MOST_STEPS = 5  # as in LAPACK

Correction = Callable[[Tensor, Tensor], Tensor | None]  # from the residual and x; None if it finds none


class System:
    """Of the matrix, or of its adjoint. Every process has the vectors whole, as the columns of a matrix."""

    def __init__(self, team: Team, matrix: Spread, adjoint: bool, settings: Settings) -> None:
        self._team, self._matrix, self.adjoint = team, matrix, adjoint
        self._owned = {part: matrix.cyclic.owned(part, device) for part, device in team.devices.items()}
        dtype, devices = matrix.dtype, {share.device for share in matrix.shares.values()}
        self._kernels = {d: backends.choose(settings.backend, d).panel_kernels(dtype, d, settings) for d in devices}

    def times(self, x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = torch.mm) -> Tensor:
        team, shares = self._team, self._matrix.shares
        if self.adjoint:
            return team.joined(self._matrix.cyclic, {p: multiply(s.mH, x.to(s.device)) for p, s in shares.items()})
        return team.total([multiply(share, x.to(share.device)[self._owned[p]]) for p, share in shares.items()])

    def _residual_and_errors(self, x: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """A column's error is componentwise and backward: the largest |residual| / (|A||x| + |b|) of any row."""
        product, bound = self.times(x, lambda a, x: self._kernels[a.device].product_and_bound(a, x)).chunk(2, 1)
        residual = b - product
        shares = (residual.abs() / (bound.real + b.abs())).masked_fill_(residual == 0, 0)
        return residual, self._team.agreed(shares.nan_to_num_(math.inf, math.inf).amax(0))

    def refined(self, x: Tensor, b: Tensor, correction: Correction, goals: Tensor | float) -> tuple[Tensor, Tensor]:
        """As LAPACK's gerfs: corrects x while its backward error is above the goal, and still halves.

        Gives each column's best iterate, and that one's error.
        """
        best, least = x, torch.full(x.shape[1:], math.inf, dtype=x.dtype.to_real(), device=x.device)
        for steps in range(MOST_STEPS + 1):
            residual, errors = self._residual_and_errors(x, b)
            goes_on = steps < MOST_STEPS and bool(self._team.agreed(((errors > goals) & (errors < least / 2)).any()))
            best, least = x.where(errors < least, best), least.minimum(errors)
            if not goes_on or (step := correction(residual, x)) is None:
                break
            x = x + step
        return self._team.agreed(best), least
