"""Prepares a grouped product."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import torch

from finegemm.backends.hopper.common import device, sources, tensor_maps
from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.common.sources import divisor, matrices, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import launch
from finegemm.backends.hopper.gemm.dense import problem_of
from finegemm.backends.hopper.gemm.planning import grouped_planner
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.variants import COUNTERS
from finegemm.backends.interface import GroupedProduct
from finegemm.backends.launches import Launch, Prepared, Workspace
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import current_queue
from finegemm.jit.structs import TensorMap

SWIZZLE = 8  # rows of cluster tiles in a swizzle group
# Weights that only one cluster tile reads are evict-first. That costs 3% once the other operand or the result fills L2.
# Padded groups do, and counts, which bound nothing, could.
MASKED_STREAMING_ROWS = 32
GATED_WARM_UP_BYTES, WARM_UP_BYTES = 4 << 20, 9 << 20  # of the weights of a lone token's two products

_counters: dict[tuple[int, ...], int] = {}
_unused_counters = itertools.count()


def counter_for(device: int) -> int:
    """The dynamic scheduler's counter for the current queue. Once they run out, -1 asks for a static order."""
    queue = current_queue(device)
    counter = _counters.get(queue)
    if counter is None:
        counter = _counters.setdefault(queue, next(_unused_counters))
    return counter if counter < COUNTERS else -1


