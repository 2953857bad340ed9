"""The argument checks of `grouped_mm` and `moe`. Like the others, they can be traced."""

import torch
from torch import Tensor

from finegemm.base.groups import MOST_GROUPS
from finegemm.base.quantized import Quantized
from finegemm.base.quantized_groups import QuantizedGroups
from finegemm.ops.checks import (
    FLOATS,
    HALVES,
    INDEX_TYPES,
    LONGEST_AXIS,
    RESULT_TYPES,
    Result,
    check_device,
    check_operands,
    check_out,
    check_quantized,
    check_result,
    check_size,
    check_sizes,
    check_switch,
    check_tensor,
    product_shape,
)

Operand = Tensor | Quantized


def check_grouped_mm(
    a: Operand,
    b: Operand,
    offs: Tensor | None,
    counts: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    bias: Tensor | None,
    accumulate: bool,
    fp8: bool,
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
        if cuts_k and isinstance(operand, Quantized) and not isinstance(operand, QuantizedGroups):
            raise ValueError(
                f"{operand_name}'s blocks do not restart at each group, so its scales would mix groups; "
                "make it with quantize(x, block=(128, 1), offs=offs)"
            )
        if isinstance(operand, QuantizedGroups):
            operand._offsets.check(operand_name, sizes)

    shape = (count, rows, columns) if cuts_k or offs is None else (rows, columns)
    result = check_result(a, b, shape, out, out_dtype, bias, [(columns,), (count, columns)], accumulate, fp8)
    if not result.fp8 and isinstance(a, Tensor) and a.dtype not in HALVES:
        raise TypeError(f"a and b are {a.dtype}; grouped_mm takes bfloat16, float16 or Quantized, or fp8=True")
    return result


def named_weights(gate_up: Operand | tuple[Operand, Operand], down: Operand) -> dict[str, Operand]:
    if not isinstance(gate_up, tuple | list):
        return {"gate_up": gate_up, "down": down}
    if len(gate_up) != 2:
        raise ValueError(f"gate_up has {len(gate_up)} parts; expected one tensor, or a pair (gate, up)")
    return {"gate": gate_up[0], "up": gate_up[1], "down": down}


def _check_moe_operands(x: Operand, weights: dict[str, Operand]) -> None:
    for name, value in {"x": x, **weights}.items():
        if not isinstance(value, Quantized):
            check_tensor(name, value, FLOATS, also=", or a finegemm.Quantized")
        else:
            check_quantized(name, value)
            if value.block != (128, 128) and (name != "x" or value.block != (1, 128)):
                expected = "(1, 128)" if name == "x" else "(128, 128)"
                raise ValueError(f"{name} has blocks of {value.block}; quantize it with block={expected}")
        check_size(name, value.shape)
        check_device(name, value, "x", x)

    down = weights["down"]
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [tokens, hidden], so flatten the other axes")
    if down.ndim != 3 or down.shape[0] > MOST_GROUPS or down.shape[1] != x.shape[1]:
        raise ValueError(
            f"down has shape {tuple(down.shape)}; expected [G, {x.shape[1]}, I], with G up to {MOST_GROUPS}"
        )
    experts, hidden, inner = down.shape
    for name, value in weights.items():
        shape = (experts, inner * (2 if name == "gate_up" else 1), hidden)
        if name != "down" and tuple(value.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)} and down {tuple(down.shape)}; expected {shape}")
    if isinstance(weights.get("gate_up"), Quantized) and inner % 128:
        raise ValueError(
            f"gate_up's up rows start at {inner}, inside a block of 128; "
            "quantize the two halves apart, and pass (gate, up)"
        )


def check_moe(
    x: Operand,
    weights: dict[str, Operand],
    expert_ids: Tensor,
    expert_weights: Tensor,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    swiglu_limit: float | None,
    fp8: bool,
) -> Result:
    _check_moe_operands(x, weights)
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
    if expert_ids.numel() > LONGEST_AXIS:
        raise ValueError(f"expert_ids has shape {tuple(expert_ids.shape)}, over 2**30 ids in all; split the call")
    if swiglu_limit is not None:
        if isinstance(swiglu_limit, bool) or not isinstance(swiglu_limit, int | float):
            raise TypeError(f"swiglu_limit is a {type(swiglu_limit).__name__}; expected a number or None")
        if not swiglu_limit > 0:
            raise ValueError(f"swiglu_limit is {swiglu_limit}; expected a positive number, or None for no limit")
    check_switch("fp8", fp8)

    operands = {"x": x, **weights}
    dtypes_by_name = {name: value.dtype for name, value in operands.items() if isinstance(value, Tensor)}
    fp8, default = fp8 or len(dtypes_by_name) < len(operands), torch.bfloat16
    if not fp8:
        default = dtypes_by_name["x"]
        if default not in HALVES or any(dtype != default for dtype in dtypes_by_name.values()):
            found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes_by_name.items())
            raise TypeError(f"{found}; expected all bfloat16, all float16, Quantized weights, or fp8=True")
    result = Result(tuple(x.shape), default, fp8)
    return check_out(out, out_dtype, result, RESULT_TYPES, {**operands, "expert_weights": expert_weights})
