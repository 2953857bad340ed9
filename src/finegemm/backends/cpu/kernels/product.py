"""What the two kernels of a product share: their arguments, and the last step."""

from typing import NamedTuple

import torch

from finegemm.backends.cpu.code import F32, LANES, Number, Value, as_value, call, load, steps, vector, when, where
from finegemm.backends.cpu.kernels.memory import load_some, store_some
from finegemm.backends.cpu.kernels.numbers import bits_of, narrowed, widened
from finegemm.backends.cpu.target import Target
from finegemm.backends.cpu.tasks import Matrices, Task, Word, arguments

BLOCK_K = 128  # a K step, which is one scale block long


class Constants(NamedTuple):
    a_scale_shift: Word  # from a row to the row of its scales
    b_scale_shift: Word
    a_flat_rows: Word  # the operand's rows if it is flat, else 0
    b_flat_rows: Word
    most_depth: Word
    b_is_strided: Word  # along K
    copy_bytes: Word  # the kernels' addresses
    finish: Word


class Operand(NamedTuple):
    """A task's rows of a, or of b, from the start of its K."""

    data: Value
    pitch: Value
    step: Value
    all_scales: Matrices
    scale_shift: Value
    task: Task
    first_row: Value

    def at(self, row: Number, k: Number) -> Value:
        return self.data + self.pitch * row + self.step * k

    def contiguous(
        self, copies: Value, copy_bytes: Value, room: Value, rows: Value, k: Number, depth: Value
    ) -> "Operand":
        """Its `depth` values from `k` on, which are first copied into `room` if need be."""
        with when(copies):
            call(copy_bytes, room, depth, 1, self.at(0, k), self.pitch, self.step, rows, depth)
        data, pitch = where(copies, room, self.at(0, k)), where(copies, depth, self.pitch)
        return self._replace(data=data, pitch=pitch, step=as_value(1))

    def scales_of(self, row: Number) -> Value:
        """The address of the row's first scale."""
        scale_row = self.first_row + row >> self.scale_shift
        return self.all_scales.at(self.task.matrix, scale_row, self.task.part.place // BLOCK_K)

    def scale(self, scales: Value, k: Value) -> Value:
        return load(F32, scales + k // BLOCK_K * self.all_scales.column_stride)


class Arguments:
    def __init__(self, record: Value) -> None:
        (*self._operands, self._out, self._bias), own = arguments(record, 6, len(Constants._fields))
        self.constants = Constants(*own)

    def operands(self, task: Task) -> tuple[Operand, Operand]:
        def operand(data: Matrices, scales: Matrices, row: Value, shift: Value, flat_rows: Value) -> Operand:
            place, depth, is_flat = task.part.place, task.part.depth, flat_rows > 0
            pitch = where(is_flat, depth, data.row_stride)
            start = data.at(task.matrix, 0, where(is_flat, flat_rows * place, place)) + row * pitch
            return Operand(start, pitch, data.column_stride, scales, shift, task, row)

        (a, a_scales, b, b_scales), own = self._operands, self.constants
        return (
            operand(a, a_scales, task.row, own.a_scale_shift, own.a_flat_rows),
            operand(b, b_scales, task.column, own.b_scale_shift, own.b_flat_rows),
        )

    def finish(self, task: Task, totals: Value, pitch: Number, first: Number, columns: Value) -> None:
        """Stores the task's rows of some of its columns."""
        out, bias, column = self._out, self._bias, task.column + first
        results = out.at(task.matrix, task.row, column), out.row_stride, out.column_stride
        biases = bias.at(task.matrix, 0, column), bias.column_stride
        call(self.constants.finish, totals, pitch, task.rows, columns, *results, *biases)


def finish(
    totals: Value,
    totals_pitch: Value,
    rows: Value,
    columns: Value,
    out: Value,
    pitch: Value,
    step: Value,
    bias: Value,
    bias_step: Value,
    *,
    target: Target,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    accumulate: bool,
) -> None:
    """Adds the bias and the old result to FP32 totals, whose rows are whole vectors, and rounds once."""
    for row in steps(0, rows):
        for column in steps(0, columns, LANES):
            total, count = load(vector(F32), totals + row * totals_pitch + column * 4), columns - column
            result = out + row * pitch + column * step
            if bias_dtype:
                biases = load_some(bits_of(bias_dtype), bias + column * bias_step, bias_step, count)
                total += widened(biases, bias_dtype, target)
            if accumulate:
                total += widened(load_some(bits_of(dtype), result, step, count), dtype, target)
            store_some(narrowed(total, dtype, target), result, step, count)
