"""Keeps a product's operands for its backward pass."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import Format, from_text
from finegemm.base.quantized import Quantized, from_parts
from finegemm.base.quantized_groups import QuantizedGroups, in_groups


def in_fp8(format: Format | None, *operands: Tensor | Quantized) -> bool:
    """Whether a product's gradients are FP8 products too. Those would round weights of any other format again."""
    return format is not None and all(x._format.is_block_fp8 for x in operands if isinstance(x, Quantized))


def save(ctx: Any, *values: Tensor | Quantized) -> None:
    """Through autograd, which then refuses a tensor that has changed. One that has no version is copied."""
    tensors = [tensor for x in values for tensor in (x._parts if isinstance(x, Quantized) else (x,))]
    if not torch.compiler.is_compiling():
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    ctx.save_for_backward(*tensors)
    ctx.forms = [(len(x._parts), x._format.text, x._transposed) if isinstance(x, Quantized) else None for x in values]
    ctx.offsets = [x._offsets if isinstance(x, QuantizedGroups) else None for x in values]


def floats(ctx: Any, dtype: torch.dtype) -> list[Tensor]:
    """The saved values, with the Quantized ones in `dtype`."""
    tensors, found = tuple(ctx.saved_tensors), []
    for form, offsets in zip(ctx.forms, ctx.offsets, strict=True):
        count = 1 if form is None else form[0]
        parts, tensors = tensors[:count], tensors[count:]
        if form is None:
            found.append(parts[0])
        elif offsets is None:
            found.append(from_parts(parts, from_text(form[1]), form[2]).dequantize(dtype))
        else:
            found.append(in_groups(parts, from_text(form[1]), offsets, form[2]).dequantize(dtype))
    return found
