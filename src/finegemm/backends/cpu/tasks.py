"""How a job is cut into tasks, and handed to a kernel: the host's side and the kernel's of each record.

Records hold 64-bit integers. Threads take the next task from a counter, and a task owns its part of the result, so no
bit depends on which thread has it.
"""

import functools
import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from finegemm.backends.cpu import threads
from finegemm.backends.cpu.code import I64, Number, Value, as_long_as, as_value, least, load, take_ticket
from finegemm.backends.cpu.compiler import Kernel
from finegemm.backends.launches import Bound
from finegemm.base.layout import Layout

Word = Any  # an int on the host, and a Value in a kernel


class Part(NamedTuple):
    """The same rows and columns of some matrices, in tasks of `height` by `width`."""

    matrix: Word
    matrices: Word
    row: Word
    rows: Word
    column: Word
    columns: Word
    height: Word
    width: Word
    place: Word = 0  # where a product's K starts; how far a quantised group is moved
    depth: Word = 0  # a product's K

    @property
    def grid(self) -> tuple[Word, Word]:
        return (self.rows + self.height - 1) // self.height, (self.columns + self.width - 1) // self.width


class _Head(NamedTuple):
    """A call's record. The tensors' addresses follow."""

    taken: Word
    tasks: Word
    parts: Word  # for each its first task, its last one plus 1, and the Part
    constants: Word  # each tensor's three strides in bytes, then the kernel's own


_PART_BYTES = 8 * (2 + len(Part._fields))


def constants_of(layouts: Iterable[Layout | None], own: Iterable[int]) -> "array[int]":
    return array("q", itertools.chain(*(layout.byte_strides if layout else (0, 0, 0) for layout in layouts), own))


class Tasks:
    """A kernel with its tasks. It may be called from several threads at once."""

    def __init__(self, kernel: Kernel, constants: "array[int]", parts: Iterable[Part], cost: int) -> None:
        """An element costs as much as `cost` multiplications for each step of its depth."""
        self._kernel, self._constants, self._parts = kernel, constants, array("q")
        tasks = work = 0
        for part in parts:
            down, across = part.grid
            first, tasks = tasks, tasks + part.matrices * down * across
            self._parts.extend((first, tasks, *part))
            work += part.matrices * part.rows * part.columns * max(part.depth, 1) * cost
        self._head = tuple(_Head(0, tasks, self._parts.buffer_info()[0], constants.buffer_info()[0]))
        self._work = work if tasks > 1 else 0

    def bind(self, *addresses: int) -> Bound:
        return functools.partial(self._run, self._head + addresses)

    def _run(self, words: tuple[int, ...], buffers: object) -> None:
        record = array("q", words)
        threads.run(self._kernel, record, self._work, (self, buffers))
        if record[0] < record[1]:  # tasks are left
            raise MemoryError("there is no memory for the buffers of the 'cpu' back end's kernel")


class Matrices(NamedTuple):
    """A tensor, in a kernel."""

    address: Value
    matrix_stride: Value
    row_stride: Value
    column_stride: Value

    def at(self, matrix: Value, row: Number, column: Number) -> Value:
        return self.address + self.matrix_stride * matrix + self.row_stride * row + self.column_stride * column


class Task(NamedTuple):
    part: Part
    matrix: Value
    row: Value
    rows: Value
    column: Value
    columns: Value
    strip: Value  # tasks have the same one if they differ only in their columns


def _words(start: Value, count: int) -> list[Value]:
    return [load(I64, start + 8 * i) for i in range(count)]


def arguments(record: Value, tensors: int, own: int) -> tuple[Sequence[Matrices], list[Value]]:
    """The tensors, and the kernel's own constants."""
    constants = _words(_Head(*_words(record, len(_Head._fields))).constants, 3 * tensors + own)
    addresses = _words(record + 8 * len(_Head._fields), tensors)
    return [Matrices(x, *constants[3 * i : 3 * i + 3]) for i, x in enumerate(addresses)], constants[3 * tensors :]


def own_tasks(record: Value, carrying: list[Value] | None = None) -> Iterator[Task]:
    """A loop over the tasks that this thread gets."""
    head = _Head(as_value(0), *_words(record + 8, len(_Head._fields) - 1))
    ticket, entry = [take_ticket(record)], [head.parts]
    with as_long_as(lambda: ticket[0] < head.tasks, ticket, entry, carrying or []):
        with as_long_as(lambda: ticket[0] >= load(I64, entry[0] + 8), entry):
            entry[0] += _PART_BYTES
        first, _, *fields = _words(entry[0], _PART_BYTES // 8)
        part = Part(*fields)
        down, across = part.grid
        strip, i = (ticket[0] - first) // across, (ticket[0] - first) % across
        row, column = strip % down * part.height, i * part.width
        rows, columns = least(part.rows - row, part.height), least(part.columns - column, part.width)
        matrix = part.matrix + strip // down
        yield Task(part, matrix, part.row + row, rows, part.column + column, columns, ticket[0] - i)
        ticket[0] = take_ticket(record)
