"""The argument checks of `grouped_mm`, `moe` and `mlp`. Like the others, they can be traced."""

from typing import Any, get_args

import torch

from finegemm.backends.interface import ActivationName
from finegemm.base.formats import ROW_BLOCK, SQUARE_BLOCK, WHOLE
from finegemm.base.groups import MOST_GROUPS
from finegemm.base.layout import Layout
from finegemm.base.operand import Described, Operand
from finegemm.ops.checks import (
    FLOATS,
    HALVES,
    INDEX_TYPES,
    LONGEST_AXIS,
    NORM_WEIGHT,
    RESULT_TYPES,
    Keywords,
    Result,
    check_blocks,
    check_device,
    check_norm,
    check_operands,
    check_out,
    check_quantized,
    check_result,
    check_shape,
    check_size,
    check_sizes,
    check_tensor,
    float_type,
    product_shape,
    running_format,
)


def check_grouped_mm(
    a: Described,
    b: Described,
    offs: Layout | None,
    counts: Layout | None,
    out: Layout | None,
    bias: Layout | None,
    *choices: Any,
) -> Result:
    cuts_k = offs is not None and getattr(b, "ndim", 0) == 2
    check_operands(a, b, in_groups=cuts_k)
    check_sizes(offs, counts, "a", a)
    name, sizes = ("counts", counts) if offs is None else ("offs", offs)
    if sizes is None:
        raise ValueError("offs and counts are both None; pass one of them, or use matmul for groups of one size")
    shapes, count = f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}", sizes.shape[0]
    if offs is None and (a.ndim != 3 or b.ndim != 3):
        raise ValueError(f"{shapes}; with counts, expected [G, M, K] and [G, K, N]")
    if offs is not None and (a.ndim != 2 or b.ndim not in (2, 3)):
        raise ValueError(f"{shapes}; with offs, expected [M, K] and [G, K, N], or [M, T] and [T, N]")
    if any(x.ndim == 3 and x.shape[0] != count for x in (a, b)):
        raise ValueError(f"{shapes}, but {name} has {count} entries; expected one for each group")
    rows, columns = product_shape(a.shape, b.shape)[-2:]
    for operand_name, operand in ("a", a), ("b", b):
        if cuts_k and isinstance(operand, Operand) and not operand.sides:
            raise ValueError(
                f"{operand_name}'s blocks do not restart at each group, so its scales would mix groups; "
                "make it with quantize(x, block=(128, 1), offs=offs)"
            )

    shape = (count, rows, columns) if cuts_k or offs is None else (rows, columns)
    result = check_result(a, b, out, bias, Keywords(*choices[:3]), shape, [(columns,), (count, columns)])
    if result.format is None and (dtype := float_type(a, b)) not in HALVES:
        found = "a is" if isinstance(b, Operand) else "b is" if isinstance(a, Operand) else "a and b are"
        raise TypeError(f"{found} {dtype}; grouped_mm takes bfloat16, float16 or Quantized, or fp8=True")
    return result


ACTIVATIONS = get_args(ActivationName)


def check_activation(activation: Any) -> None:
    if not callable(activation) and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(
            f"activation is {activation!r}; expected {', '.join(ACTIVATIONS)}, or a function of gate and up"
        )


def check_swiglu_limit(limit: Any) -> None:
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, (int, float))):
        raise TypeError(f"swiglu_limit is a {type(limit).__name__}; expected a number or None")
    if limit is not None and not limit > 0:
        raise ValueError(f"swiglu_limit is {limit}; expected a positive number, or None for no limit")


def named_weights(gate_up: Any, gate: Any, up: Any, down: Any) -> dict[str, Any]:
    return {"gate_up": gate_up, "down": down} if gate is None and up is None else {"gate": gate, "up": up, "down": down}


def _check_layer_operands(x: Described, weights: dict[str, Described]) -> None:
    for name, value in {"x": x, **weights}.items():
        if not isinstance(value, Operand):
            check_tensor(name, value, FLOATS, also=", or a finegemm.Quantized")
        else:
            check_quantized(name, value)
            expected = ROW_BLOCK if name == "x" else SQUARE_BLOCK
            if value.format.is_block_fp8 and value.format.block not in (expected, SQUARE_BLOCK):
                raise ValueError(f"{name} has blocks of {value.format.block}; quantize it with block={expected}")
            check_blocks(name, value.format, 1)
        check_size(name, value.shape)
        check_device(name, value, "x", x)


