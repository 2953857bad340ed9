"""The indexer's logits, in the call forms of DeepGEMM's versions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, FP32, same_bits

from finegemm import reference
from finegemm.compat import deep_gemm as dg
from finegemm.ops import indexer


def fp8(*shape, device):
    return torch.randn(shape, device=device).to(FP8)


def assert_row_right(row, q, keys, scales, weights):
    """The row starts with the logits of these keys, and has -inf after them."""
    assert reference.logits(q[None], keys, scales, weights[None]).worst_error(row[None, : len(keys)]) <= 1
    assert (row[len(keys) :] == -torch.inf).all()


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
    rows=st.integers(0, 9),
    keys=st.integers(0, 300),
    heads=st.sampled_from([16, 32, 64]),
    size=st.sampled_from([32, 64, 128]),
    window=st.sampled_from([0, 7, 400]),
    dtype=st.sampled_from([FP32, BF16]),
)
def test_unpaged(device, monkeypatch, rows, keys, heads, size, window, dtype):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 20000)
    q, kv, weights, starts, ends = case = unpaged_case(rows, keys, heads, size, device)
    out = dg.fp8_mqa_logits(*case, clean_logits=not window, max_seqlen_k=window, logits_dtype=dtype)
    assert (out.shape, out.dtype, out.stride(0) * out.itemsize % 1024) == ((rows, window or keys), dtype, 0)
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        seen = slice(start, min(end, start + window) if window else end)
        assert window or (out[i, :start] == -torch.inf).all()
        assert_row_right(out[i, 0 if window else start :], q[i], kv[0][seen], kv[1][seen], weights[i])


def test_unpaged_call_forms(device):
    q, *rest = unpaged_case(5, 100, 32, 64, device)
    expected = dg.fp8_mqa_logits(q, *rest, False, 40).to(BF16)
    assert same_bits(dg.fp8_fp4_mqa_logits((q, None), *rest, False, 40, BF16), expected)
    assert same_bits(dg.fp8_fp4_mqa_logits((q, None), *rest, 40, BF16, None), expected)
    assert same_bits(dg.fp8_fp4_mqa_logits((q, None), *rest, 40, logits_dtype=BF16), expected)


@pytest.mark.parametrize("page_keys", [32, 64])
@pytest.mark.parametrize("tokens", [1, 2, 4])
def test_paged(device, monkeypatch, tokens, page_keys):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 20000)
    case, keys, scales = paged_case(5, tokens, page_keys, device)
    (q, _, weights, lengths, *_), out = case, dg.fp8_paged_mqa_logits(*case)
    assert (out.shape, out.stride(0) % 256) == ((5 * tokens, 150), 0)
    for row, length in enumerate(lengths.flatten().tolist()):
        b = row // tokens
        assert_row_right(out[row], q[b, row % tokens], keys[b, :length], scales[b, :length], weights[row])


def test_paged_call_forms(device):
    (q, *rest), _, _ = paged_case(3, 2, 64, device)
    expected = dg.fp8_paged_mqa_logits(q, *rest, False, None)
    assert same_bits(dg.fp8_fp4_paged_mqa_logits((q, None), *rest, False, BF16, None), expected.to(BF16))
    assert same_bits(dg.fp8_fp4_paged_mqa_logits((q, None), *rest, BF16, None), expected.to(BF16))
    assert (rest[4].shape, rest[4].dtype) == ((dg.get_num_sms() + 1, 2), torch.int32)
    rest[2] = rest[2][:, -1]  # version 2.1 has one length for each sequence
    assert same_bits(dg.fp8_paged_mqa_logits(q, *rest, clean_logits=True), expected)


def test_refusals(device):
    (q, *rest), (paged, _, _) = unpaged_case(5, 100, 32, 64, device), paged_case(3, 2, 64, device)
    for call, error, message in (
        (lambda: dg.fp8_mqa_logits(q[:4], *rest), RuntimeError, r"weights has shape \(5, 32\)"),
        (lambda: dg.fp8_mqa_logits(q.float(), *rest), RuntimeError, "q is torch.float32"),
        (lambda: dg.fp8_mqa_logits(q, *rest, cleaned=True), TypeError, "'cleaned'"),
        (lambda: dg.fp8_mqa_logits(q, *rest, 5, max_seqlen_k=5), TypeError, "repeated"),
        (lambda: dg.fp8_fp4_mqa_logits((q, q), *rest), NotImplementedError, "FP4"),
        (lambda: dg.fp8_paged_mqa_logits(*paged, False, paged[3]), NotImplementedError, "indices"),
        (lambda: dg.fp8_paged_mqa_logits(paged[0], paged[1][..., :64], *paged[2:]), RuntimeError, "kv_cache has shape"),
    ):
        with pytest.raises(error, match=message):
            call()
