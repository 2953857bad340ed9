"""The weights of a product with widening: one decoder for each type of element.

A decoder takes a register of 32-bit words. It gives a register of FP32 values for each place in a word, so a lane
keeps to its word, and to that word's scale, whether the words run along K or along N.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from finegemm.backends.cpu.code import F32, I8, I32, Value, look_up, look_up_floats
from finegemm.backends.cpu.kernels.numbers import decoded_in_pairs, joined_bytes, unpaired, widened
from finegemm.backends.cpu.target import Target
from finegemm.base.formats import E2M1_VALUES, E4M3, USUAL_ZERO_POINT, Format


def _ready_to_join(words: Value) -> Value:
    """Bytes, with the words' first halves at the front of each run of 16. Joining returns them to their lanes."""
    count = 4 * words.type.count
    return words.view(I8).pick(i // 16 * 16 + i % 8 // 2 * 4 + i // 8 % 2 * 2 + i % 2 for i in range(count))


def _unpaired(registers: Iterable[Value]) -> Iterator[Value]:
    return itertools.chain.from_iterable(map(unpaired, registers))


def _by_nibble(data: Value, decode: Callable[[Value], Iterator[Value]]) -> Iterator[Value]:
    """By a decoder of bytes."""
    return itertools.chain.from_iterable(zip(decode(data & 15), decode(data >> 4 & 15), strict=True))


def _looked_up(table: Sequence[float], words: Value, target: Target) -> Iterator[Value]:
    """Nibbles, in a table of BF16 values."""
    if target.has_avx512:
        return (look_up_floats(table, words >> shift) for shift in range(0, 32, 4))
    halves = [list(struct.pack("<16f", *table)[byte::4]) for byte in (2, 3)]
    return _by_nibble(
        _ready_to_join(words),
        lambda codes: _unpaired(joined_bytes(*(look_up(x, codes, target.look_up) for x in halves))),
    )


def _e2m1(words: Value, target: Target) -> Iterator[Value]:
    return _looked_up([sign * value for sign in (1, -1) for value in E2M1_VALUES], words, target)


def _uint4(words: Value, target: Target, zero_points: Value | None = None) -> Iterator[Value]:
    """A zero point fills each byte of its word."""
    if zero_points is None:
        return _looked_up([code - float(USUAL_ZERO_POINT) for code in range(16)], words, target)

    def differences(codes: Value) -> Iterator[Value]:
        signed = (codes - zero_points.view(I8)).view(I32)
        if not target.has_avx512:
            return _int8(signed, target)
        five_bits = [float(i - 32 * (i > 15)) for i in range(32)]
        return (look_up_floats(five_bits, signed >> shift) for shift in range(0, 32, 8))

    return _by_nibble(words.view(I8), differences)


def _int8(words: Value, target: Target) -> Iterator[Value]:
    return ((words << shift >> 24).to(F32) for shift in (24, 16, 8, 0))


def _e4m3(words: Value, target: Target) -> Iterator[Value]:
    if target.has_vbmi:
        return _unpaired(decoded_in_pairs(_ready_to_join(words)))
    by_place = words.view(I8).pick(4 * lane + place for place in range(4) for lane in range(target.lanes))
    return iter(widened(by_place, E4M3, target).split(target.lanes))


Decode = Callable[..., Iterator[Value]]  # takes the words, the target, and the zero points if there are any
_DECODERS: dict[str, Decode] = {"e2m1": _e2m1, "uint4": _uint4, "int8": _int8, "e4m3": _e4m3}


class Decoder(NamedTuple):
    """All that a kernel's code knows of a format. The blocks and the scales' type are run-time values."""

    decode: Decode
    bits: int
    span: int  # aligned runs of so many values share a scale; no register holds more than 128
    has_zero_points: bool

    @property
    def per_word(self) -> int:
        return 32 // self.bits


def decoder_of(format: Format) -> Decoder:
    return Decoder(_DECODERS[format.element], format.bits, math.gcd(format.block[1], 128), format.zero_points)
