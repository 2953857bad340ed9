"""DeepGEMM's products, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, FP16, FP32, assert_right, blank, operand, operands, poison_rows, same_bits

import finegemm as fg
from finegemm.compat import deep_gemm as dg

LAYOUTS = ["nt", "nn", "tn", "tt"]


@pytest.fixture(autouse=True)
def _knobs():
    yield
    dg._knobs.settings.clear()
    dg.set_mk_alignment_for_contiguous_layout(128)


def plain(x):
    return (x.data, x.scales) if isinstance(x, fg.Quantized) else x


def as_passed(a, b, layout="nt"):
    return plain(a.mT if layout[0] == "t" else a), plain(b.mT if layout[1] == "t" else b)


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


@pytest.mark.parametrize("splits", [(128, 64, 128), (24, 8, 40)], ids=str)
def test_skip_head_mid(device, splits):
    first, middle, last = splits
    a, b = operands("fp8", 9, 3 * (first + last), 256, device)
    d = blank((9, 3 * sum(splits)), BF16, device)
    dg.fp8_gemm_nt_skip_head_mid(*as_passed(a, b), d, splits)
    left, untouched, right = d.unflatten(1, (3, -1)).split((first, middle, last), 2)
    assert untouched.isnan().all()
    assert_right(torch.cat((left, right), 2).flatten(1), a, b)


GROUPED = {
    "kind": st.sampled_from(["fp8", "bf16"]),
    "layout": st.sampled_from(["nt", "nn"]),
    "alignment": st.sampled_from([128, 64, 24]),
}


@given(runs=st.lists(st.tuples(st.integers(-1, 3), st.floats(0.01, 1)), max_size=6), cut=st.integers(0, 20), **GROUPED)
def test_contiguous_runs_in_any_order(device, runs, cut, kind, layout, alignment):
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    groups = [group if row < share * alignment else -1 for group, share in runs for row in range(alignment)]
    groups = torch.tensor(groups[: max(len(groups) - cut, 0)], dtype=torch.int32, device=device)
    a, b = operands(kind, len(groups), 72, 128, device, (), (4,))
    poison_rows(a, groups < 0)
    d = blank((len(groups), 72), BF16, device)
    getattr(dg, f"m_grouped_{kind}_gemm_{layout}_contiguous")(*as_passed(a, b, layout), d, groups)
    for g in range(4):
        rows = (groups == g).nonzero()[:, 0]
        assert_right(d[rows], fg.ops.moe.rows_of(a, rows), b[g])


@given(sizes=st.lists(st.integers(0, 150), min_size=1, max_size=5), **GROUPED)
def test_prefix_sums(device, sizes, kind, layout, alignment):
    dg.set_mk_alignment_for_contiguous_layout(alignment)
    starts = [sum(dg.align(size, alignment) for size in sizes[:g]) for g in range(len(sizes) + 1)]
    ends = [start + size for start, size in zip(starts, sizes, strict=False)]
    a, b = operands(kind, starts[-1] + 9, 72, 128, device, (), (len(sizes),))
    for end, following in zip(ends, starts[1:], strict=True):
        (a.data if kind == "fp8" else a)[end:following] = 0
    d, function = blank((a.shape[0], 72), BF16, device), getattr(dg, f"m_grouped_{kind}_gemm_{layout}_contiguous")
    function(*as_passed(a, b, layout), d, torch.tensor(ends, dtype=torch.int32, device=device), use_psum_layout=True)
    for g in range(len(sizes)):
        assert_right(d[starts[g] : ends[g]], a[starts[g] : ends[g]], b[g])
        assert (d[ends[g] : starts[g + 1]] == 0).all()
    assert d[starts[-1] :].isnan().all()


@pytest.mark.parametrize(
    "name",
    [
        "m_grouped_fp8_gemm_nt_masked",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "fp8_m_grouped_gemm_nt_masked",
        "m_grouped_bf16_gemm_nt_masked",
        "bf16_m_grouped_gemm_nt_masked",
    ],
)
def test_masked(device, name):
    a, b = operands("fp8" if "fp8" in name else "bf16", 33, 72, 128, device, (3,), (3,))
    d, counts = blank((3, 33, 72), BF16, device), [33, 0, 5]
    getattr(dg, name)(*as_passed(a, b), d, masked_m=torch.tensor(counts, device=device).int(), expected_m=9999)
    for g, count in enumerate(counts):
        assert_right(d[g, :count], a[g, :count], b[g])
        assert d[g, count:].isnan().all()


@pytest.mark.parametrize("c_is", ["none", "d", "other"])
@pytest.mark.parametrize("name", ["fp8_gemm_nt", "fp8_gemm_tn", "bf16_gemm_tn"])
def test_k_grouped(device, name, c_is):
    sizes = [256, 0, 128]
    pairs = [operands("wgrad" if "fp8" in name else "bf16", 72, 136, size, device) for size in sizes]

    def joined(parts):
        if "bf16" in name:
            return torch.cat(parts, 1).mT.contiguous()
        data, scales = [x.data.view(torch.uint8) for x in parts], torch.cat([x.scales for x in parts], 1)
        if name.endswith("nt"):
            return torch.cat([x.flatten() for x in data]).view(FP8), scales
        return torch.cat(data, 1).mT.contiguous().view(FP8), scales.mT.contiguous()

    old = torch.randn(3, 72, 136, device=device)
    d = old.clone() if c_is == "d" else blank(old.shape, FP32, device)
    c, on_device = {"none": None, "d": d, "other": old}[c_is], torch.tensor(sizes, device=device).int()
    named = {"ks": sizes, "ks_tensor": on_device} if c_is == "d" else {"ks_cpu": sizes, "grouped_layout": on_device}
    a, b = joined([a for a, _ in pairs]), joined([b.mT for _, b in pairs])
    getattr(dg, f"k_grouped_{name}_contiguous")(a, b, d, c=c, **named)
    for g, pair in enumerate(pairs):
        assert_right(d[g], *pair, None if c is None else old[g])


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"])
def test_einsum(device, expression, adds):
    sizes = {"b": 5, "h": 3, "r": 64, "d": 72, "m": 64, "n": 128, "k": 64}
    a, b, old = (operand([sizes[x] for x in axes], BF16, device) for axes in expression.replace("->", ",").split(","))
    d = old.float()
    dg.einsum(expression, a, b, d, d if adds else None)
    torch.testing.assert_close(d, torch.einsum(expression, a.float(), b.float()) + adds * old, rtol=0, atol=1e-3)


def test_fp8_einsum(device):
    a, b = operand((5, 3, 256), (1, 128), device), operand((3, 136, 256), (128, 128), device)
    d, c = blank((5, 3, 136), BF16, device), operand((5, 3, 136), BF16, device)
    dg.fp8_einsum("bhr,hdr->bhd", plain(a), plain(b), d, c, recipe=(1, 128, 128))
    for head in range(3):
        assert_right(d[:, head], fg.Quantized(a.data[:, head], a.scales[:, head], (1, 128)), b[head].mT, c[:, head])


@pytest.mark.parametrize("splits", [None, 1, 3])
def test_hyper_connection(device, splits):
    a, b = operand((9, 448), BF16, device), torch.randn(24, 448, device=device)
    leading = () if splits is None else (splits,)
    d, squares = blank((*leading, 9, 24), FP32, device), torch.full((*leading, 9), torch.nan, device=device)
    dg.tf32_hc_prenorm_gemm(a, b, d, squares, splits)
    torch.testing.assert_close(d.sum(0) if splits else d, a.float() @ b.mT, rtol=0, atol=0.05)
    torch.testing.assert_close(squares.sum(0) if splits else squares, a.float().square().sum(1))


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
        (lambda a, b, d: {"recipe": (1, 1, 32)}, RuntimeError, "by 128 of K"),
        (lambda a, b, d: {"recipe": (1, 1, 128)}, RuntimeError, "b's scales has shape"),
        (lambda a, b, d: {"recipe": (1, 128, 128), "recipe_a": (1, 128)}, RuntimeError, "are mixed"),
        (lambda a, b, d: {"alpha": 2.0}, NotImplementedError, "alpha is given"),
        (lambda a, b, d: {"alpha": 0}, NotImplementedError, "alpha is given"),
        (lambda a, b, d: {"b": (b[0].view(torch.int8), b[1])}, NotImplementedError, "FP4"),
    ],
)
def test_refusals_are_those_that_callers_catch(device, change, error, message):
    a, b = as_passed(*operands("fp8", 4, 8, 256, device))
    d = torch.ones(4, 8, dtype=BF16, device=device)
    with pytest.raises(error, match=message):
        dg.fp8_gemm_nt(**{"a": a, "b": b, "d": d, **change(a, b, d)})
    assert (d == 1).all()


def test_grouped_refusals(device):
    a, b = as_passed(*operands("fp8", 128, 8, 128, device, (), (2,)))
    d, two = torch.ones(128, 8, dtype=BF16, device=device), torch.ones(2, dtype=torch.int32, device=device)
    rows, contiguous = two.repeat(64), dg.m_grouped_fp8_gemm_nt_contiguous
    for call, message in (
        (lambda: contiguous(a, b, d, two), "one for each row"),
        (lambda: contiguous(a, b, d, rows, use_psum_layout=True), "one for each group"),
        (lambda: contiguous(a, b, d, rows, expected_m_for_psum_layout=5), "use_psum_layout is False"),
        (lambda: contiguous(a, b, d[:, :4], rows), "out has shape"),
        (lambda: contiguous(a, b, d, rows, m_indices=rows), "exactly one"),
        (lambda: dg.fp8_m_grouped_gemm_nt_masked(a, b, d, two, 1, enable_overlap=True, signal=two), "enable_overlap"),
        (lambda: dg.k_grouped_fp8_gemm_nt_contiguous(a, b, d.view(2, 64, 8), [100, 28], two), "multiples of 128"),
        (lambda: dg.einsum("ab,bc->ac", d, d, d), "expr is"),
        (lambda: dg.fp8_fp4_mega_moe(), "finegemm.moe"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (d == 1).all()
