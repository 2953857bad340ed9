"""Launches the quantising kernels."""

from functools import partial

from finegemm.backends.cpu import target
from finegemm.backends.cpu.compiler import compiled
from finegemm.backends.cpu.kernels.memory import copy_bytes
from finegemm.backends.cpu.kernels.quantize import SIDE, Constants, quantize, quantize_by_row
from finegemm.backends.cpu.tasks import Part, Tasks, constants_of
from finegemm.backends.interface import Quantization
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.backends.segments import Segment, segments
from finegemm.base.formats import SQUARE_BLOCK
from finegemm.base.integers import ceil_div, float_bits
from finegemm.base.layout import Buffers
from finegemm.base.options import Settings

COST = 8  # of an element, in multiplications


def _constants(job: Quantization, least_length: int = 0) -> Constants:
    smallest = float_bits(job.smallest_amax)
    return Constants(smallest, job.format.power_of_two, least_length, compiled(copy_bytes, target.host()).address)


def prepare_quantization_by_row(job: Quantization, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if job.x.is_column_major:
        return Declined("an x that runs along its rows", is_slow=False)  # torch is faster on the others
    (batch, rows, columns), layouts = job.x.shape, job.layouts[:3]
    kernel = compiled(quantize_by_row, target.host(), dtype=job.x.dtype)
    whole = Part(0, batch, 0, rows, 0, columns, ceil_div(SIDE * SIDE, columns), columns)
    tasks = Tasks(kernel, constants_of(layouts, _constants(job)), [whole], COST)
    return Prepared("quantize_by_row", [Launch(tasks.bind, layouts)])


def prepare_quantization(job: Quantization, settings: Settings, workspace: Workspace) -> Prepared:
    (batch, rows, columns), groups, host = job.x.shape, job.groups, target.host()
    restarts = groups is not None and groups.form == "ends"
    # The kernel reads along rows, so it gets a column-major x transposed. But it moves square blocks only downwards.
    turns = job.x.is_column_major and not (restarts and job.format.block == SQUARE_BLOCK)
    block = (job.format.mT if turns else job.format).block

    kernel = compiled(quantize, host, dtype=job.x.dtype, block=block)
    own = _constants(job, SIDE * restarts)
    constants = constants_of([layout.mT if turns else layout for layout in (job.x, job.data, job.scales)], own)

    def part(matrix: int, matrices: int, row: int, count: int, shift: int = 0) -> Part:
        sides = (0, columns, row, count) if turns else (row, count, 0, columns)
        return Part(matrix, matrices, *sides, SIDE, SIDE, shift)

    def part_of(s: Segment) -> Part:
        return part(0, 1, s.start, s.size, s.place - s.start) if restarts else part(s.group, 1, 0, s.size)

    name, layouts = "quantize_{}x{}".format(*job.format.block), job.layouts[:3]
    if groups is None:
        return Prepared(name, [Launch(Tasks(kernel, constants, [part(0, batch, 0, rows)], COST).bind, layouts)])

    def run(addresses: tuple[int, ...], buffers: Buffers) -> None:
        parts = map(part_of, segments(groups, groups.entries.tensor(buffers)))
        Tasks(kernel, constants, parts, COST).bind(*addresses)(buffers)

    return Prepared(name, [Launch(lambda *addresses: partial(run, addresses), layouts)])
