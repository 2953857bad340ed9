"""From DeepGEMM's arguments to ours, and from our errors to those that its callers catch."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from finegemm.base.formats import Block
from finegemm.ops.checks import check_tensor

Pair = Sequence[Tensor]  # FP8 or FP4 data and its scales
Blocks = tuple[Block | None, Block | None]  # the rows and K under one scale of a and of b; None if no recipe says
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


_BLOCKS = (1, 128), (128, 128), (1, 32), (32, 32)
_RECIPE_PAIRS: dict[Any, Blocks] = {(a, b): (a, b) for a in _BLOCKS for b in _BLOCKS}
_RECIPES: dict[Any, Blocks] = {(a[0], *b): (a, b) for a, b in _RECIPE_PAIRS if a[1] == b[1]}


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


def blocks_of(recipe: Any, recipe_a: Any = None, recipe_b: Any = None) -> Blocks:
    if isinstance(recipe_a, str):  # version 2.1 has compiled_dims and disable_ue8m0_cast in these places
        recipe_a = recipe_b = None
    if recipe_a is None and recipe_b is None:
        blocks = (None, None) if recipe is None else _RECIPES.get(integers("recipe", recipe))
    elif recipe is None and recipe_a is not None and recipe_b is not None:
        blocks = _RECIPE_PAIRS.get((integers("recipe_a", recipe_a), integers("recipe_b", recipe_b)))
    else:
        raise ValueError("recipe, recipe_a and recipe_b are mixed; pass recipe, or both of the others")
    if blocks is None:
        raise ValueError(
            f"the recipe is {recipe or (recipe_a, recipe_b)}; "
            "expected 1 or 128 rows by 128 of K, or 1 or 32 rows by 32 of K, in each operand"
        )
    return blocks


def parts(name: str, pair: Pair) -> Pair:
    if type(pair) is tuple and len(pair) == 2 and type(pair[1]) is Tensor:
        return pair  # the usual case, which the operation goes on to check
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and all(isinstance(x, Tensor) for x in pair)):
        raise TypeError(f"{name} is a {type(pair).__name__}; expected a pair of tensors (data, scales)")
    return pair


def check_axes(axes: int, name: str, value: Any) -> None:
    """Our operations would broadcast, or take another form, where DeepGEMM refuses."""
    check_tensor(name, value)
    if value.ndim != axes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {axes} axes")
