"""Prepares a grouped product whose rows are copied by threads, and so can be gathered.

Those are the products whose weights are widened, and the gated ones, which activate and perhaps quantise as they store.
"""

import math
from itertools import islice
from typing import Any

from finegemm.backends.hopper.common import tensor_maps
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import grouped, launch
from finegemm.backends.hopper.gemm.dense import problem_of
from finegemm.backends.hopper.gemm.variants import Variant
from finegemm.backends.interface import Activation, Gating, GroupedProduct
from finegemm.backends.launches import Launch, Prepared
from finegemm.base.options import Settings

# Each is gate * sigmoid(linear * gate + cubic * gate^3) * (up + offset).
_GELU = 2 * math.sqrt(2 / math.pi)
_COEFFICIENTS = {"swiglu": (1, 0, 0), "swiglu_oai": (1.702, 0, 1), "geglu": (_GELU, 0.044715 * _GELU, 0)}


def _activation(activation: Activation) -> Any:
    (linear, cubic, offset), factor = _COEFFICIENTS[activation.name], -math.log2(math.e)
    return structs().Activation(activation.limit or math.inf, linear * factor, cubic * factor, offset)


def _add_gating(p: Any, gating: Gating, variant: Variant) -> None:
    p.activation, p.has_limit = _activation(gating.activation), gating.activation.limit is not None
    p.up_batched, p.up_scales, p.up_widening = gating.up.data.strides[0] != 0, *launch.scaling(gating.up, variant)
    p.up_scale, p.up_bias = launch.columns(gating.scale), launch.columns(gating.bias)


def prepare(job: GroupedProduct, settings: Settings) -> Prepared:
    """Its operands are readable. If it is gated, its result's rows are padded to whole vectors."""
    (x, weights, out, epilogue, prologue), problem = job.product, problem_of(job.product, "grouped_mm")
    config, gating, out_scales = grouped.config_for(job, problem, settings), epilogue.activation, None
    blank, variant = grouped.template(structs().GatedParams, job, problem, config, settings), config.variant
    blank.input_batch_stride, blank.input_stride = x.data.byte_strides[:2]
    blank.row_bytes, blank.line_bytes = x.data.shape[2] * x.data.dtype.itemsize, LINE_BYTES
    blank.streaming_rows *= launch.streams_whole_lines(variant, weights.data)
    if gating:
        _add_gating(blank, gating, variant)
    if epilogue.quantize:
        format, out_scales = epilogue.quantize
        blank.out_scales, blank.power_of_two = matrices(out_scales), format.power_of_two
    lines, line = blank.raster.cluster_columns, variant.a_line
    weights_map, index = tensor_maps.encoder(weights.data, lines, line=line), out.device.index
    up_map = gating and tensor_maps.encoder(gating.up.data, lines, line=line)
    out_map = tensor_maps.windows_up_to_each_row(out) if variant.tma_dtype else None

    own = job.groups.entries, prologue.gather, out_scales
    ups = (
        (*gating.up.layouts, gating.bias, gating.scale, gating.up.zero_points, gating.up.global_scale) if gating else ()
    )

    def parameter(*addresses: int) -> Any:
        p, rest = type(blank).from_buffer_copy(blank), iter(addresses)
        p.groups.data, p.tokens, p.out_scales.data = islice(rest, len(own))
        if up_map:
            up, p.up_scales.at.data, p.up_bias.data, p.up_scale.data, *others = islice(rest, len(ups))
            p.up_map, p.up_widening.zero_points.at.data, p.up_widening.global_scale.data = up_map(up), *others
        p.inputs, x_scales, weights, weights_scales, out, *others = rest
        launch.point(p, out, *others)
        (p.a_maps if variant.swapped else p.b_maps).whole = weights_map(weights)
        p.a_scales.at.data, p.b_scales.at.data = (
            (weights_scales, x_scales) if variant.swapped else (x_scales, weights_scales)
        )
        if out_map:
            p.out_map = out_map(out)
        p.counter = grouped.counter_for(index)
        return p

    layouts = *own, *ups, *launch.layouts(job.product)
    return Prepared(config.name, [Launch(launch.start(config, index, settings.overlap, parameter).bind, layouts)])
