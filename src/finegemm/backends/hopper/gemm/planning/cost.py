"""How long a config takes: a model of the pipeline's bottlenecks.

The rates come from `tools/fit_planner.py` on an H100 SXM. Other Hopper GPUs enter through their SMs, cluster capacities
and memory bandwidth.
"""

from typing import NamedTuple

from finegemm.backends.hopper.common.device import Device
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
    balance: float  # the average CTA's tiles over the busiest one's
    read_us: float  # both operands, at the memory's peak rate
    write_us: float
    spilled: float  # the fraction of the result that L2 cannot keep


class Rates(NamedTuple):
    """Microseconds, or where noted a plain factor."""

    launch: float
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
    load_multicast_line: float
    load_multicast: float
    load_split_line: float  # the CTAs of a split have no line in common
    load_distinct_line: float  # if all SMs are busy
    load_streamed_line: float  # a tall left operand comes from memory, not from L2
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
    launch=2.53,
    wgmma_element=6.83e-06,
    wgmma_line=0.000725,
    wgmma_factor=0.0012,
    regular=0.581,
    throttling=0.00299,
    throttling_line=0.00207,
    chain=0.0811,
    chain_column=0.000859,
    chain_swapped=0.0328,
    load_line=0.00043,
    load_multicast_line=0.000825,
    load_multicast=0.00196,
    load_split_line=0.00032,
    load_distinct_line=0.00159,
    load_streamed_line=4.71e-05,
    latency=1.52,
    tile=0.145,
    tma_element=3.58e-05,
    tma_element_line=5.56e-09,
    reduce_element=0.000119,
    last_element=6.62e-05,
    split=0.102,
    split_each=0.0239,
    split_element=0.000124,
    stream_k=0.5,
    partial=0.4,
    partial_element=3.5e-05,
    helped=0.9,
    multicast=0.0566,
    swapping=0.11,
    reading=1.01,
    writing=0.01,
    imbalance=0.333,
    sharpness=17.9,
    memory_sharpness=3.56,
)
HALF_RATES = Rates(
    launch=2.49,
    wgmma_element=1.42e-05,
    wgmma_line=0.000124,
    wgmma_factor=0.001,
    regular=1.0,
    throttling=0.173,
    throttling_line=2.3e-05,
    chain=0.0943,
    chain_column=2.13e-05,
    chain_swapped=0.0416,
    load_line=4.02e-05,
    load_multicast_line=0.000439,
    load_multicast=0.0131,
    load_split_line=0.000558,
    load_distinct_line=0.00181,
    load_streamed_line=0.000287,
    latency=1.24,
    tile=0.268,
    tma_element=1.31e-05,
    tma_element_line=8.81e-08,
    reduce_element=0.000106,
    last_element=6.81e-05,
    split=0.00492,
    split_each=0.00661,
    split_element=9.62e-05,
    stream_k=0.5,
    partial=0.4,
    partial_element=3.5e-05,
    helped=0.9,
    multicast=0.0825,
    swapping=0.0476,
    reading=1.02,
    writing=0.0381,
    imbalance=0.0906,
    sharpness=6.82,
    memory_sharpness=3.83,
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
    return r.launch + multicasts * r.multicast + _soft_max(r.memory_sharpness, pipeline, memory) + ending + helping


def estimate(problem: Problem, config: Config, device: Device) -> float:
    if problem.decoder:
        return widening_cost.microseconds(widening_cost.demands(problem, config, device), widening_cost.RATES)
    return microseconds(demands(problem, config, device), FP8_RATES if config.variant.scaled else HALF_RATES)
