"""Keeps `accelerate` from rerouting the library's own calls of torch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def shielded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not torch._C._is_torch_function_mode_enabled():
            return function(*arguments, **keywords)
        with torch._C.DisableTorchFunction():
            return function(*arguments, **keywords)

    return call
