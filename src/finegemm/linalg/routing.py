"""Takes a call to torch, to torch on several devices, or to our own routine.

A call that torch would refuse goes to torch, so the errors are its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm import backends
from finegemm.base import monitoring, options, torch_private, tracing
from finegemm.base.notices import warn_once
from finegemm.base.options import Settings
from finegemm.base.precision import full_precision
from finegemm.base.shielding import shielded
from finegemm.linalg import config, gradients, placement
from finegemm.linalg.calls import Call
from finegemm.linalg.job import Job
from finegemm.linalg.placement import Devices
from finegemm.linalg.teams import Team, is_dtensor
from finegemm.ops.checks import is_plain, needs_gradient
from finegemm.ops.emulation.devices import is_capturing


def _as_sequence(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


def is_small(matrix: Tensor, settings: Settings) -> bool:
    """Whether torch gets it from every routine, unreported. Beside such a call, `places_for` would take too long."""
    is_usual = settings.emulate != "always" and settings.num_gpus == 1 and not monitoring.active
    return is_usual and matrix.numel() < config.FEWEST_ENTRIES


def _objection(call: Call, device: torch.device, settings: Settings) -> str | None:
    """Why our routine is not worth it on that one device."""
    (routine, tensors, keywords), matrix = call, call.matrix
    side = min(matrix.shape[-2:] or [0])
    if settings.emulate == "always":
        return "a batch of small matrices" if matrix.ndim > 2 and side < config.SMALLEST_LOOPED else None
    b = tensors[routine.matrix - 1]  # the right-hand sides, if there are any
    has_sides = not routine.factors and len(tensors) > 1 and isinstance(b, Tensor) and b.ndim >= 2
    columns = b.shape[-2 if keywords.get("left") is False else -1] if has_sides else None
    if not config.pays(routine.name, side, columns, matrix.dtype, needs_gradient(matrix)):
        return "ours would be no faster"
    if device.type != "cuda" or not backends.choose(settings.backend, device).factorizes:
        return "ours is faster only on Hopper"
    return None


def places_for(call: Call, devices: Devices | None, settings: Settings) -> list[torch.device] | str:
    """Or the reason to leave the call to torch as it is."""
    matrix, places = call.matrix, None if devices is None else placement.listed_devices(devices)
    if not isinstance(matrix, Tensor):
        return "it is no tensor"
    if places is None and settings.num_gpus > 1:
        gpus = placement.first_gpus(settings.num_gpus, matrix.device)
        if call.routine.factors and matrix.ndim == 2 and min(matrix.shape) >= config.SMALLEST_SPREAD:
            places = gpus
    is_here = places in (None, [matrix.device])
    if is_here and (objection := _objection(call, matrix.device, settings)):
        return objection
    if not (call := call.with_columns()).is_ordinary():
        return "ours does not take these arguments"
    if torch_private.may_have_tangents():
        return "under forward-mode differentiation"
    is_batch = any(call.batches)
    if (is_batch or (places and len(places) == 1 and not is_here)) and not all(x.numel() for x in call.tensors):
        return "it is empty"
    if is_batch and is_here and call.routine.factors and matrix.shape[:-2].numel() < _batch_of(call).numel():
        return "the matrix is broadcast"
    return "in a CUDA graph" if is_capturing(matrix.device) else places or [matrix.device]


def _batch_of(call: Call) -> torch.Size:
    return torch.broadcast_shapes(*call.batches)


def _flattened(call: Call) -> list[Tensor]:
    """With one axis for the batch."""
    batch = _batch_of(call)
    pairs = zip(call.tensors, call.shapes, strict=True)
    return [x.expand(*batch, *shape).reshape(batch.numel(), *shape) for x, shape in pairs]


def _joined(call: Call, pieces: list[Sequence[Tensor]]) -> Sequence[Tensor]:
    """The results of a batch's pieces. For one that torch omits, an empty vector stands in, unbatched."""
    batch, home = _batch_of(call), call.matrix.device
    joined = [torch.cat([x.to(home) for x in parts]) for parts in zip(*pieces, strict=True)]
    return [x.view(batch + x.shape[1:]) if x.numel() else x.view(0) for x in joined]


def _batched_by_torch(call: Call, places: list[torch.device]) -> Sequence[Tensor]:
    """Each device takes some matrices of the batch."""
    pieces = zip(places, *(x.tensor_split(len(places)) for x in _flattened(call)), strict=True)
    operator, keywords = call.routine.operator, call.options_in_effect
    found = [operator(*(x.to(place) for x in tensors), **keywords) for place, *tensors in pieces]
    return _joined(call, [*map(_as_sequence, found)])


