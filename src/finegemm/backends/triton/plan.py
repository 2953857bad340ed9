"""How a product is cut into programs: a pure function of its shape and the GPU."""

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
    parts: int = 1
    ways: int = 1
    splits: int = 1
    boxes: bool = False
    swapped: bool = False
    unroll: int = 1
    early: bool = False

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + f"_split{self.splits}" * (self.splits > 1)


def plan_for(problem: Problem, target: Target, batch_invariant: bool) -> Plan:
    batch, m, n, k = problem[:4]
    plan = Plan(64, 128, 4, 3) if batch_invariant else Plan(16, 64, 4, 3) if m <= 16 else Plan(128, 128, 8, 3)
    if batch_invariant or not problem.may_split:
        return plan
    tiles = batch * ceil_div(m, plan.rows) * ceil_div(n, plan.columns)
    return plan._replace(splits=max(min(target.multiprocessors // tiles, k // 512, MOST_SPLITS), 1))