def _check_weights(weights: dict[str, Described], biases: dict[str, Any]) -> None:
    """Against `down`, which may have an axis of experts."""
    down = weights["down"]
    *experts, hidden, inner = down.shape
    for name, value in weights.items():
        shape = (*experts, inner * (2 if name == "gate_up" else 1), hidden)
        if name != "down" and tuple(value.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)} and down {tuple(down.shape)}; expected {shape}")
    if len({(w.format.name, w.format.block) for w in weights.values() if isinstance(w, Operand)}) > 1:
        found = (
            f"{name} is {w.format.name} in {w.format.public_block}"
            for name, w in weights.items()
            if isinstance(w, Operand)
        )
        raise ValueError(f"{', '.join(found)}; expected one format and block for all the weights")
    height = fused.format.block[0] if isinstance(fused := weights.get("gate_up"), Operand) else 1
    if height != WHOLE and inner % height:
        raise ValueError(
            f"gate_up's up rows start at {inner}, inside a block of {height}; "
            "quantize the two halves apart, and pass (gate, up)"
        )
    for name, bias in biases.items():
        if bias is not None:
            check_tensor(name, bias, RESULT_TYPES)
            columns = {"gate_up_bias": 2 * inner, "down_bias": hidden}.get(name, inner)
            check_shape(name, bias, (*experts, columns), "down", down)


def _named_biases(*biases: Any) -> dict[str, Any]:
    return {f"{name}_bias": bias for name, bias in named_weights(*biases).items()}


def _layer_result(operands: dict[str, Any], others: dict[str, Any], out: Layout | None, *choices: Any) -> Result:
    out_dtype, requested, activation, swiglu_limit = choices
    check_activation(activation)
    check_swiglu_limit(swiglu_limit)
    format = running_format(requested, *operands.values())
    dtype, floats = float_type(*operands.values()), {name: x for name, x in operands.items() if isinstance(x, Layout)}
    if format is None and (dtype not in HALVES or any(value.dtype != dtype for value in floats.values())):
        found = ", ".join(f"{name} is {value.dtype}" for name, value in floats.items())
        others_allowed = "Quantized weights, " * (len(floats) == len(operands))
        raise TypeError(f"{found}; expected all bfloat16, all float16, {others_allowed}or fp8=True")
    result = Result(operands["x"].shape, dtype if format is None else torch.bfloat16, format)
    return check_out(out, out_dtype, result, RESULT_TYPES, {**operands, **others})


def check_mlp(x: Described, weight: Layout | None, residual: Layout | None, *others: Any) -> Result:
    """Then as for `check_moe`, and last the norm's eps."""
    weights, biases = named_weights(*others[:4]), _named_biases(*others[4:8])
    _check_layer_operands(x, weights)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected [..., hidden]")
    if (down := weights["down"]).ndim != 2 or down.shape[0] != x.shape[-1]:
        raise ValueError(f"down has shape {tuple(down.shape)} and x {tuple(x.shape)}; expected [{x.shape[-1]}, I]")
    _check_weights(weights, biases)
    check_norm("x", x, weight, others[-1])
    return _layer_result({"x": x, **weights}, {**biases, NORM_WEIGHT: weight, "residual": residual}, *others[8:-1])


def check_moe(x: Described, expert_ids: Layout, expert_weights: Layout, *others: Any) -> Result:
    """Then gate_up, gate, up and down, their biases, out, out_dtype, the requested format, activation and limit."""
    weights, biases = named_weights(*others[:4]), _named_biases(*others[4:8])
    _check_layer_operands(x, weights)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [tokens, hidden], so flatten the other axes")
    if (down := weights["down"]).ndim != 3 or down.shape[0] > MOST_GROUPS or down.shape[1] != x.shape[1]:
        raise ValueError(
            f"down has shape {tuple(down.shape)}; expected [G, {x.shape[1]}, I], with G up to {MOST_GROUPS}"
        )
    _check_weights(weights, biases)
    for name, value, dtypes in (
        ("expert_ids", expert_ids, INDEX_TYPES),
        ("expert_weights", expert_weights, RESULT_TYPES),
    ):
        check_tensor(name, value, dtypes)
        check_device(name, value, "x", x)
    if expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0] or expert_weights.shape != expert_ids.shape:
        raise ValueError(
            f"expert_ids has shape {tuple(expert_ids.shape)} and expert_weights {tuple(expert_weights.shape)}; "
            f"expected [{x.shape[0]}, top_k] for both"
        )
    if expert_ids.shape[0] * expert_ids.shape[1] > LONGEST_AXIS:
        raise ValueError(f"expert_ids has shape {tuple(expert_ids.shape)}, over 2**30 ids in all; split the call")
    return _layer_result({"x": x, **weights}, {**biases, "expert_weights": expert_weights}, *others[8:])
