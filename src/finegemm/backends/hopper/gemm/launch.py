"""From a product and its config to the GEMM kernel's parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from finegemm.backends.hopper.common import tensor_maps
from finegemm.backends.hopper.common.sources import cache_policy, divisor, matrices, scale_code, structs, type_code
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import variants
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.interface import Product
from finegemm.backends.launches import Launch, Workspace
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings
from finegemm.jit.driver import Geometry, Launcher

STREAMING_ROWS = 256  # up to this M the weights are read once, or by CTAs that run side by side
WARM_UP_BYTES = 7 << 19  # what the memory delivers while a kernel starts


def raster(problem: Problem, config: Config) -> Any:
    (cluster_rows, cluster_columns), (down, across) = config.cluster_tile, config.raster_shape(problem)
    swizzle = min(config.swizzle, down)
    return structs().Raster(
        cluster_tiles=config.cluster_tiles(problem),
        cluster_rows=cluster_rows,
        cluster_columns=cluster_columns,
        cta_offset_m=cluster_rows - config.variant.block_m,
        cta_offset_n=cluster_columns - config.variant.block_n,
        full_swizzles=down // swizzle,
        per_batch=divisor(down * across),
        per_swizzle=divisor(swizzle * across),
        swizzle=divisor(swizzle),
        last_swizzle=divisor(down % swizzle or swizzle),
    )


def _stream_k(problem: Problem, config: Config) -> Any:
    tiles = config.last_wave(problem)
    share = ceil_div(tiles * config.helped, config.helpers)
    return structs().StreamK(tiles=tiles, helpers=config.helpers, helped=divisor(config.helped), share=divisor(share))


def _warm_up(weights: Layout, problem: Problem, config: Config) -> Any:
    """Spreads the warm-up over the rows of the weights that the first tiles read."""
    if weights.shape[0] > 1 or not problem.b_k_major:
        return structs().WarmUp()
    tile_m, tile_n = config.result_tile
    row_lines = ceil_div(weights.shape[2] * weights.dtype.itemsize, LINE_BYTES)
    rows = min(problem.n, ceil_div(config.clusters, min(ceil_div(problem.m, tile_m), config.swizzle)) * tile_n)
    lines = min(round(WARM_UP_BYTES / (rows * config.splits * LINE_BYTES)), ceil_div(row_lines, config.splits))
    # With many rows the tensor cores set the pace, and a long warm-up would only delay their first stage.
    lines = min(lines, 8 if problem.m <= STREAMING_ROWS else 2)
    return structs().WarmUp(
        row_stride=weights.byte_strides[1],
        rows=rows,
        row_lines=row_lines,
        rows_per_cta=ceil_div(rows, config.clusters * config.multicast_ctas),
        lines=divisor(max(lines, 1)),
    )


def source(data: Layout, lines: int, multicast: bool, streams: bool = False) -> Any:
    """The Source of an operand that has `lines` lines in a box, if one CTA loads it all."""
    return structs().Source(
        cache_policy=cache_policy("EVICT_FIRST" if streams else "EVICT_NORMAL"),
        rows=data.shape[1],
        box_lines=lines // (1 + multicast),
        batched=data.strides[0] != 0,
        multicast=multicast,
    )


def _scales(operand: Operand, layout: Layout | None) -> Any:
    if layout is None:
        return structs().Scales()
    return structs().Scales(
        at=matrices(layout),
        bytes=layout.span,
        row_shift=operand.format.block[0].bit_length() - 1,
        last_row=operand.data.shape[1] - 1,
        contiguous=operand.format.block[0] == 1 and layout.mT.has_aligned_rows(),
    )


def has_powers_of_two(weights: Operand) -> bool:
    """As scales, in a type that the packed decoder of e4m3 reads."""
    assert weights.scales
    dtype = weights.scales.dtype
    return dtype.itemsize == 1 or (dtype == torch.float32 and weights.format.power_of_two)


def scaling(weights: Operand, variant: variants.Variant) -> tuple[Any, Any]:
    """Their Scales and their Widening."""
    scales = weights.scales
    if not (scales and variant.decoder):
        return _scales(weights, scales), structs().Widening()
    return _scales(weights, scales), structs().Widening(
        zero_points=_scales(weights, weights.zero_points),
        global_scale=matrices(weights.global_scale),
        k_shift=weights.format.block[1].bit_length() - 1,
        groups=scales.shape[2],
        scale_type=scale_code(scales.dtype),
        size_shift=scales.dtype.itemsize.bit_length() - 1,
        powers_of_two=has_powers_of_two(weights),
    )


def columns(values: Layout | None) -> Any:
    if values is None:
        return structs().Columns()
    batch_stride, _, stride = values.byte_strides
    return structs().Columns(0, stride, batch_stride, type_code(values.dtype), values.shape[2] - 1)


def _output(job: Product) -> Any:
    out, epilogue = job.out, job.epilogue
    return structs().Output(
        at=matrices(out),
        scale=columns(epilogue.scale),
        bias=columns(epilogue.bias),
        rows=out.shape[1],
        columns=out.shape[2],
        type=type_code(out.dtype),
        accumulate=epilogue.accumulate,
        vectors=out.has_aligned_quads,
    )


def layouts(job: Product) -> tuple[Layout | None, ...]:
    """Those whose addresses the kernel needs: four of the operands, and then those that `point` takes."""
    return *job.layouts, job.epilogue.scale, job.b.zero_points, job.b.global_scale


def point(p: Any, out: int, bias: int, scale: int = 0, zero_points: int = 0, global_scale: int = 0) -> None:
    p.out.at.data = out
    if bias or scale:
        p.out.bias.data, p.out.scale.data = bias, scale
    if zero_points or global_scale:
        p.widening.zero_points.at.data, p.widening.global_scale.data = zero_points, global_scale


def streams_whole_lines(variant: variants.Variant, weights: Layout) -> bool:
    """Where two K steps of widened weights share a line, evict-first would drop it between them."""
    return not variant.decoder or (variant.a_line == LINE_BYTES and weights.has_aligned_rows(LINE_BYTES))


def _triggers_late(problem: Problem, config: Config) -> bool:
    """Without multicast, rows of tiles depend on neighbouring SMs' loads merging on their way to L2.

    That needs the regular order in which an idle device places CTAs. If the next kernel starts early it loses that,
    which costs a long product more than the start gains.
    """
    has_rows_of_tiles = not config.variant.swapped and problem.m > config.variant.block_m
    return has_rows_of_tiles and not config.multicast and problem.k_steps >= 32


def _set_operand(p: Any, side: str, operand: Operand, config: Config, streams: bool = False) -> None:
    """As the kernel's "a" or "b"."""
    variant = config.variant
    lines, k_major = (variant.block_m, variant.a_k_major) if side == "a" else (variant.block_n, variant.b_k_major)
    setattr(p, side, source(operand.data, lines if k_major else 64, config.multicast == side, streams))


