"""What TMA cannot read or write as it is, and the ways round that."""

from collections.abc import Callable

import torch
from torch import Tensor

from finegemm.backends.hopper.common.tensor_maps import can_map
from finegemm.backends.interface import Operand, Prepared, Product
from finegemm.base.layout import ALIGNMENT, Layout, padded_strides
from finegemm.base.notices import warn_once
from finegemm.base.quantized import FP8

Repack = Callable[[Tensor], Tensor]


def is_noticeable(layout: Layout) -> bool:
    """A detour for a small tensor costs about a launch, which is not worth a warning."""
    return layout.bytes // layout.dtype.itemsize >= 1 << 18


def declined(job: str, needs: str) -> Prepared | None:
    """For a special job that its kernel cannot serve."""
    warn_once(f"{job} is composed of slower operations; its own kernel needs {needs}")
    return None


def readable(operation: str, name: str, operand: Operand, k_major: bool | None = None) -> tuple[Operand, Repack | None]:
    """The operand as the kernel can read it and, if that is a copy, the function that makes it.

    `k_major` says whether the kernel needs the summed axis to be contiguous or the other one; None for either.
    """
    if operand.data.dtype == FP8:
        k_major = True
    source = operand.data.mT if k_major is False else operand.data
    if can_map(source) or (k_major is None and can_map(source.mT)):
        return operand, None
    if is_noticeable(source):
        need = {True: "its summed axis", False: "the axis that is not summed", None: "one of its last two axes"}
        warn_once(
            f"{operation} copies {name} on every call; give {need[k_major]} stride 1, "
            "and align its other strides and its start to 16 bytes"
        )
    packed, repack = _packed(source)
    return operand._replace(data=packed.mT if k_major is False else packed), repack


def gatherable(name: str, operand: Operand) -> tuple[Operand, Repack | None]:
    """As `readable`, for `moe`'s gather. It reads whole vectors, which must not reach past the tensor's end."""
    if operand.data.shape[2] * operand.data.dtype.itemsize % ALIGNMENT == 0:
        return readable("moe", name, operand, k_major=True)
    if is_noticeable(operand.data):
        warn_once(f"moe copies {name} on every call, because its rows are no multiple of 16 bytes long")
    packed, repack = _packed(operand.data)
    return operand._replace(data=packed), repack


def _packed(source: Layout) -> tuple[Layout, Repack]:
    """Row-major, with every row padded to whole vectors."""
    distinct = source._replace(shape=(source.shape[0] if source.strides[0] else 1, *source.shape[1:]))
    strides = padded_strides(distinct.shape, source.dtype)

    def repack(tensor: Tensor) -> Tensor:
        padded = torch.empty((*distinct.shape[:2], strides[1]), dtype=source.dtype, device=tensor.device)
        return padded[..., : source.shape[2]].copy_(distinct.view(tensor))

    return Layout(source.shape, (strides[0] if source.strides[0] else 0, strides[1], 1), source.dtype), repack


def can_tma_store(operation: str, job: Product) -> bool:
    out = job.out
    if not can_map(out) or out.shape[2] * out.dtype.itemsize % ALIGNMENT:
        reason = "its rows are not contiguous runs of a multiple of 16 bytes that start at such a multiple"
    elif job.accumulate and out.dtype != torch.float32:
        reason = "it accumulates into 16 bits"  # TMA would round twice
    else:
        return True
    if out.shape[1] > 128 and is_noticeable(out):
        warn_once(f"{operation} stores a result by a slower path, because {reason}")
    return False
