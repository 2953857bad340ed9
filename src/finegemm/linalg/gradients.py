"""The backward pass: torch's own formulas, whose products and solves come back to us."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import dtype_name
from finegemm.base.monitoring import Work
from finegemm.base.precision import full_precision
from finegemm.base.torch_private import DisableAutocast, DisableTorchFunction, TorchDispatchMode, may_have_tangents
from finegemm.linalg import routines
from finegemm.linalg.algebra import Algebra
from finegemm.linalg.job import Job
from finegemm.ops.checks import are_ordinary

_aten: Any = torch.ops.aten


class _Answer(TorchDispatchMode):
    """Gives known results in place of one operator's, or of the helper that it is made of, which has its name."""

    def __init__(self, operator: Any, results: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._name, self._results = operator.__name__, results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.lstrip("_") != self._name:
            return func(*args, **(kwargs or {}))
        return self._results if len(self._results) > 1 else self._results[0]


def as_results_of(operator: Any, tensors: Any, options: Any, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Autograd sits above the dispatcher's modes, so it attaches torch's own formulas to our results."""
    with _Answer(operator, tuple(result.detach() for result in results)):
        found = operator(*tensors, **options)
    return found if isinstance(found, tuple) else (found,)


def product(job: Job, a: Tensor, b: Tensor) -> Tensor:
    algebra = Algebra(job)
    return job.team.collect(algebra.inner(algebra.lend(a.mH), algebra.lend(b)), a)


def _step(routine: Callable[..., tuple[Tensor, ...]], **defaults: bool) -> Callable[..., Tensor]:
    """The dispatcher leaves out the options that have their defaults."""

    def step(job: Job, *arguments: Any, **options: bool) -> Tensor:
        given = sum(not isinstance(x, Tensor) for x in arguments)
        return routine(job, *arguments, **dict([*defaults.items()][given:]) | options)[0]

    return step


def _pinv(job: Job, a: Tensor, **_: Any) -> Tensor:
    """Only lstsq's formula asks for it, so the rank is full."""
    if len(a) < a.shape[1]:
        return _pinv(job, a.mH).conj_physical_().mT
    q, r = routines.qr(job, a, "reduced")
    return routines.solve_triangular(job, r, q.mH, upper=True, left=True, unitriangular=False)[0]


# What torch's formulas spend their time in, with the arguments as the dispatcher passes them.
_STEPS: dict[Any, Callable[..., Tensor]] = {
    _aten.mm.default: product,
    _aten.linalg_solve_triangular.default: _step(routines.solve_triangular, left=True, unitriangular=False),
    _aten.cholesky_solve.default: _step(routines.cholesky_solve, upper=False),
    _aten.linalg_lu_solve.default: _step(routines.lu_solve, left=True, adjoint=False),
    _aten.ormqr.default: _step(routines.ormqr, left=True, transpose=False),
    _aten.linalg_pinv.atol_rtol_tensor: _pinv,
}


@contextmanager
def _as_outside_the_mode() -> Iterator[None]:
    """In a mode's handler the dispatcher's upper layers are off, so torch would ignore that a view is conjugated."""
    with torch.overrides.enable_reentrant_dispatch():
        with TorchDispatchMode():  # leaving the last mode tells the dispatcher that there is none to call
            pass
        yield


class _Rerouted(TorchDispatchMode):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        numbers = [x for x in args if isinstance(x, Tensor) and x.dtype != torch.int32] if func in _STEPS else []
        if not (numbers and all(x.ndim <= 2 for x in numbers) and are_plain(numbers)):
            return func(*args, **(kwargs or {}))
        with _as_outside_the_mode(), full_precision():
            detached = (x.detach() if isinstance(x, Tensor) else x for x in args)
            return _STEPS[func](self._job, *detached, **(kwargs or {}))


def are_plain(tensors: Sequence[Tensor]) -> bool:
    with suppress(RuntimeError):  # for gradients that autograd has batched, which have no storage
        return are_ordinary(*tensors) and not may_have_tangents()
    return False


def backward_work(name: str, matrix: Tensor) -> Work:
    """For the monitor. Its flops depend on which gradients are wanted, and are not counted."""
    return Work(f"{name} backward", tuple(matrix.shape), dtype_name(matrix.dtype), "", "", 0, 0)


class Shortcut(NamedTuple):
    """A formula of our own, for first derivatives of real matrices on one device."""

    formula: Callable[..., tuple[Tensor, ...]]  # of a job, the first result's gradient, that result, and what it keeps
    keeps: slice = slice(0)  # of the arguments


class Backward(NamedTuple):
    """How the backward pass runs. It may be on another thread, so this has all the settings."""

    job: Job
    work: Work
    shortcut: Shortcut | None
    options: dict[str, Any]


class OnOurSteps(torch.autograd.Function):
    """Takes the same results twice, each with a node of torch's formula attached.

    It runs the `private` node rerouted. Gradients that are to be differentiated, or are not plain, pass on to the other
    node, which is in the graph. One node would not do: autograd may free it before we have run it.
    """

    @staticmethod
    def forward(ctx: Any, how: Backward, private: Sequence[Tensor], *results_and_tensors: Tensor) -> tuple[Tensor, ...]:
        results, tensors = tuple(x.detach() for x in private), results_and_tensors[len(private) :]
        ctx.how, ctx.differentiable = how, [x.requires_grad for x in private]
        ctx.are_pivots = [x.dtype == torch.int32 for x in tensors]
        ctx.mark_non_differentiable(*(x for x, wanted in zip(results, ctx.differentiable, strict=True) if not wanted))
        ctx.set_materialize_grads(False)
        # Saved, the result keeps its node for just as long as torch would keep it.
        ctx.save_for_backward(
            private[ctx.differentiable.index(True)], *tensors[how.shortcut.keeps] if how.shortcut else ()
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        given = list(itertools.compress(gradients, ctx.differentiable))
        defined = [x for x in given if x is not None]
        if torch.is_grad_enabled() or not (defined and all(are_plain([x]) for x in defined)):
            return None, None, *gradients, *(None for _ in ctx.are_pivots)
        (job, work, shortcut, options), (result, *kept) = ctx.how, ctx.saved_tensors
        job = job.fresh()
        with DisableTorchFunction(), DisableAutocast(), job.monitored(work, result.device):
            if shortcut:
                with full_precision():
                    found = shortcut.formula(job, *(x.detach() for x in (*given, result, *kept)), **options)
            else:
                with _Rerouted(job):
                    found = result.grad_fn(*given)
        each = iter(found if isinstance(found, tuple) else (found,))
        return None, None, *(None for _ in gradients), *(None if x else next(each) for x in ctx.are_pivots)
