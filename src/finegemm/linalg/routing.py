"""Takes a call to torch, to torch on several devices, or to our own routine.

A call that torch would refuse goes to torch, so the errors are its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.panels import Method
from finegemm.base import monitoring, options, torch_private, tracing
from finegemm.base.formats import dtype_name
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.precision import full_precision
from finegemm.base.shielding import shielded
from finegemm.jit.cache import seconds_compiling
from finegemm.linalg import config, gradients, placement
from finegemm.linalg.placement import Devices
from finegemm.linalg.routines import Job
from finegemm.linalg.teams import Team, is_dtensor
from finegemm.ops.checks import HIGH_PRECISION, are_ordinary, needs_gradient
from finegemm.ops.emulation.devices import is_capturing


class Routine(NamedTuple):
    """`torchs` and `operator` take the tensors in order and the options by name, and `ours` a Job before them."""

    ours: Callable[..., tuple[Tensor, ...]]
    torchs: Callable[..., Any]
    operator: Any  # as `torchs`, but it gives any info as its last result, and raises nothing for that
    axes: Mapping[str, int]  # each tensor's name, and its axes apart from a batch
    fits: Callable[..., bool]  # takes the tensors' shapes without a batch, and the options
    flops: Callable[..., float]  # likewise
    method: Method | None = None  # None if the factors are given
    matrix: int = 0  # which tensor is or was factored
    result: Callable[[Sequence[Tensor]], Any] = lambda results: results[0]
    result_dtypes: tuple[torch.dtype | None, ...] = (None,)  # None for the matrix's
    omits_first_result: Callable[..., bool] = lambda **options: False  # an empty vector then stands in, unbatched
    error_name: str | None = None  # under which torch reports the info
    with_gradient: Any = None  # an autograd.Function of the tensors, options and Job, in place of torch's formula

    @property
    def name(self) -> str:
        return self.ours.__name__


class Call(NamedTuple):
    routine: Routine
    tensors: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def matrix(self) -> Any:
        return self.tensors[self.routine.matrix]

    @property
    def shapes(self) -> list[torch.Size]:
        return [x.shape[-axes:] for x, axes in zip(self.tensors, self.routine.axes.values(), strict=True)]

    @property
    def batches(self) -> list[torch.Size]:
        return [x.shape[:-axes] for x, axes in zip(self.tensors, self.routine.axes.values(), strict=True)]

    def is_valid(self) -> bool:
        """Of tensors, wherever they are."""
        names = self.routine.axes
        return (
            self.matrix.dtype in HIGH_PRECISION
            and all(
                x.ndim >= axes and x.dtype == (torch.int32 if name == "pivots" else self.matrix.dtype)
                for x, (name, axes) in zip(self.tensors, names.items(), strict=True)
            )
            and all(type(value) is (str if name == "mode" else bool) for name, value in self.options.items())
            and self.routine.fits(*self.shapes, **self.options)
        )

    def is_ordinary(self) -> bool:
        numbers = [x for x, name in zip(self.tensors, self.routine.axes, strict=True) if name != "pivots"]
        in_one_place = all(isinstance(x, Tensor) and x.device == self.matrix.device for x in self.tensors)
        return in_one_place and are_ordinary(*numbers) and self.is_valid()

    def by_torch(self, out: Any) -> Any:
        return self.routine.torchs(*self.tensors, **self.options, **({} if out is None else {"out": out}))


def _as_sequence(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


def _is_worth_it(call: Call, device: torch.device, settings: Settings) -> bool:
    """On one device."""
    if settings.emulate == "always":
        return True
    method = call.routine.method
    return (
        method is not None
        and min(call.matrix.shape) >= config.SMALLEST[method]
        and device.type == "cuda"
        and backends.choose(settings.backend, device).factorizes
    )


def places_for(call: Call, devices: Devices | None, settings: Settings) -> list[torch.device] | None:
    """None leaves the call to torch as it is."""
    matrix, places = call.matrix, None if devices is None else placement.listed_devices(devices)
    if not isinstance(matrix, Tensor):
        return None
    if places is None and settings.num_gpus > 1:
        gpus = placement.first_gpus(settings.num_gpus, matrix.device)
        if call.routine.method and matrix.ndim == 2 and min(matrix.shape) >= config.SMALLEST_SPREAD:
            places = gpus
    if places in (None, [matrix.device]) and not (matrix.ndim == 2 and _is_worth_it(call, matrix.device, settings)):
        return None
    return (places or [matrix.device]) if call.is_ordinary() and not is_capturing(matrix.device) else None


def _batched_by_torch(call: Call, places: list[torch.device]) -> Sequence[Tensor]:
    """Each device takes some matrices of the batch."""
    batch, home = torch.broadcast_shapes(*call.batches), call.matrix.device
    count = math.prod(batch)
    pieces = [
        x.expand(*batch, *shape).reshape(count, *shape).tensor_split(len(places))
        for x, shape in zip(call.tensors, call.shapes, strict=True)
    ]
    found = [
        call.routine.operator(*(x.to(place) for x in tensors), **call.options)
        for place, *tensors in zip(places, *pieces, strict=True)
    ]
    by_result = zip(*map(_as_sequence, found), strict=True)
    joined = [torch.cat([x.to(home) for x in parts]) for parts in by_result]
    omitted = call.routine.omits_first_result(**call.options)
    return joined[:omitted] + [x.view(batch + x.shape[1:]) for x in joined[omitted:]]


def _by_ourselves(call: Call, job: Job) -> Sequence[Tensor]:
    routine, tensors, keywords = call
    has_tangents = torch_private.may_have_tangents() and not is_dtensor(call.matrix)
    if routine.with_gradient and has_tangents:
        return routine.operator(*tensors, **keywords)
    if routine.with_gradient and needs_gradient(*tensors):
        return routine.with_gradient.apply(*tensors, *keywords.values(), job)
    with full_precision():
        results = routine.ours(job, *(x if is_dtensor(x) else x.detach() for x in tensors), **keywords)
    if has_tangents or needs_gradient(*tensors):
        return _as_sequence(gradients.as_results_of(routine.operator, tensors, keywords, results))
    return results


def _monitored(call: Call, act: Callable[[], Any], job: Job | None = None) -> Any:
    if not monitoring.active or not (job or call.is_ordinary()):
        return act()
    (routine, tensors, keywords), matrix, before = call, call.matrix, seconds_compiling()
    flops = round(routine.flops(*call.shapes, **keywords) * matrix.shape[:-2].numel() * (1 + 3 * matrix.is_complex()))
    traffic = 2 * sum(x.numel() * x.itemsize for x in tensors)
    work = Work(routine.name, tuple(matrix.shape), dtype_name(matrix.dtype), "torch", "torch.linalg", flops, traffic)
    with monitoring.timed(work, matrix.device) as timing:
        results = act()
        if job:
            backend, parts = backends.choose(job.settings.backend, job.team.home).name, job.team.size
            route = job.route + f", {parts} parts" * (parts > 1)
            timing.work = work._replace(backend=backend, kernel=route, moduli=job.moduli)
    monitoring.note_compilation(timing.work, seconds_compiling() - before)
    return results


def _can_fill(targets: Sequence[Any], call: Call) -> bool:
    dtypes = [dtype or call.matrix.dtype for dtype in call.routine.result_dtypes]
    plain = all(type(x) is Tensor and x.device == call.matrix.device for x in targets)
    return plain and [x.dtype for x in targets] == dtypes and not needs_gradient(*call.tensors, *targets)


def _refuse(call: Call) -> None:
    """Gets torch's error from stand-ins, since it would gather the DTensors first."""
    routine, tensors, keywords = call
    routine.torchs(*(torch.ones((), dtype=x.dtype).expand(x.shape) for x in tensors), **keywords)
    found = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in zip(routine.axes, tensors, strict=True))
    raise RuntimeError(f"linalg.{routine.name}: with process_group, these do not go together: {found}, {keywords}")


