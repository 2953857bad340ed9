"""How long a plan takes: a model of the pipeline's bottlenecks.

The rates come from `tools/fit_planner.py` on an H100 SXM. Other Hopper GPUs enter through their
multiprocessors, cluster capacities and memory bandwidth.
"""

from typing import NamedTuple

from finegemm.backends.hopper.device import Device
from finegemm.backends.hopper.plan import BAND, Plan, Problem
from finegemm.base.integers import ceil_div


class Demands(NamedTuple):
    """What a plan asks of the machine, counted for its busiest multiprocessor."""

    tiles: float  # one after another
    k_blocks: float  # of a tile
    blocks: float  # that share the multiprocessor
    rows: float
    columns: float
    own_lines: float  # loaded for each K block
    shared_lines: float
    distinct_lines: float  # ... of which no other multiprocessor of its group loads the same
    stages: float
    factors: float  # products of scales for each K block, in the wide FP8 loop
    boxed: float  # result elements of a tile that leave as boxes, in 16-bit units
    summed: float  # ... or through the inbox
    sent: float  # ... and those that cross to another block on the way
    splits: float
    swapped: float
    busy: float  # the share of the device's multiprocessors that has work, on average
    balance: float  # the average block's tiles over the busiest one's
    read_us: float  # both operands, at the memory's peak rate
    write_us: float


class Rates(NamedTuple):
    """Microseconds, or where noted a plain factor."""

    launch: float
    multiply_element: float  # of the tile, for each K block
    multiply_line: float
    multiply_factor: float
    throttling: float  # factor: a busy device lowers its clock
    chain: float  # from one K block's wgmmas to the next, in one warpgroup
    chain_column: float
    load: float
    load_line: float
    load_shared_line: float
    load_distinct_line: float  # if all multiprocessors are busy
    latency: float  # from releasing a stage to its being full again
    tile: float
    box_element: float
    sum_element: float
    last_element: float  # of the last tile, which nothing hides
    split: float
    split_each: float
    split_element: float
    sharing: float
    swapping: float
    reading: float  # factor on the peak rate
    writing: float  # factor
    imbalance: float  # factor
    sharpness: float  # how fully the slowest of several overlapped steps hides the others
    memory_sharpness: float


# RATES
FP8_RATES = Rates(
    launch=2.61,
    multiply_element=6.57e-06,
    multiply_line=0.000305,
    multiply_factor=0.00218,
    throttling=0.937,
    chain=0.0522,
    chain_column=0.00117,
    load=0.000601,
    load_line=0.00064,
    load_shared_line=0.000924,
    load_distinct_line=0.00145,
    latency=1.32,
    tile=0.0164,
    box_element=5.31e-05,
    sum_element=0.000123,
    last_element=7.37e-05,
    split=0.0355,
    split_each=0.00831,
    split_element=0.000125,
    sharing=0.123,
    swapping=0.341,
    reading=0.968,
    writing=0.0377,
    imbalance=0.414,
    sharpness=17.7,
    memory_sharpness=2.84,
)
HALF_RATES = Rates(
    launch=2.19,
    multiply_element=8.96e-06,
    multiply_line=0.000251,
    multiply_factor=0.001,
    throttling=0.591,
    chain=0.113,
    chain_column=3.83e-05,
    load=0.0284,
    load_line=1.31e-05,
    load_shared_line=0.000524,
    load_distinct_line=0.00205,
    latency=1.52,
    tile=0.0998,
    box_element=3.35e-05,
    sum_element=9.78e-05,
    last_element=6.91e-05,
    split=0.238,
    split_each=0.0356,
    split_element=7.36e-05,
    sharing=0.156,
    swapping=0.119,
    reading=1.02,
    writing=0.0483,
    imbalance=0.275,
    sharpness=10.4,
    memory_sharpness=4.11,
)
# END


GROUP_SMS = 16  # multiprocessors that share a path to L2, on which simultaneous loads of one line merge


