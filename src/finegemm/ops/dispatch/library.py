"""The operations as torch.compile, tracers and dispatch modes see them: opaque operators.

Eager calls go round these, since torch's dispatcher would cost as much as the launch. A call without `out` is an
operator that makes its own result, so that whoever records or saves it gets the values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm.base import options
from finegemm.base.formats import Format, from_text
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized, from_parts
from finegemm.ops.checks import Result

Function = Callable[..., Any]
_LIBRARY = torch.library.Library("finegemm", "DEF")
_NAMES = Settings._fields
_SCHEMA = ", ".join(f"{type(default).__name__}? {name}" for name, default in Settings._field_defaults.items())


def setting_arguments(settings: Mapping[str, Any]) -> list[Any]:
    """An operator's last arguments. None leaves a setting to the context in which the operator runs."""
    given = options.checked(settings)
    return [given.get(name) for name in _NAMES]


def operands(*names: str) -> str:
    """The schema of operands that may be Quantized. The third tensor is the zero points or the global scale."""
    return ", ".join(f"Tensor {x}, Tensor? {x}_scales, Tensor? {x}_third, str? {x}_format" for x in names)


def text_of(format: Format | None) -> str | None:
    return None if format is None else format.text


def format_in(text: str | None) -> Format | None:
    return None if text is None else from_text(text)


def flattened(x: Tensor | Quantized) -> tuple[Any, ...]:
    if isinstance(x, Tensor):
        return x, None, None, None
    parts = [x._part(i).detach() for i in range(len(x._parts))]
    return *(*parts, None)[:3], x._seen_format.text


def joined(data: Tensor, scales: Tensor | None, third: Tensor | None, text: str) -> Tensor | Quantized:
    if scales is None:
        return data
    return from_parts((data, scales) if third is None else (data, scales, third), from_text(text))


def unflattened(arguments: Sequence[Any], count: int) -> tuple[list[Any], Sequence[Any]]:
    """The `count` operands that the arguments start with, and the other arguments."""
    return [joined(*arguments[4 * i : 4 * i + 4]) for i in range(count)], arguments[4 * count :]


def define(opening: str, results: str = "()", blank: Function = lambda *_: None) -> Callable[[Function], Function]:
    """Registers a function whose schema starts with `opening`, and which takes the settings by keyword.

    `blank` takes the other arguments, and makes tensors that are laid out like the function's results.
    """
    name, count = opening.partition("(")[0], len(_NAMES)

    def register(function: Function) -> Function:
        def implementation(*arguments: Any) -> Any:
            with torch.no_grad():
                found = function(*arguments[:-count], **dict(zip(_NAMES, arguments[-count:], strict=True)))
            return None if results == "()" else found

        _LIBRARY.define(f"{opening}, {_SCHEMA}) -> {results}")
        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"finegemm::{name}", lambda *arguments: blank(*arguments[:-count]), lib=_LIBRARY)
        return function

    return register


def _blank(shape: list[int], dtype: torch.dtype, first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(shape, dtype=dtype)


def define_product(name: str, parameters: str) -> Callable[[Function], Function]:
    """Registers a function that fills and returns its first argument, as `<name>_into`; and `<name>` with a new one."""

    def register(fill: Function) -> Function:
        @define(f"{name}(SymInt[] shape, ScalarType dtype, {parameters}", "Tensor", _blank)
        def into_new(shape: list[int], dtype: torch.dtype, *arguments: Any, **settings: Any) -> Tensor:
            return fill(_blank(shape, dtype, *arguments), *arguments, **settings)

        return define(f"{name}_into(Tensor(a!) out, {parameters}")(fill)

    return register


def product(name: str, out: Tensor | None, result: Result, settings: Mapping[str, Any], *arguments: Any) -> Tensor:
    """Calls an operator of define_product."""
    if out is None:
        return getattr(torch.ops.finegemm, name)(result.shape, result.dtype, *arguments, *setting_arguments(settings))
    getattr(torch.ops.finegemm, f"{name}_into")(out, *arguments, *setting_arguments(settings))
    return out