def _warm_up(job: GroupedProduct, config: Config) -> Any:
    weights, is_gated = job.product.b.data, config.variant.epilogue == "gated"
    size = GATED_WARM_UP_BYTES // 2 if is_gated else WARM_UP_BYTES  # the up weights take the other half
    rows, ctas = job.groups.length * weights.shape[1], config.clusters * config.multicast_ctas
    lines = min(size // (rows * LINE_BYTES), ceil_div(weights.shape[2] * weights.dtype.itemsize, LINE_BYTES))
    return structs().WarmUp(
        rows=weights.shape[1], rows_per_cta=ceil_div(weights.shape[1], ctas), lines=divisor(max(lines, 1))
    )


def template(job: GroupedProduct, problem: Problem, config: Config, settings: Settings) -> Any:
    """A GroupedParams, or a struct derived from it, without addresses."""
    p = launch.template(
        getattr(structs(), config.variant.parameter), job.product, problem, config, settings, streams=False
    )
    p.groups, rows = sources.groups(job.groups), config.result_tile[0]
    p.streaming_rows = (
        min(MASKED_STREAMING_ROWS, rows) if job.groups.form == "counts" else rows * (not job.groups.is_padded)
    )
    p.streaming_rows *= launch.streams_whole_lines(config.variant, job.product.b.data)
    p.down, p.across = ceil_div(problem.m, rows), grouped_planner.tiles_across(config, problem)
    p.raster, p.cluster_rows = launch.raster(problem, config), divisor(rows)
    p.raster.cluster_columns = config.result_tile[1] // (1 + (problem.epilogue == "gated"))
    if problem.epilogue == "gated":  # a pair has the gate and the up weights of the same columns
        p.raster.cta_offset_n = 0
    p.raster.swizzle, p.raster.per_swizzle = divisor(SWIZZLE), divisor(SWIZZLE * p.across)
    p.clears = not job.product.epilogue.accumulate or bool(job.product.epilogue.bias) if job.cuts_k else job.clears_tail
    if job.groups.known_early:
        p.known_early, p.warm_up, p.weights = True, _warm_up(job, config), matrices(job.product.b.data)
    return p


def _operand_maps(job: GroupedProduct, config: Config, blank: Any) -> Callable[[Any, int, int], None]:
    """A function that fills in both operands' maps for their addresses."""
    a, b, variant = job.product.a.data, job.product.b.data, config.variant
    if job.flat or (job.cuts_k and not variant.scaled):
        a_map, b_map = (
            tensor_maps.encoder(x, lines) if job.flat else tensor_maps.windows_from_each_row(x.mT, lines)
            for x, lines in ((a, blank.a.box_lines), (b, blank.b.box_lines))
        )

        def fill_whole(p: Any, a: int, b: int) -> None:
            p.a_maps.whole, p.b_maps.whole, p.a_flat, p.b_flat = a_map(a), b_map(b), a, b

        return fill_whole

    fill_a = tensor_maps.maps(a, blank.a.box_lines, k_major=True) if job.cuts_k else None
    if variant.producer == "grouped":
        fill_b = tensor_maps.maps(b, blank.b.box_lines, variant.b_k_major)
    else:
        whole = tensor_maps.encoder(b, blank.raster.cluster_columns, line=variant.a_line)

        def fill_b(maps: Any, address: int) -> None:
            maps.whole = whole(address)

    lines, step = (blank.b if variant.swapped else blank.a).box_lines, variant.height_step
    heights = 0 if job.cuts_k or variant.prologue else ceil_div(min(lines, a.shape[1]), step)
    row_heights = [tensor_maps.encoder(a, min(step * (i + 1), lines)) for i in range(heights)]

    def fill(p: Any, a: int, b: int) -> None:
        fill_b(p.a_maps if variant.swapped else p.b_maps, b)
        if fill_a:
            fill_a(p.a_maps, a)
        p.heights, p.row_heights[:heights] = heights, [encode(a) for encode in row_heights]

    return fill


def parameters(
    blank: Any, job: GroupedProduct, config: Config, workspace: Workspace
) -> tuple[Callable[..., Any], tuple[Layout | None, ...]]:
    """A function that gives the template with its addresses, and the layouts whose addresses it takes."""
    variant, result = config.variant, job.product.out
    fill_maps, out_map = _operand_maps(job, config, blank), None
    if variant.tma_dtype:
        out_map = tensor_maps.encoder(result, 16) if job.cuts_k else tensor_maps.windows_up_to_each_row(result)

    def parameter(entries: int, room: int, a: int, a_scales: int, b: int, b_scales: int, out: int, *others: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        launch.point(p, out, *others)
        p.a_scales.at.data, p.b_scales.at.data = (b_scales, a_scales) if variant.swapped else (a_scales, b_scales)
        p.groups.data, p.group_maps, p.counter = entries, room, counter_for(result.device.index)
        p.weights.data = b
        fill_maps(p, a, b)
        if out_map:
            p.out_map = out_map(out)
        return p

    maps = 2 * config.clusters * config.multicast_ctas * (config.stages + 1)  # see producer/flat.cuh
    room = workspace.rows((maps, ctypes.sizeof(TensorMap)), torch.uint8) if job.flat else None
    return parameter, (job.groups.entries, room, *launch.layouts(job.product))


def launch_of(
    job: GroupedProduct, problem: Problem, config: Config, settings: Settings, workspace: Workspace
) -> Launch:
    parameter, layouts = parameters(template(job, problem, config, settings), job, config, workspace)
    return Launch(launch.start(config, job.product.out.device.index, settings.overlap, parameter).bind, layouts)


def grouped_problem_of(job: GroupedProduct) -> Problem:
    problem = problem_of(job.product, "grouped_mm")
    if job.cuts_k and not job.product.a.scales:  # a matrix of one row or column could pass for either
        return problem._replace(a_k_major=False, b_k_major=False)
    return problem


def config_for(job: GroupedProduct, problem: Problem, settings: Settings) -> Config:
    gpu = device.describe(job.product.out.device.index)
    return grouped_planner.best_config("k" if job.cuts_k else "rows", problem, job.groups, gpu, settings)


def prepare(job: GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared:
    # A box cannot start in the middle of a line, so the axis that the groups cut must not be the contiguous one.
    copies = Copies("grouped_mm", workspace)
    a = copies.readable("a", job.product.a, k_major=not job.cuts_k)
    b = copies.readable("b", job.product.b, k_major=False if job.cuts_k else None)
    job = job.with_product(job.product._replace(a=a, b=b))
    config = config_for(job, problem := grouped_problem_of(job), settings)
    return copies.before(config.name, launch_of(job, problem, config, settings, workspace))
