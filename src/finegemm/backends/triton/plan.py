"""How a product is cut into programs: a pure function of its shape and the GPU.

The choices were measured on an H100. Other GPUs get the same few-row plans, and tiles that fit their shared memory.
"""

from typing import NamedTuple

from finegemm.backends.triton.targets import Decoding, Target
from finegemm.base.integers import ceil_div

MOST_SPLITS = 16


class Problem(NamedTuple):
    batch: int  # or groups
    m: int  # of a typical group
    n: int
    k: int
    is_fp8: bool
    decoding: Decoding
    may_split: bool
    has_boxes: bool  # the copy engine can read both operands

    @property
    def depth(self) -> int:
        return 128 if self.is_fp8 else 64


class Plan(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    parts: int = 1  # of the rows
    ways: int = 1  # K blocks that are summed side by side
    splits: int = 1  # programs that share a tile's K
    boxes: bool = False
    swapped: bool = False  # b takes the tensor cores' long side
    unroll: int = 1
    early: bool = False  # the kernel that adds the splits starts before the product ends

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + f"_split{self.splits}" * (self.splits > 1)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.columns)


def _few_rows(problem: Problem, target: Target) -> Plan:
    rows, narrow_tiles = 8 if problem.m <= 8 else 16, problem.batch * ceil_div(problem.n, 16)
    if not problem.is_fp8 or not target.capability or narrow_tiles > 8 * target.multiprocessors:
        return Plan(16, 64, 4, 4, swapped=True)
    if narrow_tiles <= 2 * target.multiprocessors:
        return Plan(rows, 16, 4, 4, ways=4)
    return Plan(rows, 32, 4, 3, ways=4)


def _many_rows(problem: Problem, target: Target) -> Plan:
    boxes = problem.has_boxes and target.capability == 90
    large = Plan(128, 128, 4, 3, parts=2, boxes=True) if boxes and problem.decoding == "none" else Plan(128, 128, 8, 3)
    middle = Plan(64, 128, 4, 3, boxes=boxes)
    if problem.m > 64 and large.tiles(problem) >= target.multiprocessors:
        return large
    return middle if middle.tiles(problem) >= target.multiprocessors else Plan(64, 64, 4, 4)


def plan_for(problem: Problem, target: Target, batch_invariant: bool) -> Plan:
    if batch_invariant:
        return Plan(64, 128, 4, 3)
    plan = _few_rows(problem, target) if problem.m <= 16 else _many_rows(problem, target)
    if not problem.may_split:
        return plan
    splits = max(min(target.multiprocessors // plan.tiles(problem), problem.k // 1024, MOST_SPLITS), 1)
    return plan._replace(splits=splits)
