"""`moe`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm import reference
from finegemm.backends.interface import Activation, Moe
from finegemm.base.formats import ROW_BLOCK, SCALED, dtype_name
from finegemm.base.groups import sorted_by_group
from finegemm.base.monitoring import Work
from finegemm.base.operand import as_operand
from finegemm.base.quantized import Quantized, unchecked
from finegemm.ops.checks import Result, check_traceable, needs_gradient, requested_format
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.grouped_checks import check_moe
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.quantize import into_workspace

_NAMES = "x", "expert_ids", "expert_weights", "gate_up", "gate", "up", "down", "out"


def moe(
    x: Tensor | Quantized,
    gate_up: Tensor | Quantized | tuple[Tensor | Quantized, Tensor | Quantized],
    down: Tensor | Quantized,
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
    first: tuple[Any, ...] = (None, *gate_up) if isinstance(gate_up, (tuple, list)) else (gate_up, None, None)
    if len(first) != 3:
        raise ValueError(f"gate_up has {len(first) - 1} parts; expected one tensor, or a pair (gate, up)")
    values = x, expert_ids, expert_weights, *first, down, out
    return operation(values, (out_dtype, requested_format(fp8), swiglu_limit), settings)


def _plan(plan: Plan, result: Result, *arguments: Any) -> Any:
    (*values, out), limit, format = arguments[:8], arguments[-1], result.format
    composed = partial(_composed, result, limit, plan.settings._asdict())
    if needs_gradient(*values):
        return lambda *given: composed(*given[:7])
    if out:
        plan.add(overwriting("out", out, dict(zip(_NAMES, values, strict=False))))
    out = out or plan.contiguous(result.shape, result.dtype)
    x, ids, factors, *weights = values
    if ids.is_empty or 0 in weights[-1].shape:
        plan.call(Tensor.zero_, out)
        return out

    x, inner, weights = as_operand(x), weights[-1].shape[2], [as_operand(w) for w in weights if w]
    if len(weights) == 2:
        weights = [weights[0].rows(0, inner), weights[0].rows(inner, 2 * inner), weights[1]]
    gate, up, down = (
        into_workspace(plan, w.data, format, row_major=True) if format and not w.scales else w for w in weights
    )
    if format and x.data.dtype == torch.float64:  # back ends quantise the other types themselves
        x = into_workspace(plan, x.data, format.in_blocks(ROW_BLOCK))

    def compose() -> None:
        plan.call(lambda out, *given: out.copy_(composed(*given)), out, x, ids, factors, None, gate, up, down)

    operands = [y.matrices for y in (x, gate, up, down, ids, factors, out)]
    job = Moe._make([*operands, Activation("swiglu", limit), format and format.in_blocks(ROW_BLOCK)])
    plan.submit(job, _work, compose)
    return out


def _work(job: Moe) -> Work:
    """As if every id were an expert's, and they were spread over as many experts as can be."""
    (_, tokens, top_k), (experts, hidden, inner) = job.ids.shape, job.down.data.shape
    weight_bytes = 3 * min(experts, tokens * top_k) * hidden * inner * job.down.format.bits // 8
    flops, traffic = 6 * tokens * top_k * hidden * inner, weight_bytes + job.x.data.bytes + job.out.bytes
    return Work("moe", (tokens, top_k, experts, hidden, inner), dtype_name(job.down.data.dtype), "", "", flops, traffic)


def _pair(gate_up: Any, gate: Any, up: Any) -> tuple[Any, ...]:
    if gate_up is None:
        return gate, up
    if isinstance(gate_up, Tensor):
        return gate_up.tensor_split(2, 1)
    data, scales = gate_up.data.tensor_split(2, 1), gate_up.scales.tensor_split(2, 1)
    return unchecked(data[0], scales[0], gate_up._format), unchecked(data[1], scales[1], gate_up._format)


def rows_of(x: Tensor | Quantized, tokens: Tensor) -> Tensor | Quantized:
    if isinstance(x, Tensor):
        return x[tokens]
    return unchecked(x.data[tokens], x.scales[tokens // x.block[0]], x._format.in_blocks(ROW_BLOCK))


def _composed(result: Result, limit: float | None, settings: dict[str, Any], *values: Any) -> Tensor:
    """The layer from grouped products and plain torch, with the fused kernels' roundings. It has gradients."""
    (x, ids, factors), format = values[:3], result.format
    # Every product quantises its float operand with the same kind of scales.
    gate, up, down = (
        unchecked(w.data, w.scales, format) if format and isinstance(w, Quantized) else w
        for w in (*_pair(*values[3:6]), values[6])
    )
    experts, (tokens, top_k) = down.shape[0], ids.shape
    routed = (ids >= 0) & (ids < experts)
    slot_of_row, ends = sorted_by_group(ids.flatten(), experts)
    named = {"offs": ends, "fp8": format is not None, **settings}

    rows = rows_of(x, slot_of_row // max(top_k, 1))
    gates, ups = (grouped_mm(rows, w.mT, out_dtype=torch.float32, **named) for w in (gate, up))
    if settings.get("batch_invariant"):  # on a CPU, exp rounds the last few values of a tensor in another way
        gates, ups = gates.double(), ups.double()
    activation = reference.swiglu(gates, ups, limit).to(torch.float32 if format else values[6].dtype)
    results = grouped_mm(activation, down.mT, **named)[slot_of_row.argsort()].view(tokens, top_k, down.shape[1])

    total = torch.zeros(result.shape, dtype=torch.float32, device=ids.device)
    for slot_results, slot_factors in zip(results.unbind(1), torch.where(routed, factors, 0).unbind(1), strict=True):
        total = total + slot_factors[:, None].float() * slot_results
    return total.to(result.dtype)


def _traced(result: Result, settings: dict[str, Any], *arguments: Any) -> Tensor:
    (*values, out), limit = arguments[:8], arguments[-1]
    check_traceable(**dict(zip(_NAMES, arguments[:8], strict=True)))
    if needs_gradient(*values):
        return _composed(result, limit, settings, *values)
    x, ids, factors, *first, down = values
    flat = [part for operand in (x, *_pair(*first), down) for part in library.flattened(operand)]
    return library.product("moe", out, result, settings, *flat, ids, factors, library.text_of(result.format), limit)


operation = Operation(_NAMES, check_moe, _plan, _traced)


@library.define_product(
    "moe",
    f"{library.operands('x', 'gate', 'up', 'down')}, Tensor ids, Tensor weights, str? format, float? swiglu_limit",
)
def _moe_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (x, *weights), (ids, factors, format, limit) = library.unflattened(arguments, 4)
    return operation.eagerly((x, ids, factors, None, *weights, out), (None, SCALED.get(format), limit), settings)
