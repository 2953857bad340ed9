"""FP4 operands and groups of 32 in DeepGEMM's products, against the reference."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    assert_right,
    assert_surroundings_untouched,
    blank,
    compiled,
    forget_plans,
    padded_groups,
    replayed,
)

import finegemm as fg
from finegemm.base import notices
from finegemm.base.formats import E8M0
from finegemm.compat import deep_gemm as dg
from finegemm.ops import product

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALES = {
    "any floats": lambda powers: powers * (1 + torch.rand_like(powers)),
    "powers": lambda powers: powers,
    "e8m0": lambda powers: powers.to(E8M0),
    "packed": dg.pack_ue8m0_to_int,
    "packed columns": dg.get_mn_major_tma_aligned_packed_ue8m0_tensor,
}
# The element, its block, and the form of its scales.
FP8_128, MXFP8 = ("fp8", (1, 128), "any floats"), ("fp8", (1, 32), "packed columns")
MXFP4, FLOAT_FP4 = ("fp4", (1, 32), "packed"), ("fp4", (1, 32), "any floats")
PAIRS = pytest.mark.parametrize(
    ("left", "right"),
    [(FP8_128, MXFP4), (MXFP4, MXFP8), (MXFP8, FLOAT_FP4), (("fp8", (1, 32), "any floats"), ("fp8", (32, 32), "e8m0"))],
    ids=["fp8-mxfp4", "mxfp4-mxfp8", "mxfp8-fp4", "32x32"],
)


def case(kind, shape, device, k_major=True, zeros=slice(0)):
    """A pair [..., rows, K] as DeepGEMM takes it, and a Quantized with its values."""
    element, block, form = kind
    codes = torch.randint(16, shape, dtype=torch.uint8)
    values = (E2M1[codes.long()] if element == "fp4" else torch.randn(shape) * 4).to(FP8)
    codes[zeros] = values.view(torch.uint8)[zeros] = 0
    powers = torch.randint(-6, 2, (*shape[:-2], *map(dg.ceil_div, shape[-2:], block))).float().exp2().to(device)
    scales = SCALES[form](powers)
    data = values if element == "fp8" else codes
    data = data if k_major else data.mT.contiguous()
    data = (data if element == "fp8" else (data[..., ::2] + 16 * data[..., 1::2]).view(torch.int8)).to(device)
    if (element, block, k_major, shape[-1] % 32) == ("fp4", (1, 32), True, 0) and form != "any floats":
        return (data, scales), fg.Quantized(data.view(torch.uint8), powers.to(E8M0), format="mxfp4")
    expected = fg.Quantized(values.to(device), scales if form == "any floats" else powers, block)
    return (data if k_major else data.mT, scales), expected


def transposed(pair, is_so=True):
    return tuple(x.mT for x in pair) if is_so else pair


KINDS = st.tuples(
    st.sampled_from(["fp4", "fp8"]),
    st.sampled_from([(1, 32), (1, 128), (32, 32), (128, 128)]),
    st.sampled_from(list(SCALES)),
)


@pytest.mark.kernels
@given(
    kinds=st.tuples(KINDS, KINDS),
    k_major=st.tuples(st.booleans(), st.booleans()),
    layout=st.sampled_from(["nt", "nn", "tn", "tt"]),
    m=st.sampled_from([4, 34, 0]),
    k=st.sampled_from([288, 32, 512, 80, 0]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    adds=st.booleans(),
)
def test_any_two_operands(device, kinds, k_major, layout, m, k, dtype, adds):
    (a, left), (b, right) = (
        case(kinds[i], (rows, k), device, k_major[i] or not m * k) for i, rows in enumerate((m, 40))
    )
    d, c = blank((m, 40), dtype, device), torch.randn(m, 40, device=device).to(dtype) if adds else None
    pairs = transposed(a, layout[0] == "t"), transposed(b, layout[1] == "n")
    getattr(dg, f"fp8_fp4_gemm_{layout}")(*pairs, d, c, recipe_a=kinds[0][1], recipe_b=kinds[1][1])
    assert_right(d, left, right.mT, c)
    assert_surroundings_untouched(d)


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("form", SCALES)
def test_fp4_weights_with_warm_caches(device, form, layout):
    for _ in range(2):
        (a, left), (b, right) = case(FP8_128, (1, 288), device), case(("fp4", (1, 32), form), (24, 288), device)
        pairs, d = [transposed(x, layout == "tn") for x in (a, b)], blank((1, 24), FP32, device)
        getattr(dg, f"fp8_fp4_gemm_{layout}")(*pairs, d, recipe_a=(1, 128), recipe_b=(1, 32))
        assert_right(d, left, right.mT)


@pytest.mark.kernels
@pytest.mark.parametrize(("n", "k"), [(8, 32), (72, 288)])
def test_blocks_of_32_as_sglang_calls_them(device, n, k):
    a, b = (
        cast(torch.randn(rows, k, device=device), False, 32)
        for cast, rows in ((dg.per_token_cast_to_fp8, 5), (dg.per_block_cast_to_fp8, n))
    )
    d, scales = blank((5, n), BF16, device), dg.transform_sf_into_required_layout(b[1], n, k, (1, 32, 32), is_sfa=False)
    dg.fp8_gemm_nt((a[0], dg.get_mn_major_tma_aligned_tensor(a[1])), (b[0], scales), d, recipe=(1, 32, 32))
    assert_right(d, fg.Quantized(*a, (1, 32)), fg.Quantized(*b, (32, 32)).mT)


@pytest.mark.kernels
@PAIRS
@pytest.mark.parametrize(("layout", "use_psum_layout"), [("nt", False), ("nn", True)])
def test_contiguous(device, monkeypatch, left, right, layout, use_psum_layout):
    """With weights that are widened in two parts."""
    forget_plans(monkeypatch), monkeypatch.setattr(product, "WIDENED_AT_ONCE", (1, 1))
    dg.set_mk_alignment_for_contiguous_layout(32)
    labels, ends = padded_groups(sizes := [3, 0, 40], 32)
    labels = torch.tensor(labels + [-1] * 32 * (not use_psum_layout), dtype=torch.int32, device=device)
    a, rows = case(left, (len(labels), 96), device, zeros=labels.cpu() < 0)
    (b, weights), d = case(right, (3, 136, 96), device), blank((len(labels), 136), BF16, device)
    function, groups = getattr(dg, f"m_grouped_fp8_fp4_gemm_{layout}_contiguous"), labels.new_tensor(ends)
    arguments = a, transposed(b, layout == "nn"), d, groups if use_psum_layout else labels
    keywords = {"recipe_a": left[1], "recipe_b": right[1], "use_psum_layout": use_psum_layout}
    run = replayed(lambda: function(*arguments, **keywords), device)
    d.fill_(torch.nan)
    run()
    for g, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        assert_right(d[end - size : end], rows[end - size : end], weights[g].mT)
    assert (d[labels < 0] == 0).all()
    assert_surroundings_untouched(d)


@pytest.mark.kernels
@PAIRS
def test_masked(device, left, right):
    (a, rows), (b, weights) = case(left, (3, 9, 160), device), case(right, (3, 40, 160), device)
    d, counts = blank((3, 9, 40), BF16, device), [9, 0, 5]
    a[1][2, 5:] = -1 if a[1].dtype == torch.int32 else torch.nan
    dg.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, torch.tensor(counts, device=device).int(), 4, None, left[1], right[1])
    for g, count in enumerate(counts):
        assert_right(d[g, :count], rows[g, :count], weights[g].mT)
        assert d[g, count:].isnan().all()


@pytest.mark.kernels
def test_the_special_products(device):
    (a, rows), (b, weights) = case(MXFP8, (2, 5, 64), device), case(MXFP4, (2, 16, 64), device)
    d = blank((5, 2, 16), BF16, device)
    dg.fp8_einsum("bhr,hdr->bhd", [x.transpose(0, 1) for x in a], b, d, recipe=(1, 1, 32))
    assert_right(d.transpose(0, 1), rows, weights.mT)
    d = blank((5, 20), BF16, device)
    dg.fp8_gemm_nt_skip_head_mid([x[0] for x in a], [x[0] for x in b], d, (8, 4, 8), (1, 1, 32))
    assert_right(torch.cat([d[:, :8], d[:, 12:]], 1), rows[0], weights[0].mT)


@pytest.mark.parametrize("form", ["powers", "packed columns"])
def test_transformed_weights_are_read_where_they_lie(device, monkeypatch, form):
    (a, left), ((w, sf), right) = case(FP8_128, (5, 288), device), case(("fp4", (1, 32), form), (2, 24, 288), device)
    sf = dg.transform_sf_into_required_layout(sf, 24, 288, (1, 32), num_groups=2)[1]
    jobs, submit, d = [], product.submit, blank((5, 24), BF16, device)
    (
        forget_plans(monkeypatch),
        monkeypatch.setattr(product, "submit", lambda *given: (jobs.append(given[1]), submit(*given))),
    )
    dg.fp8_fp4_gemm_nt(a, (w[1], sf), d, recipe_a=(1, 128), recipe_b=(1, 32))
    assert_right(d, left, right[1].mT)
    data, scales, format, *_ = jobs[0].b
    assert (format.name, data.buffer, scales.buffer, scales.strides[-1]) == ("mxfp4", 3, 4, 1)


def test_fp4_with_float_scales_warns_of_its_copy(device, monkeypatch):
    forget_plans(monkeypatch), monkeypatch.setattr(notices, "_given", set())
    (a, _), d = case(MXFP8, (5, 64), device), blank((5, 8), BF16, device)
    for kind, count in (MXFP4, 0), (FLOAT_FP4, 1):
        with warnings.catch_warnings(record=True, action="always") as found:
            dg.fp8_fp4_gemm_nt(a, case(kind, (8, 64), device)[0], d, recipe=(1, 1, 32))
        assert sum("transform_sf_into_required_layout" in str(x.message) for x in found) == count


@pytest.mark.kernels
def test_a_nan_scale_shows_in_its_own_column(device):
    (a, _), (b, _), d = case(MXFP8, (5, 64), device), case(MXFP4, (8, 64), device), torch.zeros(5, 8, device=device)
    b[1].view(torch.uint8)[3, 1:] = 255  # the last two bytes are padding
    b[1].view(torch.uint8)[4, 2:] = 255
    dg.fp8_fp4_gemm_nt(a, b, d, recipe=(1, 1, 32))
    assert d.isnan().sum(0).tolist() == [0, 0, 0, 5, 0, 0, 0, 0]


def test_an_fp4_layer_compiles_into_one_graph(device):
    def layer(x, w):
        a, d = dg.per_token_cast_to_fp4(x, True, 32, True), x.new_empty(len(x), 8)
        dg.fp8_fp4_gemm_nt(a, w, d, recipe=(1, 1, 32))
        return a, d

    w, weights = case(MXFP4, (8, 128), device)
    a, d = compiled(layer, device)(torch.randn(5, 128, device=device), w)
    assert_right(d, fg.Quantized(*(x.view(torch.uint8) for x in a), format="mxfp4"), weights.mT)


def test_refusals(device):
    (a, _), (b, _), d = case(MXFP8, (4, 256), device), case(MXFP4, (8, 256), device), torch.ones(4, 8, device=device)
    gemm, recipe, sizes = dg.fp8_fp4_gemm_nt, (1, 1, 32), torch.tensor([128], device=device).int()
    for call, message in (
        (lambda: gemm(a, b, d), r"a's scales has shape \(4, 2\).*need \(4, 1\), with four in an int32. The recipe"),
        (lambda: gemm(a, (b[0], b[1][:, :1]), d, None, recipe), r"b's scales has shape \(8, 1\).*in FP4.*\(8, 2\)"),
        (lambda: gemm(a, (b[0][:, :64], b[1][:, :1]), d, None, recipe), "256 columns must match b's 128 rows"),
        (lambda: gemm(a, (b[0], b[1].long()), d, None, recipe), "b's scales are torch.int64"),
        (lambda: gemm(a, (b[0].view(torch.int32), b[1]), d, None, recipe), "b's data is torch.int32"),
        (lambda: gemm(a, b, d, None, (1, 1, 16)), "1 or 32 rows by 32 of K"),
        (lambda: gemm(a, b, d, None, None, (1, 32), (128, 32)), "1 or 32 rows by 32 of K"),
        (lambda: dg.k_grouped_fp8_gemm_nt_contiguous(a, b, d[None], [128], sizes), "no K-grouped product takes"),
        (lambda: dg.k_grouped_fp8_gemm_nt_contiguous(a, a, d[None], [128], sizes, None, recipe), r"\(1, 1, 128\)"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (d == 1).all()
