"""Launches the quantising kernel."""

import struct

from torch import Tensor

from finegemm.backends.cpu import target
from finegemm.backends.cpu.compiler import compiled
from finegemm.backends.cpu.kernels.memory import copy_bytes
from finegemm.backends.cpu.kernels.quantize import SIDE, Constants, quantize
from finegemm.backends.cpu.tasks import Launch, Part, constants_of
from finegemm.backends.interface import Prepared, Quantization
from finegemm.backends.segments import Segment, segments
from finegemm.base.options import Settings

COST = 8  # of an element, in multiplications


def prepare_quantization(job: Quantization, settings: Settings) -> Prepared:
    (batch, rows, columns), groups, host = job.x.shape, job.groups, target.host()
    # The kernel reads along rows, so it gets a column-major x transposed.
    turns = job.x.strides[1] == 1 and job.x.strides[2] != 1
    block = (job.block[1], job.block[0]) if turns else job.block
    restarts = groups is not None and groups.form == "ends"

    kernel = compiled(quantize, host, dtype=job.x.dtype, block=block)
    (smallest,) = struct.unpack("i", struct.pack("f", job.smallest_amax))
    own = Constants(smallest, job.power_of_two, SIDE * restarts, compiled(copy_bytes, host).address)
    constants = constants_of([layout.mT if turns else layout for layout in (job.x, job.data, job.scales)], own)

    def part(matrix: int, matrices: int, row: int, count: int, shift: int = 0) -> Part:
        sides = (0, columns, row, count) if turns else (row, count, 0, columns)
        return Part(matrix, matrices, *sides, SIDE, SIDE, shift)

    def part_of(s: Segment) -> Part:
        return part(0, 1, s.start, s.size, s.place - s.start) if restarts else part(s.group, 1, 0, s.size)

    name, whole = f"quantize_{job.block[0]}x{job.block[1]}", Launch(kernel, constants, [part(0, batch, 0, rows)], COST)
    if groups is None:
        return Prepared(name, whole, whole.at if whole.takes_addresses else None)

    def run(x: Tensor, data: Tensor, scales: Tensor, entries: Tensor) -> None:
        Launch(kernel, constants, map(part_of, segments(groups, entries)), COST)(x, data, scales)

    return Prepared(name, run)
