"""DeepGEMM's dense products, against the reference."""

import pytest
import torch
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    as_passed,
    assert_right,
    blank,
    compiled,
    laid_out,
    operand,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm.compat import deep_gemm as dg

LAYOUTS = ["nt", "nn", "tn", "tt"]


@pytest.mark.parametrize("c_is", ["none", "d", "other"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("family", ["fp8", "fp8_fp4", "bf16", "cublaslt"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense(device, layout, family, dtype, c_is):
    a, b = operands("fp8" if "fp8" in family else "bf16", 70, 136, 272, device)
    old = torch.randn(70, 136, device=device).to(dtype)
    d = old.clone() if c_is == "d" else blank(old.shape, dtype, device)
    c = {"none": None, "d": d, "other": old.clone()}[c_is]
    assert getattr(dg, f"{family}_gemm_{layout}")(*as_passed(a, b, layout), d, c) is None
    assert_right(d, a, b, None if c is None else old)
    assert c_is != "other" or same_bits(c, old)


@pytest.mark.parametrize(
    ("kind", "arguments", "keywords"),
    [
        ("wgrad", (), {"recipe": (1, 1, 128)}),
        ("wgrad", (), {"recipe_a": (1, 128), "recipe_b": [1, 128], "compiled_dims": "mn"}),
        ("wgrad", (None, (1, 1, 128), "mn", True), {}),  # version 2.1
        ("fp8", (None, None, None, None, "nk", True, None, None), {}),  # version 2.8
        ("blocks", (None, (128, 128, 128)), {"disable_ue8m0_cast": True}),
    ],
)
def test_recipes_in_every_call_form(device, kind, arguments, keywords):
    a, b = operands(kind, 140, 136, 256, device)
    d = blank((140, 136), FP32, device)
    dg.fp8_gemm_nt(*as_passed(a, b), d, *arguments, **keywords)
    assert_right(d, a, b)


def test_packed_power_of_two_scales(device):
    x, w = operand((9, 700), BF16, device), operand((200, 700), BF16, device)
    results = blank((3, 9, 200), BF16, device)
    a, b = dg.per_token_cast_to_fp8(x, True), dg.per_block_cast_to_fp8(w, True)
    dg.fp8_gemm_nt(a, b, results[0])
    packed = dg.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)
    dg.fp8_gemm_nt(packed, (b[0], dg.pack_ue8m0_to_int(b[1])), results[1])
    per_row = dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(b[1].repeat_interleave(128, 0)[:200])
    dg.fp8_gemm_nt(packed, (b[0], per_row), results[2])
    for d in results:
        assert_right(d, fg.Quantized(*a, (1, 128)), fg.Quantized(*b).mT)


def test_cublaslt_takes_fp8_without_scales(device):
    a, b = (operand((rows, 200), BF16, device).to(FP8) for rows in (9, 136))
    d = blank((9, 136), FP32, device)
    dg.cublaslt_gemm_nt(a, b, d)
    torch.testing.assert_close(d, a.float() @ b.float().mT, rtol=0, atol=0.06)


def test_empty_axes_and_parameters(device):
    a, b = operands("bf16", 5, 8, 0, device)
    d, c = blank((5, 8), BF16, device), torch.randn(5, 8, device=device).to(BF16)
    dg.bf16_gemm_nn(a, torch.nn.Parameter(b), d, c)
    assert torch.equal(d, c)
    dg.bf16_gemm_nn(a, b, d)
    assert (d == 0).all()


def test_batch_invariance(device):
    a, b = operands("bf16", 70, 136, 2048, device)

    def first_rows(function, right):
        results = [torch.empty(m, 136, device=device) for m in (1, 33, 70)]
        for d in results:
            function(a[: len(d)], right, d)
        return [d[0] for d in results]

    expected = fg.matmul(a[:1], b, out_dtype=FP32, batch_invariant=True)[0]
    assert all(same_bits(row, expected) for row in first_rows(dg.bf16_gemm_nn, b))
    dg.use_deterministic_algorithms(True)
    assert dg.get_deterministic_algorithms()
    assert all(same_bits(row, expected) for row in first_rows(dg.bf16_gemm_nt, b.mT))


@pytest.mark.parametrize("has_guards", [True, False])
def test_a_kept_route_serves_only_tensors_like_its_own(device, monkeypatch, has_guards):
    if not has_guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    (a, b), d = operands("bf16", 40, 40, 40 + 8 * has_guards, device), torch.empty(40, 40, device=device)
    others = [(laid_out(a, layout), b) for layout in ("rows", "columns", "padded rows", "odd start")]
    for left, right in 2 * [*others, (a[:, :32], b[:32]), (a.half(), b.half()), (a, a.mT)]:
        dg.bf16_gemm_nt(left, right.mT, d.fill_(torch.nan))
        assert_right(d, left, right)
    square = a[:, :40].contiguous()
    for left in square, square.mT, square.view(FP16), square:  # all at one address
        dg.bf16_gemm_nt(left, right := b[:40].mT.to(left.dtype), d)
        assert_right(d, left, right.mT)
    with pytest.raises(RuntimeError, match="lazily negated"):
        dg.bf16_gemm_nt(torch._neg_view(a), b.mT, d)


def test_a_kept_route_still_checks_the_addresses(device):
    for _ in range(3):
        (a, b), d = operands("bf16", 64, 64, 64, device), torch.empty(64, 64, dtype=BF16, device=device)
        dg.bf16_gemm_nt(a, b.mT, d)
        assert_right(d, a, b)
    with pytest.raises(RuntimeError, match="d overlaps a"):
        dg.bf16_gemm_nt(a, b.mT, a[:])
    with pytest.raises(RuntimeError, match="d overlaps c"):
        dg.bf16_gemm_nt(a, b.mT, d, d.mT)


def test_cublaslt_takes_fp32(device):
    (a, b), d = torch.randn(2, 40, 40, device=device), torch.ones(40, 40, device=device)
    dg.cublaslt_gemm_tt(a, b, d, d)
    torch.testing.assert_close(d, a.mT @ b.mT + 1)


def test_products_compile_into_one_graph(device):
    def layer(x, w, labels):
        a, d = dg.per_token_cast_to_fp8(x, False), x.new_ones(2, len(x), 72)
        dg.fp8_gemm_nt(a, (w[0][1], w[1][1]), d[0], d[0], recipe=(1, 128, 128))
        dg.m_grouped_fp8_gemm_nt_contiguous(a, w, d[1], labels)
        return a, d

    x, w = operand((9, 256), BF16, device), operand((2, 72, 256), (128, 128), device)
    a, d = compiled(layer, device)(x, (w.data, w.scales), torch.ones(9, dtype=torch.int32, device=device))
    for result, added in zip(d, (x.new_ones(()), None), strict=True):
        assert_right(result, fg.Quantized(*a, (1, 128)), w[1].mT, added)


def test_a_compiled_product_adds_to_d_itself(device):
    a, b, d = operand((9, 256), BF16, device), operand((72, 256), BF16, device), torch.ones(9, 72, device=device)
    compiled(lambda a, b, d: dg.bf16_gemm_nt(a, b, d, d), device)(a, b, d)
    assert_right(d, a, b.mT, d.new_ones(()))


def shorter(pair):
    return pair[0][:, :128], pair[1][:, :1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b, d: {"a": a[0]}, TypeError, "a is a Tensor; expected a pair"),
        (lambda a, b, d: {"d": None}, TypeError, "d is a NoneType"),
        (lambda a, b, d: {"beta": 1}, TypeError, "unexpected keyword argument 'beta'"),
        (lambda a, b, d: {"a": (a[0].float(), a[1])}, RuntimeError, "a's data is torch.float32"),
        (lambda a, b, d: {"b": (b[0], b[1][:, :1])}, RuntimeError, "fp8_gemm_nt: b's scales has shape"),
        (lambda a, b, d: {"a": shorter(a), "c": d + 1}, RuntimeError, "128 columns must match"),
        (lambda a, b, d: {"a": (a[0][None], a[1][None])}, RuntimeError, "expected 2 axes"),
        (lambda a, b, d: {"c": d.float()}, RuntimeError, "c is torch.float32"),
        (lambda a, b, d: {"c": d[:1] + 1}, RuntimeError, "c has shape"),
        (lambda a, b, d: {"recipe": (1, 1, 64)}, RuntimeError, "by 128 of K"),
        (lambda a, b, d: {"recipe": (1, 1, 128)}, RuntimeError, "b's scales has shape"),
        (lambda a, b, d: {"recipe": (1, 128, 128), "recipe_a": (1, 128)}, RuntimeError, "are mixed"),
        (lambda a, b, d: {"alpha": 2.0}, NotImplementedError, "alpha is given"),
        (lambda a, b, d: {"alpha": 0}, NotImplementedError, "alpha is given"),
        (lambda a, b, d: {"b": (b[0].view(torch.int8), b[1])}, RuntimeError, "b's scales has shape .* in FP4"),
    ],
)
def test_refusals_are_those_that_callers_catch(device, change, error, message):
    a, b = as_passed(*operands("fp8", 4, 8, 256, device))
    d = torch.ones(4, 8, dtype=BF16, device=device)
    with pytest.raises(error, match=message):
        dg.fp8_gemm_nt(**{"a": a, "b": b, "d": d, **change(a, b, d)})
    assert (d == 1).all()
