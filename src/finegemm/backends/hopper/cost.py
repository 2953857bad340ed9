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
    throttling_line: float  # ... and more for each distinct line
    chain: float  # from one K block's wgmmas to the next, in one warpgroup
    chain_column: float
    chain_swapped: float
    load: float
    load_line: float
    load_shared_line: float
    load_distinct_line: float  # if all multiprocessors are busy
    latency: float  # from releasing a stage to its being full again
    tile: float
    box_element: float
    box_element_line: float  # stores compete with the distinct lines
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
    launch=2.43,
    multiply_element=7.93e-06,
    multiply_line=0.000492,
    multiply_factor=0.00205,
    throttling=0.363,
    throttling_line=0.0007,
    chain=0.0708,
    chain_column=0.0011,
    chain_swapped=0.0547,
    load=0.00189,
    load_line=0.000501,
    load_shared_line=0.000711,
    load_distinct_line=0.00163,
    latency=1.4,
    tile=0.139,
    box_element=4.19e-05,
    box_element_line=1.28e-08,
    sum_element=0.000129,
    last_element=7.86e-05,
    split=0.178,
    split_each=0.0431,
    split_element=0.000109,
    sharing=0.117,
    swapping=0.0608,
    reading=1.04,
    writing=0.152,
    imbalance=0.476,
    sharpness=19.9,
    memory_sharpness=4.56,
)
HALF_RATES = Rates(
    launch=2.17,
    multiply_element=8.49e-06,
    multiply_line=0.000537,
    multiply_factor=0.001,
    throttling=0.227,
    throttling_line=0.000151,
    chain=0.108,
    chain_column=0.00033,
    chain_swapped=0.0228,
    load=0.0129,
    load_line=0.000123,
    load_shared_line=0.000443,
    load_distinct_line=0.00205,
    latency=1.59,
    tile=0.171,
    box_element=1.8e-05,
    box_element_line=4.28e-08,
    sum_element=0.00013,
    last_element=8.9e-05,
    split=0.189,
    split_each=0.0411,
    split_element=0.000117,
    sharing=0.0298,
    swapping=0.12,
    reading=1.03,
    writing=0.256,
    imbalance=0.194,
    sharpness=77.6,
    memory_sharpness=5.84,
)
# END


GROUP_SMS = 16  # multiprocessors that share a path to L2, on which simultaneous loads of one line merge


def _distinct_lines(problem: Problem, plan: Plan, a_lines: int, b_lines: int) -> float:
    """For each multiprocessor of a group, if the group's clusters are drawn at random from those in flight."""
    down = min(plan.steps_down_and_across(problem)[0], BAND)
    clusters = GROUP_SMS / (plan.splits * plan.sharers)
    a_tiles, b_tiles = (choices * (1 - (1 - 1 / choices) ** clusters) for choices in (down, ceil_div(plan.clusters, down)))
    if down in (2, 4, 8) and plan.splits * plan.sharers == 1:
        # Single blocks are dealt out to the eight groups in turn, which gives each group one row of tiles.
        a_tiles, b_tiles = 1, min(clusters, ceil_div(plan.clusters, down))
    lines = a_tiles * a_lines * (1 + (plan.shared == "b")) + b_tiles * b_lines * (1 + (plan.shared == "a"))
    return lines * plan.splits / GROUP_SMS


def demands(problem: Problem, plan: Plan, device: Device) -> Demands:
    variant = plan.variant
    rows, columns = plan.sides(problem)
    steps, blocks = plan.steps(problem), plan.clusters * plan.splits * plan.sharers
    tiles = ceil_div(steps, plan.clusters)
    balance = steps / (tiles * plan.clusters)
    blocks_per_sm = ceil_div(blocks, device.sms)
    a_lines, b_lines = min(variant.rows, rows), min(variant.columns, columns)
    shared_lines = {"a": variant.rows, "b": variant.columns, "": 0}[plan.shared]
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
        distinct_lines=_distinct_lines(problem, plan, a_lines, b_lines),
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
        d.blocks * multiplying * (1 + d.busy * (r.throttling + d.distinct_lines * r.throttling_line)),
        d.blocks * (loading + d.busy * d.distinct_lines * r.load_distinct_line),
        r.chain + d.columns * r.chain_column + d.swapped * r.chain_swapped,
        r.latency / d.stages,
    )
    between_tiles = r.tile + d.boxed * (r.box_element + d.distinct_lines * r.box_element_line) + d.summed * r.sum_element
    pipeline = d.tiles * d.k_blocks * k_block + (d.tiles - 1) * between_tiles
    memory = (d.read_us * r.reading + d.write_us * r.writing) * (1 + r.imbalance * (1 - d.balance))
    splitting = (d.splits > 1) * r.split + d.splits * r.split_each + d.sent * r.split_element
    ending = d.boxed * r.last_element + d.summed * r.sum_element + splitting + d.swapped * r.swapping
    return r.launch + (d.shared_lines > 0) * r.sharing + _overlapped(r.memory_sharpness, pipeline, memory) + ending


def estimate(problem: Problem, plan: Plan, device: Device) -> float:
    return microseconds(demands(problem, plan, device), FP8_RATES if plan.variant.scaled else HALF_RATES)
