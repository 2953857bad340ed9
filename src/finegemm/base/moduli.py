"""The residue number system of the emulated products. A product uses the first `count` moduli."""

import functools
import math

MOST_MODULI = 22


def _pairwise_coprime() -> tuple[int, ...]:
    """The largest ones whose residues fit a byte."""
    found: list[int] = []
    for candidate in range(256, 1, -1):
        if math.gcd(candidate, math.prod(found)) == 1:
            found.append(candidate)
    return tuple(found[:MOST_MODULI])


MODULI = _pairwise_coprime()


@functools.cache
def period(count: int) -> int:
    """Integers that differ by this have the same residues."""
    return math.prod(MODULI[:count])


def cofactors(count: int) -> list[int]:
    return [period(count) // modulus for modulus in MODULI[:count]]


def inverses(count: int) -> list[int]:
    """Modulo the period, X is the sum of (X * inverse % modulus) * cofactor."""
    return [pow(cofactor, -1, modulus) for cofactor, modulus in zip(cofactors(count), MODULI, strict=False)]


def digits(value: int, bits: int, length: int) -> list[int]:
    """In two's complement, lowest first."""
    return [value >> bits * i & (1 << bits) - 1 for i in range(length)]
