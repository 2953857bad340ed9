"""Reads and writes in any strides, which never touch an element outside the given count."""

from finegemm.backends.cpu.code import (
    I8,
    LANES,
    Number,
    Type,
    Value,
    as_value,
    least,
    load,
    load_masked,
    on_stack,
    size_of,
    steps,
    store,
    vector,
    when,
    where,
)
from finegemm.backends.cpu.target import Target


def _is_ragged(element: Type, stride: Number, count: Value, lanes: int) -> Value:
    return as_value(stride).differs(size_of(element)) | (count < lanes)


def load_some(element: Type, address: Value, stride: Number, count: Value, lanes: int = LANES) -> Value:
    """A vector of the first `count` elements, and zeros after them."""
    kind = vector(element, lanes)
    buffer, source = on_stack(kind), [address]
    with when(_is_ragged(element, stride, count, lanes), source):
        store(as_value(0, kind), buffer)
        for i in steps(0, least(count, lanes)):
            store(load(element, address + i * stride), buffer + i * size_of(element))
        source[0] = buffer
    return load(kind, source[0])


def load_first(element: Type, address: Value, count: Value, lanes: int, target: Target) -> Value:
    """As `load_some`, of contiguous integers."""
    if target.has_avx512:
        return load_masked(vector(element, lanes), address, count)
    return load_some(element, address, size_of(element), count, lanes)


def store_some(values: Value, address: Value, stride: Number, count: Value) -> None:
    element, buffer = values.type.element, on_stack(values.type)
    is_ragged = _is_ragged(element, stride, count, LANES)
    store(values, where(is_ragged, buffer, address))
    with when(is_ragged):
        for i in steps(0, least(count, LANES)):
            store(load(element, buffer + i * size_of(element)), address + i * stride)


def transposed(lines: list[Value]) -> list[Value]:
    """The columns of the matrix that has a row for each lane. Each round interleaves the two halves of the lines."""
    count, half = lines[0].type.count, len(lines) // 2
    zips = [[first + i // 2 + i % 2 * count for i in range(count)] for first in (0, count // 2)]
    for _ in range(count.bit_length() - 1):
        lines = [x.pick(lanes, y) for x, y in zip(lines[:half], lines[half:], strict=True) for lanes in zips]
    return lines


def copy_bytes(
    to: Value,
    to_pitch: Value,
    to_step: Value,
    source: Value,
    pitch: Value,
    step: Value,
    rows: Value,
    columns: Value,
    *,
    target: Target,
) -> None:
    """A matrix, in squares. A pitch leads to the next row and a step to the next column."""
    swaps = to_step.differs(1)
    (to_pitch, to_step), (pitch, step), (rows, columns) = (
        (where(swaps, y, x), where(swaps, x, y)) for x, y in ((to_pitch, to_step), (pitch, step), (rows, columns))
    )
    for row in steps(0, rows, LANES):
        for column in steps(0, columns, LANES):
            old, new = source + row * pitch + column * step, to + row * to_pitch + column * to_step
            height, width = [least(rows - row, LANES)], columns - column
            with when(pitch.equals(1) & to_step.equals(1) & (least(height[0], width) >= LANES), height):
                for j, line in enumerate(transposed([load(vector(I8), old + step * j) for j in range(LANES)])):
                    store(line, new + to_pitch * j)
                height[0] = as_value(0)
            for i in steps(0, height[0]):
                store_some(load_some(I8, old + i * pitch, step, width), new + i * to_pitch, to_step, width)
