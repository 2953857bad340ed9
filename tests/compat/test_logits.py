"""The indexer's logits, in the call forms of DeepGEMM's versions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, FP16, FP32, replayed, same_bits

import finegemm as fg
from finegemm import reference
from finegemm.compat import deep_gemm as dg
from finegemm.ops import indexer


def fp8(*shape, device):
    return torch.randn(shape, device=device).to(FP8)


def assert_right(out, q, keys, scales, weights, starts, ends, windowed=False, clean=True):
    """For rows that see the same keys."""
    key = torch.arange(out.shape[1], device=out.device) + starts[:, None] * windowed
    seen = (key >= starts[:, None].clamp(min=0)) & (key < ends[:, None].clamp(max=len(keys)))
    assert not clean or (out[~seen] == -torch.inf).all()
    if seen.any():
        expected = (x.gather(1, key.clamp(0, len(keys) - 1))[seen] for x in reference.logits(q, keys, scales, weights))
        assert reference.Expected(*expected).worst_error(out[seen]) <= 1


def assert_paged_right(out, case, keys, scales, clean=True):
    q, _, weights, lengths, *_ = case
    rows, weights = (x.unflatten(0, lengths.shape) for x in (out, weights))
    for each in zip(rows, q, keys, scales, weights, 0 * lengths, lengths, strict=True):
        assert_right(*each, clean=clean)


def unpaged_case(rows, keys, heads, size, device):
    starts = torch.randint(keys + 1, (rows,), device=device, dtype=torch.int32)
    kv, weights = (fp8(keys, size, device=device), torch.rand(keys, device=device)), torch.randn(rows, heads + 3)
    return fp8(rows, heads, size, device=device), kv, weights.to(device)[:, :heads], starts, starts + starts.flip(0)


def paged_case(batch, tokens, page_keys, device, longest=150, heads=32, size=64):
    """Also each sequence's keys and scales. The pages are shuffled and padded apart, and unused entries are wild."""
    pages = dg.ceil_div(longest, page_keys)
    keys, scales = fp8(batch, pages * page_keys, size, device=device), torch.rand(batch, pages * page_keys).to(device)
    lengths = torch.randint(tokens, longest + 1, (batch, 1), device=device) + torch.arange(1 - tokens, 1, device=device)
    scales[torch.arange(pages * page_keys, device=device) >= lengths[:, -1:]] = torch.nan
    table = torch.randperm(batch * pages, device=device)
    memory = torch.zeros(batch * pages, page_keys * (size + 4) + 64, dtype=torch.uint8, device=device)[:, :-64]
    memory[table] = torch.cat([x.view(torch.uint8).view(batch * pages, -1) for x in (keys, scales)], 1)
    table = torch.where(torch.arange(pages, device=device) * page_keys < lengths[:, -1:], table.view(batch, -1), 2**30)
    q, weights = fp8(batch, tokens, heads, size, device=device), torch.randn(batch * tokens, heads, device=device)
    meta = dg.get_paged_mqa_logits_metadata(lengths.int(), page_keys, dg.get_num_sms())
    cache = memory.unflatten(1, (page_keys, 1, size + 4))
    return [q, cache, weights, lengths.int(), table.int(), meta, longest], keys, scales


@given(
    rows=st.integers(0, 40),
    keys=st.integers(0, 300),
    heads=st.sampled_from([1, 16, 32, 48, 64, 80]),
    size=st.sampled_from([32, 40, 64, 128]),
    window=st.sampled_from([0, 7, 400]),
    dtype=st.sampled_from([FP32, BF16, FP16]),
    clean=st.booleans(),
    num_sms=st.sampled_from([0, 1, 5]),
)
def test_unpaged(device, monkeypatch, rows, keys, heads, size, window, dtype, clean, num_sms):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 20000)
    q, kv, *rest = case = unpaged_case(rows, keys, heads, size, device)
    with fg.settings(num_sms=num_sms):
        out = dg.fp8_mqa_logits(*case, clean_logits=clean, max_seqlen_k=window, logits_dtype=dtype)
    assert (out.shape, out.dtype, out.stride(0) * out.itemsize % 1024) == ((rows, window or keys), dtype, 0)
    assert_right(out, q, *kv, *rest, bool(window), clean)


