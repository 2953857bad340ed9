"""What one part does in each factorization: factor a panel, and apply a panel to its other columns.

A panel is a span of columns, from the diagonal down. Its message is all that the other parts need of it.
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
from finegemm.linalg import config
from finegemm.linalg.spread import Span, Spread
from finegemm.linalg.updates import Updates

Message = list[Tensor]
Outline = list[tuple[tuple[int, ...], torch.dtype]]  # the shapes and dtypes of a message's tensors


def sizes_of(outline: Outline, in_place: bool) -> list[int]:
    """Of a message's tensors, in bytes. A panel that is read `in_place` takes none."""
    return [0 if in_place and i == 0 else math.prod(shape) * dtype.itemsize for i, (shape, dtype) in enumerate(outline)]


def _block(panel: Tensor, top: int, bottom: int, first: int, end: int) -> Tensor:
    """panel[top:bottom, first:end], in half the host's time."""
    pitch = panel.stride(0)
    return panel.as_strided((bottom - top, end - first), (pitch, 1), int(panel.storage_offset()) + top * pitch + first)


def _around(panel: Tensor, first: int, stop: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
    """What lies diagonally beyond the square first:stop, below it, and right of it, up to the column `end`."""
    rows = panel.shape[0]
    return (
        _block(panel, stop, rows, stop, end),
        _block(panel, stop, rows, first, stop),
        _block(panel, first, stop, stop, end),
    )


class Worker:
    METHOD: ClassVar[Method]
    READS_ABOVE_THE_DIAGONAL = True
    SENDS_THE_PANEL = True  # as its message's first tensor
    NEEDS_EMULATION = False  # as in Updates

    def __init__(self, matrix: Spread, part: int, settings: Settings, colocated: int) -> None:
        self.matrix, self.part, self.device = matrix, part, matrix.shares[part].device
        self.steps = min(matrix.rows, matrix.cyclic.columns)
        # What the two messages hold besides their panels counts as workspace.
        extras = 2 * sum(sizes_of(self.outline(matrix.rows, min(matrix.cyclic.block, self.steps)), in_place=True))
        self.updates = Updates(matrix.dtype, self.device, settings, colocated, extras, self.NEEDS_EMULATION)
        self._fallback: PanelKernels = backends.TORCH.panel_kernels(matrix.dtype, self.device, settings)

    def outline(self, rows: int, width: int) -> Outline:
        """The largest dtypes come first, so that all tensors are aligned in one buffer."""
        return [((rows, width), self.matrix.dtype)]

    def factor(self, panel: Tensor, message: Message) -> None:
        candidates = self.updates.kernels, self._fallback  # the back end's own may find the panel too high
        self._kernels, self._width = next((x, n) for x in candidates if (n := x.width(self.METHOD, panel.shape[0])))
        self._factor_columns(panel, message, 0, panel.shape[1])

    def _factor_columns(self, panel: Tensor, message: Message, first: int, end: int) -> None:
        middle = end if end - first <= config.INNER_BLOCK else first + round_up((end - first) // 2, config.INNER_BLOCK)
        if middle == end:
            for start in range(first, end, self._width):
                self._factor_subpanel(panel, message, start, min(start + self._width, end), end)
        else:
            self._factor_columns(panel, message, first, middle)
            self._eliminate(panel, message, first, middle, end)
            self._factor_columns(panel, message, middle, end)
        self._merge_halves(message, first, middle, end)

    def _factor_subpanel(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        """Factors the panel's columns first:stop, and applies them to stop:end."""
        raise NotImplementedError

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        """Applies the panel's factored columns first:stop to stop:end."""
        raise NotImplementedError

    def _merge_halves(self, message: Message, first: int, middle: int, end: int) -> None:
        """Called once the columns first:end are factored, in two halves that meet at `middle` unless that is `end`."""

    def _stretches(self, span: Span, first: int, end: int) -> Iterator[slice]:
        """The part's share of the columns first:end, cut so that a span's rows of each stretch fit the workspace."""
        stop, most = self.matrix.cyclic.before(self.part, end), self.updates.columns_at_a_time(span.width)
        return (slice(i, min(i + most, stop)) for i in range(self.matrix.cyclic.before(self.part, first), stop, most))

    def update(self, span: Span, message: Message, first: int, end: int) -> None:
        """Applies the span's panel to the part's share of the later columns first:end, which is not empty."""
        raise NotImplementedError

    def finish(self, span: Span, message: Message) -> None:
        """The rest of the step, which no later panel waits for."""


class Lu(Worker):
    METHOD = "lu"

    def __init__(self, matrix: Spread, part: int, settings: Settings, colocated: int) -> None:
        super().__init__(matrix, part, settings, colocated)
        self.pivots = torch.empty(self.steps, dtype=torch.int32, device=self.device)  # as torch has them
        self.order = torch.arange(matrix.rows, device=self.device)  # row i of LU is row order[i] of the matrix

    def outline(self, rows: int, width: int) -> Outline:
        return [*super().outline(rows, width), ((width,), torch.int32), ((rows,), torch.int32)]

    def factor(self, panel: Tensor, message: Message) -> None:
        torch.arange(len(panel), out=message[2])
        super().factor(panel, message)

    def _factor_subpanel(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        self._kernels.lu(panel, first, stop, end, *message[1:])
        if stop < end:
            self.updates.subtract(*_around(panel, first, stop, end))

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        rest, lower, upper = _around(panel, first, stop, end)
        self.updates.solve(_block(panel, first, stop, first, stop), False, True, upper)
        self.updates.subtract(rest, lower, upper)

    def update(self, span: Span, message: Message, first: int, end: int) -> None:
        for stretch in self._stretches(span, first, end):
            self._update_columns(span, message, self.matrix.shares[self.part][span.first :, stretch])

    def _update_columns(self, span: Span, message: Message, columns: Tensor) -> None:
        panel, _, order = message
        top = self.updates.kernels.take_rows(columns, order, span.width)
        self.updates.solve(panel[: span.width], False, True, top)
        columns[: span.width] = top
        self.updates.subtract(columns[span.width :], panel[span.width :], top)

    def finish(self, span: Span, message: Message) -> None:
        _, pivots, order = message
        for stretch in self._stretches(span, 0, span.first):
            columns = self.matrix.shares[self.part][span.first :, stretch]
            columns[: span.width] = self.updates.kernels.take_rows(columns, order, span.width)
        torch.add(pivots, span.first + 1, out=self.pivots[span.first : span.end])
        self.order[span.first :] = self.order[span.first :].index_select(0, order)


class EmulatedLu(Lu):
    """For FP32 factors that save time only if their updates are emulated. It may raise Refusal."""

    NEEDS_EMULATION = True


class Cholesky(Worker):
    METHOD = "cholesky"
    READS_ABOVE_THE_DIAGONAL = False

    def _factor_subpanel(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        self._kernels.cholesky(panel, first, stop)
        if stop < end:
            self._eliminate(panel, message, first, stop, end)

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        rest, lower, _ = _around(panel, first, stop, end)
        self.updates.subtract(rest, lower, lower[: end - stop].mH)

    def update(self, span: Span, message: Message, first: int, end: int) -> None:
        lone = self.matrix.cyclic.parts == 1  # it needs no temporary
        for stretch in [slice(first, end)] if lone else self._stretches(span, first, end):
            self._update_stretch(span, message[0], stretch)

    def _update_stretch(self, span: Span, panel: Tensor, stretch: slice) -> None:
        cyclic, part = self.matrix.cyclic, self.part
        top = int(cyclic.column_of(part, stretch.start))
        below = panel[top - span.first :]
        if cyclic.parts == 1:
            facing, stair = below[: stretch.stop - top], config.STAIR
        else:
            facing, stair = below[cyclic.owned(part, self.device)[stretch] - top], min(config.STAIR, cyclic.block)
        self.updates.subtract_below(
            self.matrix.shares[part][top:, stretch],
            below,
            facing.mH,
            lambda index: int(cyclic.column_of(part, stretch.start + index)) - top,
            stair,
        )

    def finish(self, span: Span, message: Message) -> None:
        if span.owner == self.part:
            columns = self.matrix.view(span)
            columns[: span.first].zero_()
            columns[span.first : span.end].tril_()


class Qr(Worker):
    METHOD = "qr"
    SENDS_THE_PANEL = False

    def __init__(self, matrix: Spread, part: int, settings: Settings, colocated: int) -> None:
        super().__init__(matrix, part, settings, colocated)
        self.tau = torch.empty(self.steps, dtype=matrix.dtype, device=self.device)

    def outline(self, rows: int, width: int) -> Outline:
        return [(shape, self.matrix.dtype) for shape in ((rows, width), (width, width), (width,))]

    def factor(self, panel: Tensor, message: Message) -> None:
        message[0][: panel.shape[1]].zero_()
        message[1].zero_()
        super().factor(panel, message)

    def _factor_subpanel(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        (v, _, tau), rows = message, len(panel)
        t = self._kernels.qr(panel, first, stop, v, tau)
        if stop < end:
            reflectors = _block(v, first, rows, first, stop)
            t = self.updates.triangle_of(reflectors, tau[first:stop]) if t is None else t
            self.updates.reflect(reflectors, t, _block(panel, first, rows, stop, end))

    def _eliminate(self, panel: Tensor, message: Message, first: int, stop: int, end: int) -> None:
        v, t, _ = message
        self.updates.reflect(v[first:, first:stop], t[first:stop, first:stop], panel[first:, stop:end])

    def _merge_halves(self, message: Message, first: int, middle: int, end: int) -> None:
        (v, t, tau), left, right = message, slice(first, middle), slice(middle, end)
        if middle == end:
            t[left, left] = self.updates.triangle_of(v[first:, left], tau[left])
        else:
            gram = self.updates.product(v[middle:, left].mH, v[middle:, right])
            t[left, right].addmm_(t[left, left] @ gram, t[right, right], alpha=-1)

    def update(self, span: Span, message: Message, first: int, end: int) -> None:
        self.updates.reflect(message[0], message[1], self.matrix.columns(self.part, first, end)[span.first :])

    def finish(self, span: Span, message: Message) -> None:
        self.tau[span.first : span.end] = message[2]
