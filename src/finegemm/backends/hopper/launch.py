"""From a product and its plan to the GEMM kernel's parameters."""

from collections.abc import Callable
from typing import Any

from finegemm.backends.hopper import tensor_maps, variants
from finegemm.backends.hopper.plan import Plan
from finegemm.backends.hopper.sources import divisor, matrices, structs, type_code
from finegemm.backends.hopper.variants import LINE_BYTES
from finegemm.backends.interface import Operand, Product
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.jit.driver import Geometry, Launcher

POLICIES = (0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000)


def walk(plan: Plan, batch: int, rows: int, columns: int) -> Any:
    """The Walk struct over a result of the kernel's `rows` and `columns`."""
    row_step, column_step = plan.step
    down, across = ceil_div(rows, row_step), ceil_div(columns, column_step)
    band = min(plan.band, down)
    return structs().Walk(
        steps=batch * down * across,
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


def _source(operand: Operand, extent: int, k_major: bool, shared: bool, plan: Plan, weights: bool) -> tuple[Any, Callable[[int], Any]]:
    """The Source struct of an operand with `extent` rows in a tile, and its map's encoder."""
    data = operand.data
    if k_major and not shared:
        # Boxes that reach far past the last row load slowly. The lines left stale only feed rows that are never stored.
        extent = min(extent, data.shape[1])
    lines = (extent if k_major else 64) // (2 if shared else 1)
    source = structs().Source(
        cache_policy=POLICIES[plan.weights_policy if weights else plan.tokens_policy],
        stage_bytes=extent * LINE_BYTES,
        batched=data.strides[0] != 0,
        shared_lines=lines if shared else 0,
        prefetch_depth=plan.prefetch if weights else 0,
    )
    return source, tensor_maps.encoder(data if k_major else data.mT, lines, plan.promotion)


def _scales(operand: Operand) -> Any:
    if operand.scales is None:
        return structs().Scales()
    return structs().Scales(matrices(operand.scales), operand.rows_per_scale.bit_length() - 1, operand.data.shape[1] - 1)


def _output(job: Product, plan: Plan) -> Any:
    out, bias = job.out, job.bias
    return structs().Output(
        at=matrices(out),
        bias_stride=bias.byte_strides[2] if bias else 0,
        bias_type=type_code(bias.dtype) if bias else 0,
        cache_policy=POLICIES[plan.out_policy],
        rows=out.shape[1],
        columns=out.shape[2],
        type=type_code(out.dtype),
        accumulate=job.accumulate,
        vectors=out.shape[2] % 4 == 0 and out.has_aligned_rows(4 * out.dtype.itemsize),
    )


def geometry(plan: Plan, overlap: bool) -> Geometry:
    cluster = plan.splits, plan.sharers
    size = plan.variant.shared_bytes(plan.stages, plan.splits)
    return Geometry((*cluster, plan.clusters), plan.variant.threads, size, (*cluster, 1), overlap)


def launcher(job: Product, plan: Plan, settings: Settings) -> Launcher:
    """Call it with the addresses of a, a's scales, b, b's scales, out and the bias; 0 for those that are absent."""
    variant = plan.variant
    a, b = (job.b, job.a) if variant.swapped else (job.a, job.b)
    batch, rows, k = a.data.shape
    a_source, a_map = _source(a, variant.rows, variant.a_k_major, plan.shared == "a", plan, variant.swapped)
    b_source, b_map = _source(b, variant.columns, variant.b_k_major, plan.shared == "b", plan, not variant.swapped)
    out_map = tensor_maps.encoder(job.out, 16) if variant.box_dtype else None
    template = structs().GemmParams(
        walk=walk(plan, batch, rows, b.data.shape[1]),
        splits=divisor(plan.splits),
        k_blocks=ceil_div(k * variant.dtype.itemsize, LINE_BYTES),
        # A next kernel that started early would take the multiprocessors that num_sms keeps free.
        next_may_start=plan.trigger if settings.overlap and not settings.num_sms else 0,
        shared=structs().SharedLayout(
            stages=plan.stages,
            warp_buffer_bytes=variant.warp_buffer_bytes(plan.splits),
            warp_buffers=variant.warp_buffers_at(plan.stages),
        ),
        a=a_source,
        b=b_source,
        a_scales=_scales(a),
        b_scales=_scales(b),
        out=_output(job, plan),
    )

    def parameter(a: int, a_scales: int, b: int, b_scales: int, out: int, bias: int) -> Any:
        if variant.swapped:
            a, a_scales, b, b_scales = b, b_scales, a, a_scales
        p = type(template).from_buffer_copy(template)
        p.a_map, p.a_scales.at.data, p.b_map, p.b_scales.at.data = a_map(a), a_scales, b_map(b), b_scales
        p.out.at.data, p.out.bias = out, bias
        if out_map:
            p.out_map = out_map(out)
        return p

    return Launcher(variants.program(variant), job.device.index, geometry(plan, settings.overlap), parameter)
