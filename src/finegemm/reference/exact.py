"""Products in Python's integers, against which FP32 and FP64 results are judged."""

import math
import operator
from fractions import Fraction

import torch
from torch import Tensor


def _integers(lines: Tensor) -> list[tuple[list[int], int]]:
    """Each row as integers, and what divides them."""
    found = []
    for line in lines.tolist():
        ratios = [value.as_integer_ratio() for value in line]
        divisor = max((denominator for _, denominator in ratios), default=1)
        found.append(([numerator * (divisor // denominator) for numerator, denominator in ratios], divisor))
    return found


def exact_product(a: Tensor, b: Tensor) -> list[Fraction]:
    """The entries of a @ b, row by row, for real and finite matrices."""
    columns = _integers(b.mT)
    return [Fraction(sum(map(operator.mul, x, y)), p * q) for x, p in _integers(a) for y, q in columns]


def roundings(result: Tensor, a: Tensor, b: Tensor) -> float:
    """The largest error of any entry of result = a @ b, in units of u |A||B|. Emulation promises at most √k + 1.

    An entry may also be off by half the smallest subnormal, or be infinite if its exact value could round to that.
    """
    number = torch.finfo(result.dtype)
    unit, largest = Fraction(number.eps) / 2, Fraction(number.max)
    parts = [(result, a, b)]
    if result.is_complex():
        left = torch.cat([a.real, a.imag], 1)
        parts = [(result.real, left, torch.cat([b.real, -b.imag])), (result.imag, left, torch.cat([b.imag, b.real]))]

    def share(value: float, exact: Fraction, size: Fraction) -> float:
        if math.isnan(value):
            return math.inf
        if math.isinf(value):
            error = largest - (exact if value > 0 else -exact)
        else:
            error = abs(Fraction(value) - exact) - unit * Fraction(number.smallest_normal)
        return 0.0 if error <= 0 else math.inf if error > size * 2**100 else float(error / (unit * size))

    sizes = exact_product(a.abs(), b.abs())
    shares = [map(share, x.flatten().tolist(), exact_product(y, z), sizes) for x, y, z in parts]
    return max(map(math.hypot, *shares), default=0.0)
