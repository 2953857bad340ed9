"""A linear system whose matrix is spread over a team, and iterative refinement on it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from finegemm.linalg.spread import Spread
from finegemm.linalg.teams import Team

MOST_STEPS = 5  # as in LAPACK
MAGNITUDE_BYTES = 1 << 28  # of |A| at a time

Correction = Callable[[Tensor, Tensor], Tensor | None]  # from the residual and x; None if it finds none


def _magnitudes_times(matrix: Tensor, x: Tensor) -> Tensor:
    """|matrix| @ x, in pieces that are contiguous if the matrix is."""
    step, by_rows = max(MAGNITUDE_BYTES // (max(matrix.shape) * matrix.itemsize), 1), matrix.stride(1) == 1
    if by_rows:
        return torch.cat([rows.abs() @ x for rows in matrix.split(step)])
    total = x.new_zeros(len(matrix), x.shape[1])
    for columns, rows in zip(matrix.split(step, 1), x.split(step), strict=True):
        total.addmm_(columns.abs(), rows)
    return total


class System:
    """Of the matrix, or of its adjoint. Every process has the vectors whole, as the columns of a matrix."""

    def __init__(self, team: Team, matrix: Spread, adjoint: bool) -> None:
        self._team, self._matrix, self.adjoint = team, matrix, adjoint
        self._owned = {part: matrix.dealing.owned(part, device) for part, device in team.devices.items()}

    def times(self, x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = torch.mm) -> Tensor:
        team, shares = self._team, self._matrix.shares
        if self.adjoint:
            return team.joined(self._matrix.dealing, {p: multiply(s.mH, x.to(s.device)) for p, s in shares.items()})
        return team.total([multiply(share, x.to(share.device)[self._owned[p]]) for p, share in shares.items()])

    def _errors(self, x: Tensor, b: Tensor, residual: Tensor) -> Tensor:
        """Each column's componentwise backward error: the largest |residual| / (|A||x| + |b|) of any row."""
        shares = residual.abs() / (self.times(x.abs(), _magnitudes_times) + b.abs())
        return self._team.agreed(shares.masked_fill_(residual == 0, 0).nan_to_num_(math.inf, math.inf).amax(0))

    def refined(self, x: Tensor, b: Tensor, correction: Correction, goals: Tensor | float) -> tuple[Tensor, Tensor]:
        """As LAPACK's gerfs: corrects x while its backward error is above the goal, and still halves.

        Gives each column's best iterate, and that one's error.
        """
        best, least = x, torch.full(x.shape[1:], math.inf, dtype=x.dtype.to_real(), device=x.device)
        for steps in range(MOST_STEPS + 1):
            residual = b - self.times(x)
            errors = self._errors(x, b, residual)
            goes_on = steps < MOST_STEPS and bool(self._team.agreed(((errors > goals) & (errors < least / 2)).any()))
            best, least = x.where(errors < least, best), least.minimum(errors)
            if not goes_on or (step := correction(residual, x)) is None:
                break
            x = x + step
        return self._team.agreed(best), least