def _with_weights(
    struct: Any, weights: Operand, k_steps: int, config: Config, settings: Settings, streams: bool
) -> Any:
    variant = config.variant
    p = struct(
        splits=divisor(config.splits),
        k_steps=k_steps,
        triggers_pdl=settings.pdl_trigger,
        shared=structs().SharedLayout(
            stages=config.stages,
            # The stage to borrow is the one that the next K step would have filled.
            warp_buffers=variant.stage_at(k_steps % config.stages if config.borrows else config.stages),
            warp_buffer_bytes=variant.warp_buffer_bytes(config.splits),
            borrows=config.borrows,
            resident=variant.shared_bytes(config.stages, config.splits),
            resident_steps=ceil_div(k_steps, config.splits),
        ),
    )
    side = "a" if variant.swapped else "b"
    _set_operand(p, side, weights, config, streams)
    scales, p.widening = scaling(weights, variant)
    setattr(p, f"{side}_scales", scales)
    return p


def _with_rows(p: Any, job: Product, config: Config) -> Any:
    side = "b" if config.variant.swapped else "a"
    _set_operand(p, side, job.a, config)
    setattr(p, f"{side}_scales", _scales(job.a, job.a.scales))
    p.out = _output(job)
    if job.epilogue.residual:
        p.residual = matrices(job.epilogue.residual)
    return p


def template(struct: Any, job: Product, problem: Problem, config: Config, settings: Settings, streams: bool) -> Any:
    """A GemmParams, or a struct derived from it, with all that does not depend on the scheduler or on addresses."""
    return _with_rows(_with_weights(struct, job.b, config.k_steps(problem), config, settings, streams), job, config)


