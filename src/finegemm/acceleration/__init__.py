"""`accelerate`.

A stand-in takes a torch function's arguments, and gives its result or leaves the call to torch: a small one by giving
None, and a large one by giving the reason, a `str`, for `monitor` to list. It leaves every call that torch would
refuse, so the errors stay torch's own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from finegemm.acceleration import contractions, factorizations, products
from finegemm.base import monitoring, options
from finegemm.base.formats import dtype_name

StandIn = Callable[..., Any]
_STAND_INS: dict[Any, StandIn] = {
    function: stand_in
    for stand_in, functions in (products.REPLACED | contractions.REPLACED | factorizations.REPLACED).items()
    for function in functions
}


@functools.cache
def _takes(stand_in: StandIn, count: int, *keywords: str) -> bool:
    """Whether so many arguments and these keywords fit its signature. torch's function may have other overloads."""
    try:
        inspect.signature(stand_in).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _listed(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], reason: str) -> Any:
    """torch's own result. The monitor gets its time, with the shape of the largest argument."""
    values = (
        x for value in (*arguments, *keywords.values()) for x in (value if isinstance(value, list | tuple) else [value])
    )
    largest = max((x for x in values if isinstance(x, torch.Tensor)), key=torch.Tensor.numel)
    name = function.__name__.replace("__", "").removeprefix("linalg_")
    work = monitoring.Work(
        name, tuple(largest.shape), dtype_name(largest.dtype), "torch", f"left to torch ({reason})", 0, 0
    )
    with monitoring.timed(work, largest.device):
        return function(*arguments, **keywords)


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        stand_in = None if is_dynamo_compiling() else _STAND_INS.get(func)  # every torch call pays for this line
        if stand_in and not is_compiling() and _takes(stand_in, len(args), *kwargs):
            result = stand_in(*args, **kwargs)
            if isinstance(result, str):
                if monitoring.active:
                    return _listed(func, args, kwargs, result)
            elif result is not None:
                return result
        return func(*args, **kwargs)


@contextmanager
def accelerate(**settings: Any) -> Iterator[None]:
    """Inside a `with` block, this thread's large FP32, FP64 and complex work in plain torch code comes to finegemm.

    That is products, such as `@`, `addmm`, `linear` and `einsum`, and the functions that `finegemm.linalg` has, with
    their gradients. All other calls stay torch's own, and `finegemm.monitor` says why for large ones of these kinds.

    Args:
        **settings: as in `finegemm.settings`, for the block.
    """
    with options.settings(**settings), _Mode():
        yield
