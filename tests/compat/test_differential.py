"""The same random calls go to the real DeepGEMM and to ours. Needs it installed, and a Hopper GPU."""

import importlib
import importlib.util
import random

import pytest
import torch
from support import BF16, FP8, FP32, bits, operand, same_bits

from finegemm.compat import deep_gemm as ours

pytestmark = pytest.mark.slow
GPU = "cuda:0"


@pytest.fixture
def real(hopper):
    module = importlib.util.find_spec("deep_gemm") and importlib.import_module("deep_gemm")
    if module in (None, ours):
        pytest.skip("needs DeepGEMM")
    module.set_pdl(False)  # as it starts; the benchmark's tests leave it on for the process
    return module


@pytest.fixture(params=range(3))
def chance(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


def normal(*shape, dtype=BF16):
    return operand(shape, dtype, GPU)


def fp8(*shape, rows=1):
    x = operand(shape, (rows, 128), GPU)
    return x.data, x.scales


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=GPU)


def transposed(x):
    return tuple(part.mT for part in x) if isinstance(x, tuple) else x.mT


def assert_agree(mine, theirs, defined=True, share=2**-8):
    """Within one rounding and a share of a typical value. Infinities and untouched NaNs must be in the same places."""
    assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    rtol = torch.finfo(mine.dtype).eps
    mine, theirs = (torch.where(torch.as_tensor(defined, device=GPU), x.float(), torch.nan) for x in (mine, theirs))
    finite = theirs[theirs.isfinite()]
    assert finite.any()
    torch.testing.assert_close(mine, theirs, rtol=rtol, atol=share * finite.square().mean().sqrt(), equal_nan=True)


def compare(real, name, call, start, **limits):
    """call(function, d) writes into a copy of `start`."""
    results = start.clone(), start.clone()
    for module, d in zip((ours, real), results, strict=True):
        assert call(getattr(module, name), d) is None
    assert_agree(*results, **limits)


def unwritten(*shape, dtype=BF16):
    return torch.full(shape, torch.nan, dtype=dtype, device=GPU)


