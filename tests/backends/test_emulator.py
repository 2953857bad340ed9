"""Each back end's steps of an emulated product, against Python's integers."""

import math
from fractions import Fraction

import pytest
import torch
from support import (
    FP32,
    FP64,
    LAYOUTS,
    assert_surroundings_untouched,
    blank,
    is_interpreted,
    laid_out,
    same_bits,
    spread_out,
)

from finegemm import backends
from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, PRECISIONS, UNIT, WIDEST, Integers, Survey
from finegemm.base import moduli, options
from finegemm.ops.emulation import guard, product
from finegemm.ops.emulation.cost import Pieces

pytestmark = [pytest.mark.parametrize("dtype", [FP32, FP64]), pytest.mark.kernels, pytest.mark.memcheck]


@pytest.fixture
def steps(device):
    settings = options.current()
    return backends.choose(settings.backend, device).emulator(device, settings)


def true_survey(row, balance):
    values = [abs(Fraction(x)) * Fraction(2) ** power for x, power in zip(row, balance, strict=True) if x]

    def log(x):
        return math.log2(x.numerator) - math.log2(x.denominator)

    top, norm = log(max(values)), log(sum(x * x for x in values)) / 2
    lowest = min(log(Fraction(x.numerator & -x.numerator, x.denominator)) for x in values)
    sag = sum(top - log(x) for x in values) / len(row)
    return Survey(norm, len(row) - len(values), norm - lowest, sag, norm - top + sag, log(sum(values)) - top + sag)


@pytest.mark.parametrize("k", [1, 31, 513, 1100])
@pytest.mark.parametrize("balanced", [False, True])
def test_a_survey_bounds_each_row_closely(device, steps, dtype, k, balanced):
    number, x = torch.finfo(dtype), spread_out((37, k), 2, dtype, device)
    x[1] *= number.smallest_normal
    x[2] = x[2] / x[2].abs().max() * (number.max / 2**21)
    x[3, 1::2], x[4], x[5], x[6] = 0, x[4].sign(), 3, number.smallest_normal * number.eps
    x[7, 0], x[7, -1] = number.smallest_normal, number.max / 2**21
    x[-1], x[-2, -1], x[-3, 0] = 0, math.inf, math.nan
    balance = torch.randint(0, 20, (k,), dtype=torch.int32, device=device) * balanced

    def survey(rows):
        largest = torch.full((len(Survey._fields),), ALL_ZERO, dtype=torch.int32, device=device)
        return steps.survey(rows, balance if balanced else None, largest), largest

    table = torch.stack([survey(row[None])[1] for row in x], 1)
    assert table[:, -1].tolist() == [ALL_ZERO, 0, 0, 0, 0, 0]
    assert table[0, -3:-1].tolist() == [NOT_FINITE] * 2
    for row, found in zip(x[:-3].tolist(), map(Survey._make, table.mT.tolist()), strict=False):
        truth = true_survey(row, balance.tolist())
        assert found.zeros == truth.zeros
        for name in set(Survey._fields) - {"zeros"}:
            margin = 0.001 if name in ("norm", "exact") else 0.09
            assert 0 <= getattr(found, name) / UNIT - getattr(truth, name) < margin, name
    for layout in LAYOUTS:
        assert (survey(laid_out(x, layout))[0] - table[0]).abs().max() <= 1
        assert (survey(laid_out(x[:-3], layout))[1] - table[:, :-3].amax(1)).abs().max() <= 1


