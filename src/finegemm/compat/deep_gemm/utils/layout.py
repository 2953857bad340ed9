"""DeepGEMM's layouts. Our products take scales in any strides, but callers rely on what these return."""

from collections.abc import Sequence

import torch
from torch import Tensor

from finegemm.compat.deep_gemm._arguments import check_axes, either, entry, group_sizes, refuse
from finegemm.compat.deep_gemm.utils.math import align, ceil_div, pack_ue8m0_to_int
from finegemm.ops.checks import check_tensor

__all__ = [
    "align",
    "ceil_div",
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

_alignment = 128


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    global _alignment
    if not isinstance(new_value, int):
        raise TypeError(f"the alignment is a {type(new_value).__name__}; expected an int")
    if new_value < 1:
        raise RuntimeError(f"the alignment is {new_value}; expected at least 1")
    _alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return 128


def get_tma_aligned_size(x: int | None = None, element_size: int | None = None, *, mn: int | None = None) -> int:
    if element_size is None:
        raise TypeError("element_size is missing")
    return align(either("x", x, "mn", mn), 16 // element_size)


def _column_major(sf: Tensor) -> Tensor:
    """With aligned columns. `sf` itself if it is so already."""
    if sf.ndim not in (2, 3):
        raise RuntimeError(f"sf has shape {tuple(sf.shape)}; expected two or three axes")
    pitch = get_tma_aligned_size(sf.shape[-2], sf.itemsize)
    strides = (pitch * sf.shape[-1], 1, pitch)[-sf.ndim :]
    if sf.stride() == strides:
        return sf
    return torch.empty_strided(sf.shape, strides, dtype=sf.dtype, device=sf.device).copy_(sf)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    if sf.dtype != torch.float32:
        raise RuntimeError(f"sf is {sf.dtype}; expected torch.float32")
    return _column_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """A scale that is no power of two becomes NaN."""
    return _column_major(pack_ue8m0_to_int(sf))


@entry
def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor | None = None,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> Tensor:
    """From powers of two [sum of ks_cpu / gran_k, mn]. Each group's rows are packed in fours, on their own."""
    refuse(use_psum_layout=use_psum_layout, use_padded_sf_layout=use_padded_sf_layout)
    check_axes(2, "sf", sf)
    check_tensor("sf", sf, (torch.float32,))
    if not isinstance(gran_k, int) or gran_k < 1:
        raise ValueError(f"gran_k is {gran_k!r}; expected a positive int")
    rows = [ceil_div(size, gran_k) for size in group_sizes(either("ks_cpu", ks_cpu, "ks", ks), 1)]
    if sum(rows) != len(sf):
        raise ValueError(f"sf has {len(sf)} rows; expected {sum(rows)} for these ks_cpu and gran_k")
    groups = [pack_ue8m0_to_int(group.mT).mT for group in sf.split(rows)] if rows else [sf.int()]
    return torch.cat(groups).contiguous()
