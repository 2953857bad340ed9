"""What keeps a call cheap: as in ops/calls.py, all checking and planning is done once for each signature."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm import backends
from finegemm.base import options, tracing
from finegemm.compat.deep_gemm import _knobs
from finegemm.ops import library
from finegemm.ops.aliasing import check_distinct_elements, overlap_check
from finegemm.ops.calls import Routes, Run, pinned, signature
from finegemm.ops.checks import check_plain, check_shape, check_tensor, check_traceable

Action = Callable[..., Any]  # takes a call's tensors
Route = Callable[..., Action]  # takes them too, checks their addresses, and returns the action for those
Guard = Callable[..., bool]
_calls: dict[str, Callable[..., Any]] = {}
_parsed = functools.lru_cache(1024)(ast.literal_eval)


def _guard(tensors: list[Tensor]) -> Guard:
    """A quick test that other tensors differ from these only in their addresses and values. It may say no if unsure."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):  # it is private to torch
        return lambda *others: False


def _without_gradients(action: Action) -> Action:
    quiet = torch.no_grad()(action)
    return lambda *tensors: quiet(*tensors) if torch.is_grad_enabled() else action(*tensors)


def routed(find: Callable[..., Route]) -> Callable[..., Any]:
    """From find(*tensors, *choices, settings) to call(tensors, *choices).

    A tensor may be None, and the choices must be hashable. For whatever traces it, a product, whose first tensor is `d`
    and whose choices are literals, is one operator. Any other call breaks torch.compile's graph, and refuses the rest.
    """
    name, names = find.__name__, list(inspect.signature(find).parameters)
    routes: Routes[Route] = Routes()
    # Signatures take longer than all the rest of a call, but torch's allocator hands out the same addresses again.
    actions: Routes[tuple[Guard, Action]] = Routes()

    def checked(tensors: tuple[Any, ...]) -> dict[str, Tensor]:
        given = {name: value for name, value in zip(names, tensors, strict=False) if value is not None}
        for parameter, value in given.items():
            check_tensor(parameter, value, (getattr(value, "dtype", torch.float32),))
        return given

    def checked_route(tensors: tuple[Any, ...], choices: tuple[Any, ...]) -> Route:
        check_plain(**checked(tensors))
        with torch.no_grad():
            return find(*tensors, *choices, options.current(_knobs.settings))

    def new_action(tensors: tuple[Any, ...], choices: tuple[Any, ...], partition: int) -> Action:
        try:
            key = *map(signature, tensors), choices, options.current(_knobs.settings), partition
        except RuntimeError:
            check_plain(**checked(tensors))  # names the argument at fault
            raise
        action = (routes.get(key) or routes.keep(key, lambda: checked_route(tensors, choices)))(*tensors)
        return _without_gradients(action) if any(getattr(x, "requires_grad", False) for x in tensors) else action

    def call(tensors: tuple[Any, ...], *choices: Any) -> Any:
        if not (tracing.is_traced() or tracing.may_have_tangents()):
            return eagerly(tensors, *choices)
        check_traceable(**checked(tensors))
        if names[0] == "d":
            others = tensors[1:], name, repr(choices), *library.setting_arguments({})
            return torch.ops.finegemm.drop_in(tensors[0], *others)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(eagerly)(tensors, *choices)
        if tracing.is_recorded():
            raise ValueError("it cannot run under a tracer, fake tensors or torch.func; use torch.compile")
        return eagerly(tensors, *choices)

    def eagerly(tensors: tuple[Any, ...], *choices: Any) -> Any:
        try:
            first = tensors[0]
            partition = backends.partition_of(first.device)
            marks = [first.data_ptr(), first.shape, choices, partition, options.current(), *_knobs.settings.items()]
            distinct = [first]
            for tensor in tensors[1:]:
                if tensor is None or tensor is first:
                    marks.append(None if tensor is None else "first")
                else:
                    distinct.append(tensor)
                    marks.append(tensor.data_ptr())
            found = actions.get(place := tuple(marks))
        except (AttributeError, RuntimeError, TypeError):
            checked_route(tensors, choices)  # names the argument at fault
            raise
        if found is None or not found[0](*distinct):
            action = new_action(tensors, choices, partition)
            found = actions.keep(place, lambda: (_guard(distinct), action))
        return found[1](*tensors)

    _calls[name] = eagerly
    return call


@library.define("drop_in(Tensor(a!) d, Tensor?[] others, str name, str choices")
def _drop_in(d: Tensor, others: list[Tensor | None], name: str, choices: str, **settings: Any) -> None:
    _calls[name]((d, *others), *_parsed(choices))


def into_d(run: Run, d: Tensor, c: Tensor | None, *inputs: Tensor | None) -> Route:
    """From a product's `run` to the route for (d, c, a, a's scales, b, b's scales) and any groups' entries."""
    check_distinct_elements("d", d)
    names = "a", "a's scales", "b", "b's scales", "the layout"
    check_overlap = overlap_check("d", d, dict(zip(names, inputs, strict=False)))
    if c is not None:
        check_tensor("c", c, (d.dtype,))
        check_shape("c", c, tuple(d.shape), "d", d)
    alike = c is not None and c.stride() == d.stride()
    check_c = overlap_check("d", d, {"c": c})

    def route(d: Tensor, c: Tensor | None, *inputs: Tensor | None) -> Action:
        check_overlap(d, *inputs)
        if copies := c is not None and not (alike and c.data_ptr() == d.data_ptr()):
            check_c(d, c)
        multiply = pinned(run, *inputs[:4], d, None, *inputs[4:])

        def action(d: Tensor, c: Any, a: Tensor, a_scales: Any, b: Tensor, b_scales: Any, *entries: Tensor) -> None:
            if copies:
                d.copy_(c)
            multiply(a, a_scales, b, b_scales, d, None, *entries)
            torch.autograd.graph.increment_version(d)  # so that autograd notices if it had saved the old values

        return action

    return route


def at_any_address(action: Action) -> Route:
    """For calls that make their own results."""
    return lambda *tensors: action
