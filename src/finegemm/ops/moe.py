"""`moe`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm import backends, reference
from finegemm.backends.interface import Mixture
from finegemm.base.groups import sorted_by_group
from finegemm.base.integers import ceil_div
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized, unchecked
from finegemm.ops import library
from finegemm.ops.aliasing import guarded
from finegemm.ops.calls import dtype_name, monitored, stored
from finegemm.ops.checks import Result, check_traceable, needs_gradient
from finegemm.ops.dispatch import Operation, Route
from finegemm.ops.grouped_checks import check_moe, named_weights
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.product import matrices_of
from finegemm.ops.quantize import quantizer

Operand = Tensor | Quantized
Fill = Callable[..., object]  # takes out, expert_ids, expert_weights, x, and the two or three weights


def moe(
    x: Operand,
    gate_up: Operand | tuple[Operand, Operand],
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    swiglu_limit: float | None = None,
    fp8: bool = False,
    **settings: Any,
) -> Tensor:
    """A Mixture-of-Experts layer: for each token, the weighted sum of down(silu(gate(x)) * up(x)) over its experts.

    If any operand is Quantized, the others are quantised on the way, with power-of-two scales if any has those.

    Args:
        x: [T, H], float or Quantized.
        gate_up: [G, 2I, H] with the gate's rows first, or a pair (gate, up), each [G, I, H]. BF16, FP16, or
            Quantized in blocks of (128, 128); a fused Quantized needs I to be a multiple of 128.
        down: [G, H, I].
        expert_ids: [T, top_k], int32 or int64. An id outside [0, G) contributes nothing.
        expert_weights: [T, top_k], applied after `down`, as given.
        swiglu_limit: caps the gate from above, and the up value on both sides.
        out, out_dtype, fp8, **settings: as for `matmul`.
    """
    weights = named_weights(gate_up, down)
    values = x, expert_ids, expert_weights, *weights.values(), out
    return (_paired if len(weights) == 3 else _fused)(values, (out_dtype, swiglu_limit, fp8), settings)


def _weights(*weights: Any) -> dict[str, Operand]:
    """The two or three, by name."""
    return named_weights(weights[:2] if len(weights) == 3 else weights[0], weights[-1])


def _named(x: Operand, ids: Tensor, factors: Tensor, *weights: Any) -> dict[str, Operand]:
    """In the order of a Fill's arguments."""
    return {"expert_ids": ids, "expert_weights": factors, "x": x, **_weights(*weights)}


def _check(x: Operand, ids: Tensor, factors: Tensor, *others: Any) -> Result:
    *weights, out, out_dtype, limit, fp8 = others
    return check_moe(x, _weights(*weights), ids, factors, out, out_dtype, limit, fp8)


def _find_route(result: Result, settings: Settings, *arguments: Any) -> Route:
    *values, out, _, limit, _ = arguments
    named = _named(*values)
    allocate = partial(torch.empty, result.shape, dtype=result.dtype, device=values[0].device)

    def differentiable(_: None, *arguments: Operand) -> Tensor:
        return _composed(arguments, result, limit, settings._asdict())

    def into_new(_: None, *arguments: Operand) -> Tensor:
        fill(out := allocate(), *arguments)
        return out

    route: Route = differentiable
    if not needs_gradient(*values):
        fill = _find_fill(allocate() if out is None else out, tuple(named.values()), result, limit, settings)
        route = into_new if out is None else guarded(fill, out, **named)
    return lambda x, ids, factors, *others: route(others[-1], ids, factors, x, *others[:-1])


def _halves(gate_up: Any) -> tuple[Any, Any]:
    inner = gate_up.shape[1] // 2
    if isinstance(gate_up, Tensor):
        return gate_up[:, :inner], gate_up[:, inner:]
    data, scales, blocks = gate_up.data, gate_up.scales, ceil_div(inner, 128)
    gate = unchecked(data[:, :inner], scales[:, :blocks], gate_up.block, gate_up.power_of_two)
    return gate, unchecked(data[:, inner:], scales[:, blocks:], gate_up.block, gate_up.power_of_two)


def _power_of_two(arguments: tuple[Any, ...]) -> bool:
    """For all that is quantised on the way."""
    return any(isinstance(value, Quantized) and value.power_of_two for value in arguments)


