"""How long a plan takes: a model of the pipeline's bottlenecks.

The rates come from `tools/fit_planner.py` on an H100 SXM. Other Hopper GPUs enter through their
multiprocessors, cluster capacities and memory bandwidth.
"""

from typing import NamedTuple

from finegemm.backends.hopper.common.device import Device
from finegemm.backends.hopper.gemm.planning.config import Plan, Problem
from finegemm.base.integers import ceil_div, round_up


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
    regular: float  # 1: single blocks, dealt out to the eight groups in turn, give each group one row of tiles
    streamed_lines: float  # of the left operand, unshared, weighted by its share of the memory's traffic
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
    spilled: float  # the share of the result that L2 cannot keep


class Rates(NamedTuple):
    """Microseconds, or where noted a plain factor."""

    launch: float
    multiply_element: float  # of the tile, for each K block
    multiply_line: float
    multiply_factor: float
    regular: float  # factor on the distinct lines
    throttling: float  # factor: a busy device lowers its clock
    throttling_line: float  # ... and more for each distinct line
    chain: float  # from one K block's wgmmas to the next, in one warpgroup
    chain_column: float
    chain_swapped: float
    load_line: float
    load_shared_line: float
    load_sharing: float
    load_split_line: float  # the blocks of a split have no line in common
    load_distinct_line: float  # if all multiprocessors are busy
    load_streamed_line: float  # a tall left operand comes from memory, not from L2
    latency: float  # from releasing a stage to its being full again
    tile: float
    box_element: float
    box_element_line: float  # stores that spill from L2 compete with the distinct lines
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


FP8_RATES = Rates(
    launch=2.53,
    multiply_element=6.83e-06,
    multiply_line=0.000725,
    multiply_factor=0.0012,
    regular=0.581,
    throttling=0.00299,
    throttling_line=0.00207,
    chain=0.0811,
    chain_column=0.000859,
    chain_swapped=0.0328,
    load_line=0.00043,
    load_shared_line=0.000825,
    load_sharing=0.00196,
    load_split_line=0.00032,
    load_distinct_line=0.00159,
    load_streamed_line=4.71e-05,
    latency=1.52,
    tile=0.145,
    box_element=3.58e-05,
    box_element_line=5.56e-09,
    sum_element=0.000119,
    last_element=6.62e-05,
    split=0.102,
    split_each=0.0239,
    split_element=0.000124,
    sharing=0.0566,
    swapping=0.11,
    reading=1.01,
    writing=0.01,
    imbalance=0.333,
    sharpness=17.9,
    memory_sharpness=3.56,
)
HALF_RATES = Rates(
    launch=2.49,
    multiply_element=1.42e-05,
    multiply_line=0.000124,
    multiply_factor=0.001,
    regular=0.411,
    throttling=0.173,
    throttling_line=2.3e-05,
    chain=0.0943,
    chain_column=2.13e-05,
    chain_swapped=0.0416,
    load_line=4.02e-05,
    load_shared_line=0.000439,
    load_sharing=0.0131,
    load_split_line=0.000558,
    load_distinct_line=0.00181,
    load_streamed_line=0.000287,
    latency=1.24,
    tile=0.268,
    box_element=1.31e-05,
    box_element_line=8.81e-08,
    sum_element=0.000106,
    last_element=6.81e-05,
    split=0.00492,
    split_each=0.00661,
    split_element=9.62e-05,
    sharing=0.0825,
    swapping=0.0476,
    reading=1.02,
    writing=0.0381,
    imbalance=0.0906,
    sharpness=6.82,
    memory_sharpness=3.83,
)

L2_ROOM_BYTES = 24e6
GROUP_SMS = 16  # multiprocessors that share a path to L2, on which simultaneous loads of one line merge


