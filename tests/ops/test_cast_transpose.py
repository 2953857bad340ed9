"""Quantising for two products in one pass."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP16, FP32, LAYOUTS, ends_of, laid_out, operand, same_bits

import finegemm as fg
from finegemm import reference
from finegemm.backends.interface import Activation
from finegemm.base.formats import fp8
from finegemm.ops.cast_transpose import cast_transpose

SIDES = st.integers(1, 300)


def assert_same(result, expected, rows=None):
    assert (result.block, result.shape) == (expected.block, expected.shape)
    assert same_bits(result.dequantize()[..., :rows, :], expected.dequantize()[..., :rows, :])


@given(SIDES, SIDES, st.sampled_from([BF16, FP16, FP32, torch.float64]), st.sampled_from(LAYOUTS), st.integers(0, 2))
def test_both_results_have_the_bits_of_two_passes(device, rows, columns, dtype, layout, form):
    x, block = operand((*[3] * (form == 2), rows, columns), dtype, device), (128, 128 if form else 1)
    rowwise, result = cast_transpose(laid_out(x, layout), fp8(block), {})
    assert_same(rowwise, reference.quantize(x, (block[1], 128))), assert_same(result, reference.quantize(x, block))
    assert rowwise.data.stride(-1) == result.data.stride(-2) == 1


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_groups_and_ragged_edges(device, dtype):
    x, offs = operand((470, 203), dtype, device), ends_of([5, 0, 130, 256, 70], device)
    for block in (128, 1), (128, 128):
        assert_same(cast_transpose(x, fp8(block), {})[1], reference.quantize(x, block))
    rowwise, result = cast_transpose(x, fp8(), {}, rowwise=fp8((1, 128)))
    assert_same(rowwise, reference.quantize(x)), assert_same(result, reference.quantize(x, (128, 128)))
    x[461:] = torch.nan
    for block in (128, 1), (128, 128):
        rowwise, result = cast_transpose(x, fp8(block), {}, offs, rowwise=fp8((1, 128)))
        assert_same(rowwise, reference.quantize(x), 461), assert_same(result, fg.quantize(x, block, offs=offs))


def assert_rounded_from(results, exact, rows):
    """Within half a step of FP8 and one of BF16, in both kinds of block."""
    for result in results:
        error = (result.dequantize()[:rows] - exact[:rows]).abs()
        assert (error <= (2**-4 + 2**-7) * exact[:rows].abs() + 2**-17 * exact[:rows].abs().max()).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("inner", [256, 72])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("block", [(128, 1), (128, 128)], ids=str)
def test_swiglu_and_its_gradient(device, inner, limit, grouped, block):
    x, offs = 3 * operand((400, 2 * inner), BF16, device), ends_of([5, 0, 130, 256], device)
    x[391:], x[7, :2] = torch.nan, torch.tensor([-200, 9])
    x, offs = (x, offs) if grouped else (x[:391], None)
    *results, gate_up = cast_transpose(x, fp8(block), {}, offs, Activation("swiglu", limit), rowwise=fp8((1, 128)))
    assert_same(gate_up, reference.quantize(x), 391)
    assert_rounded_from(results, reference.swiglu(*x.double().chunk(2, 1), limit), 391)

    gradient, inputs = operand((len(x), inner), BF16, device), gate_up.dequantize().double().requires_grad_()
    beyond = limit and limit + 1e-9  # at the limit itself ours passes the gradient on, and only some torch versions do
    (expected,) = torch.autograd.grad(reference.swiglu(*inputs.chunk(2, 1), beyond), inputs, gradient.double())
    assert_rounded_from(
        cast_transpose(gradient, fp8((128, 1)), {}, offs, Activation("swiglu", limit), gate_up), expected, 391
    )
