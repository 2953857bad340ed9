"""What one part does in each factorization: factor a panel, and apply a panel to its other columns.

A panel is a run of columns from its diagonal down. Its message is all that the other parts need of it.
"""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.leaves import Leaves, Method
from finegemm.base.options import Settings
from finegemm.linalg import plan
from finegemm.linalg.spread import Run, Spread
from finegemm.linalg.updates import Updates

Message = list[Tensor]


def _cuts(first: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, end)) for start in range(first, end, step))


class Worker:
    METHOD: ClassVar[Method]
    SENDS_THE_PANEL = True  # as its message's first tensor

    def __init__(self, matrix: Spread, part: int, settings: Settings, sharers: int) -> None:
        self.matrix, self.part, self.device = matrix, part, matrix.shares[part].device
        self.steps = min(matrix.rows, matrix.dealing.columns)
        self.updates = Updates(matrix.dtype, self.device, settings, sharers)
        choices = backends.choose(settings.backend, self.device), backends.plain
        self._leaves = [backend.Leaves(matrix.dtype, self.device, settings) for backend in choices]

    def leaves_for(self, panel: Tensor) -> tuple[Leaves, int]:
        """And their width."""
        return next((leaves, width) for leaves in self._leaves if (width := leaves.width(self.METHOD, len(panel))))

    def outline(self, rows: int, width: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Of a message's tensors, the largest types first."""
        return [((rows, width), self.matrix.dtype)]

    def factor(self, panel: Tensor, message: Message) -> None:
        raise NotImplementedError

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        """The part's share of the columns first:end, of which there is some, right of the run."""
        raise NotImplementedError

    def finish(self, run: Run, message: Message) -> None:
        """The rest of the step, which no later panel waits for."""


class Lu(Worker):
    METHOD = "lu"

    def __init__(self, matrix: Spread, part: int, settings: Settings, sharers: int) -> None:
        super().__init__(matrix, part, settings, sharers)
        self.pivots = torch.empty(self.steps, dtype=torch.int32, device=self.device)  # as torch has them
        self.order = torch.arange(matrix.rows, device=self.device)  # row i of LU is row order[i] of the matrix

    def outline(self, rows: int, width: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [*super().outline(rows, width), ((width,), torch.int32), ((rows,), torch.int32)]

    def factor(self, panel: Tensor, message: Message) -> None:
        (_, pivots, order), (leaves, step), width = message, self.leaves_for(panel), panel.shape[1]
        torch.arange(len(order), out=order)
        for start, end in _cuts(0, width, plan.INNER_BLOCK):
            for first, stop in _cuts(start, end, step):
                leaves.lu(panel, first, stop, end, pivots, order)
                if stop < end:
                    self._eliminate(panel, first, stop, end)
            if end < width:
                self.updates.solve_unit_lower(panel[start:end, start:end], panel[start:end, end:])
                self._eliminate(panel, start, end, width)

    def _eliminate(self, panel: Tensor, first: int, stop: int, end: int) -> None:
        self.updates.subtract(panel[stop:, stop:end], panel[stop:, first:stop], panel[first:stop, stop:end], True)

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        (panel, _, order), columns = message, self.matrix.columns(self.part, first, end)[run.first :]
        top = self._leaves[0].take_rows(columns, order, run.width)
        self.updates.solve_unit_lower(panel[: run.width], top)
        columns[: run.width] = top
        self.updates.subtract(columns[run.width :], panel[run.width :], top, levelled=True)

    def finish(self, run: Run, message: Message) -> None:
        (_, pivots, order), columns = message, self.matrix.columns(self.part, 0, run.first)[run.first :]
        if columns.numel():
            columns[: run.width] = self._leaves[0].take_rows(columns, order, run.width)
        torch.add(pivots, run.first + 1, out=self.pivots[run.first : run.end])
        self.order[run.first :] = self.order[run.first :].index_select(0, order)


class Cholesky(Worker):
    METHOD = "cholesky"

    def factor(self, panel: Tensor, message: Message) -> None:
        (leaves, step), width = self.leaves_for(panel), panel.shape[1]
        for start, end in _cuts(0, width, plan.INNER_BLOCK):
            for first, stop in _cuts(start, end, step):
                leaves.cholesky(panel, first, stop)
                self._eliminate(panel, first, stop, end)
            self._eliminate(panel, start, end, width)

    def _eliminate(self, panel: Tensor, first: int, stop: int, end: int) -> None:
        if stop < end:
            self.updates.subtract(panel[stop:, stop:end], panel[stop:, first:stop], panel[stop:end, first:stop].mH)

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        dealing, part = self.matrix.dealing, self.part
        below, start = message[0][first - run.first :], dealing.before(part, first)
        if dealing.parts == 1:
            facing, stair = below[: end - first], plan.STAIR
        else:
            owned = dealing.owned(part, self.device)[start : dealing.before(part, end)]
            facing, stair = below[owned - first], min(plan.STAIR, dealing.block)
        self.updates.subtract_below(
            self.matrix.columns(part, first, end)[first:],
            below,
            facing.mH,
            lambda index: int(dealing.column_of(part, start + index)) - first,
            stair,
        )

    def finish(self, run: Run, message: Message) -> None:
        if run.owner == self.part:
            self.matrix.view(run)[: run.end].tril_(-run.first)


class Qr(Worker):
    METHOD = "qr"
    SENDS_THE_PANEL = False

    def __init__(self, matrix: Spread, part: int, settings: Settings, sharers: int) -> None:
        super().__init__(matrix, part, settings, sharers)
        self.tau = torch.empty(self.steps, dtype=matrix.dtype, device=self.device)

    def outline(self, rows: int, width: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [(shape, self.matrix.dtype) for shape in ((rows, width), (width, width), (width,))]

    def factor(self, panel: Tensor, message: Message) -> None:
        (v, t, tau), (leaves, step), width = message, self.leaves_for(panel), panel.shape[1]
        v[:width] = 0

        def reflect(first: int, stop: int, end: int, triangle: Tensor | None) -> None:
            if stop < end:
                reflectors = v[first:, first:stop]
                triangle = self.updates.triangle_of(reflectors, tau[first:stop]) if triangle is None else triangle
                self.updates.reflect(reflectors, triangle.mH, panel[first:, stop:end])

        for start, end in _cuts(0, width, max(plan.INNER_BLOCK, step)):
            for first, stop in _cuts(start, end, step):
                reflect(first, stop, end, leaves.qr(panel, first, stop, v, tau))
            reflect(start, end, width, None)
        t.copy_(self.updates.triangle_of(v, tau))

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        self.updates.reflect(message[0], message[1].mH, self.matrix.columns(self.part, first, end)[run.first :])

    def finish(self, run: Run, message: Message) -> None:
        self.tau[run.first : run.end] = message[2]