def _distinct_lines(problem: Problem, plan: Plan, a_lines: int, b_lines: int) -> float:
    """For each multiprocessor of a group, if the group's clusters are drawn at random from those in flight."""
    down = min(plan.steps_down_and_across(problem)[0], plan.band)
    clusters = GROUP_SMS / (plan.splits * plan.sharers)
    a_tiles, b_tiles = (
        choices * (1 - (1 - 1 / choices) ** clusters) for choices in (down, ceil_div(plan.clusters, down))
    )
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
    stored_columns = variant.parts * round_up(variant.columns // variant.parts, 64)
    result_bytes = problem.batch * problem.m * problem.n * problem.out_dtype.itemsize * (1 + problem.accumulate)
    # The inbox reads the old values one piece at a time, and stores unaligned ones singly.
    care = 4 if problem.accumulate else 1 if problem.boxes else 2
    return Demands(
        tiles=tiles,
        k_blocks=ceil_div(problem.k_blocks, plan.splits),
        blocks=blocks_per_sm,
        rows=variant.rows,
        # The outer product of the scales adds a third to a K block's time.
        columns=variant.columns * (4 / 3 if variant.loop == "fp8_outer" else 1),
        own_lines=a_lines * (plan.shared != "a") + b_lines * (plan.shared != "b"),
        shared_lines=shared_lines,
        distinct_lines=_distinct_lines(problem, plan, a_lines, b_lines),
        regular=blocks == plan.clusters and plan.steps_down_and_across(problem)[0] in (2, 4, 8),
        streamed_lines=a_lines * (plan.shared != "a") * problem.m / (problem.m + problem.n),
        stages=plan.stages,
        factors=variant.columns // variant.scale_span if variant.loop == "fp8_wide" else 0,
        boxed=variant.rows * stored_columns * problem.out_dtype.itemsize / 2 if variant.box_dtype else 0,
        summed=0 if variant.box_dtype else elements / plan.splits * care,
        sent=elements * (plan.splits - 1) / plan.splits,
        splits=plan.splits,
        swapped=variant.swapped,
        busy=balance * blocks / (blocks_per_sm * device.sms),
        balance=balance,
        read_us=problem.batch * (problem.m + problem.n) * problem.k * problem.dtype.itemsize / device.bytes_per_us,
        write_us=result_bytes / device.bytes_per_us,
        spilled=max(1 - L2_ROOM_BYTES / result_bytes, 0),
    )


def _overlapped(sharpness: float, *times: float) -> float:
    """A little more than the longest."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def microseconds(d: Demands, r: Rates) -> float:
    """Plain arithmetic only, so that the fit can pass whole arrays."""
    multiplying = (
        d.rows * d.columns * r.multiply_element + (d.rows + d.columns) * r.multiply_line + d.factors * r.multiply_factor
    )
    distinct_lines = d.distinct_lines * r.regular**d.regular
    own_line = r.load_line + (d.splits > 1) * (d.shared_lines == 0) * d.busy * r.load_split_line
    loading = d.own_lines * own_line + d.shared_lines * r.load_shared_line + (d.shared_lines > 0) * r.load_sharing
    crowding = distinct_lines * r.load_distinct_line + d.streamed_lines * r.load_streamed_line
    k_block = _overlapped(
        r.sharpness,
        d.blocks * multiplying * (1 + d.busy * (r.throttling + distinct_lines * r.throttling_line)),
        d.blocks * (loading + d.busy * crowding),
        r.chain + d.columns * r.chain_column + d.swapped * r.chain_swapped,
        r.latency / d.stages,
    )
    box_element = r.box_element + d.spilled * distinct_lines * r.box_element_line
    between_tiles = r.tile + d.boxed * box_element + d.summed * r.sum_element
    pipeline = d.tiles * d.k_blocks * k_block + (d.tiles - 1) * between_tiles
    memory = (d.read_us * r.reading + d.write_us * r.writing) * (1 + r.imbalance * (1 - d.balance))
    splitting = (d.splits > 1) * r.split + d.splits * r.split_each + d.sent * r.split_element
    ending = d.boxed * r.last_element + d.summed * r.sum_element + splitting + d.swapped * r.swapping
    return r.launch + (d.shared_lines > 0) * r.sharing + _overlapped(r.memory_sharpness, pipeline, memory) + ending


def estimate(problem: Problem, plan: Plan, device: Device) -> float:
    return microseconds(demands(problem, plan, device), FP8_RATES if plan.variant.scaled else HALF_RATES)
