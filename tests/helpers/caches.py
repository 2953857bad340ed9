"""Runs a call as if no other had come before it."""

import gc
from contextlib import contextmanager
from functools import cache

from finegemm.base.cache import Cache


@cache
def _all_caches():
    return [x for x in gc.get_objects() if type(x) is Cache]


@contextmanager
def cold_caches():
    """Inside, every call is the first of its kind. What it keeps is dropped afterwards."""
    kept = [(entries, dict(entries)) for entries in _all_caches()]
    for entries, _ in kept:
        entries.clear()
    try:
        yield
    finally:
        for entries, before in kept:
            entries.clear()
            entries.update(before)
