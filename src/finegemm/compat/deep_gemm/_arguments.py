"""From DeepGEMM's arguments to ours, and from our errors to those that its callers catch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from finegemm.base.integers import ceil_div
from finegemm.base.quantized import Quantized
from finegemm.compat.deep_gemm.utils.math import unpack_ue8m0_from_int
from finegemm.ops.checks import check_tensor

Pair = Sequence[Tensor]  # FP8 data and its scales
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WrongTypeError(TypeError, RuntimeError):
    """DeepGEMM raises TypeError for a wrong Python type, but RuntimeError for a wrong dtype."""


def entry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A public function: it has no gradients, and raises as DeepGEMM does."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            if not torch.is_grad_enabled():
                return function(*arguments, **keywords)
            with torch.no_grad():
                return function(*arguments, **keywords)
        except ValueError as error:
            raise RuntimeError(f"{function.__name__}: {error}") from error
        except TypeError as error:
            raise WrongTypeError(f"{function.__name__}: {error}") from error

    return call


def refuse(**values: Any) -> None:
    """For arguments that would change the result, and that we do not serve."""
    for name, value in values.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is given, but finegemm does not support it; leave it out")


def either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    """An argument that an earlier version called by another name."""
    if (value is None) == (old_value is None):
        raise TypeError(f"expected exactly one of {name} and {old_name}")
    return old_value if value is None else value


def rows_per_scale(recipe: Any, recipe_a: Any, recipe_b: Any) -> tuple[int | None, int | None]:
    """Of a and of b; None if no recipe is given."""
    if isinstance(recipe_a, str):  # version 2.1 has compiled_dims and disable_ue8m0_cast in these places
        recipe_a = recipe_b = None
    if recipe is None and recipe_a is None and recipe_b is None:
        return None, None
    if (recipe_a is None) != (recipe_b is None) or (recipe is None) == (recipe_a is None):
        raise ValueError("recipe, recipe_a and recipe_b are mixed; pass recipe, or both of the others")
    pairs = [tuple(recipe_a), tuple(recipe_b)] if recipe is None else [(rows, *recipe[2:]) for rows in recipe[:2]]
    if len(pairs) != 2 or any(pair not in ((1, 128), (128, 128)) for pair in pairs):
        raise ValueError(f"the recipe is {recipe or tuple(pairs)}; expected 1 or 128 rows by 128 of K in each operand")
    return pairs[0][0], pairs[1][0]


def operand(name: str, pair: Pair, rows: int | None, default_rows: int, transposed: bool = False) -> Quantized:
    """As [..., rows, K]. If `transposed`, the pair's last two axes are the other way round."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(part, Tensor) for part in pair)):
        raise TypeError(f"{name} is a {type(pair).__name__}; expected a pair of tensors (data, scales)")
    data, scales = pair
    if data.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
        raise NotImplementedError(f"{name} is {data.dtype}, so FP4, for which finegemm has no kernels; use FP8")
    if min(data.ndim, scales.ndim) < 2:
        raise ValueError(f"{name} has shapes {tuple(data.shape)} and {tuple(scales.shape)}; expected matrices")
    if transposed:
        data, scales = data.mT, scales.mT
    if scales.dtype == torch.int32:  # packed powers of two, which usually come with one for each row
        scales = unpack_ue8m0_from_int(scales)[..., : ceil_div(data.shape[-1], 128)]
        default_rows = 1 if scales.shape[-2] == data.shape[-2] else default_rows
    try:
        return Quantized(data, scales, (rows or default_rows, 128))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}'s {error}") from None


def operands(a: Pair, b: Pair, *recipes: Any, layout: str = "nt") -> tuple[Quantized, Quantized]:
    """As [..., M, K] and [..., K, N]."""
    a_rows, b_rows = rows_per_scale(*recipes)
    return operand("a", a, a_rows, 1, layout[0] == "t"), operand("b", b, b_rows, 128, layout[1] == "n").mT


def check_axes(axes: int, **values: Any) -> None:
    """Our operations would broadcast, or take another form, where DeepGEMM refuses."""
    for name, value in values.items():
        if not isinstance(value, Tensor | Quantized):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
        if value.ndim != axes:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {axes} axes")


def start_from(c: Tensor | None, d: Tensor, check: Callable[[], object]) -> bool:
    """Puts `c` into `d`, once `check` has passed the product. Returns whether the product is to accumulate."""
    if c is None or c is d:
        return c is d
    check()
    check_tensor("c", c, (d.dtype,))
    if c.shape != d.shape or c.device != d.device:
        raise ValueError(f"c has shape {tuple(c.shape)} on {c.device}; expected d's, {tuple(d.shape)} on {d.device}")
    if (c.data_ptr(), c.stride()) != (d.data_ptr(), d.stride()):
        d.copy_(c)
    return True


def named(name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The entry for one member of a family of functions."""
    function.__name__ = function.__qualname__ = name
    return entry(function)