@pytest.mark.memcheck
@pytest.mark.parametrize("window", [0, 90])
@pytest.mark.parametrize(("rows", "keys", "heads"), [(7000, 70, 32), (50, 2501, 64)])
def test_unpaged_with_wild_bounds(device, rows, keys, heads, window):
    q, kv, weights, starts, ends = unpaged_case(rows, keys, heads, 128, device)
    starts, ends = starts.long() - 20, ends.long()
    starts[::7], ends[::5], ends[1::9], starts[3::11], ends[20:45] = 2**40, 2**40, -(2**40), -(2**40), 0
    first, second = (dg.fp8_mqa_logits(q, kv, weights, starts, ends, True, window) for _ in range(2))
    assert_right(first, q, *kv, weights, starts, ends, bool(window))
    assert same_bits(first, second)


def test_a_nan_shows(device):
    q, kv, weights, starts, ends = unpaged_case(5, 100, 32, 64, device)
    q.view(torch.uint8)[2, 7, 3] = kv[0].view(torch.uint8)[50, 9] = 255
    broken = dg.fp8_mqa_logits(q, kv, weights, 0 * starts, 0 * ends + 100).isnan()
    assert broken[2].all() & broken[:, 50].all() & (broken.sum() == 104)


def assert_same_where_seen(out, cleaned):
    assert same_bits(out[cleaned.isfinite()], cleaned[cleaned.isfinite()])


def test_unpaged_call_forms(device):
    q, *rest = unpaged_case(5, 100, 32, 64, device)
    expected = dg.fp8_mqa_logits(q, *rest, True, 40).to(BF16)
    for arguments, keywords in ((False, 40, BF16), {}), ((40, BF16, None), {}), ((40,), {"logits_dtype": BF16}):
        assert_same_where_seen(dg.fp8_fp4_mqa_logits((q, None), *rest, *arguments, **keywords), expected)
    for meta in None, dg.get_mqa_logits_metadata(*rest[-2:], 100, 32):  # SGLang's, where logits_dtype was
        assert_same_where_seen(dg.fp8_fp4_mqa_logits((q, None), *rest, 40, meta).to(BF16), expected)
    (keys, scales), *others = rest  # a view of the scales' bytes has one more axis
    assert same_bits(dg.fp8_mqa_logits(q, (keys, scales[:, None]), *others), dg.fp8_mqa_logits(q, *rest, True))


def test_a_token_alone_or_among_others(device):
    dg.use_deterministic_algorithms(True)
    (q, cache, weights, lengths, table, *rest), _, _ = paged_case(3, 4, 64, device)
    alone = dg.fp8_paged_mqa_logits(q[:1, :1], cache, weights[:1], lengths[:1, :1], table[:1], *rest, True)
    assert same_bits(alone, dg.fp8_paged_mqa_logits(q, cache, weights, lengths, table, *rest, True)[:1])


def test_logits_break_a_compiled_graph_and_stay_right(device):
    case = unpaged_case(5, 100, 32, 64, device)
    doubled = torch.compile(lambda *case: 2 * dg.fp8_mqa_logits(*case), backend="aot_eager")
    assert same_bits(doubled(*case), 2 * dg.fp8_mqa_logits(*case))


@given(
    batch=st.integers(1, 7),
    tokens=st.integers(1, 6),
    page_keys=st.sampled_from([16, 32, 64, 96, 128]),
    longest=st.integers(6, 400),
    heads=st.sampled_from([16, 32, 64]),
    size=st.sampled_from([32, 64, 128]),
    clean=st.booleans(),
)
def test_paged(device, monkeypatch, batch, tokens, page_keys, longest, heads, size, clean):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 20000)
    case, keys, scales = paged_case(batch, tokens, page_keys, device, longest, heads, size)
    out = dg.fp8_paged_mqa_logits(*case, clean)
    assert (out.shape, out.stride(0) % 256) == ((batch * tokens, longest), 0)
    assert_paged_right(out, case, keys, scales, clean)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("tokens", [1, 2, 4])
@pytest.mark.parametrize(("batch", "longest", "num_sms"), [(3, 5000, 2), (250, 70, 0)])
def test_paged_lengths_change_under_a_graph(device, batch, longest, num_sms, tokens, heads):
    (case, keys, scales), results = paged_case(batch, tokens, 32, device, longest, heads, 128), []
    with fg.settings(num_sms=num_sms):
        run = replayed(lambda: results.append(dg.fp8_paged_mqa_logits(*case, True)), device)
        for _ in range(2):
            run()
            assert_paged_right(results[-1], case, keys, scales)
            case[3].floor_divide_(2)[::3] = 0


