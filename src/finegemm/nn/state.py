"""A matrix's entries in a state_dict: DeepSeek's for FP8 in blocks of 128, and else those of compressed-tensors."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.base.formats import E8M0, WHOLE, Format
from finegemm.base.integers import ceil_div
from finegemm.nn.weight import Weight, nibbles, paired, title
from finegemm.ops.checks import FLOATS

SCALE_SUFFIX = "_scale_inv"  # despite the name, it multiplies
# What may follow a matrix's key, in any format.
SUFFIXES = (
    *("", "_packed", "_scale", SCALE_SUFFIX, "_scale_2", "_global_scale"),
    *("_zero_point", "_g_idx", "_permutation", "_shape"),
)


def data_suffix(format: Format) -> str:
    return "_packed" if format.bits == 4 else ""


def scale_suffix(format: Format) -> str:
    return SCALE_SUFFIX if format.is_block_fp8 else "_scale"


def is_per_matrix(suffix: str, format: Format) -> bool:
    """Whether that entry has no axis for the rows."""
    return suffix in ("_global_scale", "_permutation", "_shape") or (suffix == "_scale" and format.block[0] == WHOLE)


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows as elements of another size. torch minds even the stride of an axis of one."""
    columns = x.shape[-1] * x.itemsize // dtype.itemsize
    return x.contiguous().as_strided((x.numel(),), (1,)).view(dtype).view(*x.shape[:-1], columns)


def _words(data: Tensor) -> Tensor:
    return _viewed(pad(data, (0, -data.shape[-1] % 4)) if data.shape[-1] % 4 else data, torch.int32)


def entries_of(weight: Weight) -> dict[str, Tensor]:
    """By what follows the matrix's key."""
    data, scales, zero_points, _, divisor, permutation, format = weight
    if scales is None:
        return {"": data}
    found = {data_suffix(format): data, scale_suffix(format): scales}
    if format.block == (WHOLE, WHOLE):
        found["_scale"] = scales[..., 0]
    if divisor is not None:
        found["_global_scale"] = divisor[..., 0]
    if format.name == "int4":
        found["_packed"] = _words(data)
        found["_shape"] = torch.tensor(weight.shape[-2:], device="cpu").repeat(*data.shape[:-2], 1)
    if zero_points is not None:  # eight rows in a word
        found["_zero_point"] = _words(paired(pad(zero_points.mT, (0, zero_points.shape[-2] % 2)))).mT.contiguous()
    if permutation is not None:
        found["_permutation"] = permutation
    return found


def _int32(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.dtype != torch.int32 or x.shape != shape:
        raise ValueError(f"{name} is {x.dtype} of shape {tuple(x.shape)}; expected int32 of shape {shape}")
    return x


def _in_order(weight: Weight, key: str, given: dict[str, Tensor]) -> Weight:
    *batch, _, columns = weight.shape
    if "_permutation" in given:
        order = _int32(f"{key}_permutation", given["_permutation"], (*batch, columns))
        if not order.is_meta and not (order.sort().values == torch.arange(columns, device=order.device)).all():
            raise ValueError(f"{key}_permutation does not name each of the {columns} columns once")
        return weight._replace(permutation=order)
    try:
        return weight.by_group(given["_g_idx"]) if "_g_idx" in given else weight
    except ValueError as error:
        raise ValueError(f"{key}_g_idx {error}") from None


def _with_int4_parts(weight: Weight, key: str, given: dict[str, Tensor], shape: tuple[int, ...]) -> Weight:
    (*batch, rows, columns), groups, stated = shape, weight.format.scales_shape(shape)[-1], given.get("_shape")
    if stated is not None and not stated.is_meta and stated.flatten().tolist() != [rows, columns] * prod(batch):
        raise ValueError(f"{key}_shape is {stated.tolist()}; expected {[rows, columns]}")
    words = _int32(f"{key}_packed", weight.data, (*batch, rows, ceil_div(columns, 8)))
    weight = weight._replace(data=_viewed(words, torch.uint8)[..., : columns // 2])
    if "_zero_point" in given:
        words = _int32(f"{key}_zero_point", given["_zero_point"], (*batch, ceil_div(rows, 8), groups))
        weight = weight._replace(zero_points=nibbles(_viewed(words.mT, torch.uint8))[..., :rows].mT.contiguous())
    return _in_order(weight, key, given)


def _quantized(key: str, given: dict[str, Tensor], shape: tuple[int, ...], format: Format) -> Weight:
    needed = [data_suffix(format), scale_suffix(format), *["_global_scale"] * format.global_scale]
    order = "_permutation" if "_permutation" in given else "_g_idx"
    optional = {"_shape", "_zero_point", order} if format.name == "int4" else set()
    if given.keys() - optional != set(needed):
        found, expected = (", ".join(key + suffix for suffix in suffixes) for suffixes in (given, needed))
        raise ValueError(f"the state has {found}; expected {expected} for {title(format)}, or float values")
    data, scales = given[needed[0]], given[needed[1]]
    ones = (*shape[:-2], 1, 1)
    if format.block == (WHOLE, WHOLE) and scales.numel() == prod(ones):
        scales = scales.reshape(ones)
    if scales.dtype == E8M0 and torch.uint8 in format.scale_types:
        scales = scales.view(torch.uint8)
    weight = Weight(data, scales, format=format)
    if format.name == "int4":
        return _with_int4_parts(weight, key, given, shape)
    if (divisor := given.get("_global_scale")) is None:
        return weight
    if divisor.dtype not in FLOATS or divisor.numel() != prod(ones):
        found = f"{divisor.dtype} of shape {tuple(divisor.shape)}"
        raise ValueError(f"{key}_global_scale is {found}; expected one float for each matrix")
    divisor = divisor.float().reshape(ones)
    return weight._replace(global_scale=divisor.reciprocal(), global_divisor=divisor)


def take(state: dict[str, Any], key: str, shape: tuple[int, ...], format: Format) -> Weight | None:
    """Takes a matrix out of the state, if it is there. All but float values and that format raises a ValueError."""
    if key not in state and key + "_packed" not in state:
        return None
    is_float = getattr(state.get(key), "dtype", None) in FLOATS
    suffixes = ("", "_packed", scale_suffix(format)) if is_float else SUFFIXES
    given = {suffix: state.pop(key + suffix) for suffix in suffixes if key + suffix in state}
    for suffix, value in given.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"{key}{suffix} is a {type(value).__name__}; expected a torch.Tensor")
    weight = Weight(given[""], format=format) if given.keys() == {""} else _quantized(key, given, shape, format)
    if fault := weight.misfit(shape):
        raise ValueError(f"{key} {fault}")
    return weight
