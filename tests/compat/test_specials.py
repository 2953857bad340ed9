"""The einsums, the product with gaps and the hyper-connection product, against their references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    as_passed,
    assert_right,
    assert_surroundings_untouched,
    blank,
    laid_out,
    operand,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm import reference
from finegemm.compat import deep_gemm as dg

USUAL_OR_ANY_LAYOUT = st.sampled_from(["rows", "padded rows"]) | st.sampled_from(LAYOUTS)


@given(
    m=st.integers(0, 200),
    heads=st.integers(1, 5),
    parts=st.sampled_from([(128, 64, 128), (64, 8, 0), (0, 128, 192), (64, 0, 64), (24, 8, 40), (64, 3, 64)]),
    dtype=st.sampled_from([BF16, BF16, FP32]),
    layout=USUAL_OR_ANY_LAYOUT,
)
def test_skip_head_mid(device, m, heads, parts, dtype, layout):
    first, middle, last = parts
    a, b = operands("fp8", m, heads * (first + last), 272, device)
    d = blank((m, heads * sum(parts)), dtype, device, layout)
    dg.fp8_gemm_nt_skip_head_mid(*as_passed(a, b), d, parts)
    assert d.unflatten(1, (heads, -1))[..., first : first + middle].isnan().all()
    assert_right(reference.without_middles(d, parts), a, b)
    assert_surroundings_untouched(d)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"])
def test_einsum(device, expression, adds):
    sizes = {"b": 5, "h": 3, "r": 64, "d": 72, "m": 64, "n": 128, "k": 64}
    a, b, old = (operand([sizes[x] for x in axes], BF16, device) for axes in expression.replace("->", ",").split(","))
    d = old.float()
    dg.einsum(expression, a, b, d, d if adds else None)
    torch.testing.assert_close(d, torch.einsum(expression, a.float(), b.float()) + adds * old, rtol=0, atol=1e-3)


@pytest.mark.parametrize("tokens", [4, 32, 128])
@pytest.mark.parametrize("heads", [(8, 4096, 1024), (128, 512, 128)], ids=str)
@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr"])
def test_einsum_passes_deepgemms_own_test_against_torch(hopper, expression, heads, tokens):
    sizes = dict(zip("bhrd", (tokens, *heads), strict=True))
    a, b, d = (operand([sizes[x] for x in axes], BF16, hopper) for axes in expression.replace("->", ",").split(","))
    dg.einsum(expression, a, b, d)
    assert dg.testing.calc_diff(d, torch.einsum(expression, a, b)) < 1e-10


def test_fp8_einsum(device):
    a, b = operand((5, 3, 256), (1, 128), device), operand((3, 136, 256), (128, 128), device)
    d, c = blank((5, 3, 136), BF16, device), operand((5, 3, 136), BF16, device)
    dg.fp8_einsum("bhr,hdr->bhd", *as_passed(a, b, "nn"), d, c, recipe=(1, 128, 128))
    for head in range(3):
        assert_right(d[:, head], fg.Quantized(a.data[:, head], a.scales[:, head], (1, 128)), b[head].mT, c[:, head])


@given(
    sides=st.tuples(st.integers(0, 70), *[st.integers(1, 200) | st.sampled_from([64, 128])] * 3),
    dtype=st.sampled_from([BF16, BF16, BF16, FP16]),
    out_dtype=st.sampled_from([BF16, FP32]),
    adds=st.booleans(),
    layouts=st.tuples(*[USUAL_OR_ANY_LAYOUT] * 3),
)
def test_sum_over_the_batch(device, sides, dtype, out_dtype, adds, layouts):
    batch, m, n, k = sides
    a, b, old = (
        operand((batch, m, k), dtype, device),
        operand((batch, n, k), dtype, device),
        operand((m, n), out_dtype, device),
    )
    left, right, d = map(laid_out, (a, b, old), layouts)
    dg.einsum("bmk,bnk->mn", left, right, d, d if adds else None)
    assert reference.batch_sum(a, b, *[old] * adds).worst_error(d) <= 1
    assert_surroundings_untouched(d)


def prenorm(a, b, splits, layout="padded rows"):
    leading = () if splits is None else (splits,)
    d, squares = (blank((*leading, len(a), n), FP32, a.device, layout) for n in (len(b), 1))
    dg.tf32_hc_prenorm_gemm(a, b, d, squares[..., 0], splits)
    assert_surroundings_untouched(d), assert_surroundings_untouched(squares)
    return (d.sum(0), squares.sum((0, 2))) if splits else (d, squares[:, 0])


@given(
    m=st.integers(0, 200),
    n=st.integers(0, 34),
    k=st.integers(0, 100) | st.integers(1, 60).map(lambda blocks: 64 * blocks),
    splits=st.sampled_from([None, 1, 3, 70]),
    layouts=st.tuples(*[USUAL_OR_ANY_LAYOUT] * 3),
)
def test_hyper_connection(device, m, n, k, splits, layouts):
    a, b = operand((m, k), BF16, device), operand((n, k), FP32, device)
    results = prenorm(laid_out(a, layouts[0]), laid_out(b, layouts[1]), splits, layouts[2])
    for expected, result in zip(reference.prenorm(a, b), results, strict=True):
        assert expected.worst_error(result) <= 1


def test_batch_invariance(device):
    dg.use_deterministic_algorithms(True)
    a, b = operand((9000 if device.type == "cuda" else 70, 2048), BF16, device), operand((24, 2048), FP32, device)
    for few, many in zip(prenorm(a[:3], b, 16), prenorm(a, b, 16), strict=True):
        assert same_bits(few, many[:3])
    (a, b), d = operand((2, 20, 300, 64), BF16, device), torch.empty(2, 300, 300, device=device)
    dg.einsum("bmk,bnk->mn", a[:, :3], b, d[0, :3]), dg.einsum("bmk,bnk->mn", a, b, d[1])
    assert same_bits(d[0, :3], d[1, :3])


def test_refusals(device):
    (a, b), x = as_passed(*operands("fp8", 4, 256, 128, device)), operand((3, 4, 8), BF16, device)
    d, w = torch.ones(4, 320, device=device), torch.ones(320, 8, device=device)
    for call, message in (
        (lambda: dg.fp8_gemm_nt_skip_head_mid(a, b, d, (100, 64, 100)), "a divisor of N = 256"),
        (lambda: dg.fp8_gemm_nt_skip_head_mid(a, b, d, (128, 128)), "three ints"),
        (lambda: dg.fp8_gemm_nt_skip_head_mid(a, b, d, (128, 0, 128)), r"expected \(4, 256\)"),
        (lambda: dg.einsum("bmk,bnk->mn", x, x[:2], d[:, :4]), r"expected \(3, any, 8\)"),
        (lambda: dg.einsum("bhr,hdr->bhd", x, x[:1], d.view(4, 4, -1)), r"expected \(4, any, any\)"),
        (lambda: dg.fp8_einsum("bmk,bnk->mn", a, b, d), "expected bhr,hdr->bhd$"),
        (lambda: dg.tf32_hc_prenorm_gemm(x[0], w, d, w[:4, 0].clone(), 2), r"expected \(2, 4, 320\)"),
        (lambda: dg.tf32_hc_prenorm_gemm(x[0], w, d, d[:, 0]), "d overlaps sqr_sum"),
        (lambda: dg.tf32_hc_prenorm_gemm(x[0], w, d, w[:4, 0], 0), "num_splits is 0"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (d == 1).all()
