"""matmul and grouped_mm with weights in every format beyond block FP8."""

import formats
import pytest
import torch
from formats import FORMATS, MAIN, WIDENED, assert_batch_invariant, group_of, grouped_rows, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    as_multiplied,
    assert_grouped_right,
    assert_right,
    assert_surroundings_untouched,
    blank,
    compiled,
    ends_of,
    is_interpreted,
    laid_out,
    operand,
    replayed,
    same_bits,
)

import finegemm as fg
from finegemm.base.formats import E8M0, SCALED
from finegemm.base.integers import round_up


def check(x, w, result, *addends, fp8=False):
    assert_right(result, as_multiplied(x, w, fp8), w.mT, *addends)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 200, 1152), (13, 72, 288), (150, 136, 640)])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_float_operand_with_each_format(device, kind, m, n, k, dtype):
    k = round_up(k, group_of(kind))
    x, w = operand((m, k), dtype, device), weights(kind, (n, k), device)
    assert fg.matmul(x, w.mT).dtype == (dtype if kind in WIDENED else BF16)
    check(x, w, out := fg.matmul(x, w.mT, out=blank((m, n), FP32, device)))
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("m", [1, 8, 16, 24, 33, 64, 100, 129, 300, 1100, 4096])
@pytest.mark.parametrize(("n", "k"), [(2880, 2880), (576, 7168), (7168, 288)])
@pytest.mark.parametrize("kind", [*MAIN, "int4-row-fp32", "fp8-tensor"])
def test_models_shapes(gpu, kind, m, n, k):
    x, w = operand((m, k), BF16, gpu), weights(kind, (n, k), gpu)
    check(x, w, fg.matmul(x, w.mT, out=blank((m, n), BF16, gpu)))


@pytest.mark.parametrize("left", [BF16, (1, 128)])
@pytest.mark.parametrize("m", [65, 80, 130, 270])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_every_tile_is_added_once(gpu, batch, m, left):
    """These M are planned as larger ones."""
    for n, k in (128, 512), (576, 4096), (4096, 4096):
        x, w = operand((*batch, m, k), left, gpu), weights("mxfp4", (*batch, n, k), gpu)
        old = operand((*batch, m, n), FP32, gpu)
        check(x, w, out := fg.matmul(x, w.mT, out=laid_out(old, "padded rows"), accumulate=True), None, old)
        assert_surroundings_untouched(out)


@pytest.mark.kernels
@settings(max_examples=40)
@given(
    kind=st.sampled_from(list(FORMATS)),
    sides=st.tuples(st.integers(0, 70), st.integers(0, 150), st.integers(0, 600)),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    types=st.tuples(st.sampled_from([BF16, FP16]), st.sampled_from([BF16, FP16, FP32])),
    batches=st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,))]),
    has_bias=st.booleans(),
    accumulate=st.booleans(),
)
def test_any_shape_layout_and_option(device, kind, sides, layouts, types, batches, has_bias, accumulate):
    (m, n, k), batch = sides, torch.broadcast_shapes(*batches)
    k = round_up(k, group_of(kind))
    x = laid_out(operand((*batches[0], m, k), types[0], device), layouts[0])
    w = laid_out(weights(kind, (*batches[1], n, k), device), layouts[1])
    old, bias = operand((*batch, m, n), types[1], device), operand((n,), FP32, device) if has_bias else None
    out = fg.matmul(x, w.mT, out=laid_out(old, layouts[2]), bias=bias, accumulate=accumulate)
    check(x, w, out, bias, old if accumulate else None)
    assert_surroundings_untouched(out)


@pytest.mark.kernels
@pytest.mark.parametrize("left", ["on the way", (1, 128), (128, 128), "mxfp8", "mxfp4", "fp8-row"])
@pytest.mark.parametrize("kind", MAIN)
def test_a_quantized_operand_with_each_format(device, kind, left):
    w, fp8 = weights(kind, (72, 288), device), left == "on the way"
    x = weights(left, (20, 288), device) if left in FORMATS else operand((20, 288), BF16 if fp8 else left, device)
    assert fg.matmul(x, w.mT, fp8=fp8).dtype == BF16
    check(x, w, fg.matmul(x, w.mT, fp8=fp8, out_dtype=FP32), fp8=fp8)


@pytest.mark.kernels
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_block_fp8_weights_are_widened_to_meet_another_format(device, block, layout):
    x, w = weights("mxfp8", (20, 288), device), laid_out(operand((2, 200, 288), block, device), layout)
    assert_right(fg.matmul(x, w[1].mT, out_dtype=FP32), x, w[1].mT)
    groups = {"offs": ends_of([7, 13], device)}
    assert_grouped_right(fg.grouped_mm(x, w.mT, **groups, out_dtype=FP32), x, w.mT, groups)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", MAIN[:-1])
def test_weights_on_the_left_and_an_fp32_operand_are_not_rounded_further(device, kind):
    x, w = operand((5, 96), FP32, device), weights(kind, (40, 96), device)
    assert_right(fg.matmul(w, x.half().mT), w, x.half().mT)
    result = fg.matmul(x, w.mT)
    assert result.dtype == FP32
    assert (result - x.double() @ w.dequantize(FP64).mT).abs().max() < 1e-4


