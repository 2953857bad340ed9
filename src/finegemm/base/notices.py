"""Warnings about slow paths."""

import warnings

_given: set[str] = set()


class SlowPathWarning(UserWarning):
    """The result is right, but it did not come from the device's tuned path."""


def warn_once(reason: str) -> None:
    if reason not in _given:
        _given.add(reason)
        warnings.warn(f"finegemm: {reason}", SlowPathWarning, stacklevel=2)
