"""A product of few rows. Weights go from memory through the registers, and the lanes of a vector share out K.

Each sum is made in an order that follows from K and the target alone.
"""

import itertools
import math
import operator

from finegemm.backends.cpu.code import (
    F32,
    I8,
    I32,
    LANES,
    Value,
    as_value,
    call,
    default_float_mode,
    least,
    load,
    most,
    multiply_add,
    on_heap,
    on_stack,
    prefetch,
    steps,
    store,
    vector,
    when,
)
from finegemm.backends.cpu.kernels.decoders import Decoder
from finegemm.backends.cpu.kernels.memory import load_first, load_some, transposed
from finegemm.backends.cpu.kernels.numbers import (
    DECODED_SCALE,
    QUICK_SCALE,
    decoded,
    decoded_in_pairs,
    decoded_quickly,
    shuffled_order,
)
from finegemm.backends.cpu.kernels.product import BLOCK_K, Arguments, Operand
from finegemm.backends.cpu.target import Target
from finegemm.backends.cpu.tasks import own_tasks

MOST_HEIGHT, MOST_WIDTH = 4, 1024  # of a task
MOST_STRIDED_WIDTH = 64  # of one that has to copy its weights
AHEAD = 512  # bytes that the weights are prefetched


def _streams(target: Target, height: int) -> int:
    """Columns that are summed at once. Their sums take up to half the registers; with a fourth, LLVM spills them."""
    return min(target.registers // 2 // height, 3)


def _row_factors(e4m3: Value, target: Target) -> list[Value]:
    """The registers that multiply those of `_weight_factors`."""
    if target.per_lane == 2:
        return decoded_in_pairs(e4m3)
    shuffled = e4m3.pick(shuffled_order(e4m3.type.count))
    return (decoded(shuffled, target) * (1 / DECODED_SCALE / QUICK_SCALE)).split(target.lanes)


def _weight_factors(e4m3: Value, target: Target) -> list[Value]:
    return decoded_in_pairs(e4m3) if target.per_lane == 2 else decoded_quickly(e4m3, target)


def _decode_rows(a: Operand, values: Value, scales: Value, target: Target, height: int) -> None:
    """Values become [K / step, height, step], shuffled as the weights will be; scales [K / BLOCK_K, height]."""
    depth, step, size = a.task.part.depth, 4 * target.lanes, 4 // target.per_lane
    for i in steps(0, height):
        row = least(i, a.task.rows - 1)
        for k in steps(0, depth, step):
            for j, factor in enumerate(_row_factors(load_some(I8, a.at(row, k), a.step, depth - k, step), target)):
                store(factor, values + (k * height + i * step) * size + j * step)
        own_scales = a.scales_of(row)
        for k in steps(0, depth, BLOCK_K):
            store(a.scale(own_scales, k), scales + (k // BLOCK_K * height + i) * 4)


def _restore_nan(weights: Value, depth: Value, totals: list[Value]) -> None:
    for k in steps(0, depth):
        with when((load(I8, weights + k) & 0x7F).equals(0x7F)):
            for total in totals:
                store(as_value(math.nan, F32), total)


def _sums(b: Operand, columns: list[Value], values: Value, scales: Value, target: Target, height: int) -> list[Value]:
    """For each of the columns in turn, each row's."""
    register, depth, step = vector(F32, target.lanes), b.task.part.depth, 4 * target.lanes
    size, loses_nan = 4 // target.per_lane, target.per_lane == 1
    weights, b_scales = [b.at(column, 0) for column in columns], [b.scales_of(column) for column in columns]
    zeros = [as_value(0.0, register)] * (len(columns) * height)
    totals = [on_stack(register) for _ in zeros]  # else LLVM may give them the registers that the sums need
    largest = [as_value(0, vector(I8, step))]  # of the weights' magnitudes, to tell NaN

    def add_products(sums: list[Value], k: Value, e4m3: list[Value]) -> None:
        rows = values + k * (height * size)
        for j, some in enumerate(e4m3):
            if loses_nan:
                largest[0] = most(some & 0x7F, largest[0])
            for piece, factor in enumerate(_weight_factors(some, target)):
                for i in range(height):
                    value = load(register, rows + (i * size + piece) * step)
                    sums[j * height + i] = multiply_add(value, factor, sums[j * height + i], target.per_lane)

    def add_scaled(sums: list[Value], k: Value) -> None:
        a_scales = [as_value(load(F32, scales + (k // BLOCK_K * height + i) * 4), register) for i in range(height)]
        factors = [a_scale * b_scale for b_scale in [b.scale(own, k) for own in b_scales] for a_scale in a_scales]
        for step_sum, factor, total in zip(sums, factors, totals, strict=True):
            store(multiply_add(step_sum, factor, load(register, total)), total)

    for zero, total in zip(zeros, totals, strict=True):
        store(zero, total)
    whole = depth & -step
    for start in steps(0, whole, BLOCK_K, largest):
        for stream in weights:
            for line in range(0, BLOCK_K, 64):
                prefetch(stream + start + (AHEAD + line))
        sums = list(zeros)
        for k in steps(start, least(start + BLOCK_K, whole), step, sums, largest):
            add_products(sums, k, [load(vector(I8, step), stream + k) for stream in weights])
        add_scaled(sums, start)
    with when(whole < depth, largest):
        sums = list(zeros)
        add_products(sums, whole, [load_some(I8, stream + whole, 1, depth - whole, step) for stream in weights])
        add_scaled(sums, whole)
    if loses_nan:
        with when(largest[0].equals(0x7F).any()):  # a register for each column would slow the usual case
            for j, stream in enumerate(weights):
                _restore_nan(stream, depth, totals[j * height : (j + 1) * height])
    return [load(register, total).reduce(operator.add) for total in totals]


def _widen_rows(
    a: Operand, kernel: Value, room: Value, values: Value, decoder: Decoder, target: Target, height: int
) -> None:
    """Values become [K / step, height, step], in the order of the decoder's registers."""
    register, size, depth = vector(F32, target.lanes), 4 * target.lanes, a.task.part.depth
    step = target.lanes * decoder.per_word
    store(as_value(0.0, vector(F32, step)), room + depth * 4)
    for i in steps(0, height):
        call(kernel, room, a.at(least(i, a.task.rows - 1), 0), a.step, depth, 1)
        for k in steps(0, depth, step):
            lines = [load(register, room + k * 4 + j * size) for j in range(decoder.per_word)]
            for j, line in enumerate(transposed(lines)):
                store(line, values + (k * height + i * step) * 4 + j * size)


def _widen_scales(given: Arguments, b: Operand, column: Value, rooms: list[Value], decoder: Decoder) -> None:
    """And any zero points: one for each span."""
    own = given.constants
    for (tensor, kernel), room in zip(given.per_block(decoder), rooms, strict=True):
        source = b.scales_of(column, tensor), tensor.column_stride
        call(kernel, room, *source, own.b_blocks, own.b_block // decoder.span)


def _widened_sums(
    b: Operand,
    columns: list[Value],
    values: Value,
    scales: list[list[Value]],
    decoder: Decoder,
    target: Target,
    height: int,
) -> list[Value]:
    """As `_sums`. Each lane sums the products of one word, and then takes that word's scale."""
    register, size, per_byte = vector(F32, target.lanes), 4 * target.lanes, 8 // decoder.bits
    weights, length = [b.at(column, 0) for column in columns], b.task.part.depth // per_byte
    spans = [lane * decoder.per_word // decoder.span for lane in range(target.lanes)]
    totals = [as_value(0.0, register)] * (len(columns) * height)

    def add_products(place: Value, data: list[Value]) -> None:
        def in_lanes(room: Value) -> Value:
            return load(vector(F32, spans[-1] + 1), room + place // (decoder.span // per_byte) * 4).pick(spans)

        decoding = [
            decoder.decode(some.view(I32), target, *map(in_lanes, own[1:]))
            for some, own in zip(data, scales, strict=True)
        ]
        rows, sums = values + place * (per_byte * height * 4), list[Value]()
        for piece, factors in enumerate(zip(*decoding, strict=True)):  # stream by stream, LLVM would spill a's values
            lefts = [load(register, rows + (i * decoder.per_word + piece) * size) for i in range(height)]
            pairs = enumerate(itertools.product(factors, lefts))
            sums = [multiply_add(x, y, sums[i]) if piece else x * y for i, (x, y) in pairs]
        for i, word_sum in enumerate(sums):
            totals[i] = multiply_add(word_sum, in_lanes(scales[i // height][0]), totals[i])

    whole = length & -size
    for place in steps(0, whole, size, totals):
        for stream in weights:
            prefetch(stream + place + AHEAD)
        add_products(place, [load(vector(I8, size), stream + place) for stream in weights])
    with when(whole < length, totals):
        add_products(whole, [load_first(I8, stream + whole, length - whole, size, target) for stream in weights])
    return [total.reduce(operator.add) for total in totals]


def strips(record: Value, *, target: Target, height: int, decoder: Decoder | None = None) -> None:
    """With a decoder, a product with widening; else one in block FP8."""
    given, streams = Arguments(record), _streams(target, height)
    own, depth = given.constants, given.constants.most_depth + BLOCK_K
    sizes = [depth * height * 4, own.b_is_strided * MOST_STRIDED_WIDTH * depth, MOST_WIDTH * height * 4]
    rooms = streams * len(given.per_block(decoder)) if decoder else 0
    # A row of a, and each stream's scales and zero points with the room that `widen` needs; or a's scales.
    sizes += [depth * 4, *[depth // 2 + 16 * LANES] * rooms] if decoder else [depth // BLOCK_K * height * 4]
    with default_float_mode(target.family), on_heap(*sizes) as (values, copies, totals, of_a, *of_b):
        decoded_strip = [as_value(-1)]
        for task in own_tasks(record, decoded_strip):
            (a, b), length = given.operands(task), task.part.depth * (decoder.bits if decoder else 8) // 8
            b = b.contiguous(own.b_is_strided > 0, own.copy_bytes, copies, task.columns, 0, length)
            with when(task.strip.differs(decoded_strip[0])):
                if decoder:
                    _widen_rows(a, own.widen_a, of_a, values, decoder, target, height)
                else:
                    _decode_rows(a, values, of_a, target, height)
            decoded_strip[0] = task.strip

            # Each stream has a run of columns, which is one run in memory if b is contiguous.
            run = (task.columns + streams - 1) // streams
            for first in steps(0, run):
                columns = [least(first + run * j, task.columns - 1) for j in range(streams)]
                if decoder:
                    scales = [of_b[j::streams] for j in range(streams)]
                    for column, room in zip(columns, scales, strict=True):
                        _widen_scales(given, b, column, room, decoder)
                    sums = _widened_sums(b, columns, values, scales, decoder, target, height)
                else:
                    sums = _sums(b, columns, values, of_a, target, height)
                for i, total in enumerate(sums):
                    store(total, totals + (columns[i // height] + i % height * MOST_WIDTH) * 4)
            given.finish(task, totals, MOST_WIDTH * 4, 0, task.columns)
