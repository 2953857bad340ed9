"""Uses spread factors, panel by panel: triangular solves, and products with Q."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.linalg import config
from finegemm.linalg.spread import Span, Spread
from finegemm.linalg.teams import Team
from finegemm.linalg.updates import Updates

# Right-hand sides, which are changed in place: spread by columns, or a few that every process has whole.
Sides = Spread | Tensor
PartsUpdates = dict[int, Updates]


def updates_for(team: Team, dtype: torch.dtype, settings: Settings) -> PartsUpdates:
    return {part: Updates(dtype, device, settings, team.colocated(device)) for part, device in team.devices.items()}


def _sweep(
    team: Team,
    matrix: Spread,
    spans: Sequence[Span],
    rows_of: Callable[[Span], slice],
    sides: Sides,
    act: Callable[[int, Span, Tensor, Tensor], None],
) -> None:
    """For each span, act(part, span, its rows, the same rows of the sides). The smaller is sent to the other."""
    for span in spans:
        rows = rows_of(span)
        if isinstance(sides, Spread):
            for part, panel in team.fetched(matrix, span, rows).items():
                act(part, span, panel, sides.shares[part][rows])
            continue
        if span.owner in team.devices:
            visitor = sides[rows].to(team.devices[span.owner])
            act(span.owner, span, matrix.view(span)[rows], visitor)
            if visitor.device != sides.device:
                sides[rows] = visitor
        if len(team.devices) < team.size:
            team.broadcast(span.owner, dict.fromkeys(team.devices, sides[rows]))


def permute(sides: Sides, order: Tensor) -> None:
    """Row i becomes the old row order[i]."""
    for share in sides.shares.values() if isinstance(sides, Spread) else (sides,):
        share.copy_(share[order.to(share.device)])


def substitute(
    team: Team, matrix: Spread, sides: Sides, block: int, upper: bool, adjoint: bool, unit: bool, updates: PartsUpdates
) -> None:
    """Solves with a triangle of the matrix, or with that triangle's adjoint."""

    def act(part: int, span: Span, panel: Tensor, b: Tensor) -> None:
        cut = len(panel) - span.width if upper else span.width
        own, others = (slice(cut, None), slice(cut)) if upper else (slice(cut), slice(cut, None))
        triangle, x, has_others = panel[own].mH if adjoint else panel[own], b[own], len(panel) > span.width
        if adjoint and has_others:
            updates[part].subtract(x, panel[others].mH, b[others])
        if x.shape[1] <= config.FEW_COLUMNS:
            x.copy_(torch.linalg.solve_triangular(triangle, x, upper=upper != adjoint, unitriangular=unit))
        else:
            updates[part].solve(triangle, upper != adjoint, unit, x)
        if not adjoint and has_others:
            updates[part].subtract(b[others], panel[others], x)

    cyclic = matrix.cyclic
    if team.size == 1:  # it takes the whole triangle at once
        cyclic = cyclic._replace(block=(block := max(matrix.rows, 1)))
    spans = cyclic.spans(widest=block)[:: 1 if upper == adjoint else -1]
    _sweep(team, matrix, spans, lambda span: slice(span.end) if upper else slice(span.first, None), sides, act)


def solve_by_lu(
    team: Team, factors: Spread, order: Tensor, sides: Sides, block: int, adjoint: bool, updates: PartsUpdates
) -> None:
    if not adjoint:
        permute(sides, order)
    for upper in adjoint, not adjoint:
        substitute(team, factors, sides, block, upper, adjoint, not upper, updates)
    if adjoint:
        permute(sides, order.argsort())


def reflect(
    team: Team,
    factors: Spread,
    tau: Tensor,
    sides: Sides,
    block: int,
    adjoint: bool,
    updates: PartsUpdates,
    eye: bool = False,
) -> None:
    """Multiplies by Q, or by its adjoint. If `eye`, the sides start as the identity, whose zeros need no work."""

    def act(part: int, span: Span, panel: Tensor, b: Tensor) -> None:
        stretches = [b]
        if eye and isinstance(sides, Spread):  # the span's own columns go apart, as the guard refuses their zeros
            first, end = (sides.cyclic.before(part, column) for column in (span.first, span.end))
            stretches = [b[:, first:end], b[:, end:]]
        if stretches := [columns for columns in stretches if columns.numel()]:
            v = panel.tril(-1)
            v.diagonal().fill_(1)
            t = updates[part].triangle_of(v, tau[span.first : span.end].to(v.device))
            for columns in stretches:
                updates[part].reflect(v, t, columns, adjoint)

    spans = factors.cyclic.spans(len(tau), block)[:: 1 if adjoint else -1]
    _sweep(team, factors, spans, lambda span: slice(span.first, None), sides, act)
