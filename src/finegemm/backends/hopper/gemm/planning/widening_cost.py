"""As cost.py, for products whose weights are widened, with overlapped launches.

Decoding and multiplying share the warps' issue slots and registers, so their times add up. The unit of work is what
one 16-bit wgmma takes: 64 rows of the weights by 16 values of K. It takes about as long in FP8 as in the wide mainloop.
"""

from typing import NamedTuple

from finegemm.backends.hopper.common.device import Device
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.base.formats import SCALED
from finegemm.base.integers import ceil_div


class Demands(NamedTuple):
    """What a config asks of the machine, counted for its busiest SM."""

    tiles: float  # one after another
    k_steps: float  # of all those
    units: float  # of a K step
    narrow: float  # 1 for that mainloop
    nvfp4: float
    int4: float
    eight_bits: float
    packed: float  # 1 for e4m3 that is decoded in packed arithmetic
    block_m: float
    block_n: float
    warps: float
    loaded: float  # bytes of a K step, with half of those that are multicast
    stored: float  # result elements of a tile
    by_tma: float  # 1 if TMA stores them
    sent: float  # ... and those that cross to another CTA through DSMEM
    splits: float
    partials: float  # under stream-K: those that an owner adds
    multicasts: float
    busy: float  # the fraction of the device's SMs that has work, on average
    memory_us: float  # the operands and the result, at the memory's peak rate


class Rates(NamedTuple):
    """Microseconds, or where noted a plain factor."""

    launch: float
    first_byte: float  # of the first K step, which nothing hides
    narrow_unit: float
    wide_unit: float
    nvfp4_unit: float
    int4_unit: float
    eight_bit_unit: float
    packed: float  # factor on that
    narrow_token: float  # for each unit
    wide_token: float
    latency_unit: float  # which more warps hide
    throttling: float  # factor: a busy device lowers its clock
    k_step_row: float
    load_byte: float  # if all SMs are busy
    tile: float
    element: float
    tma_element: float
    stream_k: float
    partial: float
    partial_element: float
    split: float
    split_each: float
    split_element: float
    multicast: float
    memory: float  # factor on the peak rate
    sharpness: float  # how fully the slower of the pipeline and the memory hides the other


RATES = Rates(
    launch=1.54,
    first_byte=1.07e-06,
    narrow_unit=0.00341,
    wide_unit=0.0144,
    nvfp4_unit=0.000562,
    int4_unit=0.00068,
    eight_bit_unit=0.0188,
    packed=0.3,
    narrow_token=0.000516,
    wide_token=0.000174,
    latency_unit=0.0392,
    throttling=0.141,
    k_step_row=1.5e-05,
    load_byte=1.01e-06,
    tile=0.779,
    element=5.81e-05,
    tma_element=1.5e-05,
    stream_k=0.02,
    partial=0.7,
    partial_element=1.8e-05,
    split=0.0048,
    split_each=0.0917,
    split_element=3.01e-05,
    multicast=0.38,
    memory=0.795,
    sharpness=1.63,
)


def demands(problem: Problem, config: Config, device: Device) -> Demands:
    variant, bits = config.variant, SCALED[problem.decoder].bits
    cluster_tiles, tokens = config.cluster_tiles(problem), min(variant.block_n, problem.m)
    tiles, elements = ceil_div(cluster_tiles, config.clusters), variant.block_m * variant.block_n
    (batch, m, n, k), ctas, size = problem[:4], config.splits * config.multicast_ctas, variant.format.bits / 8
    return Demands(
        tiles=tiles,
        k_steps=tiles * ceil_div(config.k_steps(problem), config.splits) - config.helped,
        units=variant.block_m * variant.block_k / (64 * 16),
        narrow=variant.mainloop == "widening_narrow",
        nvfp4=problem.decoder == "nvfp4",
        int4=problem.decoder == "int4",
        eight_bits=bits == 8,
        packed=problem.decoder == "mxfp8" and problem.powers_of_two,
        block_m=variant.block_m,
        block_n=variant.block_n,
        warps=variant.consumer_warps,
        loaded=variant.block_m * variant.a_row_bytes + size * tokens * variant.block_k / config.multicast_ctas,
        stored=elements / config.splits,
        by_tma=bool(variant.tma_dtype),
        sent=elements * (config.splits - 1) / config.splits,
        splits=config.splits,
        partials=config.partials(problem),
        multicasts=bool(config.multicast),
        busy=(cluster_tiles + config.helpers) * ctas / (tiles * device.sms),
        memory_us=batch
        * (n * k * (bits + 0.25) / 8 + size * m * k + m * n * problem.out_dtype.itemsize)
        / device.bytes_per_us,
    )


def microseconds(d: Demands, r: Rates) -> float:
    """Plain arithmetic only, so that the fit can pass whole arrays."""
    narrow, wide = r.narrow_unit + d.block_n * r.narrow_token, r.wide_unit + d.block_n * r.wide_token
    format = d.nvfp4 * r.nvfp4_unit + d.int4 * r.int4_unit + d.eight_bits * r.eight_bit_unit * r.packed**d.packed
    unit = d.narrow * narrow + (1 - d.narrow) * wide + format + r.latency_unit / d.warps
    k_step = d.units * unit * (1 + d.busy * r.throttling) + d.block_m * r.k_step_row + d.busy * d.loaded * r.load_byte
    element = d.by_tma * r.tma_element + (1 - d.by_tma) * r.element
    pipeline = d.k_steps * k_step + d.tiles * (r.tile + d.stored * element)
    running = (pipeline**r.sharpness + (d.memory_us * r.memory) ** r.sharpness) ** (1 / r.sharpness)
    splitting = (d.splits > 1) * r.split + d.splits * r.split_each + d.sent * r.split_element
    helping = (d.partials > 0) * r.stream_k + d.partials * (r.partial + d.stored * r.partial_element)
    return r.launch + d.loaded * r.first_byte + d.multicasts * r.multicast + running + splitting + helping
