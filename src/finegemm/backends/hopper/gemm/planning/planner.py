"""From a shape to a plan: a pure function that takes the cheapest of all plans that can run."""

import functools
import itertools
from collections.abc import Iterator

from finegemm.backends.hopper.common.device import Device, shared_bytes_of
from finegemm.backends.hopper.gemm.planning import cost, families
from finegemm.backends.hopper.gemm.planning.config import Plan, Problem
from finegemm.backends.hopper.gemm.variants import Variant
from finegemm.base.integers import round_up
from finegemm.base.options import Settings

FEWEST_STAGES = 3


def _suits(variant: Variant, problem: Problem, batch_invariant: bool) -> bool:
    if not variant.swapped:
        return variant.rows < problem.m + 64
    # The outer-product loop rounds the factors in its own way, so its kind of product must keep to it.
    return problem.m <= variant.columns < 2 * max(problem.m, 8) and not (batch_invariant and problem.column_scales)


def launches(variant: Variant, problem: Problem, device: Device, settings: Settings) -> Iterator[Plan]:
    rows, columns = Plan(variant).sides(problem)
    # Splitting K is the only choice that changes the order of summation.
    most_splits = 1 if variant.box_dtype or settings.batch_invariant else max(problem.k_blocks // 2, 1)
    sharing = [""] if variant.swapped else ["", *["a"] * (columns > variant.columns), *["b"] * (rows > variant.rows)]
    # Two blocks to a multiprocessor would spread over more of them than num_sms allows.
    crowding = (1, 2) if variant.blocks_per_sm == 2 and not settings.num_sms else (1,)
    for shared, blocks_per_sm in itertools.product(sharing, crowding):
        outline = Plan(variant, shared=shared)
        steps = outline.steps(problem)
        for splits in range(1, min(most_splits, len(device.clusters) // outline.sharers) + 1):
            size = splits * outline.sharers
            room = min(device.clusters[size - 1], (settings.num_sms or device.sms) // size)
            if splits > 1 and steps > room * blocks_per_sm:  # a cluster that splits K has one tile
                break
            clusters = min(steps, room * blocks_per_sm)
            shared_bytes = shared_bytes_of(blocks_per_sm)
            stages, more = (variant.stages_within(shared_bytes, splits, borrows) for borrows in (False, True))
            borrows = variant.can_borrow and clusters == steps and more > stages
            # Under overlapped launch the next kernel would take any spare places, and end up unevenly spread.
            leaves_places = blocks_per_sm == 2 and clusters * size < 1.8 * device.sms
            if clusters and stages >= FEWEST_STAGES and not leaves_places:
                yield Plan(variant, splits, shared, clusters, more if borrows else stages, borrows)


def candidates(problem: Problem, device: Device, settings: Settings) -> Iterator[Plan]:
    box_dtype = problem.out_dtype if problem.boxes else None
    kind = problem.dtype, box_dtype, problem.column_scales, problem.a_k_major, problem.b_k_major
    for variant in families.GAPPED if problem.gaps else families.family(*kind):
        if _suits(variant, problem, settings.batch_invariant):
            yield from launches(variant, problem, device, settings)


@functools.lru_cache(4096)
def _cheapest(problem: Problem, device: Device, settings: Settings) -> Plan:
    return min(candidates(problem, device, settings), key=lambda plan: cost.estimate(problem, plan, device))


def plan(problem: Problem, device: Device, settings: Settings) -> Plan:
    # No tile's edge falls between m and the rounded m, so a server that meets every M plans only now and then.
    m = round_up(problem.m, 8 if problem.m <= 64 else 64)
    return _cheapest(
        problem._replace(m=m), device, Settings(batch_invariant=settings.batch_invariant, num_sms=settings.num_sms)
    )
