"""Which kernel multiplies a part of a product, and in what tasks. Only the kernel decides the order of summation."""

from typing import NamedTuple

from finegemm.backends.cpu.kernels import strips, tiles
from finegemm.backends.cpu.tasks import Part
from finegemm.backends.interface import Product
from finegemm.base.integers import ceil_div, round_up

TILES = 0  # a kernel is named by the height of its strips, or by this
MOST_STRIP_ROWS = 16  # beyond these, decoding the weights once for all rows is faster
MOST_STRIP_DEPTH = 1 << 18  # each thread holds a strip of a in FP32
TASKS_PER_THREAD = 4  # so that none waits long for the last
LEAST_TASK_BYTES = 1 << 18  # of weights, unless a thread would have none: each task starts with cache misses


def _even_share(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


class Tiling(NamedTuple):
    job: Product
    batch_invariant: bool
    tile: tuple[int, int]

    def kernel_for(self, rows: int) -> int:
        b = self.job.b.data
        has_few = rows <= (MOST_STRIP_ROWS if b.is_row_major else strips.MOST_HEIGHT)
        in_strips = (has_few or self.batch_invariant) and self.job.a.data.shape[2] <= MOST_STRIP_DEPTH
        return _even_share(rows, strips.MOST_HEIGHT) if in_strips else TILES

    def kernels_up_to(self, rows: int) -> set[int]:
        return {self.kernel_for(count) for count in range(1, min(rows, MOST_STRIP_ROWS + 1) + 1)}

    def in_tasks(self, parts: list[Part], kernel: int, threads: int) -> list[Part]:
        """The parts, which have the same columns, with their heights and widths."""
        heights = [kernel or round_up(_even_share(part.rows, tiles.MOST_HEIGHT), self.tile[0]) for part in parts]
        down = sum(part.matrices * ceil_div(part.rows, height) for part, height in zip(parts, heights, strict=True))
        columns, most = parts[0].columns, tiles.MOST_WIDTH
        if kernel != TILES:
            most = strips.MOST_WIDTH if self.job.b.data.is_row_major else strips.MOST_STRIDED_WIDTH
        turns = min(1 + down * columns * parts[0].depth // (threads * LEAST_TASK_BYTES), TASKS_PER_THREAD)
        across = max(ceil_div(columns, most), ceil_div(turns * threads, down) if threads > 1 else 1)
        width = round_up(ceil_div(columns, across), self.tile[1])
        return [part._replace(height=height, width=width) for part, height in zip(parts, heights, strict=True)]