def _find_fill(
    out: Tensor, arguments: tuple[Any, ...], result: Result, limit: float | None, settings: Settings
) -> Fill:
    """Either hands the layer to a back end, or takes one step towards that."""
    ids, _, x, *weights = arguments
    if 0 in (*ids.shape, *weights[-1].shape):
        return lambda out, *_: out.zero_()
    if len(weights) == 2:
        rest = _find_fill(out, (*arguments[:3], *_halves(weights[0]), weights[1]), result, limit, settings)
        return lambda out, ids, factors, x, gate_up, down: rest(out, ids, factors, x, *_halves(gate_up), down)
    # Back ends quantise x themselves, unless it is FP64.
    floats = [i for i, value in enumerate(arguments) if i >= 2 and result.fp8 and isinstance(value, Tensor)]
    if floats and (floats[-1] > 2 or x.dtype == torch.float64):
        at = floats[-1]
        block = (1, 128) if at == 2 else (128, 128)
        quantize_one, blank = quantizer(arguments[at], block, _power_of_two(arguments), settings, row_major=True)
        rest = _find_fill(out, (*arguments[:at], blank, *arguments[at + 1 :]), result, limit, settings)
        return lambda out, *given: rest(out, *given[:at], quantize_one(given[at]), *given[at + 1 :])

    backend = backends.choose(settings.backend, out.device)
    if backend.prepare_mixture is None:
        return lambda out, *given: out.copy_(_composed(given, result, limit, settings._asdict()))
    job, prepare = describe(out, arguments, limit), backend.prepare_mixture
    run = monitored(lambda: prepare(job, settings), _work(job, backend.NAME), out.device)
    return lambda out, ids, factors, x, gate, up, down: run(
        *stored(x), *stored(gate), *stored(up), *stored(down), ids, factors, out
    )


def describe(out: Tensor, arguments: tuple[Any, ...], limit: float | None) -> Mixture:
    ids, factors, x, gate, up, down = map(matrices_of, arguments)
    power_of_two = _power_of_two(arguments)
    return Mixture(x, gate, up, down, ids.data, factors.data, matrices_of(out).data, limit, power_of_two, out.device)


def _work(job: Mixture, backend: str) -> Work:
    """As if every id were an expert's, and they were spread over as many experts as can be."""
    (_, tokens, top_k), (experts, hidden, inner) = job.ids.shape, job.down.data.shape
    weight_bytes = 3 * min(experts, tokens * top_k) * hidden * inner * job.down.data.dtype.itemsize
    flops, traffic = 6 * tokens * top_k * hidden * inner, weight_bytes + job.x.data.bytes + job.out.bytes
    shape = tokens, top_k, experts, hidden, inner
    return Work("moe", shape, dtype_name(job.down.data.dtype), backend, "", flops, traffic)


def rows_of(x: Operand, tokens: Tensor) -> Operand:
    if isinstance(x, Tensor):
        return x[tokens]
    return unchecked(x.data[tokens], x.scales[tokens // x.block[0]], (1, 128), x.power_of_two)


def _composed(arguments: tuple[Any, ...], result: Result, limit: float | None, settings: dict[str, Any]) -> Tensor:
    """The layer from grouped products and plain torch, with the fused kernels' roundings. It has gradients."""
    ids, factors, x, *given = arguments
    down: Any
    power_of_two = _power_of_two(arguments)
    *weights, down = (
        unchecked(w.data, w.scales, w.block, power_of_two) if isinstance(w, Quantized) else w for w in given
    )
    gate, up = weights if len(weights) == 2 else _halves(weights[0])
    experts, (tokens, top_k) = down.shape[0], ids.shape
    routed = (ids >= 0) & (ids < experts)
    slot_of_row, ends = sorted_by_group(ids.flatten(), experts)
    named = {"offs": ends, "fp8": result.fp8, **settings}

    rows = rows_of(x, slot_of_row // max(top_k, 1))
    gates, ups = (grouped_mm(rows, w.mT, out_dtype=torch.float32, **named) for w in (gate, up))
    if settings.get("batch_invariant"):  # on a CPU, exp rounds the last few values of a tensor in another way
        gates, ups = gates.double(), ups.double()
    activation = reference.swiglu(gates, ups, limit).to(torch.float32 if result.fp8 else down.dtype)
    results = grouped_mm(activation, down.mT, **named)[slot_of_row.argsort()].view(tokens, top_k, down.shape[1])

    total = torch.zeros(result.shape, dtype=torch.float32, device=ids.device)
    for slot_results, slot_factors in zip(results.unbind(1), torch.where(routed, factors, 0).unbind(1), strict=True):
        total = total + slot_factors[:, None].float() * slot_results
    return total.to(result.dtype)


def _traced(result: Result, settings: dict[str, Any], *arguments: Any) -> Tensor:
    *values, out, _, limit, _ = arguments
    check_traceable(**(named := _named(*values)), out=out)
    if needs_gradient(*values):
        return _composed(tuple(named.values()), result, limit, settings)
    x, ids, factors, *weights, down = values
    operands = x, *(weights if len(weights) == 2 else _halves(weights[0])), down
    flat = [part for operand in operands for part in library.flattened(operand)]
    return library.product("moe", out, result, settings, *flat, ids, factors, limit, result.fp8)


_fused, _paired = (
    Operation(("x", "expert_ids", "expert_weights", *first, "down", "out"), _check, _find_route, _traced)
    for first in (["gate_up"], ["gate", "up"])
)


@library.define_product(
    "moe",
    f"{library.operands('x', 'gate', 'up', 'down')}, Tensor ids, Tensor weights, float? swiglu_limit, bool fp8",
)
def _moe_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (x, *weights), (ids, factors, limit, fp8) = library.unflattened(arguments, 4)
    return _paired.eagerly((x, ids, factors, *weights, out), (None, limit, fp8), settings)
