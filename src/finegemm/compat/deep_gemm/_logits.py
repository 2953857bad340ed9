"""The indexer's logits, in the call forms of all versions.

Logits outside a row's range are always -inf, so `clean_logits` changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from finegemm.compat.deep_gemm._arguments import Pair, check_axes, entry, refuse
from finegemm.compat.deep_gemm._knobs import settings
from finegemm.ops import indexer


def _bound(names: tuple[str, ...], arguments: tuple[Any, ...], keywords: dict[str, Any], known: set[str]) -> Any:
    """The trailing arguments by name."""
    given = dict(zip(names, arguments, strict=False))
    if len(arguments) > len(names):
        raise TypeError(f"too many positional arguments; the last are {', '.join(names)}")
    for name in keywords:
        if name in given or name not in known:
            raise TypeError(f"unexpected or repeated keyword argument {name!r}")
    return given | keywords


def _queries(q: Tensor | Pair) -> Any:
    if not isinstance(q, tuple | list):
        return q
    if q[1] is not None:
        raise NotImplementedError("q has scales, so is FP4, for which finegemm has no kernels; use FP8")
    return q[0]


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
    """Then (clean_logits, max_seqlen_k, logits_dtype), or from 2.8 on (max_seqlen_k, logits_dtype, schedule_meta)."""
    old, new = ("clean_logits", "max_seqlen_k", "logits_dtype"), ("max_seqlen_k", "logits_dtype", "schedule_meta")
    given = _bound(old if arguments and isinstance(arguments[0], bool) else new, arguments, keywords, {*old, *new})
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv is a {type(kv).__name__}; expected a pair of tensors (keys, scales)")
    bounds, dtype = (cu_seq_len_k_start, cu_seq_len_k_end), given.get("logits_dtype", torch.float32)
    return indexer.logits(_queries(q), kv[0], kv[1], weights, *bounds, given.get("max_seqlen_k", 0), dtype, settings)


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
    kinds = {bool: "clean_logits", torch.dtype: "logits_dtype"}
    names = tuple(kinds.get(type(argument), "indices") for argument in arguments)
    given = _bound(tuple(dict.fromkeys(names)), arguments, keywords, {*kinds.values(), "indices"})
    refuse(indices=given.get("indices"))
    queries = _queries(q)
    check_axes(4, q=queries)
    if isinstance(context_lens, Tensor) and context_lens.ndim == 1:  # the last token sees them all
        context_lens = context_lens[:, None] + torch.arange(1 - queries.shape[1], 1, device=context_lens.device)
    dtype = given.get("logits_dtype", torch.float32)
    return indexer.paged_logits(queries, kv_cache, weights, context_lens, block_table, max_context_len, dtype, settings)


@entry
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Nothing reads it. Callers copy it into buffers of their own, so it has DeepGEMM's shape."""
    refuse(indices=indices)
    if not isinstance(context_lens, Tensor):
        raise TypeError(f"context_lens is a {type(context_lens).__name__}; expected a torch.Tensor")
    return torch.zeros(num_sms + 1, 2, dtype=torch.int32, device=context_lens.device)
