"""From a shape to a config: a pure function that takes the cheapest of all configs that can run."""

import functools
import itertools
import math
from collections.abc import Iterator

from finegemm.backends.hopper.common.device import Device, shared_bytes_of
from finegemm.backends.hopper.gemm.planning import cost, families
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.variants import Variant, has_row_scales
from finegemm.base.formats import SCALED
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.options import Settings

FEWEST_STAGES = 3
MOST_HELPERS = 4  # for a tile, on average
OWNERS_LEAD = 4096  # bits of each of B's rows that a tile's owner sums while a helper hands its sums over
LARGE_TILE = 128 * 128
COPYING = 0.8  # of the memory's peak rate
LAUNCH_US = 2.0  # of a further kernel. An estimate; the host takes longer for it


def can_widen(variant: Variant, problem: Problem, batch_invariant: bool) -> bool:
    return variant.block_k <= problem.longest_step and not (batch_invariant and variant.teams > 1)  # teams split K


def _suits(variant: Variant, problem: Problem, batch_invariant: bool) -> bool:
    if variant.decoder:
        return can_widen(variant, problem, batch_invariant) and (problem.m <= 64 or variant.block_n % 32 == 0)
    if not variant.swapped:
        return variant.block_m < problem.m + 64
    # The outer-product mainloop rounds the factors in its own way, so its kind of product must keep to it.
    return problem.m <= variant.block_n < 2 * max(problem.m, 8) and not (
        batch_invariant and has_row_scales(problem.format)
    )


def _helped(config: Config, problem: Problem) -> Iterator[Config]:
    """By all idle clusters, or by as many for each tile, which leaves its owner fewer sums to add."""
    tiles, steps = config.last_wave(problem), config.k_steps(problem)
    idle, lead = config.clusters - tiles, OWNERS_LEAD / (config.variant.block_k * config.variant.format.bits)
    for most in {min(idle, tiles * each) for each in range(1, MOST_HELPERS + 1)} if tiles else ():
        helped = steps - math.ceil(steps * tiles / (tiles + most) + lead)
        if helped > 0:
            helpers = ceil_div(tiles * helped, ceil_div(tiles * helped, most))
            clusters = min(config.cluster_tiles(problem) + helpers, config.clusters)
            yield config._replace(clusters=clusters, helpers=helpers, helped=helped)


def _swizzle(config: Config, problem: Problem) -> int:
    """Tall swizzle groups read the weights least often while L2 keeps their rows. Else a square wave reads least."""
    rows = config.cluster_tile[0]
    spills = min(config.swizzle * rows, problem.m) * problem.k * problem.format.bits / 8 > cost.L2_ROOM_BYTES
    return config.swizzle // 2 if spills and rows >= 256 and not config.variant.swapped else config.swizzle


def configs(variant: Variant, problem: Problem, device: Device, settings: Settings) -> Iterator[Config]:
    rows, columns = Config(variant).sides(problem)
    # Splitting K, by a cluster or by stream-K, is the only choice that changes the order of summation.
    fewest_steps = 1 if variant.decoder else 2
    can_split = variant.can_split and not settings.batch_invariant
    most_splits = max(Config(variant).k_steps(problem) // fewest_steps, 1) if can_split else 1
    multicasts = ["", *["a"] * (columns > variant.block_n), *["b"] * (rows > variant.block_m)]
    if variant.swapped:  # only many tokens are worth it
        multicasts = ["", *["b"] * (rows > variant.block_m and variant.block_n >= 64)]
    # Two CTAs to an SM would spread over more of them than num_sms allows.
    crowding = (1, 2) if variant.ctas_per_sm == 2 and not settings.num_sms else (1,)
    for multicast, ctas_per_sm in itertools.product(multicasts, crowding):
        outline = Config(variant, multicast=multicast)
        cluster_tiles, swizzle = outline.cluster_tiles(problem), _swizzle(outline, problem)
        for splits in range(1, min(most_splits, len(device.clusters) // outline.multicast_ctas) + 1):
            size = splits * outline.multicast_ctas
            room = min(device.clusters[size - 1], (settings.num_sms or device.sms) // size)
            if splits > 1 and cluster_tiles > room * ctas_per_sm:  # a cluster that splits K has one tile
                break
            clusters = min(cluster_tiles, room * ctas_per_sm)
            shared_bytes = shared_bytes_of(ctas_per_sm)
            stages, more = (variant.stages_within(shared_bytes, splits, borrows) for borrows in (False, True))
            borrows = variant.can_borrow and clusters == cluster_tiles and more > stages
            # Under PDL the next kernel would take any spare places on the SMs, and end up unevenly spread.
            leaves_places = ctas_per_sm == 2 and clusters * size < 1.8 * device.sms
            if clusters and stages >= FEWEST_STAGES and not leaves_places:
                yield Config(
                    variant, splits, multicast, clusters, more if borrows else stages, borrows, swizzle=swizzle
                )
                if variant.has_stream_k and splits == ctas_per_sm == 1 and not settings.batch_invariant:
                    yield from _helped(Config(variant, splits, multicast, room, stages, swizzle=swizzle), problem)


def candidates(problem: Problem, device: Device, settings: Settings) -> Iterator[Config]:
    tma_dtype = problem.out_dtype if problem.tma_store else None
    kind = problem.format, tma_dtype, problem.a_k_major, problem.b_k_major
    usual = families.widening(problem.decoder, *kind[:2]) if problem.decoder else families.family(*kind)
    family = families.GAPPED if problem.epilogue == "gaps" else usual
    suited = [variant for variant in family if _suits(variant, problem, settings.batch_invariant)]
    # Small tiles never win a large product, and a server's warm-up plans a thousand of those.
    is_large = min(problem.m, problem.n) >= 1024 and problem.m * problem.n >= 4 * device.sms * LARGE_TILE
    large = [variant for variant in suited if is_large and variant.block_m * variant.block_n >= LARGE_TILE]
    for variant in large or suited:
        yield from configs(variant, problem, device, settings)


@functools.lru_cache(4096)
def _cheapest(problem: Problem, device: Device, batch_invariant: bool, num_sms: int) -> Config:
    settings = Settings(batch_invariant=batch_invariant, num_sms=num_sms)
    return min(candidates(problem, device, settings), key=lambda config: cost.estimate(problem, config, device))


def widens_first(problem: Problem, device: Device, settings: Settings) -> bool:
    """Whether it is faster to widen the weights into a workspace. That may round them in another way."""
    in_fp8 = problem.format.is_scaled  # as rewritten.py does, which may write the result twice
    if settings.batch_invariant or problem.m <= 256 or (in_fp8 and (problem.accumulate or problem.batch > 1)):
        return False
    plain = problem._replace(format=families.FP8 if in_fp8 else problem.format, decoder="", longest_step=0)
    direct, multiplying = (cost.estimate(x, best_config(x, device, settings), device) for x in (problem, plain))
    traffic = problem.batch * problem.n * problem.k * (problem.format.bits + SCALED[problem.decoder].bits) / 8
    return multiplying + LAUNCH_US * (1 + in_fp8) + traffic / (COPYING * device.bytes_per_us) < direct


def best_config(problem: Problem, device: Device, settings: Settings) -> Config:
    # No tile's edge falls between m and the rounded m, so a server that meets every M searches only now and then.
    m = round_up(problem.m, 8 if problem.m <= 64 else 32 if problem.decoder else 64)
    return _cheapest(problem._replace(m=m), device, settings.batch_invariant, settings.num_sms)
