"""From a shape to a config: a pure function that takes the cheapest of all configs that can run."""

import functools
import itertools
from collections.abc import Iterator

from finegemm.backends.hopper.common.device import Device, shared_bytes_of
from finegemm.backends.hopper.gemm.planning import cost, families
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.variants import Variant, has_row_scales
from finegemm.base.integers import round_up
from finegemm.base.options import Settings

FEWEST_STAGES = 3


def _suits(variant: Variant, problem: Problem, batch_invariant: bool) -> bool:
    if not variant.swapped:
        return variant.block_m < problem.m + 64
    # The outer-product mainloop rounds the factors in its own way, so its kind of product must keep to it.
    return problem.m <= variant.block_n < 2 * max(problem.m, 8) and not (
        batch_invariant and has_row_scales(problem.format)
    )


def configs(variant: Variant, problem: Problem, device: Device, settings: Settings) -> Iterator[Config]:
    rows, columns = Config(variant).sides(problem)
    # Splitting K is the only choice that changes the order of summation.
    most_splits = 1 if variant.tma_dtype or settings.batch_invariant else max(problem.k_steps // 2, 1)
    multicasts = ["", *["a"] * (columns > variant.block_n), *["b"] * (rows > variant.block_m)]
    # Two CTAs to an SM would spread over more of them than num_sms allows.
    crowding = (1, 2) if variant.ctas_per_sm == 2 and not settings.num_sms else (1,)
    for multicast, ctas_per_sm in itertools.product([""] if variant.swapped else multicasts, crowding):
        outline = Config(variant, multicast=multicast)
        cluster_tiles = outline.cluster_tiles(problem)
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
                yield Config(variant, splits, multicast, clusters, more if borrows else stages, borrows)


def candidates(problem: Problem, device: Device, settings: Settings) -> Iterator[Config]:
    tma_dtype = problem.out_dtype if problem.tma_store else None
    kind = problem.format, tma_dtype, problem.a_k_major, problem.b_k_major
    for variant in families.GAPPED if problem.epilogue == "gaps" else families.family(*kind):
        if _suits(variant, problem, settings.batch_invariant):
            yield from configs(variant, problem, device, settings)


@functools.lru_cache(4096)
def _cheapest(problem: Problem, device: Device, batch_invariant: bool, num_sms: int) -> Config:
    settings = Settings(batch_invariant=batch_invariant, num_sms=num_sms)
    return min(candidates(problem, device, settings), key=lambda config: cost.estimate(problem, config, device))


def best_config(problem: Problem, device: Device, settings: Settings) -> Config:
    # No tile's edge falls between m and the rounded m, so a server that meets every M searches only now and then.
    m = round_up(problem.m, 8 if problem.m <= 64 else 64)
    return _cheapest(problem._replace(m=m), device, settings.batch_invariant, settings.num_sms)
