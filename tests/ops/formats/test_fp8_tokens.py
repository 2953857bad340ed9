"""MXFP4 weights with FP8 activations, which FP8 tensor cores can multiply."""

import pytest
import torch
from formats import assert_batch_invariant, experts, grouped_rows, weights
from support import (
    BF16,
    FP8,
    FP32,
    FP64,
    as_multiplied,
    assert_grouped_right,
    assert_layer_right,
    assert_right,
    assert_surroundings_untouched,
    blank,
    is_interpreted,
    laid_out,
    operand,
)

import finegemm as fg

ROW = 1, 128


def spread_out(w, pattern):
    """Scales that no one window of a row holds."""
    scales, column = w.scales, torch.arange(w.scales.shape[-1], device=w.device)
    noise = torch.randint(256, scales.shape, device=w.device)
    changes = {
        "rising": 2 * column - 60,
        "falling": 60 - 2 * column,
        "random": noise % 41 - 20,
        "outliers": (noise < 4) * 30,
        "zeros": (noise < 40) * -255,
    }
    scales.copy_((scales + changes[pattern]).clamp(0, 254))
    w.data.masked_fill_((scales == 0).repeat_interleave(16, -1), 0)
    return w


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize("pattern", ["rising", "falling", "random", "outliers", "zeros"])
def test_scales_outside_the_window(device, pattern, m):
    x, w = operand((m, 1888), ROW, device), spread_out(weights("mxfp4", (72, 1888), device), pattern)
    x.data.view(torch.uint8)[1:, 500:], x.data.view(torch.uint8)[2:, :400] = 0, 0  # so that small weights count too
    assert_right(fg.matmul(x, w.mT, out_dtype=FP32), x, w.mT)


@pytest.mark.kernels
@pytest.mark.parametrize("mixed", [False, True])
def test_every_code_with_every_scale(device, mixed):
    """Rows of the identity pick single weights. Above 2^100 a weight may overflow with its row."""
    codes = (torch.arange(512) + torch.arange(512) // 256).to(torch.uint8)
    scales = torch.randint(228, (228, 32)) if mixed else torch.arange(253)[:, None].expand(-1, 32)
    w = fg.Quantized(codes.repeat(len(scales), 1), scales.to(torch.uint8).contiguous(), format="mxfp4").to(device)
    x, exact = fg.Quantized(torch.eye(1024).to(FP8), torch.ones(1024, 8), ROW).to(device), w.dequantize(FP64).mT
    for rows in slice(3, 11), slice(0, 64 if is_interpreted(device) else None):
        error = (fg.matmul(x[rows], w.mT, out_dtype=FP32) - exact[rows]).abs()
        assert (error <= 2.0**-126).all()  # some units flush FP32's subnormals


@pytest.mark.parametrize("m", [1, 8, 16, 24, 33, 64, 100, 129, 300, 1100, 4096])
@pytest.mark.parametrize(("n", "k"), [(2880, 2880), (576, 7168), (7168, 288)])
def test_models_shapes(gpu, m, n, k):
    x, w = operand((m, k), BF16, gpu), weights("mxfp4", (n, k), gpu)
    assert_right(fg.matmul(x, w.mT, fp8=True, out=blank((m, n), BF16, gpu)), as_multiplied(x, w, fp8=True), w.mT)


@pytest.mark.kernels
@pytest.mark.parametrize("layout", ["rows", "columns", "odd pitch"])
@pytest.mark.parametrize("block", [ROW, (128, 128), (1, None), (None, None)])
def test_any_block_and_layout_of_the_tokens(device, block, layout):
    x, w = laid_out(operand((2, 140, 416), block, device), layout), weights("mxfp4", (2, 70, 416), device)
    assert_right(out := fg.matmul(x, w.mT, out=blank((2, 140, 70), FP32, device)), x, w.mT)
    assert_surroundings_untouched(out)


@pytest.mark.kernels
@pytest.mark.parametrize("m", [2, 70])
def test_nan_shows_in_its_own_outputs_only(device, m):
    x, w = operand((m + 1, 288), ROW, device), weights("mxfp4", (96, 288), device)
    expected = torch.zeros(m + 1, 96, dtype=torch.bool, device=device)
    w.scales[0, -1], w.scales[34, 0], w.data[34, :16], expected[:, [0, 34]] = 255, 255, 0, True
    x.data.view(torch.uint8)[1, -1], x.scales[m, 0], expected[[1, m]] = 127, torch.nan, True
    assert torch.equal(fg.matmul(x, w.mT).isnan(), expected)


@pytest.mark.kernels
def test_a_row_does_not_depend_on_the_others(device):
    assert_batch_invariant(ROW, lambda shape: spread_out(weights("mxfp4", shape, device), "random"), device)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("sizes", [[3, 0, 1, 9], [70, 0, 130, 20]])
@pytest.mark.parametrize("form", ["offs", "counts"])
def test_groups_of_rows(device, form, sizes):
    w, bias = spread_out(weights("mxfp4", (4, 200, 288), device), "outliers"), operand((4, 200), BF16, device)
    x, groups = grouped_rows(form, sizes, 288, ROW, device)
    assert_grouped_right(fg.grouped_mm(x, w.mT, **groups, bias=bias), x, w.mT, groups, bias)


@pytest.mark.parametrize("tokens", [1, 16, 60, 130, 256, 400, 700, 1500])
def test_a_models_layer(gpu, tokens):
    x, pair, down, ids, factors = experts("mxfp4", tokens, 2, 8, 2880, 1440, gpu)
    biases = [operand((8, columns), BF16, gpu) for columns in (1440, 1440, 2880)]
    options = {"activation": "swiglu_oai", "swiglu_limit": 7, "gate_up_bias": biases[:2], "down_bias": biases[2]}
    result, rounded = fg.moe(x, pair, down, ids, factors, fp8=True, **options), as_multiplied(x, down, fp8=True)
    assert_layer_right(result, rounded, pair, down, ids, factors, 7, activation="swiglu_oai", biases=biases)