def by_ourselves(call: Call, job: Job) -> Sequence[Tensor]:
    """For one matrix, with its gradient."""
    routine, tensors, keywords = call
    if routine.with_gradient and needs_gradient(*tensors):
        return routine.with_gradient(job, *tensors, *keywords.values())
    with full_precision():
        found = routine.ours(job, *(x if is_dtensor(x) else x.detach() for x in tensors), **keywords)
    if not needs_gradient(*tensors):
        return found
    results = gradients.as_results_of(routine.operator, tensors, keywords, found)
    if routine.has_phases and call.matrix.is_complex():
        return results
    work = gradients.backward_work(routine.name, call.matrix)
    is_lone_and_real = job.team.size == 1 and not call.matrix.is_complex()
    shortcut = routine.shortcut if is_lone_and_real and call.matrix.requires_grad else None
    private = gradients.as_results_of(routine.operator, tensors, keywords, found)
    how = gradients.Backward(job.fresh(), work, shortcut, keywords)
    return gradients.OnOurSteps.apply(how, private, *results, *tensors)


def _monitored(call: Call, job: Job) -> Sequence[Tensor]:
    with job.monitored(call.work, call.matrix.device):
        return by_ourselves(call, job)


def _on_devices(call: Call, places: list[torch.device], settings: Settings) -> Sequence[Tensor] | None:
    """None if their memory is too small."""
    job, is_batch = Job(Team(dict(enumerate(places)), len(places)), settings, call.matrix.dtype), any(call.batches)
    if is_batch if len(places) > 1 else _objection(call, places[0], settings):
        return _as_torchs(call, lambda: _batched_by_torch(call, places))
    try:
        if not is_batch:
            return _monitored(call, job)
        each = [call._replace(tensors=tensors) for tensors in zip(*_flattened(call), strict=True)]
        return _joined(call, [[x[None] for x in _monitored(one, job.fresh())] for one in each])
    except torch.OutOfMemoryError:
        warn_once(f"linalg.{call.routine.name} is left to torch for lack of memory")
    return None  # only here has the error let go of our matrices


def _as_torchs(call: Call, act: Callable[[], Any]) -> Any:
    """Tells the monitor."""
    if not (monitoring.active and (call := call.with_columns()).is_ordinary()):
        return act()
    with monitoring.timed(call.work, call.matrix.device):
        return act()


def _can_fill(targets: Sequence[Any], call: Call) -> bool:
    plain = all(type(x) is Tensor and x.device == call.matrix.device for x in targets)
    fits = plain and [x.dtype for x in targets] == call.routine.result_dtypes(call.matrix.dtype)
    return fits and not needs_gradient(*call.tensors, *targets)


def _refuse(call: Call) -> None:
    """Gets torch's error from stand-ins, since it would gather the DTensors first."""
    routine, tensors, keywords = call
    routine.torchs(*(torch.ones((), dtype=x.dtype).expand(x.shape) for x in tensors), **keywords)
    found = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in zip(routine.axes, tensors, strict=True))
    raise RuntimeError(f"linalg.{routine.name}: with process_group, these do not go together: {found}, {keywords}")


def _on_processes(call: Call, group: Any, settings: Settings) -> Sequence[Tensor]:
    named = dict(zip(call.routine.axes, call.tensors, strict=True))
    team = placement.process_team(named, list(named)[call.routine.matrix], group)
    if not call.is_valid():
        _refuse(call)
    return _monitored(call, Job(team, settings, call.matrix.dtype))


@shielded
def run(call: Call, out: Any, devices: Devices | None, group: Any, changes: Mapping[str, Any]) -> Any:
    (routine, tensors, _), settings = call, options.current(changes)
    is_bare = devices is None and group is None and all(map(is_plain, tensors))
    if is_bare and is_small(tensors[routine.matrix], settings):
        return call.by_torch(out)
    tracing.check_memory(**{name: x for name, x in zip(routine.axes, tensors, strict=True) if isinstance(x, Tensor)})
    results: Sequence[Tensor] | None = None
    if group is not None or any(map(is_dtensor, tensors)):
        if devices is not None or out is not None:
            raise ValueError("devices and out cannot be used with process_group or DTensors")
        results = _on_processes(call.with_columns(), group, settings)
    else:
        places = places_for(call, devices, settings)
        if isinstance(places, list) and (out is None or _can_fill(_as_sequence(out), call)):
            results = _on_devices(call.with_columns(), places, settings)
    if results is None:
        return _as_torchs(call, lambda: call.by_torch(out))

    if call.has_vectors():
        results = results[0][..., 0], *results[1:]
    if routine.error_name:
        *results, info = results
        torch_private.check_linalg_errors(info, routine.error_name, is_matrix=info.ndim == 0)
    if out is not None:
        pairs = zip(_as_sequence(out), results, strict=True)
        results = [(x if x.shape == y.shape else x.resize_(y.shape)).copy_(y) for x, y in pairs]
    return routine.result(results)
