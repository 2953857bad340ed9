"""From a product and its plan to the GEMM kernel's parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from finegemm.backends.hopper.common import tensor_maps
from finegemm.backends.hopper.common.sources import divisor, matrices, structs, type_code
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import variants
from finegemm.backends.hopper.gemm.planning.config import Plan, Problem
from finegemm.backends.interface import Operand, Product
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import Geometry, Launcher

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
STREAMING_ROWS = 256  # up to this M the weights are read once, or by blocks that run side by side
WARM_UP_BYTES = 7 << 19  # what the memory delivers while a kernel starts


def walk(problem: Problem, plan: Plan) -> Any:
    (row_step, column_step), (down, across) = plan.step, plan.steps_down_and_across(problem)
    band = min(plan.band, down)
    return structs().Walk(
        steps=plan.steps(problem),
        row_step=row_step,
        column_step=column_step,
        sharer_rows=row_step - plan.variant.rows,
        sharer_columns=column_step - plan.variant.columns,
        full_bands=down // band,
        per_batch=divisor(down * across),
        per_band=divisor(band * across),
        band_height=divisor(band),
        last_band_height=divisor(down % band or band),
    )


def _warm_up(weights: Layout, problem: Problem, plan: Plan) -> Any:
    """Spreads the warm-up over the rows of the weights that the first tiles read."""
    if weights.shape[0] > 1 or not problem.b_k_major:
        return structs().WarmUp()
    m_step, n_step = plan.step[::-1] if plan.variant.swapped else plan.step
    rows = min(problem.n, ceil_div(plan.clusters, min(ceil_div(problem.m, m_step), plan.band)) * n_step)
    lines = min(round(WARM_UP_BYTES / (rows * plan.splits * LINE_BYTES)), ceil_div(problem.k_blocks, plan.splits))
    # With many rows the tensor cores set the pace, and a long warm-up would only delay their first stage.
    lines = min(lines, 8 if problem.m <= STREAMING_ROWS else 2)
    return structs().WarmUp(
        row_stride=weights.byte_strides[1],
        rows=rows,
        rows_per_block=ceil_div(rows, plan.clusters * plan.sharers),
        lines=divisor(max(lines, 1)),
    )


def source(data: Layout, lines: int, shared: bool, streams: bool = False) -> Any:
    """The Source of an operand that has `lines` lines in a box, if one block loads it all."""
    return structs().Source(
        cache_policy=EVICT_FIRST if streams else EVICT_NORMAL,
        rows=data.shape[1],
        box_lines=lines // (1 + shared),
        batched=data.strides[0] != 0,
        shared=shared,
    )


def scales(operand: Operand) -> Any:
    if operand.scales is None:
        return structs().Scales()
    return structs().Scales(
        at=matrices(operand.scales),
        row_shift=operand.rows_per_scale.bit_length() - 1,
        last_row=operand.data.shape[1] - 1,
        contiguous=operand.rows_per_scale == 1 and operand.scales.mT.has_aligned_rows(),
    )


def _output(job: Product) -> Any:
    out, bias = job.out, job.bias
    return structs().Output(
        at=matrices(out),
        bias_stride=bias.byte_strides[2] if bias else 0,
        bias_batch_stride=bias.byte_strides[0] if bias else 0,
        bias_type=type_code(bias.dtype) if bias else 0,
        rows=out.shape[1],
        columns=out.shape[2],
        type=type_code(out.dtype),
        accumulate=job.accumulate,
        vectors=out.has_aligned_quads,
    )


def _gains_by_starting_early(problem: Problem, plan: Plan) -> bool:
    """Narrow tiles of a long product live off neighbouring multiprocessors' loads merging on their way to L2.

    That needs the regular order in which an idle device places blocks, and an early start loses it.
    """
    narrow = plan.variant.rows + plan.variant.columns <= 192 and not plan.shared and plan.splits == 1
    return not (narrow and problem.m > STREAMING_ROWS and problem.k_blocks >= 32)


def template(struct: Any, job: Product, problem: Problem, plan: Plan, settings: Settings, streams: bool = False) -> Any:
    """A GemmParams, or a struct derived from it, with all that does not depend on the schedule or on addresses."""
    variant, k_blocks = plan.variant, problem.k_blocks
    a, b = (job.b, job.a) if variant.swapped else (job.a, job.b)
    a_lines, b_lines = variant.rows if variant.a_k_major else 64, variant.columns if variant.b_k_major else 64
    return struct(
        splits=divisor(plan.splits),
        k_blocks=k_blocks,
        next_may_start=settings.next_may_start,
        shared=structs().SharedLayout(
            stages=plan.stages,
            # The stage to borrow is the one that the next K block would have filled.
            warp_buffers=variant.stage_at(k_blocks % plan.stages if plan.borrows else plan.stages),
            warp_buffer_bytes=variant.warp_buffer_bytes(plan.splits),
            borrows=plan.borrows,
        ),
        a=source(a.data, a_lines, plan.shared == "a", streams and variant.swapped),
        b=source(b.data, b_lines, plan.shared == "b", streams and not variant.swapped),
        a_scales=scales(a),
        b_scales=scales(b),
        out=_output(job),
    )


def start(plan: Plan, device: int, overlap: bool, parameter: Callable[..., Any]) -> Launcher:
    variant, cluster = plan.variant, (plan.splits, plan.sharers)
    shared_bytes = variant.shared_bytes(plan.stages, plan.splits, plan.borrows)
    geometry = Geometry((*cluster, plan.clusters), variant.threads, shared_bytes, (*cluster, 1), overlap)
    return Launcher(variants.program(variant), device, geometry, parameter)


def launcher(job: Product, problem: Problem, plan: Plan, settings: Settings, **fields: Any) -> Launcher:
    """Call it with the addresses of a, a's scales, b, b's scales, out and the bias; 0 for those that are absent.

    `fields` are those of the parameter struct that only some variants have.
    """
    # Evict-first would drop a line that was fetched ahead before it is read.
    variant, streams = plan.variant, problem.m <= STREAMING_ROWS and plan.fetch == LINE_BYTES
    struct = getattr(structs(), variant.parameter)
    blank = template(partial(struct, **fields), job, problem, plan, settings, streams)
    blank.warm_up, blank.walk = _warm_up(job.b.data, problem, plan), walk(problem, plan)
    a, b = (job.b, job.a) if variant.swapped else (job.a, job.b)
    fill_a_maps = tensor_maps.maps(a.data, blank.a.box_lines, variant.a_k_major, plan.fetch)
    fill_b_maps = tensor_maps.maps(b.data, blank.b.box_lines, variant.b_k_major, plan.fetch)
    out_map = tensor_maps.encoder(job.out, 16) if variant.box_dtype else None

    def parameter(a: int, a_scales: int, b: int, b_scales: int, out: int, bias: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.warm_up.data, p.out.at.data, p.out.bias = b, out, bias
        if variant.swapped:
            a, a_scales, b, b_scales = b, b_scales, a, a_scales
        p.a_scales.at.data, p.b_scales.at.data = a_scales, b_scales
        fill_a_maps(p.a_maps, a)
        fill_b_maps(p.b_maps, b)
        if out_map:
            p.out_map = out_map(out)
        return p

    return start(plan, job.device.index, settings.overlap and _gains_by_starting_early(problem, plan), parameter)
