"""Prepares a grouped product that gathers its rows, and activates and perhaps quantises as it stores."""

from typing import Any

from finegemm.backends.hopper.common import tensor_maps
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.hopper.gemm import grouped, launch
from finegemm.backends.hopper.gemm.dense import problem_of
from finegemm.backends.interface import GroupedProduct
from finegemm.backends.launches import Launch, Prepared
from finegemm.base.options import Settings


def prepare(job: GroupedProduct, settings: Settings) -> Prepared:
    """Its operands are readable, and its result is aligned."""
    (x, gate, out, epilogue, prologue), problem = job.product, problem_of(job.product)
    assert epilogue.activation
    (activation, up), config, out_scales = epilogue.activation, grouped.config_for(job, problem, settings), None
    blank = grouped.template(structs().GatedParams, job, problem, config, settings)
    blank.raster.cluster_columns, blank.line_bytes = 128, tensor_maps.LINE_BYTES
    blank.input_stride, blank.row_bytes = x.data.byte_strides[1], x.data.shape[2] * x.data.dtype.itemsize
    blank.up_batched, blank.up_scales = up.data.strides[0] != 0, launch.scales(up)
    blank.has_limit, blank.limit = activation.limit is not None, activation.limit or 0
    if epilogue.quantize:
        format, out_scales = epilogue.quantize
        blank.out_scales, blank.power_of_two = matrices(out_scales), format.power_of_two
    gate_map, up_map = tensor_maps.encoder(gate.data, 128), tensor_maps.encoder(up.data, 128)
    out_map, index = tensor_maps.windows_up_to_each_row(out), out.device.index

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.inputs, p.a_scales.at.data, gate, p.b_scales.at.data, up, p.up_scales.at.data = addresses[:6]
        p.groups.data, p.tokens, out, p.out_scales.data = addresses[6:]
        p.b_maps.whole, p.up_map, p.out_map = gate_map(gate), up_map(up), out_map(out)
        p.counter = grouped.counter_for(index)
        return p

    layouts = *x.layouts, *gate.layouts, *up.layouts, job.groups.entries, prologue.gather, out, out_scales
    return Prepared(config.name, [Launch(launch.start(config, index, settings.overlap, parameter).bind, layouts)])