def integers_of(operand):
    balance = [0] * operand.values.shape[1] if operand.balance is None else operand.balance.tolist()
    shifts = [(operand.width - norm) // UNIT for norm in operand.norms.tolist()]

    def rounded(x, power):
        return round(Fraction(x) * Fraction(2) ** power)

    rows = zip(operand.values.tolist(), shifts, strict=True)
    return [([rounded(x, shift + d) for x, d in zip(row, balance, strict=True)], shift) for row, shift in rows]


def nearest(integer, exponent, dtype):
    number = torch.finfo(dtype)
    lowest = round(math.log2(number.smallest_normal)) - PRECISIONS[dtype] + 1
    step = Fraction(2) ** max(abs(integer).bit_length() + exponent - PRECISIONS[dtype], lowest)
    magnitude = round(abs(integer) * Fraction(2) ** exponent / step) * step
    return math.copysign(math.inf if magnitude > number.max else magnitude, -1 if integer < 0 else 1)


def expected(operands):
    dtype, columns = operands.a.values.dtype, integers_of(operands.b)
    rows = [
        [nearest(sum(map(int.__mul__, x, y)), -s - t, dtype) for y, t in columns] for x, s in integers_of(operands.a)
    ]
    return torch.tensor(rows, dtype=dtype, device=operands.a.values.device)


def operands_of(steps, a, b, count, a_share=0.5, balance=None):
    capacity = guard.CAPACITIES[count - 1]
    a_width = min(round(capacity * a_share), WIDEST)
    other = None if balance is None else -balance
    left = Integers(a, steps.survey(a, balance), a_width, balance)
    return product.Operands(left, Integers(b, steps.survey(b, other), min(capacity - a_width, WIDEST), other), count)


@pytest.mark.parametrize("count", range(3, moduli.MOST_MODULI + 1))
def test_the_result_is_the_integers_product_rounded_once(device, steps, dtype, count):
    a, b = spread_out((14, 131), 3, dtype, device), spread_out((19, 131), 3, dtype, device)
    number = torch.finfo(dtype)
    b[:2] = torch.stack([a[0], -a[0]])  # as large as an integer can be
    a[1], a[2, 1:], b[2, 0], b[3, :-1] = 0, 0, 0, 0
    a[3, 1::2], b[4, 1::2] = a[3, :-1:2], -b[4, :-1:2]  # all but the last term cancel
    a[4] *= number.smallest_normal
    a[5] *= number.smallest_normal * number.eps**0.8
    a[6] = a[6] / a[6].abs().max() * number.max
    b[5] = b[5] / b[5].abs().max() * number.max
    b[6] *= number.smallest_normal
    a[7], b[7:11] = 0, 0
    a[7, :2], b[7:11, 0], b[7:11, 1] = 1, 1, torch.tensor([1, 3, -0.5, 1.25]) * number.eps / 2  # ties
    balance = torch.randint(-3, 1, (131,), dtype=torch.int32, device=device) if count % 3 == 0 else None
    if balance is not None:
        b[5] /= 8

    for a_share in (0.5, 0.3, 0.9) if count > 12 else (0.5,):
        operands, out = operands_of(steps, a, b, count, a_share, balance), blank((14, 19), dtype, device)
        product.multiply(steps, operands, Pieces(14, 19), out)
        assert same_bits(out, expected(operands))
        assert_surroundings_untouched(out)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pieces_and_layouts_change_no_bit(device, steps, dtype, layout):
    a, b, old = (spread_out(shape, 1, dtype, device) for shape in ((300, 270), (532, 270), (300, 532)))
    whole = torch.empty_like(old)
    operands = operands_of(steps, a, b, 8)
    product.multiply(steps, operands, Pieces(300, 532), whole)
    assert ((whole - a.double() @ b.double().mT).abs() < 2e-7 * a.norm(dim=1)[:, None] * b.norm(dim=1)).all()

    moved = product.Operands(*(x._replace(values=laid_out(x.values, layout)) for x in operands[:2]), 8)
    for pieces in Pieces(128, 532), Pieces(256, 128):
        out = laid_out(old, layout)
        product.multiply(steps, moved, pieces, out, out, negated=True)
        assert torch.equal(out, old - whole)
        assert_surroundings_untouched(out)


def test_a_sum_past_the_range_of_32_bits_is_right(device, steps, dtype):
    """Constant rows give the largest residues in every term."""
    values = torch.arange(-8, 8, dtype=dtype, device=device)[:, None]
    k, moduli = (2**16 + 2**11 + 77, 3) if is_interpreted(device) else (2**17 + 2**16 + 77, 6)
    x, out = values.expand(16, k), torch.empty(16, 16, dtype=dtype, device=device)
    unshifted = Integers(x, torch.zeros(16, dtype=torch.int32, device=device), 0)
    product.multiply(steps, product.Operands(unshifted, unshifted, moduli), Pieces(16, 16), out)
    assert torch.equal(out, values * values.mT * k)


def test_without_a_guard_nan_takes_its_row_and_its_column(device, steps, dtype):
    a, b, out = (torch.randn(shape, dtype=dtype, device=device) for shape in ((5, 40), (6, 40), (5, 6)))
    a[1, 7], b[2, 9], a[3], b[4] = math.nan, math.inf, 0, 0
    left, right = (Integers(x, steps.survey(x, None), guard.CAPACITIES[8] // 2) for x in (a, b))
    product.multiply(steps, product.Operands(left, right, 9), Pieces(5, 6), out)
    assert torch.allclose(out, (a @ b.mT).nan_to_num(math.nan, math.nan, math.nan), atol=1e-5, equal_nan=True)
