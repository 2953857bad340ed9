"""Quantises to FP8, bit for bit as reference/quantize.py. Magnitudes compare as integers, so NaN is the largest."""

from typing import NamedTuple

import torch

from finegemm.backends.cpu.code import (
    F32,
    I32,
    LANES,
    Value,
    as_value,
    call,
    load,
    most,
    on_heap,
    steps,
    store,
    vector,
    where,
)
from finegemm.backends.cpu.kernels.memory import load_some, store_some
from finegemm.backends.cpu.kernels.numbers import INFINITY, MAGNITUDE, bits_of, encoded, widened
from finegemm.backends.cpu.target import Target
from finegemm.backends.cpu.tasks import Task, Word, arguments, own_tasks
from finegemm.base.formats import Block
from finegemm.reference.quantize import LARGEST_E4M3

SIDE = 128


class Constants(NamedTuple):
    smallest_amax: Word  # FP32's bits
    power_of_two: Word
    least_length: Word  # of a scale block, in the result; zeros fill it up
    copy_bytes: Word  # the kernel's address


def _scales(amax: Value, own: Constants, divides: bool = False) -> Value:
    amax = most(amax, own.smallest_amax.to(I32)).view(F32)
    scales = (amax / LARGEST_E4M3 if divides else amax * (1 / LARGEST_E4M3)).view(I32)
    rounded_up = where(scales & MAGNITUDE > INFINITY, scales, scales + 0x7FFFFF & INFINITY)
    return where(own.power_of_two > 0, rounded_up, scales).view(F32)


def quantize(record: Value, *, target: Target, dtype: torch.dtype, block: Block) -> None:
    """Each task is a square of 128 by 128."""
    (x, data, scales), constants = arguments(record, 3, len(Constants._fields))
    own, by_row, by_column = Constants(*constants), block[0] == 1, block[1] == 1
    zeros = as_value(0, vector(I32))
    with on_heap(SIDE * SIDE * 4, SIDE * SIDE, SIDE * 4, SIDE * 4) as (values, e4m3, amax, inverses):
        for task in own_tasks(record):
            rows = task.rows if by_row else most(task.rows, own.least_length)
            columns = most(task.columns, own.least_length) if by_row else task.columns
            for i in steps(0, SIDE, LANES):
                store(zeros, amax + i * 4)

            # Widen, and find the largest magnitude of each row, of each column, or of all.
            for row in steps(0, rows):
                source, length = x.at(task.matrix, task.row + row, task.column), where(row < task.rows, task.columns, 0)
                largest = [zeros]
                for i in steps(0, columns, LANES, largest):
                    bits = load_some(bits_of(dtype), source + i * x.column_stride, x.column_stride, length - i)
                    store(some := widened(bits, dtype, target), values + (row * SIDE + i) * 4)
                    largest[0] = most(some.view(I32) & MAGNITUDE, largest[0])
                    if by_column:
                        store(most(some.view(I32) & MAGNITUDE, load(vector(I32), amax + i * 4)), amax + i * 4)
                if not by_column:
                    slot = amax + row * 4 if by_row else amax
                    store(most(largest[0].reduce(most), load(I32, slot)), slot)

            shift = task.part.place
            to_row, to_column = (task.row, task.column + shift) if by_row else (task.row + shift, task.column)
            first_scale = scales.at(task.matrix, to_row // block[0], to_column // block[1])
            count = rows if by_row else columns if by_column else as_value(1)
            stride = scales.row_stride if by_row else scales.column_stride
            for i in steps(0, count, LANES):
                some = _scales(load(vector(I32), amax + i * 4), own)
                store_some(some, first_scale + i * stride, stride, count - i)
                store(as_value(1.0, F32) / some, inverses + i * 4)

            for row in steps(0, rows):
                for i in steps(0, columns, LANES):
                    if by_column:
                        inverse = load(vector(F32), inverses + i * 4)
                    else:
                        inverse = load(F32, inverses + row * 4 if by_row else inverses)
                    store(encoded(load(vector(F32), values + (row * SIDE + i) * 4) * inverse), e4m3 + row * SIDE + i)
            result = data.at(task.matrix, to_row, to_column), data.row_stride, data.column_stride
            call(own.copy_bytes, *result, e4m3, SIDE, 1, rows, columns)


def quantize_by_row(record: Value, *, target: Target, dtype: torch.dtype) -> None:
    """Each task has whole rows, and reads them twice."""
    (x, data, scales), constants = arguments(record, 3, len(Constants._fields))

    def values_at(task: Task, row: Value, i: Value) -> Value:
        bits = load_some(bits_of(dtype), x.at(task.matrix, row, i), x.column_stride, task.columns - i)
        return widened(bits, dtype, target)

    for task in own_tasks(record):
        for row in steps(task.row, task.row + task.rows):
            largest = [as_value(0, vector(I32))]
            for i in steps(0, task.columns, LANES, largest):
                largest[0] = most(values_at(task, row, i).view(I32) & MAGNITUDE, largest[0])
            store(
                scale := _scales(largest[0].reduce(most), Constants(*constants), divides=True),
                scales.at(task.matrix, row, 0),
            )
            for i in steps(0, task.columns, LANES):
                e4m3 = encoded(values_at(task, row, i) / scale)
                store_some(e4m3, data.at(task.matrix, row, i), data.column_stride, task.columns - i)
