"""Keeps `accelerate` from rerouting the library's own calls of torch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from finegemm.base.torch_private import DisableTorchFunction, has_function_mode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def shielded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not has_function_mode():
            return function(*arguments, **keywords)
        with DisableTorchFunction():
            return function(*arguments, **keywords)

    return call
