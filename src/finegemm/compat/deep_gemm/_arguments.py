"""From DeepGEMM's arguments to ours, and from our errors to those that its callers catch."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from finegemm.base.formats import SCALE_TYPES, fp8
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.operand import Described, Operand
from finegemm.base.quantized import check_parts
from finegemm.base.tracing import check_memory
from finegemm.ops.checks import check_tensor

Pair = Sequence[Tensor]  # FP8 data and its scales
Rows = tuple[int | None, int | None]  # that one scale of a and of b covers; None if no recipe says
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WrongTypeError(TypeError, RuntimeError):
    """DeepGEMM raises TypeError for a wrong Python type, but RuntimeError for a wrong dtype."""


def entry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A public function: it raises as DeepGEMM does."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except ValueError as error:
            raise RuntimeError(f"{function.__name__}: {error}") from error
        except TypeError as error:
            raise WrongTypeError(f"{function.__name__}: {error}") from error

    return call


def named(name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The entry for one member of a family of functions."""
    function.__name__ = function.__qualname__ = name
    return entry(function)


def refuse(**values: Any) -> None:
    """For arguments that would change the result, and that we do not serve. Hot calls look first, which is quicker."""
    for name, value in values.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is given, but finegemm does not support it; leave it out")


def either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    """An argument that an earlier version called by another name."""
    if (value is None) == (old_value is None):
        raise TypeError(f"expected exactly one of {name} and {old_name}")
    return old_value if value is None else value


_RECIPES: dict[tuple[int, ...], Rows] = {
    (a_rows, b_rows, 128): (a_rows, b_rows) for a_rows in (1, 128) for b_rows in (1, 128)
}


def integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} is {values!r}; expected a tuple or a list of ints") from None


def group_sizes(ks_cpu: Any, multiple: int) -> tuple[int, ...]:
    sizes = integers("ks_cpu", ks_cpu)
    if math.gcd(*sizes) % multiple or (sizes and min(sizes) < 0):
        raise ValueError(f"ks_cpu is {list(sizes)}; expected multiples of {multiple}, and none negative")
    return sizes


def rows_per_scale(recipe: Any, recipe_a: Any = None, recipe_b: Any = None) -> Rows:
    if isinstance(recipe_a, str):  # version 2.1 has compiled_dims and disable_ue8m0_cast in these places
        recipe_a = recipe_b = None
    if recipe_a is None and recipe_b is None:
        rows = (None, None) if recipe is None else _RECIPES.get(integers("recipe", recipe))
    elif recipe is None and recipe_a is not None and recipe_b is not None:
        left, right = integers("recipe_a", recipe_a), integers("recipe_b", recipe_b)
        rows = _RECIPES.get((left[0], *right)) if left[1:] == (128,) else None
    else:
        raise ValueError("recipe, recipe_a and recipe_b are mixed; pass recipe, or both of the others")
    if rows is None:
        raise ValueError(
            f"the recipe is {recipe or (recipe_a, recipe_b)}; expected 1 or 128 rows by 128 of K in each operand"
        )
    return rows


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    exponents = packed_sf[..., None] >> torch.arange(0, 32, 8, device=packed_sf.device, dtype=torch.int32) & 0xFF
    return (exponents.flatten(-2) << 23).view(torch.float32)


def parts(name: str, pair: Pair, k_axis: int = -1) -> Pair:
    """The data, and its scales in FP32."""
    if type(pair) is tuple and len(pair) == 2 and getattr(pair[1], "dtype", None) is torch.float32:
        return pair  # the usual case, which the operation goes on to check
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and all(isinstance(x, Tensor) for x in pair)):
        raise TypeError(f"{name} is a {type(pair).__name__}; expected a pair of tensors (data, scales)")
    data, scales = pair
    check_memory(**{f"{name}'s scales": scales})
    if scales.dtype == torch.int32 and min(data.ndim, scales.ndim) >= 2:  # packed powers of two
        unpacked = unpack_ue8m0_from_int(scales.movedim(k_axis, -1))[..., : ceil_div(data.shape[k_axis], 128)]
        return data, unpacked.movedim(-1, k_axis)
    if scales.dtype not in SCALE_TYPES:
        raise TypeError(f"{name}'s scales are {scales.dtype}; expected float32, or packed powers of two in int32")
    return data, scales.float()


def operand(
    name: str, data: Layout, scales: Layout | None, rows: int | None, axes: int, transposed: bool = False
) -> Described:
    """As [..., rows, K]. If `transposed`, the last two axes are the other way round."""
    check_axes(axes, name, data)
    if scales is None:
        return data.mT if transposed else data
    if data.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
        raise NotImplementedError(f"{name} is {data.dtype}, so FP4, for which finegemm has no kernels; use FP8")
    check_axes(axes, f"{name}'s scales", scales)
    if transposed:
        data, scales = data.mT, scales.mT
    if rows is None:  # packed scales come with one for each row of b too
        rows = 1 if name == "a" or scales.shape[-2] == data.shape[-2] > 1 else 128
    try:
        check_parts(data, scales, format := fp8((rows, 128)))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}'s {error}") from None
    return Operand(data, scales, format)


def check_axes(axes: int, name: str, value: Any) -> None:
    """Our operations would broadcast, or take another form, where DeepGEMM refuses."""
    check_tensor(name, value)
    if value.ndim != axes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {axes} axes")
