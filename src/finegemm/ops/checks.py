"""The operations' argument checks. They read no addresses, so torch.compile can trace them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base import tracing
from finegemm.base.groups import MOST_GROUPS, room_for_blocks
from finegemm.base.quantized import FP8, Block, Quantized, checked_block, scales_shape
from finegemm.base.quantized_groups import QuantizedGroups

HALVES = (torch.bfloat16, torch.float16)
RESULT_TYPES = (*HALVES, torch.float32)
FLOATS = (*RESULT_TYPES, torch.float64)
WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
INDEX_TYPES = (torch.int32, torch.int64)
LONGEST_AXIS = 2**30


def _names(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype) for dtype in dtypes)


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], also: str = "") -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor{also}")
    if not torch.compiler.is_compiling() and (value.layout != torch.strided or value.is_nested):
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if value.dtype not in dtypes:
        advice = ". Wrap FP8 data and its scales in a finegemm.Quantized" if value.dtype == FP8 and also else ""
        raise TypeError(f"{name} is {value.dtype}; expected {_names(dtypes)}{also}{advice}")


def check_quantized(name: str, value: Quantized, in_groups: bool = False) -> None:
    if isinstance(value, QuantizedGroups) and not in_groups:
        raise ValueError(f"{name} was quantised with offs, which serves only where grouped_mm's groups split the sum")
    # module.to(dtype) casts parameters in place, behind the back of a Quantized that wraps them.
    data, scales = value._data, value._scales
    fits = tuple(scales.shape) == scales_shape(data.shape, value._block) and scales.device == data.device
    if data.dtype != FP8 or scales.dtype != torch.float32 or not fits:
        raise ValueError(
            f"{name}'s data or scales were cast, moved or reshaped after it was made; make a new Quantized"
        )


def check_device(name: str, value: Tensor | Quantized, other_name: str, other: Tensor | Quantized) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device} and {other_name} on {other.device}; move them to one device")


def check_shape(
    name: str, value: Tensor | Quantized, shape: tuple[int | None, ...], other_name: str, other: Tensor | Quantized
) -> None:
    """None stands for any size. The others follow from `other`, which must be on the same device."""
    check_device(name, value, other_name, other)
    if value.ndim != len(shape) or any(n is not None and n != own for n, own in zip(shape, value.shape, strict=True)):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} and {other_name} {tuple(other.shape)}; expected ({expected})"
        )
    check_size(name, value.shape)


def check_size(name: str, shape: torch.Size) -> None:
    if any(size > LONGEST_AXIS for size in shape):
        raise ValueError(f"{name} has shape {tuple(shape)}; an axis may be at most 2**30 long, so split the call")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, int) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def needs_gradient(*values: Tensor | Quantized | None) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def check_sizes(offs: Tensor | None, counts: Tensor | None, other_name: str, other: Tensor | Quantized) -> None:
    if offs is not None and counts is not None:
        raise ValueError(
            "offs and counts are both given; pass offs for groups one after another, or counts for a batch"
        )
    for name, sizes in ("offs", offs), ("counts", counts):
        if sizes is not None:
            check_tensor(name, sizes, INDEX_TYPES)
            check_device(name, sizes, other_name, other)
            if sizes.ndim != 1 or sizes.shape[0] > MOST_GROUPS:
                raise ValueError(
                    f"{name} has shape {tuple(sizes.shape)}; expected one entry for each of up to {MOST_GROUPS} groups"
                )


def check_quantize(
    x: Tensor, block: Block, power_of_two: bool, offs: Tensor | None, counts: Tensor | None, out: Quantized | None
) -> Block:
    check_tensor("x", x, FLOATS)
    block = checked_block(block)
    check_switch("power_of_two", power_of_two)
    if x.ndim < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected at least two axes, so use x[None] for one row")
    check_size("x", x.shape)
    check_sizes(offs, counts, "x", x)
    found = f"x has shape {tuple(x.shape)} and block is {block}"
    if offs is not None and (x.ndim != 2 or block != (128, 1)):
        raise ValueError(f"{found}; offs needs two axes and block=(128, 1). Blocks of one row need no offs")
    if counts is not None and (x.ndim != 3 or x.shape[0] != counts.shape[0] or block != (1, 128)):
        raise ValueError(f"{found}; counts needs shape ({counts.shape[0]}, rows, columns) and block=(1, 128)")
    if out is None:
        return block

    if not isinstance(out, Quantized):
        raise TypeError(f"out is a {type(out).__name__}; expected a finegemm.Quantized")
    check_quantized("out", out, in_groups=offs is not None)
    check_device("out", out, "x", x)
    if (out.shape, out.block, out.power_of_two) != (x.shape, block, power_of_two):
        raise ValueError(
            f"out has shape {tuple(out.shape)}, block {out.block} and power_of_two={out.power_of_two}; "
            f"expected {tuple(x.shape)}, {block} and {power_of_two}"
        )
    if offs is not None and not (
        isinstance(out, QuantizedGroups) and out._scales.shape[1] == room_for_blocks(x.shape[0], offs.shape[0])
    ):
        raise ValueError(f"out has no room for these groups; pass a result of quantize with {offs.shape[0]} offs")
    return block


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    fp8: bool  # the product runs in FP8


def product_shape(a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    """As torch.matmul's: the batch axes broadcast, and a vector's axis does not come back."""
    shapes = f"a has shape {tuple(a)} and b {tuple(b)}"
    if not a or not b:
        raise ValueError(f"{shapes}; expected at least one axis in each")
    b_rows = b[-2] if len(b) > 1 else b[0]
    if a[-1] != b_rows:
        advice = "; for weights stored as [N, K], pass b.mT" if a[-1] == b[-1] else ""
        raise ValueError(f"{shapes}; a's {a[-1]} columns must match b's {b_rows} rows{advice}")
    axes = max(len(a), len(b), 2) - 2
    pairs = list(zip(*(((1,) * axes + tuple(shape[:-2]))[len(shape[:-2]) :] for shape in (a, b)), strict=True))
    if any(left != right and left != 1 and right != 1 for left, right in pairs):
        raise ValueError(f"{shapes}; their batch axes must be equal or 1")
    return (*(right if left == 1 else left for left, right in pairs), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def check_operands(
    a: Tensor | Quantized, b: Tensor | Quantized, in_groups: bool = False, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    for name, operand, k_side, blocks in (("a", a, 1, "(1, 128)"), ("b", b, 0, "(128, 1)")):
        if not isinstance(operand, Quantized):
            check_tensor(name, operand, dtypes, also=", or a finegemm.Quantized")
        else:
            check_quantized(name, operand, in_groups)
            if operand.block[k_side] != 128:
                raise ValueError(
                    f"{name} has blocks of {operand.block}, but a block must span 128 of the summed axis; "
                    f"quantize it with block={blocks} or (128, 128)"
                )
        check_size(name, operand.shape)
    check_device("b", b, "a", a)


def check_out(
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    default: Result,
    allowed: tuple[torch.dtype, ...],
    inputs: dict[str, Tensor | Quantized | None],
) -> Result:
    """`inputs` starts with one that is not None."""
    if out_dtype is not None and out_dtype not in allowed:
        raise TypeError(f"out_dtype is {out_dtype}; expected {_names(allowed)} for these operands")
    if out is None:
        return Result(default.shape, out_dtype or default.dtype, default.fp8)
    check_tensor("out", out, (out_dtype,) if out_dtype else allowed)
    first_name, first = next(iter(inputs.items()))
    assert first is not None
    check_device("out", out, first_name, first)
    if tuple(out.shape) != default.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {default.shape}")
    if needs_gradient(*inputs.values(), out):
        raise ValueError("out cannot be used while an argument needs a gradient; drop out, or use torch.no_grad()")
    return Result(default.shape, out.dtype, default.fp8)


def check_result(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    shape: tuple[int, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    bias: Tensor | None,
    bias_shapes: list[tuple[int, ...]],
    accumulate: bool,
    fp8: bool,
) -> Result:
    """The keywords that all products share."""
    check_switch("accumulate", accumulate)
    check_switch("fp8", fp8)
    allowed: tuple[torch.dtype, ...]
    if fp8 or isinstance(a, Quantized) or isinstance(b, Quantized):
        fp8, default, allowed = True, torch.bfloat16, RESULT_TYPES
    elif a.dtype != b.dtype:
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}; cast them to one dtype")
    else:
        default, allowed = a.dtype, RESULT_TYPES if a.dtype in HALVES else (a.dtype,)

    if bias is not None:
        check_tensor("bias", bias, allowed)
        check_device("bias", bias, "a", a)
        if not any(tuple(bias.shape) == bias_shape for bias_shape in bias_shapes):
            expected = " or ".join(map(str, bias_shapes))
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected {expected}, one value for each column")
    if accumulate and out is None:
        raise ValueError("accumulate is True, but there is no out to add to; pass out")
    return check_out(out, out_dtype, Result(shape, default, fp8), allowed, {"a": a, "b": b, "bias": bias})


def check_matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    bias: Tensor | None,
    accumulate: bool,
    fp8: bool,
) -> Result:
    check_switch("fp8", fp8)
    in_fp8 = fp8 or isinstance(a, Quantized) or isinstance(b, Quantized)
    check_operands(a, b, dtypes=FLOATS if in_fp8 else (*HALVES, *WIDE))
    shape = product_shape(a.shape, b.shape)
    return check_result(a, b, shape, out, out_dtype, bias, [(b.shape[-1] if b.ndim > 1 else 1,)], accumulate, fp8)


def _tensors(values: dict[str, Tensor | Quantized | None]) -> list[tuple[str, Tensor]]:
    parts = {name: (x._data, x._scales) if isinstance(x, Quantized) else (x,) for name, x in values.items()}
    return [(name, tensor) for name, tensors in parts.items() for tensor in tensors if tensor is not None]


def check_traceable(**values: Tensor | Quantized | None) -> None:
    """Refuses what would pass through one of our operators unnoticed, and leave a wrong result."""
    transformed, has_tangents = torch._C._are_functorch_transforms_active(), tracing.may_have_tangents()
    if torch.compiler.is_dynamo_compiling():  # it cannot look at the tensors
        if transformed or has_tangents:
            raise RuntimeError("finegemm cannot be compiled under torch.func or forward-mode differentiation")
        return
    if torch._C._is_tracing():
        raise RuntimeError("torch.jit.trace cannot record finegemm's kernels; use torch.export or torch.compile")
    for name, tensor in _tensors(values):
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or (transformed and needs_gradient(tensor)):
            raise TypeError(
                f"{name} takes part in a transform of torch.func, such as vmap, grad or functionalize, which finegemm "
                "does not support; use batch axes and torch.autograd"
            )
        if has_tangents and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise TypeError(f"{name} has a tangent, but finegemm has no forward-mode derivative for this call")


def check_plain(**values: Tensor | Quantized | None) -> None:
    """For eager calls, which hand raw addresses to kernels."""
    for name, tensor in _tensors(values):
        if tensor.is_meta or tracing.is_wrapper(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__} on {tensor.device}, with no memory to read; pass a plain tensor"
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; call resolve_neg() on it")
        tracing.check_own_memory(name, tensor)


def are_ordinary(*values: Any) -> bool:
    """Whether these are plain tensors of one wide type on one device, and torch is in no special mode."""
    first = values[0]
    return (
        not tracing.is_traced()
        and all(
            type(x) in (Tensor, torch.nn.Parameter)
            and (x.dtype, x.device, x.layout) == (first.dtype, first.device, torch.strided)
            and not (x.is_nested or x.is_neg() or tracing.lacks_memory(x))
            for x in values
        )
        and first.dtype in WIDE
        and first.device.type in ("cuda", "cpu")
    )