def every_code(kind, scales, device):
    """A row for each scale, with every code at every place in a word."""
    name, block, _ = FORMATS[kind]
    codes = (torch.arange(512) + torch.arange(512) // 256).to(torch.uint8)
    data = codes.view(SCALED[name].dtype)
    data = torch.where(data.float().isnan(), 0, codes).view(data.dtype)
    k, height = 1024 if name.endswith("4") else 512, block[0]
    scales = scales.view(-1, 1).expand(-1, k // (block[1] or k))
    return fg.Quantized(data.repeat(len(scales) * height, 1), scales.contiguous(), block, format=name).to(device)


EXTREME_FLOATS = [0.0, -0.0, 2.0**-133, 2.0**-126, 2.0**-24, 2.0**-14, -0.37, 1.0, 4000.0, 2.0**15, 2.0**100, 2.0**120]
EXTREME_SCALES = {
    "mxfp4": torch.arange(255, dtype=torch.uint8),
    "nvfp4": torch.tensor([i for i in range(256) if i % 128 != 127], dtype=torch.uint8).view(FP8),
    "int4": torch.tensor(EXTREME_FLOATS, dtype=BF16),
    "int4-64-fp16z": torch.tensor(EXTREME_FLOATS[4:10], dtype=FP16),
    "int8-32-fp32": torch.tensor(EXTREME_FLOATS),
    "mxfp8": torch.arange(255, dtype=torch.uint8).view(E8M0),
    "fp8-32x32": torch.tensor([0, 1, 100, 127, 140, 245], dtype=torch.uint8).view(E8M0),
}


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", EXTREME_SCALES)
def test_every_code_with_every_extreme_scale(device, kind, dtype):
    """Rows of the identity pick single weights, which are then the dequantised values or their roundings."""
    w = every_code(kind, EXTREME_SCALES[kind], device)
    exact, rounded = w.dequantize(FP64).mT, w.dequantize(dtype).double().mT
    finite, x = rounded.isfinite().all(0), torch.eye(w.shape[1], dtype=dtype, device=device)
    for rows in slice(3, 11), slice(None, None, 7 if is_interpreted(device) else 1):
        result = fg.matmul(x[rows], w.mT, out_dtype=FP32).double()
        error = torch.minimum((result - exact[rows]).abs(), (result - rounded[rows]).abs())
        allowed = 2.0**-23 * exact[rows].abs() + 2.0**-126  # some units flush FP32's subnormals
        assert (error <= allowed)[:, finite].all()
        assert ((error <= allowed) | ~result.isfinite()).all()  # a weight beyond the type's range may show instead


@pytest.mark.kernels
@pytest.mark.parametrize("m", [2, 40, 70])
@pytest.mark.parametrize("kind", [*WIDENED, "fp8-row"])
def test_nan_shows_in_its_own_outputs_only(device, kind, m):
    k = round_up(288, group_of(kind))
    x, w = operand((m, k), BF16, device), weights(kind, (96, k), device)
    expected, height = torch.zeros(m, 96, dtype=torch.bool, device=device), w.block[0]
    for row, column in (0, -1), (2 if height > 1 else 34, 0):
        w.scales[row, column, None].view(torch.uint8).fill_(255)
        expected[:, row * height : (row + 1) * height] = True
    if w.data.dtype == FP8:
        for row, column, code in (40, 77, 127), (33, 2, 255), (47, -1, 255):
            w.data.view(torch.uint8)[row, column], expected[:, row] = code, True
    x[1, -1], expected[1] = torch.nan, True
    assert torch.equal(fg.matmul(x, w.mT).isnan(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", MAIN)
def test_a_row_does_not_depend_on_the_others(device, kind):
    assert_batch_invariant(BF16, lambda shape: weights(kind, shape, device), device)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("sizes", [[3, 0, 1, 9], [70, 0, 130, 20]])
@pytest.mark.parametrize("form", ["offs", "counts"])
@pytest.mark.parametrize("kind", [*MAIN, "int4-row-fp32", "fp8-tensor"])
def test_groups_of_rows(device, kind, form, sizes):
    w, bias = weights(kind, (4, 200, 288), device), operand((4, 200), BF16, device)
    x, groups = grouped_rows(form, sizes, 288, BF16, device)
    left = as_multiplied(x, w)
    assert_grouped_right(fg.grouped_mm(x, w.mT, **groups, bias=bias), left, w.mT, groups, bias)

    old = operand((*x.shape[:-1], 200), FP32, device)
    out = fg.grouped_mm(x, w.mT, **groups, out=laid_out(old, "odd pitch"), accumulate=True)
    assert_grouped_right(out, left, w.mT, groups, old=old)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("kind", ["mxfp4", "int4-32z"])
def test_a_graph_follows_new_counts(device, kind):
    x, w = operand((4, 40, 96), BF16, device), weights(kind, (4, 72, 96), device)
    counts, out = torch.tensor([40, 3, 0, 9], device=device), blank((4, 40, 72), BF16, device)
    again = replayed(lambda: fg.grouped_mm(x, w.mT, counts=counts, out=out), device)
    for sizes in [0, 39, 0, 1], [0, 0, 0, 0]:
        counts.copy_(torch.tensor(sizes)), out.zero_(), again()
        assert_grouped_right(out, x, w.mT, {"counts": counts})


@pytest.mark.parametrize("kind", MAIN)
def test_compiled_calls_give_the_same_bits(device, kind):
    x, w = operand((9, 96), BF16, device).requires_grad_(), weights(kind, (2, 64, 96), device)
    offs, (tokens, _, *others) = ends_of([4, 5], device), formats.experts(kind, 5, 2, 2, 64, 32, device)
    layer = tokens, weights(kind, (2, 64, 64), device), *others

    def calls(x):
        rounded = fg.quantize(x.detach(), FORMATS[kind][1], format=w.format)
        products = fg.matmul(x, w[1].mT), fg.grouped_mm(x, w.mT, offs=offs), fg.matmul(rounded, w[0].mT)
        return *products, fg.moe(*layer, activation="geglu", down_bias=x[:2, :64].detach())

    found, expected = compiled(calls, device)(x), calls(x)
    assert all(map(same_bits, found, expected))
    assert same_bits(*(torch.autograd.grad(results[0].sum(), x)[0] for results in (found, expected)))
