"""A product's config, which is its kernel and tiles: a pure function of the shape and the device's limits."""

import functools
from typing import NamedTuple

import torch

from finegemm.base.integers import ceil_div

ITEMS_PER_UNIT = {1: 896, 4: 512}  # of `shared_rows`, by their rows: as many as a GPU's compute unit has registers for
TILE_OVERHEAD = 96  # starting and storing a tile takes as long as that much more of K
MOST_PARTS = 16


class Limits(NamedTuple):
    kind: str  # "CPU", "discrete GPU", "integrated GPU" or "accelerator"
    units: int
    items: int  # of a work-group
    local_bytes: int
    buffer_bytes: int
    memory_bytes: int
    keeps_subnormals: bool  # in FP32, at full speed

    @property
    def simple_items(self) -> int:
        """For a kernel that works with any number."""
        return min(self.items, 64)


class Variant(NamedTuple):
    """What is fixed when a product kernel is compiled. The kernels' files say what each number means to them."""

    kernel: str
    items: int
    block_k: int
    item_rows: int
    item_columns: int
    block_m: int = 0
    block_n: int = 0
    padding: int = 0

    @property
    def local_bytes(self) -> int:
        if self.kernel.endswith("rows"):
            return 4 * self.items * self.item_rows * self.item_columns
        return 4 * (self.block_k * (self.block_m + self.block_n + 2 * self.padding) + self.block_m + self.block_n)

    def fits(self, limits: Limits) -> bool:
        return self.items <= limits.items and self.local_bytes <= limits.local_bytes

    def __str__(self) -> str:
        return f"{self.kernel}_{self.block_m or self.item_rows}x{self.block_n or self.item_columns}"


def shared_tiles(block_m: int, block_n: int, item_rows: int, item_columns: int, block_k: int = 32) -> Variant:
    items = block_m // item_rows * (block_n // item_columns)
    return Variant("shared_tiles", items, block_k, item_rows, item_columns, block_m, block_n, padding=4)


# Each list has the best first, and the first that fits the device is taken.
OWN_TILES = [Variant("own_tiles", 1, 128, 6, 16, 96, 128, 16), Variant("own_tiles", 1, 128, 4, 16, 16, 16, 0)]
SMALL_TILES = [shared_tiles(32, 64, 4, 4), shared_tiles(32, 32, 4, 4), shared_tiles(16, 16, 4, 4, 16)]
LARGE_TILES = [shared_tiles(128, 64, 8, 8)]  # they need some 200 registers for each item
MIDDLE_TILES = [shared_tiles(64, 64, 8, 4)]


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    b_is_k_major: bool = True


class Config(NamedTuple):
    variant: Variant
    parts: int = 1  # of K: the items of a team in `shared_rows`, or the work-groups of a tile in `shared_tiles`

    @property
    def adds_parts(self) -> bool:
        """In a second kernel."""
        return self.parts > 1 and self.variant.kernel == "shared_tiles"

    def groups(self, problem: Problem) -> int:
        v = self.variant
        if v.kernel == "shared_rows":
            rows, columns, copies = v.item_rows, v.items // self.parts * v.item_columns, 1
        else:
            rows, columns, copies = v.block_m or v.item_rows, v.block_n, self.parts
        return problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns) * copies


def _few_rows(problem: Problem, limits: Limits) -> Config:
    if limits.kind == "CPU":
        return Config(Variant("own_rows", 1, 4096, 1 if problem.m == 1 else 4, 4 if problem.m == 1 else 2, block_n=64))
    variant = Variant("shared_rows", 1 << min(limits.items, 128).bit_length() - 1, 16, 1 if problem.m == 1 else 4, 4)
    teams = problem.batch * ceil_div(problem.m, variant.item_rows) * ceil_div(problem.n, variant.item_columns)
    members = min(8, variant.items)  # they read a cache line between them
    at_once = limits.units * ITEMS_PER_UNIT[variant.item_rows]
    while members < variant.items and members * 16 < problem.k and 2 * teams * members <= at_once:
        members *= 2
    return Config(variant, members)


def _tiles(m: int, limits: Limits) -> Variant:
    candidates = OWN_TILES * (limits.kind == "CPU")
    if limits.kind == "discrete GPU" and m > 32:
        candidates = LARGE_TILES * (-m % 128 < 64 or m > 512) + MIDDLE_TILES
    for variant in *candidates, *SMALL_TILES, *OWN_TILES:
        if variant.fits(limits):
            return variant
    raise ValueError(f"no kernel fits work-groups of {limits.items} items and {limits.local_bytes} bytes")


def _parts(variant: Variant, problem: Problem, limits: Limits) -> int:
    """As many as fill the device soonest, while their totals stay small."""
    if variant.kernel != "shared_tiles":
        return 1
    tiles, scale_blocks = Config(variant).groups(problem), ceil_div(problem.k, 128)
    at_once = limits.units * max(16384 // (variant.block_m * variant.block_n), 1)
    room = min(limits.buffer_bytes, 32 << 20) // (4 * tiles * variant.block_m * variant.block_n)

    def time(parts: int) -> int:
        return ceil_div(tiles * parts, at_once) * (128 * ceil_div(scale_blocks, parts) + TILE_OVERHEAD) + 8 * parts

    return min(range(1, max(min(MOST_PARTS, scale_blocks, room), 1) + 1), key=time)


@functools.lru_cache(4096)
def config_for(problem: Problem, limits: Limits, batch_invariant: bool) -> Config:
    """Tiles that do not split K all sum in one order, whatever their size."""
    streams = problem.m <= 8 and problem.b_is_k_major and problem.dtype != torch.int8
    if streams and not batch_invariant and (config := _few_rows(problem, limits)).variant.fits(limits):
        return config
    variant = _tiles(problem.m, limits)
    return Config(variant, 1 if batch_invariant else _parts(variant, problem, limits))
