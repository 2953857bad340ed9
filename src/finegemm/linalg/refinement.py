"""Solves in FP64 with a factorization in FP32, which preconditions flexible GMRES."""

import math

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.linalg import lookahead, sweeps
from finegemm.linalg.methods import Lu
from finegemm.linalg.spread import Spread
from finegemm.linalg.teams import Team

LOWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
FEWEST_ITERATIONS, MOST_ITERATIONS = 5, 30  # between these it gives up if its pace would need twice the most
# Residuals, in units of u |A||x| in the 1-norm: where GMRES's own estimate may stop it, and what a true one may be.
# Within these ranges they follow the first residual in FP32's units, since an LU in FP64 would leave about as many.
AIMS, ACCEPTED = (0.1, 1.0), (2.0, 10.0)
POLISHED = 0.01  # an easy system, which an LU may solve exactly, is refined towards this for as long as that pays
LARGEST_GROWTH = 2.0**40  # from b to x. Beyond it the matrix may be singular, which FP64 must decide.
_UNIT, _LOWER_UNIT = 2.0**-53, 2.0**-24


def _power_near(x: Tensor) -> Tensor:
    """A power of two in (x / 2, x], or 1 for 0. NaN and Inf give NaN."""
    return torch.where(x == 0, 1, x / (2 * torch.frexp(x)[0]))


def _norms(x: Tensor, order: float, axis: int = 0) -> Tensor:
    return torch.linalg.vector_norm(x, order, axis)


class Refiner:
    """It works on B = A / row_sizes / column_sizes, whose rows and columns have 1-norms near 1."""

    def __init__(self, team: Team, matrix: Spread, lower: Spread, settings: Settings) -> None:
        """`lower` is room for the factors."""
        self._team, self._matrix, self._factors, self.iterations = team, matrix, lower, 0
        self._owned = {part: matrix.dealing.owned(part, device) for part, device in team.devices.items()}
        self._row_sizes = _power_near(team.total([_norms(share, 1, 1) for share in matrix.shares.values()]))[:, None]
        for part, share in matrix.shares.items():
            torch.div(share, self._row_sizes.to(share.device), out=lower.shares[part])
        sizes = {part: _norms(share, 1)[:, None].double() for part, share in lower.shares.items()}
        self._column_sizes = _power_near(self._joined(sizes))  # LU does not mind them, so the factors keep them
        self.worker = lookahead.factor(team, lower, Lu, settings)

    def _joined(self, rows: dict[int, Tensor]) -> Tensor:
        """From each part's rows for its own columns."""
        if self._team.size == 1:
            return rows[0]
        blanks = {part: x.new_zeros(self._matrix.rows, x.shape[1]) for part, x in rows.items()}
        return self._team.total([blanks[part].index_put_((self._owned[part],), x) for part, x in rows.items()])

    def _times(self, x: Tensor, adjoint: bool) -> Tensor:
        shares, x = self._matrix.shares, x / (self._row_sizes if adjoint else self._column_sizes)
        if adjoint:
            return self._joined({p: share.mH @ x.to(share.device) for p, share in shares.items()}) / self._column_sizes
        return self._team.total([s @ x.to(s.device)[self._owned[p]] for p, s in shares.items()]) / self._row_sizes

    def _roughly_solved(self, b: Tensor, adjoint: bool) -> Tensor:
        x = (b * self._column_sizes if adjoint else b).to(self._factors.dtype).contiguous()
        sweeps.solve_by_lu(self._team, self._factors, self.worker.order, x, self._factors.dealing.block, adjoint)
        return x.to(b.dtype) if adjoint else x * self._column_sizes

    def _correction(self, residual: Tensor, aims: Tensor, adjoint: bool) -> Tensor | None:
        """One cycle of GMRES for each column, side by side. None if it does not get within `aims` in the 2-norm."""
        lengths = _norms(residual, 2)
        basis, directions = [residual / lengths.where(lengths > 0, 1)], []
        hessenberg = torch.zeros(len(aims), MOST_ITERATIONS + 1, MOST_ITERATIONS, dtype=residual.dtype)
        goal = torch.zeros(len(aims), MOST_ITERATIONS + 1, 1, dtype=residual.dtype)
        goal[:, 0, 0], aims = lengths.cpu(), aims.cpu()
        for count in range(1, MOST_ITERATIONS - self.iterations + 1):
            self.iterations += 1
            directions.append(self._roughly_solved(basis[-1], adjoint))
            new, old = self._times(directions[-1], adjoint), torch.stack(basis)
            overlaps = old.new_zeros(count, len(aims))
            for _ in range(2):  # once would lose the basis' orthogonality
                overlaps += (found := (old.conj() * new).sum(1))
                new = new - (old * found[:, None]).sum(0)
            lengths = _norms(new, 2)
            basis.append(new / lengths.where(lengths > 0, 1))
            hessenberg[:, : count + 1, count - 1] = self._team.agreed(torch.cat([overlaps, lengths[None]])).mT.cpu()
            small, wanted = hessenberg[:, : count + 1, :count], goal[:, : count + 1]
            if not small.isfinite().all():
                return None
            weights = torch.linalg.lstsq(small, wanted, driver="gelsd").solution
            left, start = _norms(wanted - small @ weights, 2, 1)[:, 0], goal[:, 0, 0].abs()
            on_course = (left <= aims) | (left <= start * (aims / start) ** (count / (2 * MOST_ITERATIONS)))
            has_arrived, has_hope = self._team.agreed(torch.stack([left <= aims, on_course]).all(1)).tolist()
            if has_arrived:
                return (torch.stack(directions) * weights.to(residual.device).permute(1, 2, 0)).sum(0)
            if count >= FEWEST_ITERATIONS and not has_hope:
                return None
        return None

    def solve(self, b: Tensor, adjoint: bool) -> Tensor | None:
        """None if it stalls, or meets NaN."""
        before, after = (self._column_sizes, self._row_sizes) if adjoint else (self._row_sizes, self._column_sizes)
        sizes = _power_near(_norms(b / before, math.inf))
        b, self.iterations = b / before / sizes, 0
        x = self._roughly_solved(b, adjoint)
        residual = b - self._times(x, adjoint)
        first = (_norms(residual, 1) / (_LOWER_UNIT * _norms(x, 1))).nan_to_num()
        aims, accepted = (first / 10).clamp(*AIMS), first.clamp(*ACCEPTED)
        wanted, best, last = accepted.masked_fill(first < ACCEPTED[0], POLISHED), None, math.inf
        while (step := self._correction(residual, aims * _UNIT * _norms(x, 1) / len(x) ** 0.5, adjoint)) is not None:
            x = x + step
            residual, lengths = b - self._times(x, adjoint), _norms(x, 1)
            units = _norms(residual, 1) / (_UNIT * lengths.where(lengths > 0, 1))
            units.masked_fill_(~(lengths <= LARGEST_GROWTH * _norms(b, 1)), math.inf)
            excess, distance = self._team.agreed((units / torch.stack([accepted, wanted])).amax(1)).tolist()
            if excess <= 1 and (best is None or distance < last):
                best = x
            if not 1 < distance < last / 2:
                break
            last = distance
        return None if best is None else self._team.agreed(best / after * sizes)
