"""Checks of a large result by some of its rows."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from finegemm import reference
from finegemm.base.integers import ceil_div
from finegemm.bench.timing import Call

MOST_ROWS = 64


class Sample:
    """Rows from all over a result are compared with the reference. The others only have to be finite."""

    def __init__(self, rows: int, expected: Callable[[slice], reference.Expected]) -> None:
        self.rows = slice(None, None, ceil_div(rows, MOST_ROWS) | 1)  # an odd step meets every row of a tile
        self.expected = functools.cache(lambda: expected(self.rows))

    def worst_error(self, call: Call, out: Tensor) -> float:
        """Of a call that writes `out`, as a share of what is allowed."""
        out.fill_(torch.nan)
        call(0)
        return self.expected().worst_error(out[self.rows]) if out.isfinite().all() else math.inf

    def relative_error(self, result: Tensor) -> float:
        """In norm, for peers that round more than the reference allows."""
        exact = self.expected().exact
        return float((result[self.rows] - exact).norm() / exact.norm()) if result.isfinite().all() else math.inf
