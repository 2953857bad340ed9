"""How a problem is cut, and whether it is worth our algorithm: pure functions of its shape."""

import torch

from finegemm.backends.leaves import Method
from finegemm.base.integers import ceil_div, round_up

INNER_BLOCK = 256  # a panel's leaves update this many of its columns, and then those update the rest
STAIR = 1024  # the lower triangle is updated in rectangles that wide
FEW_COLUMNS = 16  # so many right-hand sides travel to the matrix; with more, the matrix travels to them
SMALLEST: dict[Method, int] = {"lu": 2048, "cholesky": 4096, "qr": 1024}  # side on which tuned leaves beat torch
SMALLEST_SPREAD = 8192  # side for which num_gpus counts


def block_for(method: Method, rows: int, columns: int, dtype: torch.dtype, parts: int) -> int:
    """Wide blocks make the updates fast, and narrow ones the panels. Every part should have a few."""
    side = min(rows, columns)
    block = 512 if side <= 10240 else 1024 if side <= 20480 else 2048
    if parts == 1:
        return block
    most = max(ceil_div(columns, 4 * parts), 1)
    return min(block, round_up(most, 16 if most < 256 else 256))
