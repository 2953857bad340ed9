"""What keeps an eager call cheap.

An operation checks and plans once for each signature, that is, for all that it may depend on apart
from addresses and values. Later calls with that signature go straight to the kept route.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.interface import Form, Groups, Prepared, Special
from finegemm.base import forks, monitoring
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized
from finegemm.base.tracing import has_memory
from finegemm.jit.cache import seconds_compiling
from finegemm.jit.driver import address

Route = TypeVar("Route")
Run = Callable[..., None]  # as in Prepared


def _signature(x: Tensor) -> tuple[Any, ...]:
    shape, strides, start = x.shape, x.stride(), x.data_ptr()
    return (
        type(x),
        shape,
        strides,
        x.dtype,
        x.device,
        start % ALIGNMENT,
        x.is_neg(),
        has_memory(x, shape, strides, start),
    )


def signature(value: Any) -> tuple[Any, ...] | None:
    """Of a tensor, a Quantized or None. Anything else raises, perhaps obscurely."""
    if value is None:
        return None
    if isinstance(value, Quantized):
        form = value._block, value._transposed, value._power_of_two, type(value) is Quantized or value.shape
        return _signature(value._data), _signature(value._scales), form
    return _signature(value), value.requires_grad and torch.is_grad_enabled()


class Routes(OrderedDict[Hashable, Route]):
    """The newest ones. Dropping one for each that comes spares a sweep over many shapes the garbage collector."""

    MOST = 4096

    def keep(self, key: Hashable, find: Callable[[], Route]) -> Route:
        with forks.delayed():  # finding may import and compile
            route = self[key] = find()
        if len(self) > self.MOST:
            self.popitem(last=False)
        return route


def stored(value: Tensor | Quantized | None) -> tuple[Tensor | None, Tensor | None]:
    """Tensors that start where the value's data and scales do."""
    return (value._data, value._scales) if isinstance(value, Quantized) else (value, None)


def monitored(prepare: Callable[[], Prepared], work: Work, device: torch.device) -> Run:
    """Prepares a job, and returns its `run`, which reports to any active monitor."""
    before = seconds_compiling()
    return _reporting(prepare(), before, work, device)


def special(job: Special, work: Work, device: torch.device, settings: Settings) -> Run | None:
    """As `monitored`, if the back end has a kernel for the job."""
    backend, before = backends.choose(settings.backend, device), seconds_compiling()
    prepared = backend.prepare_special(job, settings)
    return prepared and _reporting(prepared, before, work._replace(backend=backend.NAME), device)


def _reporting(prepared: Prepared, before: float, work: Work, device: torch.device) -> Run:
    kernel, run, launch = prepared
    work = work._replace(kernel=kernel)
    monitoring.note_compilation(work, seconds_compiling() - before)
    active = monitoring.active

    def run_monitored(*tensors: Tensor | None) -> None:
        if not active:
            return run(*tensors)
        with monitoring.timed(work, device):
            return run(*tensors)

    vars(run_monitored)["launch"] = launch
    return run_monitored


def launch_of(run: Callable[..., object]) -> Run | None:
    """The back end's `launch` behind a function, if it has one. No monitor sees its calls."""
    return getattr(run, "launch", None)


def pinned(run: Run, *examples: Tensor | None) -> Run:
    """A quicker `run` for tensors that have the examples' addresses."""
    launch, addresses, active = launch_of(run), tuple(map(address, examples)), monitoring.active
    return run if launch is None else lambda *tensors: run(*tensors) if active else launch(*addresses)


def groups_of(entries: Tensor, form: Form, length: int) -> Groups:
    return Groups(Layout((1, 1, len(entries)), (0, 0, entries.stride(0)), entries.dtype), form, length, len(entries))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
