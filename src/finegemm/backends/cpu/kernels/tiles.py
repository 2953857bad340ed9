"""A product of many rows. Both operands are decoded into the cache, a K step at a time, and multiplied in tiles
whose sums stay in the registers. Each sum runs through K in order.

Ragged tiles are filled with any values, and their spare sums are dropped.
"""

from finegemm.backends.cpu.code import (
    F32,
    I8,
    I32,
    LANES,
    Number,
    Value,
    as_value,
    call,
    default_float_mode,
    least,
    load,
    most,
    multiply_add,
    on_heap,
    prefetch,
    steps,
    store,
    vector,
    where,
)
from finegemm.backends.cpu.kernels.decoders import Decoder
from finegemm.backends.cpu.kernels.memory import load_some, transposed
from finegemm.backends.cpu.kernels.numbers import DECODED_SCALE, decoded, paired
from finegemm.backends.cpu.kernels.product import BLOCK_K, Arguments, Operand
from finegemm.backends.cpu.target import Target
from finegemm.backends.cpu.tasks import own_tasks

MOST_HEIGHT, MOST_WIDTH = 264, 256  # of a task; multiples of every tile's sides
UNROLLED = 4


def tile_of(target: Target) -> tuple[int, int]:
    """Its sums take three quarters of the registers."""
    width = max(2 * target.lanes, LANES)
    return target.registers * 3 // 4 * target.lanes // width, width


