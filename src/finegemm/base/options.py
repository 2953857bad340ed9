"""Settings. An argument beats a context, which beats FINEGEMM_<NAME>."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

BACKENDS = ("hopper", "triton", "triton-decoding", "opencl", "cpu", "torch")


class Settings(NamedTuple):
    backend: str = "auto"
    batch_invariant: bool = False
    num_sms: int = 0  # 0: all of them
    overlap: bool = True
    emulate: str = "auto"
    workspace_bytes: int = -1  # -1: a fifth of the device's memory
    num_gpus: int = 1
    opencl_device: str = "auto"

    @property
    def pdl_trigger(self) -> bool:
        """Whether a kernel lets the next one start early. That would take the SMs that num_sms keeps free."""
        return self.overlap and not self.num_sms


class _Rule(NamedTuple):
    kind: type
    expected: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool] = lambda value: True


_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_SWITCH = _Rule(bool, "True or False (1 or 0 in the environment)", _TRUTHS.__getitem__)
_RULES = {
    "backend": _Rule(str, f"one of auto, {', '.join(BACKENDS)}", str, lambda name: name in ("auto", *BACKENDS)),
    "batch_invariant": _SWITCH,
    "num_sms": _Rule(int, "a positive integer, or 0 for all", int, lambda count: count >= 0),
    "overlap": _SWITCH,
    "num_gpus": _Rule(int, "a positive integer", int, lambda count: count > 0),
    "opencl_device": _Rule(str, "auto, or a device's number or a part of its name, as a string", str, bool),
    "emulate": _Rule(str, "one of auto, always, never", str, lambda name: name in ("auto", "always", "never")),
    "workspace_bytes": _Rule(int, "a number of bytes, or -1 for a fifth of the memory", int, lambda size: size >= -1),
}

_context: ContextVar[Settings | None] = ContextVar("finegemm_settings", default=None)


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that are not None, once each is known to be valid."""
    for name, value in changes.items():
        if name not in _RULES:
            raise TypeError(f"unexpected keyword argument {name!r}; the settings are {', '.join(_RULES)}")
        rule = _RULES[name]
        if value is not None and not (type(value) is rule.kind and rule.allows(value)):
            error = ValueError if type(value) is rule.kind else TypeError
            raise error(f"{name} is {value!r}; expected {rule.expected}")
    return {name: value for name, value in changes.items() if value is not None}


@functools.cache
def _from_environment() -> Settings:
    values: dict[str, Any] = {}
    for name, rule in _RULES.items():
        variable = f"FINEGEMM_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                values |= checked({name: rule.parse(text.lower())})
            except (KeyError, ValueError):
                raise ValueError(f"{variable} is {text!r}; expected {rule.expected}") from None
    return Settings(**values)


def current(changes: Mapping[str, Any] | None = None) -> Settings:
    base = _context.get() or _from_environment()
    return base._replace(**checked(changes)) if changes else base


@contextmanager
def settings(**changes: Any) -> Iterator[Settings]:
    """Changes settings for this thread, inside a `with` block.

    Args:
        backend: "auto", "hopper", "triton", "triton-decoding", "opencl", "cpu" or "torch".
        batch_invariant: make each row's bits independent of the other rows.
        num_sms: the most SMs that a product may occupy; 0 for all.
        overlap: let a kernel start while the one before it ends.
        emulate: whether FP32 and FP64 products run on integer tensor cores: "auto" where that is faster, "always"
            wherever it is accurate, or "never".
        workspace_bytes: the most memory that such a product may take; -1 for a fifth of the device's.
        num_gpus: how many GPUs a large factorization is spread over.
        opencl_device: the "opencl" back end's device: "auto", or its number or a part of its name in `finegemm doctor`.
    """
    chosen = current(changes)
    token = _context.set(chosen)
    try:
        yield chosen
    finally:
        _context.reset(token)
