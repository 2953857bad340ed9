import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    FP32,
    KINDS,
    LAYOUTS,
    assert_right,
    assert_surroundings_untouched,
    blank,
    laid_out,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm.ops import matmul as matmul_module

pytestmark = pytest.mark.kernels

sides = st.one_of(st.integers(0, 400), st.sampled_from([1, 8, 16, 33, 64, 128, 129, 256]))
layouts = st.sampled_from(LAYOUTS + 3 * ["padded rows", "padded columns"])


@settings(max_examples=200)
@given(
    kind=st.sampled_from(list(KINDS)),
    m=sides,
    n=sides,
    k=st.one_of(sides, st.integers(400, 2500)),
    batches=st.sampled_from(4 * [((), ())] + [((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,)), ((2, 3), (1, 1))]),
    layouts=st.tuples(layouts, layouts, layouts),
    out_dtype=st.sampled_from([BF16, FP16, FP32]),
    bias_dtype=st.sampled_from([None, None, BF16, FP16, FP32]),
    accumulate=st.booleans(),
)
def test_any_shape_layout_and_option(device, kind, m, n, k, batches, layouts, out_dtype, bias_dtype, accumulate):
    a, b = map(laid_out, operands(kind, m, n, k, device, *batches), layouts)
    out = blank((*torch.broadcast_shapes(*batches), m, n), out_dtype, device, layouts[2])
    before = out.normal_(0, 10).clone() if accumulate else None
    bias = bias_dtype and laid_out(10 * torch.randn(1, n, device=device).to(bias_dtype), layouts[0])[0]

    assert fg.matmul(a, b, out=out, bias=bias, accumulate=accumulate) is out
    assert_right(out, a, b, bias, before)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("kind", ["fp8", "wgrad", "bf16"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 7168, 2048), (16, 576, 7168), (100, 2112, 1536), (2500, 4096, 512)])
def test_model_shapes_give_the_same_right_bits_every_time(device, kind, m, n, k):
    a, b = operands(kind, m, n, k, device)
    first = fg.matmul(a, b)
    assert_right(first, a, b)
    assert all(same_bits(fg.matmul(a, b), first) for _ in range(50 if device.type == "cuda" else 1))


@pytest.mark.parametrize(("kind", "dtype"), [("fp8", BF16), ("bf16", BF16), ("fp16", FP16)])
def test_the_results_dtype(device, kind, dtype):
    a, b = operands(kind, 5, 24, 64, device)
    assert fg.matmul(a, b).dtype == dtype
    assert fg.matmul(a, b, out_dtype=FP32).dtype == FP32


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_float_operand_is_quantised_like_the_other(device, dtype, power_of_two):
    x, w = torch.randn(2, 70, 300, device=device, dtype=dtype), torch.randn(200, 300, device=device, dtype=dtype)
    xq, wq = fg.quantize(x, power_of_two=power_of_two), fg.quantize(w, (128, 128), power_of_two=power_of_two)
    expected = fg.matmul(xq, wq.mT)
    assert same_bits(fg.matmul(x, wq.mT), expected)
    assert same_bits(fg.matmul(xq, w.mT.contiguous()), expected)
    assert same_bits(fg.matmul(x, w.mT, fp8=True), expected) != power_of_two


def test_a_long_float_operand_is_quantised_in_runs(device, monkeypatch):
    monkeypatch.setattr(matmul_module, "QUANTIZED_AT_ONCE", 300 * 136)
    x, wq = torch.randn(701, 136, device=device), fg.quantize(torch.randn(72, 136, device=device), (128, 128))
    with fg.monitor() as report:
        assert_right(fg.matmul(x, wq.mT), fg.quantize(x), wq.mT)
    assert {row.shape[0]: row.calls for row in report.rows if row.operation == "matmul"} == {256: 2, 189: 1}


@pytest.mark.parametrize(
    "shapes", [((40,), (40, 7)), ((5, 40), (40,)), ((40,), (40,)), ((40,), (3, 40, 7)), ((3, 5, 40), (40,))]
)
def test_vectors_as_in_torch(device, shapes):
    a, b = (torch.randn(shape, device=device).to(BF16) for shape in shapes)
    assert_right(fg.matmul(a, b), a, b)


