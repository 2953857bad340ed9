"""Quantisation. The kernel has blocks of one row and squares, so blocks of one column are transposed for it."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from finegemm.backends.interface import Quantization
from finegemm.backends.launches import Prepared, Workspace, on_tensors
from finegemm.backends.opencl import device as devices
from finegemm.backends.opencl.programs import Program
from finegemm.backends.opencl.regions import Region, Regions, cut, region_of, within
from finegemm.backends.segments import segments
from finegemm.base.formats import COLUMN_BLOCK, SQUARE_BLOCK
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.options import Settings


def _groups(job: Quantization, regions: list[Region], entries: Tensor | None) -> Iterator[Regions]:
    """Each group's part of x, the data and the scales."""
    if job.groups is None or entries is None:
        yield regions
        return
    for segment in segments(job.groups, entries):
        if segment.size and job.groups.form == "counts":
            yield [x.cut(0, segment.group, segment.group + 1).cut(1, 0, segment.size) for x in regions]
        elif segment.size:
            blocks = cut(regions[1:], ("..k", "..K"), "k", segment.place, segment.place + round_up(segment.size, 128))
            yield [regions[0].cut(2, segment.start, segment.end), *blocks]


def prepare(job: Quantization, settings: Settings, workspace: Workspace) -> Prepared:
    device = devices.chosen(settings.opencl_device)
    is_square = job.format.block == SQUARE_BLOCK
    transposed = job.format.block == COLUMN_BLOCK or (is_square and (bool(job.groups) or not job.x.is_row_major))
    layouts = [layout.mT if transposed else layout for layout in (job.x, job.data, job.scales)]
    axes = "grk", "grk", "gRK" if is_square else "grK"
    program = Program("quantize", job.x.dtype, 1 if device.limits.kind == "CPU" else device.limits.simple_items)
    options = is_square, job.format.power_of_two, int(np.float32(job.smallest_amax).view(np.int32))
    device.run(device.kernel, program)

    def launch(x: Region, data: Region, scales: Region) -> None:
        memory, (batch, rows, columns) = device.memory, data.shape
        matrices = memory.source(x), memory.result(data), memory.result(scales)
        device.launch(program, batch * ceil_div(rows, 128) * ceil_div(columns, 128), matrices, *options)

    def run(x: Tensor, data: Tensor, scales: Tensor, entries: Tensor | None) -> None:
        groups = _groups(job, list(map(region_of, (x, data, scales))), entries)
        for piece in [piece for group in groups for piece in within(device.limits.buffer_bytes, group, axes)]:
            device.run(launch, *piece)

    return Prepared("quantize", [on_tensors(run, *layouts, job.layouts[3])])
