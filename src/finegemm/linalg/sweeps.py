"""Uses spread factors, panel by panel: triangular solves, and products with Q."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.linalg.spread import Run, Spread
from finegemm.linalg.teams import Team
from finegemm.linalg.updates import Updates

# Right-hand sides, which are changed in place: spread by columns, or a few that every process has whole.
Sides = Spread | Tensor


def _sweep(
    team: Team,
    matrix: Spread,
    runs: Sequence[Run],
    rows_of: Callable[[Run], slice],
    sides: Sides,
    act: Callable[[int, Run, Tensor, Tensor], None],
) -> None:
    """For each run, act(part, run, its rows, the same rows of the sides). The smaller of the two travels."""
    for run in runs:
        rows = rows_of(run)
        if isinstance(sides, Spread):
            for part, panel in team.fetched(matrix, run, rows).items():
                act(part, run, panel, sides.shares[part][rows])
            continue
        if run.owner in team.devices:
            visitor = sides[rows].to(team.devices[run.owner])
            act(run.owner, run, matrix.view(run)[rows], visitor)
            if visitor.device != sides.device:
                sides[rows] = visitor
        if len(team.devices) < team.size:
            team.broadcast(run.owner, dict.fromkeys(team.devices, sides[rows]))


def permute(sides: Sides, order: Tensor) -> None:
    """Row i becomes the old row order[i]."""
    for share in sides.shares.values() if isinstance(sides, Spread) else (sides,):
        share.copy_(share[order.to(share.device)])


def substitute(team: Team, matrix: Spread, sides: Sides, block: int, upper: bool, adjoint: bool, unit: bool) -> None:
    """Solves with a triangle of the matrix, or with that triangle's adjoint."""

    def act(part: int, run: Run, panel: Tensor, b: Tensor) -> None:
        cut = len(panel) - run.width if upper else run.width
        own, others = (slice(cut, None), slice(cut)) if upper else (slice(cut), slice(cut, None))
        triangle, x = panel[own].mH if adjoint else panel[own], b[own]
        if adjoint:
            x.addmm_(panel[others].mH, b[others], alpha=-1)
        x.copy_(torch.linalg.solve_triangular(triangle, x, upper=upper != adjoint, unitriangular=unit))
        if not adjoint:
            b[others].addmm_(panel[others], x, alpha=-1)

    dealing = matrix.dealing
    if team.size == 1 and isinstance(sides, Tensor):  # one call of torch, which is far quicker than many
        dealing = dealing._replace(block=(block := max(matrix.rows, 1)))
    runs = dealing.runs(widest=block)[:: 1 if upper == adjoint else -1]
    _sweep(team, matrix, runs, lambda run: slice(run.end) if upper else slice(run.first, None), sides, act)


def solve_by_lu(team: Team, factors: Spread, order: Tensor, sides: Sides, block: int, adjoint: bool) -> None:
    if not adjoint:
        permute(sides, order)
    for upper in adjoint, not adjoint:
        substitute(team, factors, sides, block, upper, adjoint, unit=not upper)
    if adjoint:
        permute(sides, order.argsort())


def reflect(
    team: Team,
    factors: Spread,
    tau: Tensor,
    sides: Sides,
    block: int,
    adjoint: bool,
    settings: Settings,
    eye: bool = False,
) -> None:
    """Multiplies by Q, or by its adjoint. If `eye`, the sides start as the identity, whose zeros need no work."""
    updates = {part: Updates(factors.dtype, d, settings, team.sharers(d)) for part, d in team.devices.items()}

    def act(part: int, run: Run, panel: Tensor, b: Tensor) -> None:
        stretches = [b]
        if eye and isinstance(sides, Spread):  # the run's own columns go apart, or their zeros would put the guard off
            first, end = (sides.dealing.before(part, column) for column in (run.first, run.end))
            stretches = [b[:, first:end], b[:, end:]]
        if stretches := [columns for columns in stretches if columns.numel()]:
            v = panel.tril(-1)
            v.diagonal().fill_(1)
            t = updates[part].triangle_of(v, tau[run.first : run.end].to(v.device))
            for columns in stretches:
                updates[part].reflect(v, t.mH if adjoint else t, columns)

    runs = factors.dealing.runs(len(tau), block)[:: 1 if adjoint else -1]
    _sweep(team, factors, runs, lambda run: slice(run.first, None), sides, act)