def start(config: Config, device: int, pdl: bool, parameter: Callable[..., Any]) -> Launcher:
    variant, cluster = config.variant, (config.splits, config.multicast_ctas)
    shared_bytes = variant.shared_bytes(config.stages, config.splits, config.borrows) + config.prologue_bytes
    geometry = Geometry((*cluster, config.clusters), variant.threads, shared_bytes, (*cluster, 1), pdl)
    return Launcher(variants.program(variant), device, geometry, parameter)


def _maps(p: Any, is_a: bool, data: Layout, config: Config) -> Callable[[Any, int], None]:
    own, k_major = (p.a, config.variant.a_k_major) if is_a else (p.b, config.variant.b_k_major)
    return tensor_maps.maps(data, own.box_lines, k_major, config.fetch, config.variant.a_line if is_a else LINE_BYTES)


@functools.lru_cache(1024)
def _shared(weights: Operand, problem: Problem, config: Config, settings: Settings) -> tuple[Any, Callable[..., None]]:
    """The parameters that all M with as many tiles have in common, and what fills in the weights' maps."""
    # Evict-first would drop a line that was fetched ahead before it is read.
    variant, streams = config.variant, problem.m <= STREAMING_ROWS and config.fetch == LINE_BYTES
    streams = streams and streams_whole_lines(variant, weights.data)
    p = _with_weights(
        getattr(structs(), variant.parameter), weights, config.k_steps(problem), config, settings, streams
    )
    p.warm_up, p.raster = _warm_up(weights.data, problem, config), raster(problem, config)
    p.triggers_pdl &= not _triggers_late(problem, config)
    if config.helpers:
        p.stream_k = _stream_k(problem, config)
    return p, _maps(p, variant.swapped, weights.data, config)


def launcher(job: Product, problem: Problem, config: Config, settings: Settings, **fields: Any) -> Launcher:
    """It takes the addresses of layouts(job), of any residual and norm's weight, and of stream-K's sums and flags.

    `fields` are those of the parameter struct that only some variants have.
    """
    variant = config.variant
    m = round_up(problem.m, math.gcd(variant.block_n if variant.swapped else variant.block_m, STREAMING_ROWS))
    shared, fill_weights = _shared(job.b, problem._replace(m=m), config, settings)
    blank = _with_rows(type(shared).from_buffer_copy(shared), job, config)
    for name, value in fields.items():
        setattr(blank, name, value)
    fill_rows = None if variant.x_dtype else _maps(blank, not variant.swapped, job.a.data, config)
    weights_maps, rows_maps = ("a_maps", "b_maps") if variant.swapped else ("b_maps", "a_maps")
    out_map = tensor_maps.encoder(job.out, variant.stored_lines) if variant.tma_dtype else None

    def parameter(a: int, a_scales: int, b: int, b_scales: int, out: int, *others: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.warm_up.data = b
        point(p, out, *others[:4])
        if job.epilogue.residual:
            p.residual.data = others[4]
        if config.helpers:
            p.stream_k.partials, p.stream_k.flags = others[-2:]
        p.a_scales.at.data, p.b_scales.at.data = (b_scales, a_scales) if variant.swapped else (a_scales, b_scales)
        fill_weights(getattr(p, weights_maps), b)
        if fill_rows:
            fill_rows(getattr(p, rows_maps), a)
        else:
            p.tokens.data, p.tokens.norm_weight = a, others[5]
        if out_map:
            p.out_map = out_map(out)
        return p

    return start(config, job.out.device.index, settings.overlap, parameter)


def launch_of(
    job: Product, problem: Problem, config: Config, settings: Settings, workspace: Workspace, **fields: Any
) -> Launch:
    shared: tuple[Layout, ...] = ()
    if config.helpers:
        warps = (config.helpers + config.last_wave(problem)) * config.multicast_ctas * config.variant.block_m // 16
        shared = (
            workspace.rows((warps, 16 * config.variant.block_n), torch.float32),
            workspace.rows((warps,), torch.int64),
        )
    ends = job.epilogue.residual, job.prologue.norm and job.prologue.norm.weight
    return Launch(launcher(job, problem, config, settings, **fields).bind, (*layouts(job), *ends, *shared))
