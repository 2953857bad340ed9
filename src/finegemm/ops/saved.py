"""Keeps a product's operands for its backward pass."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import SCALED
from finegemm.base.quantized import Quantized, stored, unchecked
from finegemm.base.quantized_groups import QuantizedGroups, in_groups


def save(ctx: Any, *values: Tensor | Quantized) -> None:
    """Through autograd, which then refuses a tensor that has changed. One that has no version is copied."""
    tensors = [tensor for value in values for tensor in stored(value)]
    if not torch.compiler.is_compiling():
        tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
    ctx.save_for_backward(*tensors)
    ctx.forms = [(x._format.text, x._transposed) if isinstance(x, Quantized) else None for x in values]
    ctx.offsets = [x._offsets if isinstance(x, QuantizedGroups) else None for x in values]


def floats(ctx: Any) -> list[Tensor]:
    """The saved values, dequantised."""
    tensors, found = ctx.saved_tensors, []
    for data, scales, form, offsets in zip(tensors[::2], tensors[1::2], ctx.forms, ctx.offsets, strict=True):
        if offsets is not None:
            found.append(in_groups(data, scales, SCALED[form[0]], offsets, form[1]).dequantize())
        else:
            found.append(data if form is None else unchecked(data, scales, SCALED[form[0]], form[1]).dequantize())
    return found
