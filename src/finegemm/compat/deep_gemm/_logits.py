"""The indexer's logits, in the call forms of all versions."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm.compat.deep_gemm._arguments import Pair, check_axes, entry, parts, refuse
from finegemm.compat.deep_gemm._knobs import get_num_sms, knobs
from finegemm.compat.deep_gemm._operations import operation
from finegemm.ops import indexer

_UNPAGED = "clean_logits", "max_seqlen_k", "logits_dtype", "schedule_meta"
_PAGED = {bool: "clean_logits", torch.dtype: "logits_dtype", type(None): "indices"}
_logits, _paged_logits = operation(tensors=6)(indexer.logits), operation(tensors=5)(indexer.paged_logits)
_fp4_logits = operation(tensors=7)(indexer.fp4_logits)
_fp4_paged_logits = operation(tensors=6)(indexer.fp4_paged_logits)


def _bound(named: dict[str, Any], count: int, keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The trailing arguments by name. `named` has the `count` positional ones."""
    for name in keywords:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
        named[name] = keywords[name]
    if len(named) < count + len(keywords):
        raise TypeError(f"too many or repeated arguments; the last are {', '.join(known)}")
    return named


def _unpaged_names(arguments: tuple[Any, ...]) -> Sequence[str]:
    """Their types tell the version."""
    if isinstance(arguments[0], bool):
        return _UNPAGED[:3]
    if len(arguments) == 2 and (arguments[1] is None or isinstance(arguments[1], Tensor)):
        return "max_seqlen_k", "schedule_meta"
    return _UNPAGED[1:]


@entry
def fp8_mqa_logits(
    q: Tensor | Pair,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """Then clean_logits, max_seqlen_k, logits_dtype and schedule_meta, of which each version lacks some."""
    named = dict(zip(_unpaged_names(arguments), arguments, strict=False)) if arguments else {}
    given = _bound(named, len(arguments), keywords, _UNPAGED)
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"kv is a {type(kv).__name__}; expected a pair of tensors (keys, scales)")
    window = operator.index(given.get("max_seqlen_k", 0))
    output = window, given.get("logits_dtype", torch.float32), bool(given.get("clean_logits", not window))
    if type(q) is not Tensor and isinstance(q, (tuple, list)):
        if len(q) != 2 or q[1] is not None:
            return _fp4_logits((*parts("q", q), *kv, weights, cu_seq_len_k_start, cu_seq_len_k_end), output, knobs)
        q = q[0]
    return _logits((q, *kv, weights, cu_seq_len_k_start, cu_seq_len_k_end), output, knobs)


@entry
def fp8_paged_mqa_logits(
    q: Tensor | Pair,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """Then clean_logits, logits_dtype and indices. Each version lacks some of those, so their types tell."""
    named = {}
    for argument in arguments:
        named[_PAGED.get(type(argument), "indices")] = argument
    given = _bound(named, len(arguments), keywords, _PAGED.values())
    if "indices" in given:
        refuse(indices=given["indices"])
    dtype, cleans = given.get("logits_dtype", torch.float32), bool(given.get("clean_logits"))
    output = operator.index(max_context_len), dtype, cleans
    if type(q) is not Tensor and isinstance(q, (tuple, list)):
        if len(q) != 2 or q[1] is not None:
            return _fp4_paged_logits((*parts("q", q), kv_cache, weights, context_lens, block_table), output, knobs)
        q = q[0]
    return _paged_logits((q, kv_cache, weights, context_lens, block_table), output, knobs)


@entry
def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """Nothing reads it: the kernel shares out its work itself."""
    check_axes(1, "cu_seq_len_k_start", cu_seq_len_k_start)
    check_axes(1, "cu_seq_len_k_end", cu_seq_len_k_end)
    return torch.zeros(get_num_sms() + 1, 2, dtype=torch.int32, device=cu_seq_len_k_start.device)


@entry
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Nothing reads it. Callers copy it into buffers of their own, so it has DeepGEMM's shape."""
    refuse(indices=indices)
    if not isinstance(context_lens, Tensor):
        raise TypeError(f"context_lens is a {type(context_lens).__name__}; expected a torch.Tensor")
    return torch.zeros(num_sms + 1, 2, dtype=torch.int32, device=context_lens.device)
