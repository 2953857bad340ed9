"""The scales' layout for a product."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.integers import ceil_div
from finegemm.compat.deep_gemm._arguments import entry, integers, rows_per_scale
from finegemm.compat.deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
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
    """With a recipe of three, `is_sfa` says whose scales these are. As in version 2.1, b's unless told."""
    check_tensor("sf", sf, (torch.float32, torch.int32))
    recipe = integers("recipe", recipe)
    a_rows, b_rows = rows_per_scale(recipe) if len(recipe) == 3 else rows_per_scale(None, recipe, recipe)
    rows = (a_rows if is_sfa else b_rows) or 1
    shape = (*([] if num_groups is None else [num_groups]), ceil_div(mn, rows), ceil_div(k, 128))
    if sf.dtype == torch.int32:
        shape = (*shape[:-1], ceil_div(shape[-1], 4))
    if sf.shape != shape:
        raise ValueError(f"sf has shape {tuple(sf.shape)}; expected {shape} for this recipe")
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 and sf.dtype == torch.float32 else sf