def sides(chance, step=16):
    return [step * chance.randint(1, most // step) for most in (400, 700, 1100)]


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("family", ["fp8", "fp8 wgrad", "bf16", "bf16 added", "cublaslt"])
def test_dense(real, chance, family, layout):
    m, n, k = sides(chance, 128 if "wgrad" in family else 16)  # DeepGEMM fails to compile some others
    a, b, keywords = normal(m, k), normal(n, k), {}
    if "fp8" in family:
        m -= chance.randint(0, 15)
        a, b = fp8(m, k), fp8(n, k, rows=1 if "wgrad" in family else 128)
        keywords = {"recipe": (1, 1, 128) if "wgrad" in family else None, "compiled_dims": "nk"}
    a, b = transposed(a) if layout[0] == "t" else a, transposed(b) if layout[1] == "n" else b
    if "fp8" not in family:
        a, b = a.contiguous(), b.contiguous()
    adds, name = " " in family, f"{family.split()[0]}_gemm_{layout}"
    start = normal(m, n, dtype=FP32) if adds else unwritten(m, n)
    compare(real, name, lambda gemm, d: gemm(a, b, d, d if adds else None, **keywords), start)


def test_skip_head_mid(real, chance):
    (m, _, k), heads = sides(chance), chance.randint(1, 5)
    a, b = fp8(m - 3, k), fp8(256 * heads, k, rows=128)
    compare(real, "fp8_gemm_nt_skip_head_mid", lambda f, d: f(a, b, d, (128, 64, 128)), unwritten(m - 3, 320 * heads))


def grouped_operands(precision, rows, count, n, k):
    return (
        (fp8(*rows, k), fp8(count, n, k, rows=128)) if precision == "fp8" else (normal(*rows, k), normal(count, n, k))
    )


@pytest.mark.parametrize("psum", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_contiguous(real, chance, precision, layout, psum):
    (_, n, k), count, labels, ends = sides(chance, 64), 5, [], []
    for group in range(count) if psum else chance.choices(range(-1, count), k=7):
        labels += [-1] * (-len(labels) % 128) + [group] * chance.choice([0, 5, 100, 128, 300])
        ends.append(len(labels))
    labels += [-1] * (-len(labels) % 128 + 128 * psum)
    a, b = grouped_operands(precision, [len(labels)], count, n, k)
    padding = ints(labels) < 0
    bits(a[0] if precision == "fp8" else a)[padding] = 0
    b = b if layout == "nt" else transposed(b) if precision == "fp8" else b.mT.contiguous()
    compare(
        real,
        f"m_grouped_{precision}_gemm_{layout}_contiguous",
        lambda gemm, d: gemm(a, b, d, ints(ends if psum else labels), use_psum_layout=psum),
        unwritten(len(labels), n),
    )


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_masked(real, chance, precision):
    (_, n, k), counts = sides(chance, 64), ints([0, 384, *(chance.randint(1, 384) for _ in range(3))])
    (a, b), rows = grouped_operands(precision, [5, 384], 5, n, k), torch.arange(384, device=GPU)[:, None]
    defined = (rows < counts[:, None, None]) | (rows >= (counts[:, None, None] + 127) // 128 * 128)
    name = f"{precision}_m_grouped_gemm_nt_masked"
    compare(real, name, lambda gemm, d: gemm(a, b, d, counts, 100), unwritten(5, 384, n), defined=defined)


@pytest.mark.parametrize("name", ["k_grouped_fp8_gemm_nt_contiguous", "k_grouped_bf16_gemm_tn_contiguous"])
def test_k_grouped(real, chance, name):
    (m, n, _), sizes = sides(chance, 64), [256, *(128 * chance.randint(0, 4) for _ in range(4))]
    a, b = normal(sum(sizes), m), normal(sum(sizes), n)
    if "fp8" in name:
        a, b = ((data.flatten(), scales) for data, scales in (fp8(m, sum(sizes)), fp8(n, sum(sizes))))
    compare(real, name, lambda gemm, d: gemm(a, b, d, sizes, ints(sizes), d), normal(5, m, n, dtype=FP32))


@pytest.mark.parametrize("expression", ["bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn", "bmk,bnk->mn added"])
def test_einsum(real, chance, expression):
    sizes = {"b": chance.randint(1, 200), "h": 4} | {axis: 64 * chance.randint(1, 4) for axis in "rdmnk"}
    expression, *adds = expression.split()
    a, b, old = (normal(*map(sizes.get, axes)) for axes in expression.replace("->", ",").split(","))
    compare(real, "einsum", lambda f, d: f(expression, a, b, d, d if adds else None), old.float() if adds else old)


def test_fp8_einsum(real, chance):
    tokens, (_, n, k) = chance.randint(1, 200), sides(chance, 128)
    a, b = fp8(tokens, 4, k), fp8(4, n, k, rows=128)
    compare(real, "fp8_einsum", lambda f, d: f("bhr,hdr->bhd", a, b, d), unwritten(tokens, 4, n))


@pytest.mark.parametrize("splits", [None, 4])
def test_hyper_connection(real, chance, splits):
    m, n, k = chance.randint(1, 300), chance.choice([8, 24, 32]), 64 * chance.randint(8, 60)
    a, b, leading, results = normal(m, k), normal(n, k, dtype=FP32), [splits] * bool(splits), []
    for module in ours, real:
        outputs = unwritten(*leading, m, n, dtype=FP32), unwritten(*leading, m, dtype=FP32)
        module.tf32_hc_prenorm_gemm(a, b, *outputs, splits)
        results.append([x.sum(0) if splits else x for x in outputs])
    for mine, theirs, share in zip(*results, (2**-7, 2**-16), strict=True):
        assert_agree(mine, theirs, share=share)


@pytest.mark.parametrize("form", ["clean", "unclean", "compressed"])
def test_logits(real, chance, form):
    rows, count = 4 * chance.randint(1, 50), chance.randint(100, 2000)
    heads, size = chance.choice([32, 64]), chance.choice([32, 64, 128])
    q, weights = normal(rows, heads, size, dtype=FP8), normal(rows, heads, dtype=FP32)
    kv = normal(count, size, dtype=FP8), 0.5 + torch.rand(count, device=GPU)
    starts = ints([chance.randrange(count) for _ in range(rows)])
    ends = (starts + ints([chance.randint(0, 500) for _ in range(rows)])).clamp(max=count)
    window = 500 * (form == "compressed")
    results = (x.fp8_mqa_logits(q, kv, weights, starts, ends, form == "clean", window) for x in (ours, real))
    key = torch.arange(window or count, device=GPU) + starts[:, None] * bool(window)
    assert_agree(*results, defined=form == "clean" or (key >= starts[:, None]) & (key < ends[:, None]), share=2**-14)


@pytest.mark.parametrize("tokens", [1, 2])
def test_paged_logits(real, chance, tokens):
    batch, heads, size = chance.randint(1, 20), chance.choice([32, 64]), chance.choice([32, 64, 128])
    parts = normal(300, 64 * size, dtype=FP8), 0.5 + torch.rand(300, 64, device=GPU)
    cache = torch.cat([x.view(torch.uint8) for x in parts], 1).view(300, 64, 1, size + 4)
    q, weights = normal(batch, tokens, heads, size, dtype=FP8), normal(batch * tokens, heads, dtype=FP32)
    lengths = ints([sorted(chance.randint(1, 1000) for _ in range(tokens)) for _ in range(batch)])
    table = torch.randint(300, (batch, 16), dtype=torch.int32, device=GPU)
    metadata = [x.get_paged_mqa_logits_metadata(lengths, 64, x.get_num_sms()) for x in (ours, real)]
    assert len({(x.shape, x.dtype, x.device) for x in metadata}) == 1
    mine, theirs = (
        module.fp8_paged_mqa_logits(q, cache, weights, lengths, table, own, 1000, False)
        for module, own in zip((ours, real), metadata, strict=True)
    )
    assert mine.stride() == theirs.stride()
    assert_agree(mine, theirs, defined=torch.arange(1000, device=GPU) < lengths.view(-1, 1), share=2**-14)


def assert_same(mine, theirs):
    for left, right in zip(*(x if isinstance(x, tuple) else (x,) for x in (mine, theirs)), strict=True):
        assert same_bits(left, right) if isinstance(left, torch.Tensor) else left == right


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_casts(real, chance, use_ue8m0):
    x = normal(256, chance.randint(1, 700)) * torch.logspace(-7, 3, 256, device=GPU)[:, None].to(BF16)
    for name, arguments in (
        ("per_token_cast_to_fp8", (x, use_ue8m0)),
        ("per_token_cast_to_fp8", (x, use_ue8m0, 32)),
        ("per_token_cast_to_fp8", (normal(9, 1024), True, 128, True)),
        ("per_block_cast_to_fp8", (x[:200], use_ue8m0)),
        ("per_channel_cast_to_fp8", (x, use_ue8m0)),
        ("per_custom_dims_cast_to_fp8", (x.view(4, 64, -1), (0, 2), use_ue8m0)),
        ("ceil_to_ue8m0", (x.float(),)),
        ("pack_ue8m0_to_int", (ours.ceil_to_ue8m0(normal(5, 8)),)),
        ("unpack_ue8m0_from_int", (ours.pack_ue8m0_to_int(ours.ceil_to_ue8m0(normal(5, 8))),)),
    ):
        assert_same(*(getattr(module.utils, name)(*arguments) for module in (ours, real)))


def test_layouts(real, chance):
    rows, k = chance.randint(2, 300), chance.randint(129, 1000)
    sf = torch.rand(3, rows, ours.ceil_div(k, 128), device=GPU)
    blocks = sf[:, : ours.ceil_div(rows, 128)].contiguous()
    for name, arguments in (
        ("get_mn_major_tma_aligned_tensor", (sf,)),
        ("get_mn_major_tma_aligned_tensor", (sf[0],)),
        ("get_mn_major_tma_aligned_packed_ue8m0_tensor", (ours.ceil_to_ue8m0(sf),)),
        ("transform_sf_into_required_layout", (sf, rows, k, (1, 128, 128), 3, True)),
        ("transform_sf_into_required_layout", (blocks, rows, k, (1, 128, 128), 3, False)),
    ):
        mine, theirs = (getattr(module, name)(*arguments) for module in (ours, real))
        assert_same((mine, mine.stride()), (theirs, theirs.stride()))


@pytest.mark.parametrize("gran_k", [32, 128])
def test_packing_the_scales_of_k_groups(real, chance, gran_k):
    ks = [128 * chance.randint(0, 9) for _ in range(6)]
    sf = ours.ceil_to_ue8m0(normal(sum(ks) // gran_k, 4 * chance.randint(1, 90)))
    mine, theirs = (
        module.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(sf, ints(ks), ks, gran_k, 128)
        for module in (ours, real)
    )
    assert_same((mine, mine.stride()), (theirs, theirs.stride()))


def test_small_helpers(real):
    x, y = normal(5, 7), normal(5, 7)
    for call in (
        lambda m: (m.utils.get_tma_aligned_size(13, 4), m.utils.ceil_div(13, 4), m.utils.align(13, 4)),
        lambda m: (m.get_mk_alignment_for_contiguous_layout(), m.utils.get_k_alignment_for_contiguous_layout()),
        lambda m: m.utils.get_theoretical_mk_alignment_for_contiguous_layout(20),
        lambda m: (m.get_num_sms(), m.get_tc_util(), m.get_pdl(), m.testing.get_arch_major()),
        lambda m: (m.testing.count_bytes(x, (y, None)), round(float(m.testing.calc_diff(x, y)), 12)),
    ):
        assert_same(call(ours), call(real))