def test_expanded_and_overlapping_operands(device):
    a, b = operands("bf16", 70, 80, 256, device)
    windows = a.flatten()[: 256 + 69 * 8].unfold(0, 256, 8)
    for left, right in (
        (a[:1].expand(70, 256), b),
        (a, b[:, :1].expand(256, 80)),
        (a[:, :1].expand(70, 256), b),
        (windows, b),
    ):
        assert_right(fg.matmul(left, right), left, right)


def test_attention_style_batches(device):
    q, k = (torch.randn(2, 50, 3, 64, device=device).to(BF16).transpose(1, 2) for _ in range(2))
    assert_right(fg.matmul(q, k.mT), q, k.mT)


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("k", [0, 16])
def test_accumulating_rounds_once(device, m, k):
    """The sum is 1 + 2^-8 + 2^-16, just over a tie. Rounded on its own first, the product would make it a tie."""
    a, b = torch.zeros(m, k, device=device, dtype=BF16), torch.zeros(k, 64, device=device, dtype=BF16)
    a[:, :2], b[:1], b[1:2] = 1, 2.0**-8, 2.0**-16
    bias = None if k else torch.full((64,), 2.0**-8 + 2.0**-16, device=device)
    out = fg.matmul(a, b, out=torch.ones(m, 64, device=device, dtype=BF16), bias=bias, accumulate=True)
    assert (out == 1 + 2.0**-7).all()


def test_out_may_share_a_buffer_with_an_operand_if_they_do_not_meet(device):
    buffer, b = torch.randn(50, 192, device=device).to(BF16), torch.randn(128, 64, device=device).to(BF16)
    assert_right(fg.matmul(buffer[:, :128], b, out=buffer[:, 128:]), buffer[:, :128], b)


@pytest.mark.parametrize("dtype", [FP32, torch.float64])
def test_small_fp32_and_fp64_are_torchs_own(device, dtype):
    a, b, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((3, 20, 30), (30, 40), (40,)))
    expected = a @ b + bias
    with torch.autocast(device.type):
        assert torch.equal(fg.matmul(a, b, bias=bias), expected)
    assert torch.equal(fg.matmul(a, b, bias=bias, out=torch.ones_like(expected), accumulate=True), expected + 1)


@pytest.mark.parametrize("kind", ["fp8", "fp16"])
def test_autocast_changes_nothing(device, kind):
    a, b = operands(kind, 20, 40, 300, device)
    with torch.autocast(device.type, BF16):
        result = fg.matmul(a, b, out_dtype=FP32)
    assert same_bits(result, fg.matmul(a, b, out_dtype=FP32))


def test_inference_mode_and_parameters(device):
    layer, x = torch.nn.Linear(256, 40, device=device, dtype=BF16), torch.randn(9, 256, device=device).to(BF16)
    with torch.inference_mode():
        xq, out = fg.quantize(x), fg.matmul(x, layer.weight.mT, bias=layer.bias)
        assert_right(out, x, layer.weight.mT, layer.bias)
        wq = fg.quantize(layer.weight, (128, 128))
        assert_right(fg.matmul(fg.quantize(x, out=xq), wq.mT, out=out), xq, wq.mT)


def test_new_values_at_the_same_and_at_other_addresses_are_seen(device):
    a, b = operands("fp8", 20, 128, 256, device)
    fg.matmul(a, b)
    b.scales.mul_(3)
    assert_right(fg.matmul(a, b), a, b)
    others = [operands("fp8", 20, 128, 256, device) for _ in range(3)]
    for a, b in others:
        assert_right(fg.matmul(a, b), a, b)


@pytest.mark.parametrize("fp8", [False, True])
def test_no_tensor_is_kept_alive(device, fp8):
    a, b = operands("bf16", 13, 24, 56, device)
    out, bias = torch.empty(13, 24, device=device), torch.ones(24, device=device)
    fg.matmul(a, b, out=out, bias=bias, fp8=fp8)
    fg.matmul(a, b, bias=bias, fp8=fp8)
    fg.quantize(a, out=fg.quantize(a))
    references = list(map(weakref.ref, (a, b, out, bias)))
    del a, b, out, bias
    assert not any(reference() is not None for reference in references)
