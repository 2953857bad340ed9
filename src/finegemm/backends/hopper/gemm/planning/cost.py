"""How long a config takes: a model of the pipeline's bottlenecks.

The rates come from `tools/fit_planner.py` on an H100 SXM. Other Hopper GPUs enter through their SMs, cluster capacities
and memory bandwidth.
"""

from typing import NamedTuple

from finegemm.backends.hopper.common.device import Device
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm.planning import widening_cost
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.base.integers import ceil_div, round_up


class Demands(NamedTuple):
    """What a config asks of the machine, counted for its busiest SM."""

    tiles: float  # one after another
    k_steps: float  # of a tile
    ctas: float  # that run on the SM at once
    block_m: float
    block_n: float
    own_lines: float  # loaded without multicast, for each K step
    multicast_lines: float
    distinct_lines: float  # of all those, the lines that remain once the GPC's loads of the same line have merged
    regular: float  # 1: single CTAs, placed on the eight GPCs in turn, give each GPC one row of tiles
    streamed_lines: float  # of the left operand, without multicast, weighted by its part of the memory's traffic
    straddles: float  # 1: the rows are not whole lines, so many loads take two of L2's
    stages: float
    factors: float  # products of scales for each K step, in the wide FP8 mainloop
    tma_stored: float  # result elements of a tile that TMA stores, in 16-bit units
    reduced: float  # ... or the split-K epilogue
    sent: float  # ... and those that cross to another CTA through DSMEM
    splits: float
    helped: float  # under stream-K: the K steps taken off the last tile
    partials: float  # ... and the sums that an owner adds
    swapped: float
    busy: float  # the fraction of the device's SMs that has work, on average
    leaves_room: float  # 1: under PDL, all of a like kernel could start on the idle SMs
    leaves_some: float  # 1: only part of it could, which spreads it unevenly over the GPCs
    balance: float  # the average CTA's tiles over the busiest one's
    read_us: float  # both operands, at the memory's peak rate
    write_us: float
    spilled: float  # the fraction of the result that L2 cannot keep


class Rates(NamedTuple):
    """Microseconds, or where noted a plain factor."""

    launch: float
    launch_with_room: float
    uneven_launch: float
    wgmma_element: float  # of the tile, for each K step
    wgmma_line: float
    wgmma_factor: float
    regular: float  # factor on the distinct lines
    throttling: float  # factor: a busy device lowers its clock
    throttling_line: float  # ... and more for each distinct line
    chain: float  # from one K step's wgmmas to the next, in one warpgroup
    chain_column: float
    chain_swapped: float
    load_line: float
    load_swapped_line: float  # nearly all of them come from memory
    load_multicast_line: float
    load_multicast: float
    load_split_line: float  # the CTAs of a split have no line in common
    load_distinct_line: float  # if all SMs are busy
    load_streamed_line: float  # a tall left operand comes from memory, not from L2
    load_straddling_line: float
    latency: float  # from releasing a stage to its being full again
    tile: float
    tma_element: float
    tma_element_line: float  # stores that spill from L2 compete with the distinct lines
    reduce_element: float
    last_element: float  # of the last tile, which nothing hides
    split: float
    split_each: float
    split_element: float
    stream_k: float
    partial: float
    partial_element: float
    helped: float  # factor on the K steps that helpers take
    multicast: float
    swapping: float
    reading: float  # factor on the peak rate
    writing: float  # factor
    imbalance: float  # factor
    sharpness: float  # how fully the slowest of several concurrent activities hides the others
    memory_sharpness: float


