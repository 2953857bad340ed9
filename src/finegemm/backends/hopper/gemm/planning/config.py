"""A product as the planner sees it, and one way to run it."""

from typing import NamedTuple

import torch

from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm.variants import LoadFusion, StoreFusion, Variant
from finegemm.base.formats import Format
from finegemm.base.integers import ceil_div


class Problem(NamedTuple):
    """All that the choice of a config depends on, apart from the device and the settings."""

    batch: int
    m: int
    n: int
    k: int
    format: Format  # the right operand's
    out_dtype: torch.dtype
    tma_store: bool = True  # TMA can store the result
    accumulate: bool = False
    a_k_major: bool = True
    b_k_major: bool = True
    prologue: LoadFusion = ""
    epilogue: StoreFusion = ""
    decoder: str = ""  # if the right operand is widened; `format` is then the left one's
    longest_step: int = 0  # ... and the most values of K whose scales fit a slot of mainloop/scale_slots.cuh
    powers_of_two: bool = False  # ... and whether the scales are known to be such

    @property
    def k_steps(self) -> int:
        """Unless it widens."""
        return ceil_div(self.k * self.format.bits, 8 * LINE_BYTES)


class Config(NamedTuple):
    """A variant of the kernel, and all that is chosen at launch."""

    variant: Variant
    splits: int = 1  # CTAs that split a tile's K range
    multicast: str = ""  # "a" or "b": pairs of CTAs multicast that operand of the kernel
    clusters: int = 0
    stages: int = 0
    borrows: bool = False  # the epilogue's buffers lie in a stage that is no longer needed
    fetch: int = LINE_BYTES  # bytes of an operand's row that L2 takes from memory at a time: its L2 promotion
    swizzle: int = 16  # rows of cluster tiles in a swizzle group of the rasterisation
    helpers: int = 0  # clusters that take K steps off the last wave's tiles, by stream-K
    helped: int = 0  # ... and how many off each
    prologue_bytes: int = 0  # of shared memory

    @property
    def multicast_ctas(self) -> int:
        return 2 if self.multicast else 1

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and columns that a cluster's multicast CTAs cover together."""
        variant = self.variant
        return variant.block_m * (1 + (self.multicast == "b")), variant.block_n * (1 + (self.multicast == "a"))

    @property
    def result_tile(self) -> tuple[int, int]:
        """Likewise, as the caller sees the result."""
        rows, columns = self.cluster_tile
        return (columns, rows) if self.variant.swapped else (rows, columns)

    def k_steps(self, problem: Problem) -> int:
        return ceil_div(problem.k, self.variant.block_k)

    def sides(self, problem: Problem) -> tuple[int, int]:
        """The result's rows and columns, as the kernel sees it."""
        return (problem.n, problem.m) if self.variant.swapped else (problem.m, problem.n)

    def raster_shape(self, problem: Problem) -> tuple[int, int]:
        """The cluster tiles down and across one matrix of the result."""
        (rows, columns), (cluster_rows, cluster_columns) = self.sides(problem), self.cluster_tile
        return ceil_div(rows, cluster_rows), ceil_div(columns, cluster_columns)

    def cluster_tiles(self, problem: Problem) -> int:
        down, across = self.raster_shape(problem)
        return problem.batch * down * across

    def last_wave(self, problem: Problem) -> int:
        """Its cluster tiles, if it is partly empty."""
        return self.cluster_tiles(problem) % self.clusters

    def partials(self, problem: Problem) -> int:
        """Under stream-K, the most sums that a tile's owner adds."""
        each, rest = divmod(self.helpers, self.last_wave(problem)) if self.helpers else (0, 0)
        return each + 2 * bool(rest)

    @property
    def name(self) -> str:
        split = f" split {self.splits}" * (self.splits > 1) + f" helped by {self.helpers}" * bool(self.helpers)
        return self.variant.name + split + f" multicast {self.multicast}" * bool(self.multicast)