def test_paged_call_forms(device):
    (q, *rest), _, _ = paged_case(3, 2, 64, device)
    expected = dg.fp8_paged_mqa_logits(q, *rest, True, None)
    for arguments in (False, BF16, None), (BF16, None):
        assert_same_where_seen(dg.fp8_fp4_paged_mqa_logits((q, None), *rest, *arguments), expected.to(BF16))
    assert (rest[4].shape, rest[4].dtype) == ((dg.get_num_sms() + 1, 2), torch.int32)
    rest[2] = rest[2][:, -1]  # version 2.1 has one length for each sequence
    assert same_bits(dg.fp8_paged_mqa_logits(q, *rest, clean_logits=True), expected)


def fp4(*shape, device):
    """The data, with each vector's scales in an int32 whose spare bytes are NaN; and the values."""
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(120, 131, (*shape[:-1], 4), dtype=torch.uint8, device=device)
    scales[..., shape[-1] // 32 :] = 255
    values = fg.Quantized(data, scales[..., : shape[-1] // 32], format="mxfp4").dequantize()
    return (data.view(torch.int8), scales.view(torch.int32)[..., 0]), values


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "count", "size", "window"), [(9, 70, 64, 0), (9, 70, 128, 30), (0, 5, 32, 0), (3, 0, 96, 4)]
)
def test_unpaged_in_fp4(device, monkeypatch, rows, count, size, window):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 3000)
    (q, queries), (kv, keys) = fp4(rows, 8, size, device=device), fp4(count, size, device=device)
    rest = unpaged_case(rows, count, 8, size, device)[2:]
    out = dg.fp8_fp4_mqa_logits(q, kv, *rest, True, window)
    assert out.shape == (rows, window or count)
    assert_right(out, queries, keys, keys.new_ones(count), *rest, bool(window))


@pytest.mark.kernels
@pytest.mark.parametrize(("tokens", "page_keys", "size", "dtype"), [(1, 64, 128, FP32), (2, 32, 64, BF16)], ids=str)
def test_paged_in_fp4(device, monkeypatch, tokens, page_keys, size, dtype):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 10000)
    (q, queries), (kv, keys) = fp4(3, tokens, 8, size, device=device), fp4(6, page_keys, size, device=device)
    cache = torch.cat([x.view(torch.uint8).flatten(1) for x in kv], 1).view(6, page_keys, 1, size // 2 + 4)
    table, weights = torch.randperm(6, device=device).view(3, 2), torch.randn(3 * tokens, 8, device=device)
    lengths = torch.randint(1, 2 * page_keys, (3, tokens), device=device)
    out = dg.fp8_fp4_paged_mqa_logits(q, cache, weights, lengths, table, None, 2 * page_keys, True, dtype)
    keys = keys[table].flatten(1, 2)
    assert_paged_right(out, (queries, cache, weights, lengths), keys, keys.new_ones(keys.shape[:2]))


def test_refusals(device):
    (q, *rest), (paged, _, _) = unpaged_case(5, 100, 32, 64, device), paged_case(3, 2, 64, device)
    (codes, words), _ = fp4(5, 32, 64, device=device)
    for call, error, message in (
        (lambda: dg.fp8_mqa_logits(q[:4], *rest), RuntimeError, r"weights has shape \(5, 32\)"),
        (lambda: dg.fp8_mqa_logits(q.float(), *rest), RuntimeError, "q is torch.float32"),
        (lambda: dg.fp8_mqa_logits(q, *rest, cleaned=True), TypeError, "'cleaned'"),
        (lambda: dg.fp8_mqa_logits(q, *rest, 5, max_seqlen_k=5), TypeError, "repeated"),
        (lambda: dg.fp8_fp4_mqa_logits((q, q), *rest), RuntimeError, "q is torch.float8_e4m3fn; expected torch.int8"),
        (lambda: dg.fp8_fp4_mqa_logits((q,), *rest), TypeError, "q is a tuple; expected a pair"),
        (lambda: dg.fp8_fp4_mqa_logits((codes, words.float()), *rest), RuntimeError, "q_scales is torch.float32"),
        (lambda: dg.fp8_fp4_mqa_logits((codes, words[:1]), *rest), RuntimeError, "q_scales has shape"),
        (lambda: dg.fp8_fp4_mqa_logits((codes[..., :8], words), *rest), RuntimeError, "heads of 32, 64, 96 or 128"),
        (lambda: dg.fp8_fp4_mqa_logits((codes, words), *rest), RuntimeError, "keys is torch.float8_e4m3fn"),
        (lambda: dg.fp8_paged_mqa_logits(*paged, False, paged[3]), NotImplementedError, "indices"),
        (lambda: dg.fp8_paged_mqa_logits(paged[0], paged[1][..., :64], *paged[2:]), RuntimeError, "kv_cache has shape"),
    ):
        with pytest.raises(error, match=message):
            call()
