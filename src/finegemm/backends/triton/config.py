"""The config of a product's kernel: a pure function of its shape and the GPU.

The choices were measured on an H100. Other GPUs get the same, less what only Hopper has, within their shared memory.
"""

from typing import NamedTuple

from finegemm.backends.triton.targets import Decoding, Target
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

MOST_SPLITS = 16


class Problem(NamedTuple):
    batch: int  # or groups
    m: int  # of a typical group
    n: int
    k: int
    is_fp8: bool
    decoding: Decoding
    may_split: bool
    has_boxes: bool  # TMA can read both operands

    @property
    def depth(self) -> int:
        return 128 if self.is_fp8 else 64  # BLOCK_K


class Plan(NamedTuple):
    rows: int  # BLOCK_M
    columns: int  # BLOCK_N
    warps: int
    stages: int
    parts: int = 1  # of the rows, which are multiplied one after another
    ways: int = 1  # K steps that are summed side by side, a warp each
    splits: int = 1  # programs that share a tile's K
    boxes: bool = False  # the operands are loaded by TMA
    swapped: bool = False  # b takes the tensor cores' long side
    unroll: int = 1
    early: bool = False  # PDL: it may start before the kernel before it has ended
    next_may_start: bool = False  # PDL: the next kernel may start while this one works

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + f"_split{self.splits}" * (self.splits > 1)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.ways * 128

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.columns)


def _split(config: Plan, problem: Problem, programs: int) -> Plan:
    """Into at most that many programs, each with two K steps or more."""
    steps = ceil_div(problem.k, problem.depth * config.ways)
    most = min(programs // config.tiles(problem), steps // 2, MOST_SPLITS) if problem.may_split else 1
    return config._replace(splits=ceil_div(steps, ceil_div(steps, most))) if most > 1 else config


def _few_rows(problem: Problem, target: Target) -> Plan:
    """Reading b takes the time, so the aim is many bytes in flight on every multiprocessor."""
    rows, units = 8 if problem.m <= 8 else 16, target.multiprocessors
    strips = problem.batch * ceil_div(problem.n, 16)
    is_decoded = problem.decoding in ("ptx", "plain")
    if not problem.is_fp8 or (strips > 8 * units and not (is_decoded and rows == 8)):
        return _split(Plan(16, 64, 4, 4, swapped=True), problem, 2 * units)
    if strips > 2 * units:
        return Plan(rows, 32, 4, 3, ways=4) if problem.k > 4096 else Plan(rows, 32, 2, 4, ways=2)
    if 2 * strips > units:
        ways = 4 if strips > units else 8
        return Plan(rows, 16, ways, 4, ways=ways)
    return _split(Plan(rows, 16, 2, 5, ways=2), problem, 2 * units)


def _many_rows(problem: Problem, target: Target) -> Plan:
    """The largest tiles that fill the GPU. Two programs on a multiprocessor hide each other's scaling."""
    boxes, units = problem.has_boxes and target.capability == 90, target.multiprocessors
    in_parts = boxes and problem.is_fp8 and problem.decoding == "none"
    large = Plan(128, 128, 4, 3, parts=2, boxes=True) if in_parts else Plan(128, 128, 8, 3, boxes=boxes)
    if problem.m > 64 and large.tiles(problem) > units:
        return large
    paired = Plan(64, 64, 4, 6 if boxes else 4, boxes=boxes)
    if paired.tiles(problem) > 2 * units:
        return Plan(64, 128, 4, 3, boxes=boxes)
    alone = _split(Plan(64, 64, 4, 5, unroll=2), problem, units)
    if problem.k <= 8 * problem.depth * alone.splits:  # too few steps for so deep a pipeline
        return alone._replace(stages=4, unroll=1)
    return alone if 0.75 * units <= alone.tiles(problem) * alone.splits <= units else _split(paired, problem, 2 * units)


def plan_for(problem: Problem, target: Target, settings: Settings) -> Plan:
    if target.architecture == "interpreter":  # it pays for each operation, almost whatever its size
        rows, columns = (min(1 << (side - 1).bit_length(), 512) for side in (max(problem.m, 16), max(problem.n, 16)))
        return Plan(256 if settings.batch_invariant else rows, columns, 4, 1)
    choose = _few_rows if problem.m <= 16 else _many_rows
    config = Plan(64, 128, 4, 3) if settings.batch_invariant else choose(problem, target)
    while config.stages * config.stage_bytes > target.shared_bytes:
        config = config._replace(stages=config.stages - 1)
    pdl = settings.overlap and target.capability >= 90
    # Beside a product that is not split, a kernel that waits costs more than it gains.
    return config._replace(early=pdl, next_may_start=pdl and config.splits > 1 and settings.pdl_trigger)
