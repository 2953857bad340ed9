"""The logits of DeepSeek-V3.2's indexer: out[i, j] = scales[j] * sum over h of weights[i, h] * relu(q[i, h] . keys[j]).

They are composed of `matmul` and plain torch, a few queries at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finegemm.base.integers import round_up
from finegemm.base.notices import warn_once
from finegemm.base.quantized import FP8
from finegemm.ops.checks import INDEX_TYPES, RESULT_TYPES, check_device, check_tensor
from finegemm.ops.matmul import matmul

SCORES_AT_ONCE = 1 << 25
PITCH_BYTES = 1024  # of the result's rows; callers' top-k kernels rely on it

Shape = tuple[int | None, ...]  # None: any size


def _check(q: Tensor, **others: tuple[Tensor, tuple[torch.dtype, ...], Shape]) -> None:
    for name, (value, dtypes, shape) in others.items():
        check_tensor(name, value, dtypes)
        check_device(name, value, "q", q)
        if value.ndim != len(shape) or any(
            size not in (None, own) for size, own in zip(shape, value.shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {tuple(value.shape)} and q {tuple(q.shape)}; expected ({expected})")


def _check_queries(q: Tensor, axes: int, width: int, dtype: torch.dtype) -> None:
    check_tensor("q", q, (FP8,))
    if q.ndim != axes:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected {axes} axes")
    if width < 0:
        raise ValueError(f"the most keys for a query are given as {width}; expected at least 0")
    if dtype not in RESULT_TYPES:
        raise TypeError(f"logits_dtype is {dtype}; expected float32, bfloat16 or float16")


def _new_result(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        warn_once("the indexer's logits have no kernel of their own, and are slow")
    pitch = round_up(max(columns, 1), PITCH_BYTES // dtype.itemsize)
    return torch.full((rows, pitch), -torch.inf, dtype=dtype, device=device)[:, :columns]


def _runs(count: int, scores_each: int) -> Iterator[slice]:
    step = max(SCORES_AT_ONCE // max(scores_each, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _weighted(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, settings: dict[str, Any]) -> Tensor:
    """[..., S, H, D] by [..., T, D] gives [..., S, T]. BF16 holds FP8 values exactly."""
    scores = matmul(q.bfloat16().flatten(-3, -2), keys.bfloat16().mT, out_dtype=torch.float32, **settings)
    return scores.unflatten(-2, q.shape[-3:-1]).relu_().mul_(weights[..., None]).sum(-2).mul_(scales[..., None, :])


def logits(
    q: Tensor,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    window: int,
    dtype: torch.dtype,
    settings: dict[str, Any],
) -> Tensor:
    """[S, T], with -inf outside each row's keys starts[i]:ends[i].

    With a `window`, it is [S, window], and key j is in column j - starts[i].
    """
    _check_queries(q, 3, window, dtype)
    rows, heads, size = q.shape
    _check(q, keys=(keys, (FP8,), (None, size)), weights=(weights, RESULT_TYPES, (rows, heads)))
    _check(q, scales=(scales, (torch.float32,), (len(keys),)))
    _check(q, starts=(starts, INDEX_TYPES, (rows,)), ends=(ends, INDEX_TYPES, (rows,)))
    out, wide_keys = _new_result(rows, window or len(keys), dtype, q.device), keys.bfloat16()
    columns = torch.arange(out.shape[1], device=q.device)
    for run in _runs(rows if len(keys) else 0, heads * len(keys)):
        values = _weighted(q[run], wide_keys, scales, weights[run], settings)
        key = columns + starts[run, None] * bool(window)
        seen = (key >= starts[run, None].clamp(min=0)) & (key < ends[run, None].clamp(max=len(keys)))
        out[run] = torch.where(seen, values.gather(1, key.clamp(0, len(keys) - 1)), -torch.inf)
    return out


def paged_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    longest: int,
    dtype: torch.dtype,
    settings: dict[str, Any],
) -> Tensor:
    """[B * S, longest] for q [B, S, H, D], with -inf from each row's length on.

    `cache` is [pages, keys a page, 1, D + 4] bytes. Despite that, a page has all its keys first, then their scales.
    """
    _check_queries(q, 4, longest, dtype)
    batch, tokens, heads, size = q.shape
    _check(
        q,
        kv_cache=(cache, (torch.uint8,), (None, None, 1, size + 4)),
        weights=(weights, RESULT_TYPES, (batch * tokens, heads)),
        context_lens=(lengths, INDEX_TYPES, (batch, tokens)),
        block_table=(block_table, INDEX_TYPES, (batch, None)),
    )
    out, (pages, page_keys) = _new_result(batch * tokens, longest, dtype, q.device), cache.shape[:2]
    if cache.numel() == 0:
        return out
    block_table = block_table[:, : round_up(longest, page_keys) // page_keys].clamp(0, pages - 1)
    width = min(block_table.shape[1] * page_keys, longest)
    for run in _runs(batch if width else 0, max(tokens * heads, size) * width):
        key_bytes, scale_bytes = cache[block_table[run]].flatten(2).split((page_keys * size, page_keys * 4), 2)
        keys = key_bytes.view(FP8).unflatten(2, (page_keys, size)).flatten(1, 2)[:, :width]
        scales = scale_bytes.contiguous().view(torch.float32).flatten(1)[:, :width]
        values = _weighted(q[run], keys, scales, weights.unflatten(0, (batch, tokens))[run], settings)
        seen = torch.arange(width, device=q.device) < lengths[run, :, None]
        out.unflatten(0, (batch, tokens))[run, :, :width] = torch.where(seen, values, -torch.inf)
    return out