FP8_RATES = Rates(
    launch=1.46,
    launch_with_room=1.33,
    uneven_launch=0.676,
    wgmma_element=7.49e-06,
    wgmma_line=0.000538,
    wgmma_factor=0.00109,
    regular=0.826,
    throttling=0.368,
    throttling_line=0.00114,
    chain=0.107,
    chain_column=0.000422,
    chain_swapped=0.0598,
    load_line=0.000617,
    load_swapped_line=0.000736,
    load_multicast_line=0.00076,
    load_multicast=0.00481,
    load_split_line=0.000278,
    load_distinct_line=0.0015,
    load_streamed_line=0.000316,
    load_straddling_line=0.000183,
    latency=0.845,
    tile=0.158,
    tma_element=3.51e-05,
    tma_element_line=9.62e-09,
    reduce_element=0.000139,
    last_element=8.16e-05,
    split=0.0746,
    split_each=0.0245,
    split_element=0.00015,
    stream_k=0.0165,
    partial=0.415,
    partial_element=5.16e-05,
    helped=0.996,
    multicast=0.0811,
    swapping=0.00309,
    reading=1.06,
    writing=0.00266,
    imbalance=0.217,
    sharpness=15.6,
    memory_sharpness=4.87,
)
HALF_RATES = Rates(
    launch=1.37,
    launch_with_room=1.1,
    uneven_launch=0.765,
    wgmma_element=9.03e-06,
    wgmma_line=0.000401,
    wgmma_factor=0.001,
    regular=0.936,
    throttling=0.264,
    throttling_line=0.000961,
    chain=0.113,
    chain_column=1.28e-05,
    chain_swapped=0.0405,
    load_line=0.000193,
    load_swapped_line=0.000136,
    load_multicast_line=0.000466,
    load_multicast=0.00308,
    load_split_line=0.000183,
    load_distinct_line=0.00192,
    load_streamed_line=0.00057,
    load_straddling_line=0.0003,
    latency=1.33,
    tile=0.0879,
    tma_element=1.74e-05,
    tma_element_line=1.15e-08,
    reduce_element=0.000102,
    last_element=6.83e-05,
    split=0.00332,
    split_each=0.00977,
    split_element=0.000108,
    stream_k=0.0361,
    partial=0.258,
    partial_element=6.13e-05,
    helped=0.977,
    multicast=0.0404,
    swapping=0.19,
    reading=1.07,
    writing=0.0115,
    imbalance=0.129,
    sharpness=12.9,
    memory_sharpness=4.28,
)

L2_ROOM_BYTES = 24e6
GPC_SMS = 16  # the SMs of a GPC have one path to L2, on which simultaneous loads of one line merge


def _distinct_lines(problem: Problem, config: Config, a_lines: int, b_lines: int) -> float:
    """For each SM of a GPC, if the GPC's clusters are drawn at random from those in flight."""
    down = min(config.raster_shape(problem)[0], config.swizzle)
    clusters = GPC_SMS / (config.splits * config.multicast_ctas)
    a_tiles, b_tiles = (
        choices * (1 - (1 - 1 / choices) ** clusters) for choices in (down, ceil_div(config.clusters, down))
    )
    lines = a_tiles * a_lines * (1 + (config.multicast == "b")) + b_tiles * b_lines * (1 + (config.multicast == "a"))
    return lines * config.splits / GPC_SMS


