"""Gradients of the routines."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.precision import full_precision
from finegemm.base.torch_private import TorchDispatchMode
from finegemm.linalg.routines import Job, Solver
from finegemm.ops.matmul import matmul


class _Answer(TorchDispatchMode):
    """Gives known results in place of one operator's."""

    def __init__(self, operator: Any, results: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._operator, self._results = operator, results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is not self._operator or not self._results:
            return func(*args, **(kwargs or {}))
        results, self._results = self._results, ()  # a tangent's formula may use the operator again
        return results if len(results) > 1 else results[0]


def as_results_of(operator: Any, tensors: Any, options: Any, results: tuple[Tensor, ...]) -> Any:
    """Autograd sits above the dispatcher's modes, so it attaches torch's own formulas to our results."""
    with _Answer(operator, tuple(result.detach() for result in results)):
        return operator(*tensors, **options)


class Solve(torch.autograd.Function):
    """torch's formula would need factors in full precision. This one uses the solver's."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, left: bool, job: Job) -> tuple[Tensor, Tensor]:
        ctx.solver, ctx.left = Solver(job, a.detach()), left
        with full_precision():
            x = ctx.solver.solve(b.detach(), left)
        ctx.save_for_backward(a, x)
        return x, ctx.solver.info.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (a, x), job, for_a = ctx.saved_tensors, ctx.solver.job, None
        if torch.is_grad_enabled():
            for_b = Solve.apply(a.mH, gradient, ctx.left, job)[0]
        else:
            with full_precision():
                for_b = ctx.solver.solve(gradient, ctx.left, adjoint=True)
        if ctx.needs_input_grad[0]:
            for_a = matmul(*((-for_b, x.mH) if ctx.left else (x.mH, -for_b)), **job.settings._asdict())
        return for_a, for_b, None, None
