"""A matrix's entries in a state_dict: DeepSeek's for FP8 in blocks of 128, and else those of compressed-tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.base.formats import E8M0, WHOLE, Format
from finegemm.base.integers import ceil_div
from finegemm.nn.weight import Weight, title
from finegemm.ops.checks import FLOATS

SCALE_SUFFIX = "_scale_inv"  # despite the name, it multiplies
# What follows a matrix's key, in any format, and bears on its values.
_KNOWN_SUFFIXES = "", "_packed", "_scale", SCALE_SUFFIX, "_scale_2", "_global_scale", "_zero_point", "_g_idx"


def scale_suffix(format: Format) -> str:
    return SCALE_SUFFIX if format.is_block_fp8 else "_scale"


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix's rows as elements of another size. torch minds even the stride of an axis of one."""
    columns = x.shape[1] * x.itemsize // dtype.itemsize
    return x.contiguous().as_strided((x.numel(),), (1,)).view(dtype).view(len(x), columns)


def _words(data: Tensor) -> Tensor:
    return _viewed(pad(data, (0, -data.shape[1] % 4)) if data.shape[1] % 4 else data, torch.int32)


def entries_of(weight: Weight) -> dict[str, Tensor]:
    """By what follows the matrix's key."""
    data, scales, zero_points, _, divisor, format = weight
    if scales is None:
        return {"": data}
    found = {"_packed" if format.bits == 4 else "": data, scale_suffix(format): scales}
    if format.block == (WHOLE, WHOLE):
        found["_scale"] = scales[0]
    if divisor is not None:
        found["_global_scale"] = divisor[0]
    if format.name == "int4":
        found["_packed"] = _words(data)
        found["_shape"] = torch.tensor(weight.shape, device="cpu")
    if zero_points is not None:  # eight rows in a word
        codes = pad(zero_points.mT, (0, len(zero_points) % 2))
        found["_zero_point"] = _words(codes[:, ::2] | codes[:, 1::2] << 4).mT.contiguous()
    return found


def _bytes(name: str, words: Tensor, shape: tuple[int, int]) -> Tensor:
    if words.dtype != torch.int32 or words.shape != shape:
        raise ValueError(f"{name} is {words.dtype} of shape {tuple(words.shape)}; expected int32 of shape {shape}")
    return _viewed(words, torch.uint8)


def _with_int4_parts(weight: Weight, key: str, given: dict[str, Tensor], shape: tuple[int, ...]) -> Weight:
    (rows, columns), groups, stated = shape, weight.format.scales_shape(shape)[1], given.get("_shape")
    if stated is not None and not stated.is_meta and stated.tolist() != [rows, columns]:
        raise ValueError(f"{key}_shape is {stated.tolist()}; expected {[rows, columns]}")
    weight = weight._replace(data=_bytes(f"{key}_packed", weight.data, (rows, ceil_div(columns, 8)))[:, : columns // 2])
    if "_zero_point" not in given:
        return weight
    pairs = _bytes(f"{key}_zero_point", given["_zero_point"], (ceil_div(rows, 8), groups)).unflatten(1, (groups, 4)).mT
    return weight._replace(zero_points=torch.stack((pairs & 15, pairs >> 4), 2).flatten(0, 2)[:rows])


def _quantized(key: str, given: dict[str, Tensor], shape: tuple[int, ...], format: Format) -> Weight:
    needed = ["_packed" if format.bits == 4 else "", scale_suffix(format), *["_global_scale"] * format.global_scale]
    optional = {"_shape", "_zero_point"} if format.name == "int4" else set()
    if given.keys() - optional != set(needed):
        found, expected = (", ".join(key + suffix for suffix in suffixes) for suffixes in (given, needed))
        raise ValueError(f"the state has {found}; expected {expected} for {title(format)}, or float values")
    data, scales = given[needed[0]], given[needed[1]]
    if format.block == (WHOLE, WHOLE) and scales.numel() == 1:
        scales = scales.reshape(1, 1)
    if scales.dtype == E8M0 and torch.uint8 in format.scale_types:
        scales = scales.view(torch.uint8)
    weight = Weight(data, scales, format=format)
    if format.name == "int4":
        return _with_int4_parts(weight, key, given, shape)
    if (divisor := given.get("_global_scale")) is None:
        return weight
    if divisor.dtype not in FLOATS or divisor.numel() != 1:
        raise ValueError(f"{key}_global_scale is {divisor.dtype} of shape {tuple(divisor.shape)}; expected one float")
    divisor = divisor.float().reshape(1, 1)
    return weight._replace(global_scale=divisor.reciprocal(), global_divisor=divisor)


def take(state: dict[str, Any], key: str, shape: tuple[int, ...], format: Format) -> Weight | None:
    """Takes a matrix out of the state, if it is there. All but float values and that format raises a ValueError."""
    if key not in state and key + "_packed" not in state:
        return None
    is_float = getattr(state.get(key), "dtype", None) in FLOATS
    suffixes = ("", "_packed", scale_suffix(format)) if is_float else (*_KNOWN_SUFFIXES, "_shape")
    given = {suffix: state.pop(key + suffix) for suffix in suffixes if key + suffix in state}
    for suffix, value in given.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"{key}{suffix} is a {type(value).__name__}; expected a torch.Tensor")
    weight = Weight(given[""], format=format) if given.keys() == {""} else _quantized(key, given, shape, format)
    if fault := weight.misfit(shape):
        raise ValueError(f"{key} {fault}")
    return weight
