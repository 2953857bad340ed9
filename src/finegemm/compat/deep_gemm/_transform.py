"""The scales' layout for a product."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import ROW_BLOCK, SQUARE_BLOCK, fp8
from finegemm.base.torch_private import assert_on_device
from finegemm.base.tracing import check_memory
from finegemm.compat.deep_gemm._arguments import blocks_of, entry, integers
from finegemm.compat.deep_gemm._operands import MXFP4, stored_shape
from finegemm.compat.deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from finegemm.compat.deep_gemm.utils.math import is_ue8m0, pack_ue8m0_to_int
from finegemm.ops.checks import check_tensor


@entry
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Any,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """With a recipe of three, `is_sfa` says whose scales these are. As in version 2.1, b's unless told.

    Scales for groups of 32 come back contiguous, as our kernels read them, and packed if the weights may be MXFP4.
    """
    check_tensor("sf", sf, (torch.float32, torch.int32))
    recipe = integers("recipe", recipe)
    a_block, b_block = blocks_of(recipe) if len(recipe) == 3 else blocks_of(None, recipe, recipe)
    block, is_float = a_block if is_sfa else b_block, sf.dtype == torch.float32
    shape = stored_shape((mn, k) if num_groups is None else (num_groups, mn, k), fp8(block), sf.dtype)
    if sf.shape != shape:
        raise ValueError(f"sf has shape {tuple(sf.shape)}; expected {shape} for this recipe")
    if block in (ROW_BLOCK, SQUARE_BLOCK):
        return get_mn_major_tma_aligned_tensor(sf) if block == ROW_BLOCK and is_float else sf
    check_memory(sf=sf)
    may_have_padding = is_sfa or psum_layout is not None  # whose scales are uninitialised
    if block != MXFP4.block or not is_float or disable_ue8m0_cast or may_have_padding:
        return sf.contiguous()
    assert_on_device(  # the host must not wait for the values
        is_ue8m0(sf).all(),
        "sf holds a scale that is no power of two, so it cannot be packed; pass disable_ue8m0_cast=True",
    )
    return pack_ue8m0_to_int(sf)
