"""What one part does in each factorization: factor a panel, and apply a panel to its other columns.

A panel is a run of columns from its diagonal down. Its message is all that the other parts need of it.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.panels import Method, PanelKernels
from finegemm.base.integers import round_up
from finegemm.base.options import Settings
from finegemm.linalg import plan
from finegemm.linalg.spread import Run, Spread
from finegemm.linalg.updates import Updates

Message = list[Tensor]
Outline = list[tuple[tuple[int, ...], torch.dtype]]


def sizes_of(outline: Outline, in_place: bool) -> list[int]:
    """Of a message's tensors, in bytes. A panel that is read `in_place` takes none."""
    return [0 if in_place and i == 0 else math.prod(shape) * dtype.itemsize for i, (shape, dtype) in enumerate(outline)]


def _part(panel: Tensor, top: int, bottom: int, first: int, end: int) -> Tensor:
    """panel[top:bottom, first:end], in half the host's time."""
    pitch = panel.stride(0)
    return panel.as_strided((bottom - top, end - first), (pitch, 1), int(panel.storage_offset()) + top * pitch + first)


def _around(panel: Tensor, first: int, stop: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
    """What lies diagonally beyond the square first:stop, below it, and right of it, up to the column `end`."""
    rows = panel.shape[0]
    return (
        _part(panel, stop, rows, stop, end),
        _part(panel, stop, rows, first, stop),
        _part(panel, first, stop, stop, end),
    )


class Worker:
    METHOD: ClassVar[Method]
    READS_ABOVE_THE_DIAGONAL = True
    SENDS_THE_PANEL = True  # as its message's first tensor
    NEEDS_EMULATION = False  # as in Updates

    def __init__(self, matrix: Spread, part: int, settings: Settings, sharers: int) -> None:
        self.matrix, self.part, self.device = matrix, part, matrix.shares[part].device
        self.steps = min(matrix.rows, matrix.dealing.columns)
        # What the two messages hold besides their panels counts as workspace.
        extras = 2 * sum(sizes_of(self.outline(matrix.rows, min(matrix.dealing.block, self.steps)), in_place=True))
        self.updates = Updates(matrix.dtype, self.device, settings, sharers, extras, self.NEEDS_EMULATION)
        self._leaves: list[PanelKernels] = [
            self.updates.leaves,
            backends.plain.PanelKernels(matrix.dtype, self.device, settings),
        ]

    def outline(self, rows: int, width: int) -> Outline:
        """Of a message's tensors, the largest types first."""
        return [((rows, width), self.matrix.dtype)]

    def factor(self, panel: Tensor, message: Message) -> None:
        leaves, step = next((x, width) for x in self._leaves if (width := x.width(self.METHOD, panel.shape[0])))
        self._factor_columns(leaves, step, panel, message, 0, panel.shape[1])

    def _factor_columns(
        self, leaves: PanelKernels, step: int, panel: Tensor, message: Message, first: int, end: int
    ) -> None:
        middle = end if end - first <= plan.INNER_BLOCK else first + round_up((end - first) // 2, plan.INNER_BLOCK)
        if middle == end:
            for start in range(first, end, step):
                self._leaf(leaves, panel, message, start, min(start + step, end), end)
        else:
            self._factor_columns(leaves, step, panel, message, first, middle)
            self._eliminate(panel, message, first, middle, end)
            self._factor_columns(leaves, step, panel, message, middle, end)
        self._close(message, first, middle, end)

    def _leaf(self, leaves: PanelKernels, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        """Factors the panel's columns first:stop, and applies them to stop:end."""
        raise NotImplementedError

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        """Applies the panel's factored columns first:stop to stop:end."""
        raise NotImplementedError

    def _close(self, message: Message, first: int, middle: int, end: int) -> None:
        """The columns first:end are factored. The parts on either side of `middle` are closed, unless it is `end`."""

    def _stretches(self, run: Run, first: int, end: int) -> Iterator[slice]:
        """The part's share of the columns first:end, cut so that a run's rows of each stretch fit the workspace."""
        stop, most = self.matrix.dealing.before(self.part, end), self.updates.columns_at_a_time(run.width)
        return (slice(i, min(i + most, stop)) for i in range(self.matrix.dealing.before(self.part, first), stop, most))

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

    def outline(self, rows: int, width: int) -> Outline:
        return [*super().outline(rows, width), ((width,), torch.int32), ((rows,), torch.int32)]

    def factor(self, panel: Tensor, message: Message) -> None:
        torch.arange(len(panel), out=message[2])
        super().factor(panel, message)

    def _leaf(self, leaves: PanelKernels, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        leaves.lu(panel, first, stop, end, *message[1:])
        if stop < end:
            self.updates.subtract(*_around(panel, first, stop, end))

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        rest, lower, upper = _around(panel, first, stop, end)
        self.updates.solve_unit_lower(_part(panel, first, stop, first, stop), upper)
        self.updates.subtract(rest, lower, upper)

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        for stretch in self._stretches(run, first, end):
            self._update_columns(run, message, self.matrix.shares[self.part][run.first :, stretch])

    def _update_columns(self, run: Run, message: Message, columns: Tensor) -> None:
        panel, _, order = message
        top = self.updates.leaves.take_rows(columns, order, run.width)
        self.updates.solve_unit_lower(panel[: run.width], top)
        columns[: run.width] = top
        self.updates.subtract(columns[run.width :], panel[run.width :], top)

    def finish(self, run: Run, message: Message) -> None:
        _, pivots, order = message
        for stretch in self._stretches(run, 0, run.first):
            columns = self.matrix.shares[self.part][run.first :, stretch]
            columns[: run.width] = self.updates.leaves.take_rows(columns, order, run.width)
        torch.add(pivots, run.first + 1, out=self.pivots[run.first : run.end])
        self.order[run.first :] = self.order[run.first :].index_select(0, order)


class EmulatedLu(Lu):
    """For FP32 factors that save time only if their updates are emulated. It may raise Refusal."""

    NEEDS_EMULATION = True


class Cholesky(Worker):
    METHOD = "cholesky"
    READS_ABOVE_THE_DIAGONAL = False

    def _leaf(self, leaves: PanelKernels, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        leaves.cholesky(panel, first, stop)
        if stop < end:
            self._eliminate(panel, message, first, stop, end)

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        rest, lower, _ = _around(panel, first, stop, end)
        self.updates.subtract(rest, lower, lower[: end - stop].mH)

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        lone = self.matrix.dealing.parts == 1  # it needs no temporary
        for stretch in [slice(first, end)] if lone else self._stretches(run, first, end):
            self._update_stretch(run, message[0], stretch)

    def _update_stretch(self, run: Run, panel: Tensor, stretch: slice) -> None:
        dealing, part = self.matrix.dealing, self.part
        top = int(dealing.column_of(part, stretch.start))
        below = panel[top - run.first :]
        if dealing.parts == 1:
            facing, stair = below[: stretch.stop - top], plan.STAIR
        else:
            facing, stair = below[dealing.owned(part, self.device)[stretch] - top], min(plan.STAIR, dealing.block)
        self.updates.subtract_below(
            self.matrix.shares[part][top:, stretch],
            below,
            facing.mH,
            lambda index: int(dealing.column_of(part, stretch.start + index)) - top,
            stair,
        )

    def finish(self, run: Run, message: Message) -> None:
        if run.owner == self.part:
            columns = self.matrix.view(run)
            columns[: run.first].zero_()
            columns[run.first : run.end].tril_()


class Qr(Worker):
    METHOD = "qr"
    SENDS_THE_PANEL = False

    def __init__(self, matrix: Spread, part: int, settings: Settings, sharers: int) -> None:
        super().__init__(matrix, part, settings, sharers)
        self.tau = torch.empty(self.steps, dtype=matrix.dtype, device=self.device)

    def outline(self, rows: int, width: int) -> Outline:
        return [(shape, self.matrix.dtype) for shape in ((rows, width), (width, width), (width,))]

    def factor(self, panel: Tensor, message: Message) -> None:
        message[0][: panel.shape[1]].zero_()
        message[1].zero_()
        super().factor(panel, message)

    def _leaf(self, leaves: PanelKernels, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        (v, _, tau), rows = message, len(panel)
        t = leaves.qr(panel, first, stop, v, tau)
        if stop < end:
            reflectors = _part(v, first, rows, first, stop)
            t = self.updates.triangle_of(reflectors, tau[first:stop]) if t is None else t
            self.updates.reflect(reflectors, t.mH, _part(panel, first, rows, stop, end))

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        v, t, _ = message
        self.updates.reflect(v[first:, first:stop], t[first:stop, first:stop].mH, panel[first:, stop:end])

    def _close(self, message: Message, first: int, middle: int, end: int) -> None:
        (v, t, tau), left, right = message, slice(first, middle), slice(middle, end)
        if middle == end:
            t[left, left] = self.updates.triangle_of(v[first:, left], tau[left])
        else:
            overlaps = self.updates.product(v[middle:, left].mH, v[middle:, right])
            t[left, right].addmm_(t[left, left] @ overlaps, t[right, right], alpha=-1)

    def update(self, run: Run, message: Message, first: int, end: int) -> None:
        self.updates.reflect(message[0], message[1].mH, self.matrix.columns(self.part, first, end)[run.first :])

    def finish(self, run: Run, message: Message) -> None:
        self.tau[run.first : run.end] = message[2]
