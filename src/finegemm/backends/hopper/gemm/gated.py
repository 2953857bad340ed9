"""Prepares the MoE layer's first product, which may gather its rows, and activates and may quantise as it stores."""

import math
from typing import Any

from finegemm.backends.hopper.common import tensor_maps
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import grouped, launch
from finegemm.backends.hopper.gemm.dense import problem_of
from finegemm.backends.interface import Activation, GroupedProduct
from finegemm.backends.launches import Launch, Prepared, Workspace
from finegemm.base.options import Settings


def _activation(activation: Activation) -> Any:
    (linear, cubic, offset), factor = activation.coefficients, -math.log2(math.e)
    return structs().Activation(activation.limit or math.inf, linear * factor, cubic * factor, offset)


def prepare(job: GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared:
    """Its operands are readable, and its result's rows are padded to whole vectors."""
    (x, _, out, epilogue, prologue), problem = job.product, problem_of(job.product, "grouped_mm")
    assert epilogue.activation
    config, (activation, up, up_bias, up_scale) = grouped.config_for(job, problem, settings), epilogue.activation
    blank, (format, out_scales) = grouped.template(job, problem, config, settings), epilogue.quantize or (None, None)
    blank.input_stride, blank.row_bytes = x.data.byte_strides[1], x.data.shape[2] * x.data.dtype.itemsize
    blank.activation, blank.has_limit = _activation(activation), activation.limit is not None
    blank.up_scales, blank.up_widening = launch.scaling(up, config.variant)
    blank.up_scale, blank.up_bias = launch.columns(up_scale), launch.columns(up_bias)
    blank.out_scales, blank.power_of_two = matrices(out_scales), bool(format and format.power_of_two)
    blank.up_weights, blank.up_batched, blank.line_bytes = matrices(up.data), up.data.strides[0] != 0, LINE_BYTES
    up_map = tensor_maps.encoder(up.data, blank.raster.cluster_columns, line=config.variant.a_line)
    usual, layouts = grouped.parameters(blank, job, config, workspace)
    own = x.data, prologue.gather, out_scales, up_bias, up_scale, up.zero_points, up.global_scale, up.scales, up.data

    def parameter(*addresses: int) -> Any:
        p = usual(*addresses[len(own) :])
        p.inputs, p.tokens, p.out_scales.data, p.up_bias.data, p.up_scale.data, *of_up = addresses[: len(own)]
        p.up_widening.zero_points.at.data, p.up_widening.global_scale.data, p.up_scales.at.data, data = of_up
        p.up_map, p.up_weights.data = up_map(data), data
        return p

    launcher = launch.start(config, out.device.index, settings.overlap, parameter)
    return Prepared(config.name, [Launch(launcher.bind, (*own, *layouts))])