def demands(problem: Problem, config: Config, device: Device) -> Demands:
    variant = config.variant
    rows, columns = config.sides(problem)
    cluster_tiles, ctas = config.cluster_tiles(problem), config.clusters * config.splits * config.multicast_ctas
    tiles = ceil_div(cluster_tiles, config.clusters)
    balance = (cluster_tiles + config.helpers) / (tiles * config.clusters)
    ctas_per_sm = ceil_div(ctas, device.sms)
    a_lines, b_lines = min(variant.block_m, rows), min(variant.block_n, columns)
    multicast_lines = {"a": variant.block_m, "b": variant.block_n, "": 0}[config.multicast]
    elements = variant.block_m * variant.block_n
    stored_columns = variant.parts * round_up(variant.block_n // variant.parts, 64)
    result_bytes = problem.batch * problem.m * problem.n * problem.out_dtype.itemsize * (1 + problem.accumulate)
    # The split-K epilogue reads the old values one piece at a time, and stores unaligned ones singly.
    care = 4 if problem.accumulate else 1 if problem.tma_store else 2
    return Demands(
        tiles=tiles,
        k_steps=ceil_div(problem.k_steps, config.splits),
        ctas=ctas_per_sm,
        block_m=variant.block_m,
        # The outer product of the scales adds a third to a K step's time.
        block_n=variant.block_n * (4 / 3 if variant.mainloop == "fp8_outer" else 1),
        own_lines=a_lines * (config.multicast != "a") + b_lines * (config.multicast != "b"),
        multicast_lines=multicast_lines,
        distinct_lines=_distinct_lines(problem, config, a_lines, b_lines),
        regular=ctas == config.clusters and config.raster_shape(problem)[0] in (2, 4, 8),
        streamed_lines=a_lines * (config.multicast != "a") * problem.m / (problem.m + problem.n),
        straddles=problem.k * problem.format.bits % (8 * LINE_BYTES) > 0,
        stages=config.stages,
        factors=variant.block_n // variant.scale_span if variant.mainloop == "fp8_wide" else 0,
        tma_stored=variant.block_m * stored_columns * problem.out_dtype.itemsize / 2 if variant.tma_dtype else 0,
        reduced=0 if variant.tma_dtype else elements / config.splits * care,
        sent=elements * (config.splits - 1) / config.splits,
        splits=config.splits,
        helped=config.helped,
        partials=config.partials(problem),
        swapped=variant.swapped,
        busy=balance * ctas / (ctas_per_sm * device.sms),
        leaves_room=2 * ctas <= device.sms,
        leaves_some=0.5 < ctas / device.sms < 0.7 and ctas == config.clusters and problem.m <= 64,
        balance=balance,
        read_us=problem.batch * (problem.m + problem.n) * problem.k * problem.format.bits / 8 / device.bytes_per_us,
        write_us=result_bytes / device.bytes_per_us,
        spilled=max(1 - L2_ROOM_BYTES / result_bytes, 0),
    )


def _soft_max(sharpness: float, *times: float) -> float:
    """A little more than the longest."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def microseconds(d: Demands, r: Rates) -> float:
    """Plain arithmetic only, so that the fit can pass whole arrays."""
    area, sides, multicasts = d.block_m * d.block_n, d.block_m + d.block_n, d.multicast_lines > 0
    computing = area * r.wgmma_element + sides * r.wgmma_line + d.factors * r.wgmma_factor
    distinct_lines = d.distinct_lines * r.regular**d.regular
    own_line = r.load_line + (d.splits > 1) * (d.multicast_lines == 0) * d.busy * r.load_split_line
    own_line = own_line + d.swapped * r.load_swapped_line + d.straddles * r.load_straddling_line
    loading = d.own_lines * own_line + d.multicast_lines * r.load_multicast_line + multicasts * r.load_multicast
    crowding = distinct_lines * r.load_distinct_line + d.streamed_lines * r.load_streamed_line
    k_step = _soft_max(
        r.sharpness,
        d.ctas * computing * (1 + d.busy * (r.throttling + distinct_lines * r.throttling_line)),
        d.ctas * (loading + d.busy * crowding),
        r.chain + d.block_n * r.chain_column + d.swapped * r.chain_swapped,
        r.latency / d.stages,
    )
    tma_element = r.tma_element + d.spilled * distinct_lines * r.tma_element_line
    between_tiles = r.tile + d.tma_stored * tma_element + d.reduced * r.reduce_element
    pipeline = (d.tiles * d.k_steps - d.helped * r.helped) * k_step + (d.tiles - 1) * between_tiles
    memory = (d.read_us * r.reading + d.write_us * r.writing) * (1 + r.imbalance * (1 - d.balance))
    splitting = (d.splits > 1) * r.split + d.splits * r.split_each + d.sent * r.split_element
    ending = d.tma_stored * r.last_element + d.reduced * r.reduce_element + splitting + d.swapped * r.swapping
    helping = (d.partials > 0) * r.stream_k + d.partials * (r.partial + area * r.partial_element)
    launch = r.launch + d.leaves_room * (r.launch_with_room - r.launch) + d.leaves_some * r.uneven_launch
    running = _soft_max(r.memory_sharpness, pipeline, memory)
    return launch + multicasts * r.multicast + running + ending + helping


def estimate(problem: Problem, config: Config, device: Device) -> float:
    if problem.decoder:
        return widening_cost.microseconds(widening_cost.demands(problem, config, device), widening_cost.RATES)
    return microseconds(demands(problem, config, device), FP8_RATES if config.variant.scaled else HALF_RATES)
