"""Refuses a result that shares memory with an input, or with itself."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from finegemm.base.layout import reach_of
from finegemm.base.quantized import Quantized
from finegemm.ops.calls import stored


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each axis longer than 1, innermost first."""
    return sorted(
        (stride * tensor.itemsize, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    )


def _span(axes: list[tuple[int, int]], itemsize: int) -> int:
    return itemsize + sum(stride * (size - 1) for stride, size in axes)


def _extent(tensor: Tensor | None) -> int:
    """The bytes from its first element to the end of its last."""
    return 0 if tensor is None else reach_of(tensor.shape, tensor.stride()) * tensor.itemsize


def check_distinct_elements(name: str, tensor: Tensor) -> None:
    axes = [] if tensor.is_contiguous() else _axes(tensor)
    if tensor.numel() and any(stride < _span(axes[:i], tensor.itemsize) for i, (stride, _) in enumerate(axes)):
        raise ValueError(
            f"{name} has strides {tensor.stride()} for shape {tuple(tensor.shape)}, so its elements may share memory; "
            "pass a tensor that is not expanded"
        )


def _interleaved(first: Tensor, second: Tensor) -> bool:
    """Whether the two take different parts of each row of one buffer, as column slices do."""
    for period, _ in _axes(first) + _axes(second):
        if period:
            widths = [_span([axis for axis in _axes(t) if axis[0] % period], t.itemsize) for t in (first, second)]
            if widths[0] <= (second.data_ptr() - first.data_ptr()) % period <= period - widths[1]:
                return True
    return False


def overlap_check(name: str, out: Tensor, others: Mapping[str, Tensor | None]) -> Callable[..., None]:
    """A check for any `out` and others, in that order, that are laid out like these."""

    out_span = _extent(out)
    spans = [
        (i, other, span) for i, (other, tensor) in enumerate(others.items()) if out_span and (span := _extent(tensor))
    ]

    def check(out: Tensor, *tensors: Tensor) -> None:
        start = out.data_ptr()
        for i, other, other_span in spans:
            if -other_span < tensors[i].data_ptr() - start < out_span and not _interleaved(out, tensors[i]):
                raise ValueError(f"{name} overlaps {other} in memory; pass an out with memory of its own")

    return check


def guarded(fill: Callable[..., object], out: Tensor, **inputs: Tensor | Quantized | None) -> Callable[..., Tensor]:
    """Makes fill(out, *inputs) safe for the user's own `out`, for any arguments that are laid out like these."""
    check_distinct_elements("out", out)
    others: dict[str, Tensor | None] = {}
    for name, value in inputs.items():
        others[name], others[f"{name}'s scales"] = stored(value)
    check_overlap = overlap_check("out", out, others)

    def into_out(out: Tensor, *values: Tensor | Quantized | None) -> Tensor:
        check_overlap(out, *[tensor for value in values for tensor in stored(value)])
        fill(out, *values)
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
        return out

    return into_out
