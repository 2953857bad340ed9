"""Inputs of the kinds that have broken other FP8 libraries."""

import pytest
import torch
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    LAYOUTS,
    assert_right,
    assert_surroundings_untouched,
    blank,
    is_interpreted,
    laid_out,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm import reference

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("block", [(128, 128), (128, 1)])
def test_scales_that_are_no_power_of_two(device, block):
    ones = torch.ones(128, 128, device=device).to(FP8)
    a = fg.Quantized(ones, torch.full((128, 1), 1.5, device=device), (1, 128))
    b = fg.Quantized(ones.mT, torch.full((1, 128 // block[1]), 0.75, device=device), block)
    assert (fg.matmul(a, b) == 144).all()


@pytest.mark.parametrize("kind", ["fp8", "wgrad"])
def test_scales_keep_fp32_precision(device, kind):
    a, b = operands(kind, 300, 264, 16, device)
    a.data.copy_(torch.ones_like(a.data, dtype=FP32)), b.data.copy_(torch.ones_like(b.data, dtype=FP32))
    exact = reference.matmul(a, b).exact
    assert ((fg.matmul(a, b, out_dtype=FP32) - exact).abs() <= 2.0**-21 * exact).all()


def with_scales(q, scales):
    return fg.Quantized(q.data, scales, q.block)


@pytest.mark.parametrize("kind", ["fp8", "wgrad"])
@pytest.mark.parametrize("m", [5, 301, 2001])
def test_scales_in_other_layouts_give_the_same_bits(device, kind, m):
    a, b = operands(kind, m, 136 if is_interpreted(device) else 1032, 640, device)
    expected = fg.matmul(a, b)
    assert_right(expected, a, b)
    for layout in LAYOUTS:
        assert same_bits(fg.matmul(*(with_scales(q, laid_out(q.scales, layout)) for q in (a, b))), expected)
    for change in (
        lambda s: s[:1].expand(s.shape),
        lambda s: s[:, :1].expand(s.shape),
        lambda s: s.to(BF16),
        lambda s: s.to(torch.float8_e8m0fnu),
    ):
        changed = fg.matmul(*(with_scales(q, change(q.scales)) for q in (a, b)))
        assert same_bits(changed, fg.matmul(*(with_scales(q, change(q.scales).float().contiguous()) for q in (a, b))))


@pytest.mark.parametrize("kind", ["fp8", "wgrad", "bf16"])
@pytest.mark.parametrize(("n", "k"), [(576, 10944), (2112, 1368), (192, 100), (1, 1368), (192, 0)])
def test_ragged_sizes(device, kind, n, k):
    for m in (0, 1, 5, 129):
        a, b = operands(kind, m, n, k, device)
        out = fg.matmul(a, b, out=blank((m, n), BF16, device))
        assert_right(out, a, b)
        assert_surroundings_untouched(out)
        assert k or not out.any()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("layout", ["odd start", "odd pitch"])
@pytest.mark.parametrize("m", [3, 300])
def test_odd_addresses(device, kind, layout, m):
    a, b = operands(kind, m, 256, 384, device)
    fg.matmul(
        laid_out(a, "padded rows"), laid_out(b.mT, "padded rows").mT, out=blank((m, 256), BF16, device)
    )  # same strides
    out = fg.matmul(laid_out(a, layout), laid_out(b.mT, layout).mT, out=blank((m, 256), BF16, device, layout))
    assert_right(out, a, b)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize(("m", "n", "k"), [(1408, 1408, 384), (192, 3072, 128), (2900, 2900, 1200)])
def test_ragged_gradient_tiles(device, m, n, k):
    a, b = operands("wgrad", m, n, k, device)
    out = blank((m, n), FP32, device).normal_()
    before = out.clone()
    assert_right(fg.matmul(a, b, out=out, accumulate=True), a, b, before)
    assert_surroundings_untouched(out)


@pytest.mark.slow
def test_a_result_of_over_2_to_the_31_elements(device):
    step = 1024 if is_interpreted(device) else 1  # of the rows that it fills
    a, b = operands("fp8", -(-524416 // step), 4096, 128, device)
    out = fg.matmul(a, b, out=torch.zeros(524416, 4096, dtype=BF16, device=device)[::step])
    for rows in (slice(0, 128), slice(262100 // step, 262200 // step + 1), slice(-300, None)):
        assert_right(out[rows], a[rows], b)


@pytest.mark.slow
@pytest.mark.parametrize("m", [3, 130])
def test_an_operand_of_over_2_to_the_31_elements(gpu, m):
    w = torch.randn(40, 14336, 4096, device=gpu, dtype=BF16)
    wq, a = fg.quantize(w, (128, 128)), fg.quantize(torch.randn(40, m, 4096, device=gpu))
    assert same_bits(wq[-1].dequantize(), reference.quantize(w[-1], (128, 128)).dequantize())
    assert_right(fg.matmul(a, wq.mT)[-1], a[-1], wq[-1].mT)
    tall = fg.Quantized(wq.data.flatten(0, 1), wq.scales.flatten(0, 1))
    assert_right(fg.matmul(a[0], tall.mT)[:, -14336:], a[0], wq[-1].mT)


@pytest.mark.parametrize("kind", ["fp8", "wgrad", "bf16"])
def test_batch_invariance(device, kind):
    a, b = operands(kind, *((266, 64, 2048) if is_interpreted(device) else (4096, 512, 7168)), device)
    bias = torch.randn(b.shape[1], device=device)
    with fg.settings(batch_invariant=True):
        whole = fg.matmul(a, b, out_dtype=FP32, bias=bias)
        assert_right(whole[:65], a[:65], b, bias)
        for m in (1, 31, 32, 33, 65):
            assert same_bits(fg.matmul(a[:m], b, out_dtype=FP32, bias=bias), whole[:m])
        assert same_bits(fg.matmul(a[-201:], b, bias=bias, num_sms=7), whole[-201:].to(BF16))


@pytest.mark.parametrize("block", [(128, 128), (128, 1)])
@pytest.mark.parametrize("m", [4, 200])
@pytest.mark.parametrize(
    ("x_size", "w_size"), [(1e-10, 1), (1e-10, 1e-10), (1e30, 1e-15), (3.38e38, 1e-3), (1e-39, 1), (0, 1), (0, 0)]
)
def test_extreme_values(device, block, m, x_size, w_size):
    x, w = ((torch.rand(shape, device=device, dtype=torch.float64) * 2 - 1) for shape in ((m, 384), (384, 256)))
    x[:, 128:256], x[0, 0], x[1] = 0, 1, 0
    x, w = (x * x_size).to(BF16), (w * w_size).to(BF16)
    xq, wq = fg.quantize(x), fg.quantize(w, block)
    result = fg.matmul(xq, wq, out_dtype=FP32)
    assert_right(result, xq, wq)
    assert not result[1].any()
    if x_size > 1e-20:
        exact = x.double() @ w.double()
        assert (result - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("form", [(128, 128), (128, 1), BF16, FP16])
@pytest.mark.parametrize("m", [6, 200])
def test_nan_or_inf_shows_in_its_row_and_no_other(device, poison, form, m):
    dtype = form if isinstance(form, torch.dtype) else BF16
    x, w = torch.randn(m, 1024, device=device).to(dtype), torch.randn(1024, 136, device=device).to(dtype)
    b = w if isinstance(form, torch.dtype) else fg.quantize(w, form)
    clean = fg.matmul(x, b)
    x[3, 700] = poison
    result = fg.matmul(x, b)
    assert not result[3].isfinite().any()
    result[3] = clean[3]
    assert same_bits(result, clean)
