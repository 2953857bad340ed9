"""Caches that functools lacks."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Cache(OrderedDict[Hashable, Value]):
    """The newest entries. Dropping one for each that comes spares a sweep over many shapes the garbage collector."""

    MOST = 8192

    def keep(self, key: Hashable, value: Value) -> Value:
        self[key] = value
        if len(self) > self.MOST:
            self.popitem(last=False)
        return value


def once(function: Callable[[], Value]) -> Callable[[], Value]:
    """As functools.cache, but threads that come at the same time all get one result. It has no lock to fork."""
    results: dict[None, Value] = {}
    return functools.cache(functools.wraps(function)(lambda: results.setdefault(None, function())))
