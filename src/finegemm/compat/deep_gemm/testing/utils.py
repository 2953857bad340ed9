"""Decorators for tests."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

Test = Callable[..., Any]


def get_arch_major() -> int:
    """0 without a GPU."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0


def test_filter(condition: Callable[[], bool]) -> Callable[[Test], Test]:
    """Runs a test only if the condition holds."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def filtered(*arguments: Any, **keywords: Any) -> Any:
            return test(*arguments, **keywords) if condition() else None

        return filtered

    return decorate


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[Test], Test]:
    """Hides an environment variable from a test, if the condition holds."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def without(*arguments: Any, **keywords: Any) -> Any:
            hidden = os.environ.pop(name, None) if condition() else None
            try:
                return test(*arguments, **keywords)
            finally:
                if hidden is not None:
                    os.environ[name] = hidden

        return without

    return decorate