@shielded
def run(call: Call, out: Any, devices: Devices | None, group: Any, changes: Mapping[str, Any]) -> Any:
    routine, tensors, _ = call
    settings, job, named = options.current(changes), None, dict(zip(routine.axes, tensors, strict=True))
    tracing.check_memory(**{name: x for name, x in named.items() if isinstance(x, Tensor)})
    if group is not None or any(map(is_dtensor, tensors)):
        if devices is not None or out is not None:
            raise ValueError("devices and out cannot be used with process_group or DTensors")
        job = Job(placement.process_team(named, list(named)[routine.matrix], group), settings)
        if not call.is_valid():
            _refuse(call)
    else:
        places = places_for(call, devices, settings)
        if places is None or (out is not None and not _can_fill(_as_sequence(out), call)):
            return _monitored(call, lambda: call.by_torch(out))
        if not any(call.batches) and (len(places) > 1 or _is_worth_it(call, places[0], settings)):
            job = Job(Team(dict(enumerate(places)), len(places)), settings)

    results = _monitored(call, lambda: _by_ourselves(call, job) if job else _batched_by_torch(call, places or []), job)
    if routine.error_name:
        *results, info = results
        torch_private.check_linalg_errors(info, routine.error_name, is_matrix=info.ndim == 0)
    if out is not None:
        pairs = zip(_as_sequence(out), results, strict=True)
        results = [(x if x.shape == y.shape else x.resize_(y.shape)).copy_(y) for x, y in pairs]
    return routine.result(results)