def _decode_rows(a: Operand, rows: Value, depth: Value, values: Value, target: Target) -> None:
    for row in steps(0, rows):
        e4m3 = a.at(least(row, a.task.rows - 1), 0)
        for k in steps(0, depth, LANES):
            some = decoded(load_some(I8, e4m3 + k, 1, depth - k), target) * DECODED_SCALE**-2  # undoes b's too
            if target.per_lane == 2:
                some = paired(some.pick(range(0, LANES, 2)), some.pick(range(1, LANES, 2)))
            store(some, values + (row * BLOCK_K + k) * (4 // target.per_lane))


def _decode_columns(e4m3: Value, depth: Value, values: Value, target: Target) -> None:
    """From [depth, width] bytes, with room for one more row."""
    _, width = tile_of(target)
    store(as_value(0, vector(I8, width)), e4m3 + depth * width)  # the last pair may need it
    for k in steps(0, depth, target.per_lane):
        for i in range(0, width, LANES):
            some = [decoded(load(vector(I8), e4m3 + (k + j) * width + i), target) for j in range(target.per_lane)]
            store(paired(*some) if some[1:] else some[0], values + (k // target.per_lane * width + i) * 4)


def _transpose_words(b: Operand, count: Value, length: Value, words: Value, target: Target) -> None:
    """From `count` contiguous rows of `length` bytes, each with room for whole registers, to [length / 4, width]."""
    (_, width), size = tile_of(target), 4 * target.lanes
    for first in steps(0, width, target.lanes):
        for place in steps(0, length, size):
            rows = [b.at(least(first + j, count - 1), 0) + place for j in range(target.lanes)]
            for j, line in enumerate(transposed([load(vector(I32, target.lanes), row) for row in rows])):
                store(line, words + (place * width + first * 4) + j * width * 4)


def _widen_columns(
    given: Arguments,
    b: Operand,
    column: Value,
    count: Value,
    k: Value,
    depth: Value,
    room: Value,
    values: Value,
    decoder: Decoder,
    target: Target,
) -> None:
    """To [depth, width] scaled values. `room` takes a copy of the bytes, their words, the scales and zero points."""
    own, (_, width), per_byte = given.constants, tile_of(target), 8 // decoder.bits
    words, *per_block = (room + i * width * BLOCK_K for i in range(1, 3 + decoder.has_zero_points))
    copies, rows = b.step.differs(1) | (depth < BLOCK_K), b._replace(data=b.at(column, 0))
    rows = rows.contiguous(copies, own.copy_bytes, room, count, k // per_byte, depth // per_byte)
    _transpose_words(rows, count, depth // per_byte, words, target)

    for block in steps(k // own.b_block, (k + depth - 1) // own.b_block + 1):
        for (tensor, kernel), to in zip(given.per_block(decoder), per_block, strict=True):
            stride = where(b.scale_shift > 0, 0, tensor.row_stride)  # a tile lies within any taller block
            store(as_value(0.0, vector(F32, width)), to)  # spare lanes must hold no subnormals, which are slow
            call(kernel, to, b.scales_of(column, tensor) + block * tensor.column_stride, stride, count, 1)
        start = block * own.b_block - k
        for lane in steps(0, width, target.lanes):
            scales, *zero_points = (load(vector(F32, target.lanes), each + lane * 4) for each in per_block)
            for first in steps(most(start, 0), least(start + own.b_block, depth), decoder.per_word):
                some = load(vector(I32, target.lanes), words + (first // decoder.per_word * width + lane) * 4)
                for j, elements in enumerate(decoder.decode(some, target, *zero_points)):
                    store(elements * scales, values + (first * width + lane) * 4 + j * width * 4)


def _prefetch_step(x: Operand, first: Number, rows: Number, k: Value, bits: int) -> None:
    for row in steps(first, as_value(first) + rows):
        for line in range(0, BLOCK_K * bits // 8, 64):
            prefetch(x.at(row, k * bits // 8 + line))


def _copy_scales(x: Operand, first: Number, rows: Value, room: Number, k: Value, scales: Value) -> None:
    for i in steps(0, room):
        store(x.scale(x.scales_of(least(i, rows - 1) + first), k), scales + i * 4)


def _add_tile(
    a: Value, b: Value, scales: tuple[Value, Value] | None, depth: Value, totals: Value, target: Target
) -> None:
    """In lanes, a is [height, pitch], b [pitch, width] and the totals [height, width]."""
    pitch, depth = BLOCK_K // target.per_lane, (depth + target.per_lane - 1) // target.per_lane
    (height, width), register = tile_of(target), vector(F32, target.lanes)
    pieces = range(0, width * 4, target.lanes * 4)
    sums = [as_value(0.0, register)] * (height * len(pieces))

    def add_products(k: Value, count: int) -> None:
        left, right = a + k * 4, b + k * (width * 4)
        for step in range(count):
            weights = [load(register, right + (step * width * 4 + piece)) for piece in pieces]
            for i in range(height):
                value = as_value(load(F32, left + (i * pitch + step) * 4), register)
                for j, weight in enumerate(weights, i * len(pieces)):
                    sums[j] = multiply_add(value, weight, sums[j], target.per_lane)

    for line in range(0, height * width * 4, 64):
        prefetch(totals + line)
    for k in steps(0, depth & -UNROLLED, UNROLLED, sums):
        add_products(k, UNROLLED)
    for k in steps(depth & -UNROLLED, depth, 1, sums):
        add_products(k, 1)
    for i in range(height):
        a_scale = load(F32, scales[0] + i * 4) if scales else 1.0
        for j, piece in enumerate(pieces, i * len(pieces)):
            factors = load(register, scales[1] + piece) * a_scale if scales else as_value(1.0, register)
            total = totals + (i * width * 4 + piece)
            store(multiply_add(sums[j], factors, load(register, total)), total)


def tiles(record: Value, *, target: Target, decoder: Decoder | None = None) -> None:
    """With a decoder, a product with widening; else one in block FP8."""
    given, (height, width) = Arguments(record), tile_of(target)
    copy_bytes, bits = given.constants.copy_bytes, decoder.bits if decoder else 8
    sizes = MOST_HEIGHT * BLOCK_K, (MOST_HEIGHT * BLOCK_K + LANES) * 4, MOST_HEIGHT * 4, BLOCK_K * width * 4, width * 4
    with (
        default_float_mode(target.family),
        on_heap(*sizes, MOST_HEIGHT * MOST_WIDTH * 4) as (room, a_values, a_scales, b_values, b_scales, totals),
    ):
        for task in own_tasks(record):
            a, b = given.operands(task)
            # The totals are [columns / width, rows, width].
            rows, columns = (task.rows + height - 1) // height * height, task.columns + width - 1 & -width
            for i in steps(0, rows * columns, LANES):
                store(as_value(0.0, vector(F32)), totals + i * 4)

            for k in steps(0, task.part.depth, BLOCK_K):
                depth = least(task.part.depth - k, BLOCK_K)
                if decoder:
                    for row in steps(0, rows):
                        source = a.at(least(row, task.rows - 1), k), a.step
                        call(given.constants.widen_a, a_values + row * BLOCK_K * 4, *source, depth, 1)
                else:
                    a_step = a.contiguous(a.step.differs(1), copy_bytes, room, task.rows, k, depth)
                    _decode_rows(a_step, rows, depth, a_values, target)
                    _copy_scales(a, 0, task.rows, rows, k, a_scales)
                for column in steps(0, columns, width):
                    count = least(task.columns - column, width)
                    if decoder:
                        _widen_columns(given, b, column, count, k, depth, room, b_values, decoder, target)
                    else:
                        call(copy_bytes, room, width, 1, b.at(column, k), b.step, b.pitch, depth, count)
                        _decode_columns(room, depth, b_values, target)
                        _copy_scales(b, column, count, width, k, b_scales)
                    is_last = column + width >= columns
                    _prefetch_step(b, where(is_last, 0, column + width), width, where(is_last, k + BLOCK_K, k), bits)
                    for row in steps(0, rows, height):
                        tile = totals + (column * rows + row * width) * 4
                        left = a_values + row * (BLOCK_K * 4 // target.per_lane)
                        _add_tile(
                            left, b_values, None if decoder else (a_scales + row * 4, b_scales), depth, tile, target
                        )

            for column in steps(0, columns, width):
                count = least(task.columns - column, width)
                given.finish(task, totals + column * rows * 4, width * 4, column, count)
