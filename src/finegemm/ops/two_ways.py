"""Quantises a tensor in one pass for the two products that read it in training: along rows, and down columns."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from finegemm import reference
from finegemm.backends.interface import Origin, Quantization, TwoWays
from finegemm.base.layout import plain_layout
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import Block, Quantized, unchecked
from finegemm.base.quantized_groups import Offsets, in_groups
from finegemm.ops import library
from finegemm.ops.calls import dtype_name, groups_of, special, stored
from finegemm.ops.dispatch import Operation, Route
from finegemm.ops.product import matrices_of
from finegemm.ops.quantize import allocator, quantize


def from_columns(data: Tensor, scales: Tensor, block: Block, offs: Tensor | None = None, rows: int = 0) -> Quantized:
    """A column-major result from its stored tensors, which autograd can save."""
    if offs is None:
        return unchecked(data, scales, (block[1], block[0]), False, transposed=True)
    return in_groups(data, scales, False, Offsets(offs, rows), transposed=True)


def two_ways(
    x: Tensor,
    block: Block,
    settings: dict[str, Any],
    offs: Tensor | None = None,
    origin: Origin = "plain",
    gate_up: Quantized | None = None,
    limit: float | None = None,
) -> list[Quantized]:
    """As TwoWays says, for two or three axes. Returns the twin, the column-major result, and any new gate_up."""
    return _operation((x, offs, gate_up), (block, origin, limit), settings)


def _allocators(x: Tensor, offs: Tensor | None, block: Block, origin: Origin) -> list[Callable[[Any], Quantized]]:
    columns = {"plain": x.shape[-1], "swiglu": x.shape[-1] // 2, "swiglu_gradient": 2 * x.shape[-1]}[origin]
    shape = *x.shape[:-1], columns
    return [
        allocator(shape, x.device, (block[1], 128), False, None, row_major=True),
        allocator(shape, x.device, block, False, offs, row_major=False),
        *[allocator(tuple(x.shape), x.device, (1, 128), False, None, row_major=True)] * (origin == "swiglu"),
    ]


def _find_route(_: None, settings: Settings, *arguments: Any) -> Route:
    x, offs, gate_up, block, origin, limit = arguments
    allocators = _allocators(x, offs, block, origin)
    if not x.numel():
        return lambda x, offs, gate_up: [allocate(offs) for allocate in allocators]
    twin, result, gate_up = [*(allocate(offs) for allocate in allocators), gate_up][:3]
    fill = _find_fill(x, offs, twin, result, gate_up, origin, limit, settings)

    def route(x: Tensor, offs: Tensor | None, gate_up: Quantized | None) -> list[Quantized]:
        results = [allocate(offs) for allocate in allocators]
        fill(x, offs, results[0], results[1], results[2] if origin == "swiglu" else gate_up)
        return results

    return route


def _traced(_: None, settings: dict[str, Any], *arguments: Any) -> list[Quantized]:
    x, offs, gate_up, block, origin, limit = arguments
    others = list(block), origin, limit, *library.setting_arguments(settings)
    tensors = torch.ops.finegemm.two_ways(x, offs, *stored(gate_up), *others)
    results = [
        unchecked(tensors[0], tensors[1], (block[1], 128), False),
        from_columns(tensors[2], tensors[3], block, offs, x.shape[0]),
    ]
    return [*results, unchecked(tensors[4], tensors[5], (1, 128), False)] if origin == "swiglu" else results


_operation = Operation(("x", "offs", "gate_up"), lambda *_: None, _find_route, _traced)


def _flat(results: Iterable[Quantized]) -> list[Tensor | None]:
    return [tensor for result in results for tensor in stored(result)]


def _blank(x: Tensor, offs: Tensor | None, *others: Any) -> list[Tensor | None]:
    _, _, block, origin, _ = others
    return _flat(allocate(offs) for allocate in _allocators(x, offs, tuple(block), origin))


@library.define(
    "two_ways(Tensor x, Tensor? offs, Tensor? gate_up, Tensor? gate_up_scales, int[] block, str origin, float? limit",
    "Tensor[]",
    _blank,
)
def _two_ways(x: Tensor, offs: Tensor | None, *others: Any, **settings: Any) -> list[Tensor | None]:
    data, scales, block, origin, limit = others
    gate_up = None if data is None else Quantized(data, scales, (1, 128))
    return _flat(_operation.eagerly((x, offs, gate_up), (tuple(block), origin, limit), settings))


def _find_fill(
    x: Tensor,
    offs: Tensor | None,
    twin: Quantized,
    result: Quantized,
    gate_up: Quantized | None,
    origin: Origin,
    limit: float | None,
    settings: Settings,
) -> Callable[..., None]:
    groups = None if offs is None else groups_of(offs, "ends", len(x))
    source, data, scales = map(plain_layout, (x, result.data, result.scales))
    step = Quantization(source, data, scales, result.block, False, x.device, groups)
    job = TwoWays(step, matrices_of(twin), origin, None if gate_up is None else matrices_of(gate_up), limit)
    traffic = source.bytes + 2 * job.twin.data.bytes + (job.gate_up.data.bytes if job.gate_up else 0)
    work = Work("quantize two ways", tuple(x.shape), dtype_name(x.dtype), "", "", 0, traffic)
    if run := special(job, work, x.device, settings):
        return lambda x, offs, twin, result, gate_up: run(x, *stored(result), offs, *stored(twin), *stored(gate_up))

    def composed(x: Tensor, offs: Tensor | None, twin: Quantized, result: Quantized, gate_up: Quantized) -> None:
        given = settings._asdict()
        if origin == "swiglu":
            quantize(x, out=gate_up, **given)
            gate, up = x.float().chunk(2, -1)
            x = reference.swiglu(gate, up, limit).bfloat16()
        elif origin == "swiglu_gradient":
            gate, up = gate_up.dequantize().chunk(2, -1)
            x = reference.swiglu_gradient(gate, up, limit, x).bfloat16()
        quantize(x, twin.block, out=twin, **given)
        quantize(x, result.block, offs=offs, out=result, **given)

    return composed
