"""The config of a product's kernel: a pure function of its shape and the GPU.

The choices were measured on an H100; those of `_widening` only for one row. Other GPUs get the same, less what only
Hopper has, within their shared memory.
"""

from typing import NamedTuple

from finegemm.backends.triton.targets import Decoding, Target
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

MOST_SPLITS = 16
MOST_WIDENING_ROWS = 256


class Problem(NamedTuple):
    batch: int  # or groups
    m: int  # of a typical group
    n: int
    k: int
    is_fp8: bool
    decoding: Decoding
    may_split: bool
    allows_tma: bool  # for both operands
    widened_bits: int = 0  # of each of b's values, if they are decoded to a's type

    @property
    def block_k(self) -> int:
        return 128 if self.is_fp8 or self.widened_bits else 64


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    parts: int = 1  # of the rows, which are multiplied one after another
    ways: int = 1  # K steps that are summed side by side, a warp each
    splits: int = 1  # programs that share a tile's K
    tma: bool = False  # it loads the operands
    swapped: bool = False  # b takes the tensor cores' long side
    unroll: int = 1
    depth: int = 1  # when widening: the K steps of each way in one stage
    pdl: bool = False  # it may start before the kernel before it has ended
    pdl_trigger: bool = False  # the next kernel may start while this one works

    @property
    def name(self) -> str:
        return f"{self.block_m}x{self.block_n}" + f"_split{self.splits}" * (self.splits > 1)

    def stage_bytes(self, problem: Problem) -> int:
        if problem.widened_bits:
            return (self.block_m * 16 + self.block_n * problem.widened_bits) * 16 * self.ways * self.depth
        return (self.block_m + self.block_n) * self.ways * 128

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.m, self.block_m) * ceil_div(problem.n, self.block_n)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _split(config: Config, problem: Problem, programs: int) -> Config:
    """Into at most that many programs, each with two K steps or more."""
    steps = ceil_div(problem.k, problem.block_k * config.ways * config.depth)
    most = min(programs // config.tiles(problem), steps // 2, MOST_SPLITS) if problem.may_split else 1
    return config._replace(splits=ceil_div(steps, ceil_div(steps, most))) if most > 1 else config


def _few_rows(problem: Problem, target: Target) -> Config:
    """Reading b takes the time, so the aim is many bytes in flight on every multiprocessor."""
    block_m, units = 8 if problem.m <= 8 else 16, target.multiprocessors
    strips = problem.batch * ceil_div(problem.n, 16)
    is_decoded = problem.decoding in ("ptx", "plain")
    if not problem.is_fp8 or (strips > 8 * units and not (is_decoded and block_m == 8)):
        return _split(Config(16, 64, 4, 4, swapped=True), problem, 2 * units)
    if strips > 2 * units:
        return Config(block_m, 32, 4, 3, ways=4) if problem.k > 4096 else Config(block_m, 32, 2, 4, ways=2)
    if 2 * strips > units:
        ways = 4 if strips > units else 8
        return Config(block_m, 16, ways, 4, ways=ways)
    return _split(Config(block_m, 16, 2, 5, ways=2), problem, 2 * units)


def _many_rows(problem: Problem, target: Target) -> Config:
    """The largest tiles that fill the GPU. Two programs on a multiprocessor hide each other's scaling."""
    tma, units = problem.allows_tma and target.capability == 90, target.multiprocessors
    in_parts = tma and problem.is_fp8 and problem.decoding == "none"
    large = Config(128, 128, 4, 3, parts=2, tma=True) if in_parts else Config(128, 128, 8, 3, tma=tma)
    if problem.m > 64 and large.tiles(problem) > units:
        return large
    paired = Config(64, 64, 4, 6 if tma else 4, tma=tma)
    if paired.tiles(problem) > 2 * units:
        return Config(64, 128, 4, 3, tma=tma)
    alone = _split(Config(64, 64, 4, 5, unroll=2), problem, units)
    if problem.k <= 8 * problem.block_k * alone.splits:  # too few steps for so deep a pipeline
        return alone._replace(stages=4, unroll=1)
    return alone if 0.75 * units <= alone.tiles(problem) * alone.splits <= units else _split(paired, problem, 2 * units)


def _widening(problem: Problem, target: Target) -> Config:
    """Decoding takes many instructions, so every scheduler needs warps."""
    units = target.multiprocessors
    if problem.m > 16 or not target.capability:
        return _split(Config(min(_power_of_two(max(problem.m, 16)), 64), 128, 4, 3), problem, 2 * units)
    strips = problem.batch * ceil_div(problem.n, 32)
    if (
        problem.m == 1 and problem.widened_bits == 4
    ):  # narrow tiles and long steps, since one row is cheap to load again
        ways = 4 if strips <= units else 2
        return _split(Config(1, 16, ways, 3, ways=ways, depth=2), problem, 2 * units)
    ways = 8 if strips <= units and problem.k >= 2048 else 4
    return _split(Config(_power_of_two(problem.m), 32, ways, 4, ways=ways), problem, units)


def widens_first(problem: Problem, settings: Settings) -> bool:
    """Each row of tiles decodes the weights again, which at some point costs more than a pass through memory."""
    return problem.m > MOST_WIDENING_ROWS and not settings.batch_invariant


def config_for(problem: Problem, target: Target, settings: Settings) -> Config:
    if target.architecture == "interpreter":  # it pays for each operation, almost whatever its size
        block_m, block_n = (min(_power_of_two(max(side, 16)), 512) for side in (problem.m, problem.n))
        return Config(
            256 if settings.batch_invariant else block_m, block_n, 4, 1, depth=4 if problem.widened_bits else 1
        )
    choose = _widening if problem.widened_bits else _few_rows if problem.m <= 16 else _many_rows
    config = Config(64, 128, 4, 3) if settings.batch_invariant else choose(problem, target)
    while config.stages * config.stage_bytes(problem) > target.shared_bytes:
        config = config._replace(stages=config.stages - 1)
    pdl = settings.overlap and target.capability >= 90
    # Beside a product that is not split, a kernel that waits costs more than it gains.
    return config._replace(pdl=pdl, pdl_trigger=pdl and config.splits > 1 and settings.pdl_trigger)
