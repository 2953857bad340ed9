"""A dictionary of bounded size."""

from collections import OrderedDict
from collections.abc import Hashable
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
