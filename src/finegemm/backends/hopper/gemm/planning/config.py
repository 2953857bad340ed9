"""A product as the planner sees it, and one way to run it."""

from typing import NamedTuple

import torch

from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm.variants import Variant
from finegemm.base.integers import ceil_div

BAND = 16  # steps down the result before the walk moves right


class Problem(NamedTuple):
    """All that the choice of a plan depends on, apart from the device and the settings."""

    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    boxes: bool = True  # the copy engine can store the result
    accumulate: bool = False
    column_scales: bool = False  # the right operand has a scale for each column
    a_k_major: bool = True
    b_k_major: bool = True
    gaps: bool = False  # as in Variant

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k * self.dtype.itemsize, LINE_BYTES)


class Plan(NamedTuple):
    """A variant of the kernel, and all that is chosen at launch."""

    variant: Variant
    splits: int = 1  # blocks that split a tile's K range
    shared: str = ""  # "a" or "b": pairs of blocks share the loads of that operand of the kernel
    clusters: int = 0
    stages: int = 0
    borrows: bool = False  # the epilogue's buffers lie in a stage that is no longer needed
    fetch: int = LINE_BYTES  # of an operand's row that L2 takes from memory at a time
    band: int = BAND

    @property
    def sharers(self) -> int:
        return 2 if self.shared else 1

    @property
    def step(self) -> tuple[int, int]:
        """The rows and columns that a cluster covers at a time."""
        return self.variant.rows * (1 + (self.shared == "b")), self.variant.columns * (1 + (self.shared == "a"))

    def sides(self, problem: Problem) -> tuple[int, int]:
        """The result's rows and columns, as the kernel sees it."""
        return (problem.n, problem.m) if self.variant.swapped else (problem.m, problem.n)

    def steps_down_and_across(self, problem: Problem) -> tuple[int, int]:
        (rows, columns), (row_step, column_step) = self.sides(problem), self.step
        return ceil_div(rows, row_step), ceil_div(columns, column_step)

    def steps(self, problem: Problem) -> int:
        down, across = self.steps_down_and_across(problem)
        return problem.batch * down * across

    @property
    def name(self) -> str:
        return (
            self.variant.name
            + f" split {self.splits}" * (self.splits > 1)
            + f" sharing {self.shared}" * bool(self.shared)
        )
