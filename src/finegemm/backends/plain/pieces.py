"""Cuts work into pieces of bounded size."""

import itertools
from collections.abc import Iterator

from finegemm.base.integers import ceil_div

PIECE_ELEMENTS = 1 << 20  # of one temporary; a few are alive at a time


def pieces(
    shape: tuple[int, ...], least_side: int, elements: int = PIECE_ELEMENTS
) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts [batch, rows, columns] at multiples of 128, so that no piece splits a block.

    A piece is small enough even if its rows, or its columns, are widened to `least_side`.
    """
    batch, rows, columns = shape
    row_step = min(ceil_div(rows, 128) * 128, 1024)
    height = max(min(rows, row_step), least_side)
    column_step = elements // height // 128 * 128
    batch_step = max(elements // (height * max(min(columns, column_step), least_side)), 1)
    for i, row, column in itertools.product(
        range(0, batch, batch_step), range(0, rows, row_step), range(0, columns, column_step)
    ):
        yield (
            slice(i, i + batch_step),
            slice(row, min(row + row_step, rows)),
            slice(column, min(column + column_step, columns)),
        )


def whole_rows(shape: tuple[int, ...], elements: int = PIECE_ELEMENTS) -> Iterator[tuple[slice, slice]]:
    """Cuts [batch, rows, columns] into runs of a multiple of 128 rows, or of whole matrices."""
    batch, rows, columns = shape
    row_step, batch_step = max(elements // columns // 128, 1) * 128, max(elements // (rows * columns), 1)
    for i, row in itertools.product(range(0, batch, batch_step), range(0, rows, row_step)):
        yield slice(i, i + batch_step), slice(row, min(row + row_step, rows))


def blocks(elements: slice, block: int) -> slice:
    return slice(elements.start // block, ceil_div(elements.stop, block))