def _distinct_share(choices: int, plan: Plan, other_operand: str) -> float:
    """The share of a group's loads of an operand that differ, if each cluster loads one of `choices` tiles."""
    clusters = GROUP_SMS / (plan.splits * plan.sharers)
    distinct = choices * (1 - (1 - 1 / choices) ** clusters)
    return distinct * plan.splits * (2 if plan.shared == other_operand else 1) / GROUP_SMS


def demands(problem: Problem, plan: Plan, device: Device) -> Demands:
    variant = plan.variant
    rows, columns = plan.sides(problem)
    steps, blocks = plan.steps(problem), plan.clusters * plan.splits * plan.sharers
    tiles = ceil_div(steps, plan.clusters)
    balance = steps / (tiles * plan.clusters)
    blocks_per_sm = ceil_div(blocks, device.sms)
    a_lines, b_lines = min(variant.rows, rows), min(variant.columns, columns)
    shared_lines = {"a": variant.rows, "b": variant.columns, "": 0}[plan.shared]
    down = min(plan.steps_down_and_across(problem)[0], BAND)
    across = ceil_div(plan.clusters, down)
    elements = variant.rows * variant.columns
    result_bytes = problem.out_dtype.itemsize * (1 + problem.accumulate)
    return Demands(
        tiles=tiles,
        k_blocks=ceil_div(problem.k_blocks, plan.splits),
        blocks=blocks_per_sm,
        rows=variant.rows,
        # The outer product of the scales adds a third to a K block's time.
        columns=variant.columns * (4 / 3 if variant.loop == "multiply_fp8_outer" else 1),
        own_lines=a_lines * (plan.shared != "a") + b_lines * (plan.shared != "b"),
        shared_lines=shared_lines,
        distinct_lines=a_lines * _distinct_share(down, plan, "b") + b_lines * _distinct_share(across, plan, "a"),
        stages=plan.stages,
        factors=variant.columns // variant.scale_span if variant.loop == "multiply_fp8_wide" else 0,
        boxed=elements * result_bytes / 2 if variant.box_dtype else 0,
        summed=0 if variant.box_dtype else elements / plan.splits,
        sent=elements * (plan.splits - 1) / plan.splits,
        splits=plan.splits,
        swapped=variant.swapped,
        busy=balance * blocks / (blocks_per_sm * device.sms),
        balance=balance,
        read_us=problem.batch * (problem.m + problem.n) * problem.k * problem.dtype.itemsize / device.bytes_per_us,
        write_us=problem.batch * problem.m * problem.n * result_bytes / device.bytes_per_us,
    )


def _overlapped(sharpness: float, *times: float) -> float:
    """A little more than the longest."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def microseconds(d: Demands, r: Rates) -> float:
    """Plain arithmetic only, so that the fit can pass whole arrays."""
    multiplying = (
        d.rows * d.columns * r.multiply_element + (d.rows + d.columns) * r.multiply_line + d.factors * r.multiply_factor
    )
    loading = r.load + d.own_lines * r.load_line + d.shared_lines * r.load_shared_line
    k_block = _overlapped(
        r.sharpness,
        d.blocks * multiplying * (1 + r.throttling * d.busy),
        d.blocks * (loading + d.distinct_lines * d.busy * r.load_distinct_line),
        r.chain + d.columns * r.chain_column,
        r.latency / d.stages,
    )
    between_tiles = r.tile + d.boxed * r.box_element + d.summed * r.sum_element
    pipeline = d.tiles * d.k_blocks * k_block + (d.tiles - 1) * between_tiles
    memory = (d.read_us * r.reading + d.write_us * r.writing) * (1 + r.imbalance * (1 - d.balance))
    splitting = (d.splits > 1) * r.split + d.splits * r.split_each + d.sent * r.split_element
    ending = d.boxed * r.last_element + d.summed * r.sum_element + splitting + d.swapped * r.swapping
    return r.launch + (d.shared_lines > 0) * r.sharing + _overlapped(r.memory_sharpness, pipeline, memory) + ending


def estimate(problem: Problem, plan: Plan, device: Device) -> float:
    return microseconds(demands(problem, plan, device), FP8_RATES if plan.variant.scaled else HALF_RATES)
