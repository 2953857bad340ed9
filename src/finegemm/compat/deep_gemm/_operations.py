"""What the calls share on their way through the dispatcher."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.interface import Epilogue, Form, GroupedProduct, Product
from finegemm.backends.launches import Bound, Launch, copying
from finegemm.base import tracing
from finegemm.base.groups import MOST_GROUPS
from finegemm.base.layout import Layout
from finegemm.base.operand import Described, as_operand
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.ops import product
from finegemm.ops.checks import (
    HALVES,
    INDEX_TYPES,
    Keywords,
    check_device,
    check_operands,
    check_result,
    check_shape,
    check_tensor,
    check_traceable,
    product_shape,
)
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import check_apart, overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.quantize import groups_of

_products: dict[str, Operation] = {}
_parsed = functools.lru_cache(1024)(ast.literal_eval)


def operation(tensors: int) -> Callable[[Callable[..., Any]], Operation]:
    """From a planner that takes a plan, that many layouts or None, and the choices. As in DeepGEMM, no gradient flows.

    For whatever traces it, a product, whose first tensor is `d` and whose choices are literals, is one operator. Any
    other call breaks torch.compile's graph, and refuses the rest.
    """

    def make(planner: Callable[..., Any]) -> Operation:
        name, names = planner.__name__, list(inspect.signature(planner).parameters)[1 : 1 + tensors]

        def check(*arguments: Any) -> None:
            for parameter, value in zip(names, arguments, strict=False):
                if value is not None:
                    check_tensor(parameter, value)

        def plan_without_gradients(plan: Plan, _: None, *arguments: Any) -> Any:
            with torch.set_grad_enabled(False):
                return planner(plan, *arguments)

        def traced(_: None, settings: dict[str, Any], *arguments: Any) -> Any:
            values, choices = arguments[:tensors], arguments[tensors:]
            check_traceable(**dict(zip(names, values, strict=True)))
            if names[0] == "d":
                others = values[1:], name, repr(choices), *library.setting_arguments({})
                return torch.ops.finegemm.drop_in(values[0], *others)
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(made.eagerly)(values, choices, knobs)
            if tracing.is_recorded():
                raise ValueError("it cannot run under a tracer, fake tensors or torch.func; use torch.compile")
            return made.eagerly(values, choices, knobs)

        made = _products[name] = Operation(names, check, plan_without_gradients, traced)
        return made

    return make


@library.define("drop_in(Tensor(a!) d, Tensor?[] others, str name, str choices")
def _drop_in(d: Tensor, others: list[Tensor | None], name: str, choices: str, **settings: Any) -> None:
    _products[name].eagerly((d, *others), _parsed(choices), knobs)


def check_product(a: Described, b: Described, d: Layout, shape: tuple[int, ...]) -> None:
    """Of scaled or 16-bit operands, whatever their batch axes."""
    check_operands(a, b)
    product_shape(a.shape[-2:], b.shape[-2:])
    check_result(a, b, d, None, Keywords(), shape)
    if isinstance(a, Layout):
        check_tensor("a", a, HALVES)


def into_d(plan: Plan, d: Layout, c: Layout | None, a: Described, b: Described, entries: Layout | None = None) -> None:
    """Goes before a product's launches, which add to `d` if there is a `c`."""
    plan.add(overwriting("d", d, {"a": a, "b": b, "the layout": entries}))
    if c is None or c is d:  # such a `c` came as the choice `in_place`, since each tensor adds to a warm call's time
        return
    check_tensor("c", c, (d.dtype,))
    check_shape("c", c, d.shape, "d", d)

    def bind(d_start: int, c_start: int) -> Bound:
        if (c_start, c.strides) == (d_start, d.strides):
            return lambda _: None
        check_apart("d", d, "c", c, c_start - d_start)
        return copying(d, c).bind()

    plan.add(Launch(bind, (d, c)))


def product_of(a: Described, b: Described, d: Layout, epilogue: Epilogue) -> Product:
    return Product(as_operand(a).matrices, as_operand(b).mT.matrices, d.matrices, epilogue)


def submit_grouped(plan: Plan, job: Product, entries: Layout, form: Form, alignment: int, flat: bool = False) -> None:
    cuts_k, k = form == "sizes", job.a.data.shape[2]
    number, length = (job.out.shape[0], k) if cuts_k else (job.b.data.shape[0], job.out.shape[1])
    name = "masked_m" if form == "counts" else "grouped_layout"
    check_tensor(name, entries, INDEX_TYPES)
    check_device(name, entries, "the result", job.out)
    count, each = (length, "row") if form == "labels" else (number, "group")
    if entries.shape != (count,):
        raise ValueError(f"{name} has shape {entries.shape}; expected ({count},), one for each {each}")
    if job.out.is_empty or (cuts_k and k == 0):
        return None if job.epilogue.accumulate else plan.call(Tensor.zero_, job.out)
    if not 0 < number <= MOST_GROUPS or k == 0:
        raise ValueError(f"there are {number} groups and K is {k}; expected 1 to {MOST_GROUPS}, and K > 0")
    groups = groups_of(entries, form, length)._replace(number=number, alignment=alignment)
    product.submit(plan, GroupedProduct(job, groups, cuts_k, form == "labels", flat))
