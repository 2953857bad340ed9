"""The operations' argument checks. They take descriptions, or tensors, and torch.compile can trace them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base import formats, torch_private, tracing
from finegemm.base.formats import COLUMN_BLOCK, E4M3, ROW_BLOCK, SQUARE_BLOCK, WHOLE, Format
from finegemm.base.groups import MOST_GROUPS, room_for_blocks
from finegemm.base.layout import Layout
from finegemm.base.operand import Described, Operand
from finegemm.base.quantized import Quantized, stored

Shaped = Tensor | Described

HALVES = (torch.bfloat16, torch.float16)
RESULT_TYPES: tuple[torch.dtype, ...] = (*HALVES, torch.float32)
FLOATS = (*RESULT_TYPES, torch.float64)
HIGH_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)
INDEX_TYPES = (torch.int32, torch.int64)
LONGEST_AXIS = 2**30
NORM_WEIGHT = "rms_norm's weight"


def _names(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype) for dtype in dtypes)


def type_name(value: Any) -> str:
    """Of the argument that the user passed."""
    return (
        "Tensor" if isinstance(value, Layout) else "Quantized" if isinstance(value, Operand) else type(value).__name__
    )


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] | None = None, also: str = "") -> None:
    if not isinstance(value, Layout):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type_name(value)}; expected a torch.Tensor{also}")
        if not torch.compiler.is_compiling() and (value.layout != torch.strided or value.is_nested):
            raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if dtypes is not None and value.dtype not in dtypes:
        advice = ". Wrap FP8 data and its scales in a finegemm.Quantized" if value.dtype == E4M3 and also else ""
        raise TypeError(f"{name} is {value.dtype}; expected {_names(dtypes)}{also}{advice}")


def check_quantized(name: str, value: Operand, in_groups: bool = False) -> None:
    data, scales, format, sides, zero_points, global_scale = value
    if sides and not in_groups:
        raise ValueError(f"{name} was quantised with offs, which serves only where grouped_mm's groups split the sum")
    # module.to(dtype) casts parameters in place, behind the back of a Quantized that wraps them.
    assert scales is not None
    fits = scales.shape == format.scales_shape(format.values_shape(data.shape)) and scales.device == data.device
    if third := zero_points or global_scale:
        shape, dtype = (scales.shape, torch.uint8) if zero_points else ((*data.shape[:-2], 1, 1), torch.float32)
        fits = fits and third.shape == shape and third.dtype == dtype and third.device == data.device
    if data.dtype != format.dtype or scales.dtype not in format.scale_types or not fits:
        raise ValueError(
            f"{name}'s data or scales were cast, moved or reshaped after it was made; make a new Quantized"
        )


def check_device(name: str, value: Shaped, other_name: str, other: Shaped) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device} and {other_name} on {other.device}; move them to one device")


def check_shape(name: str, value: Shaped, shape: tuple[int | None, ...], other_name: str, other: Shaped) -> None:
    """None stands for any size. The others follow from `other`, which must be on the same device."""
    check_device(name, value, other_name, other)
    if value.ndim != len(shape) or any(n is not None and n != own for n, own in zip(shape, value.shape, strict=True)):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} and {other_name} {tuple(other.shape)}; expected ({expected})"
        )
    check_size(name, value.shape)


def check_size(name: str, shape: Sequence[int]) -> None:
    for size in shape:
        if size > LONGEST_AXIS:
            raise ValueError(f"{name} has shape {tuple(shape)}; an axis may be at most 2**30 long, so split the call")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, int) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def requested_format(fp8: bool) -> Format | None:
    """What a product's keywords ask its float weights to be quantised to."""
    if fp8 is not False:
        check_switch("fp8", fp8)
    return formats.fp8() if fp8 else None


def running_format(requested: Format | None, *operands: Shaped) -> Format | None:
    """What a float right operand is quantised to, if float operands are. The last Quantized operand has the last word.

    FP8 in blocks of 128 or by row asks for its like. Other formats are widened, and leave a float operand as it is.
    """
    power_of_two = False
    for format in [x.format for x in operands if isinstance(x, Operand)]:
        power_of_two = power_of_two or format.power_of_two
        if format.is_square_fp8 if format.across else format.is_plain_fp8:
            requested = formats.fp8(SQUARE_BLOCK if format.is_block_fp8 else (WHOLE, 1))
    return requested._replace(power_of_two=True) if requested is not None and power_of_two else requested


def float_type(*operands: Any) -> torch.dtype:
    """That of the first operand that is not Quantized; BF16 if there is none."""
    return [*(x.dtype for x in operands if isinstance(x, (Tensor, Layout))), torch.bfloat16][0]


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, (Tensor, Layout)) and x.requires_grad for x in values)


def norm_parts(rms_norm: Any) -> tuple[Any, Any]:
    """The weight and eps of the keyword, which are None if it is."""
    if rms_norm is None:
        return None, None
    if not isinstance(rms_norm, (tuple, list)) or len(rms_norm) != 2:
        raise TypeError(f"rms_norm is a {type(rms_norm).__name__} that is no pair; expected (weight, eps)")
    if rms_norm[0] is None:
        raise TypeError("rms_norm's weight is None; expected a torch.Tensor, which may be all ones")
    return rms_norm[0], rms_norm[1]


def check_norm(name: str, x: Described, weight: Layout | None, eps: Any) -> None:
    if weight is None:
        return
    if isinstance(x, Operand):
        raise TypeError(f"{name} is a Quantized, but rms_norm needs floats; pass rms_norm to quantize instead")
    if x.dtype not in RESULT_TYPES:
        raise TypeError(f"{name} is {x.dtype}, but rms_norm takes {_names(RESULT_TYPES)}")
    check_tensor(NORM_WEIGHT, weight, RESULT_TYPES)
    check_shape(NORM_WEIGHT, weight, x.shape[-1:], name, x)
    if isinstance(eps, bool) or not isinstance(eps, (int, float)):
        raise TypeError(f"rms_norm's eps is a {type(eps).__name__}; expected a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"rms_norm's eps is {eps}; expected a finite number that is not negative")


def check_sizes(offs: Shaped | None, counts: Shaped | None, other_name: str, other: Shaped) -> None:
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


def check_quantize(x: Layout, offs: Layout | None, counts: Layout | None, out: Operand | None, format: Format) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}; expected at least two axes, so use x[None] for one row")
    check_size("x", x.shape)
    check_sizes(offs, counts, "x", x)
    block = format.public_block
    if misfit := format.misfit(x.shape):
        raise ValueError(f"x has shape {x.shape}, but {misfit}")
    if format.name != "fp8" and not (offs is None and counts is None):
        raise ValueError(f"format is {format.name!r}, but offs and counts need 'fp8'; leave them out")
    if offs is not None and (x.ndim != 2 or block not in (COLUMN_BLOCK, SQUARE_BLOCK)):
        raise ValueError(
            f"x has shape {x.shape} and block is {block}; offs needs two axes and block=(128, 1) or (128, 128). "
            "Blocks of one row need no offs"
        )
    if counts is not None and (x.ndim != 3 or x.shape[0] != counts.shape[0] or block != ROW_BLOCK):
        raise ValueError(
            f"x has shape {x.shape} and block is {block}; "
            f"counts needs shape ({counts.shape[0]}, rows, columns) and block=(1, 128)"
        )
    if out is None:
        return

    if not isinstance(out, Operand):
        raise TypeError(f"out is a {type_name(out)}; expected a finegemm.Quantized")
    check_quantized("out", out, in_groups=offs is not None)
    check_device("out", out, "x", x)
    if (out.format.name, out.format.zero_points, out.format.global_scale) != (format.name, False, format.global_scale):
        needs = " with a global_scale" * format.global_scale + " without zero_points" * (format.name == "int4")
        raise ValueError(f"out has format {out.format.name!r}; expected {format.name!r}{needs}")
    if out.scales and out.scales.dtype == formats.E8M0 and not format.power_of_two:
        raise ValueError("out has e8m0 scales; pass power_of_two=True, and an out that was made with it")
    if out.shape != x.shape or out.format.text != format.text:
        raise ValueError(
            f"out has shape {out.shape}, block {out.format.public_block} and power_of_two={out.format.power_of_two}; "
            f"expected {x.shape}, {block} and {format.power_of_two}"
        )
    if offs is not None and (not out.sides or out.data.shape[0] != 128 * room_for_blocks(x.shape[0], offs.shape[0])):
        raise ValueError(f"out has no room for these groups; pass a result of quantize with {offs.shape[0]} offs")


class Result(NamedTuple):
    """Of a product."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format | None  # as running_format gives it


def product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """As torch.matmul's: the batch axes broadcast, and a vector's axis does not come back."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"a has shape {tuple(a)} and b {tuple(b)}; {reason}")

    if not a or not b:
        raise refusal("expected at least one axis in each")
    b_rows = b[-2] if len(b) > 1 else b[0]
    if a[-1] != b_rows:
        advice = "; for weights stored as [N, K], pass b.mT" if a[-1] == b[-1] else ""
        raise refusal(f"a's {a[-1]} columns must match b's {b_rows} rows{advice}")
    batch = [*[1] * (len(b) - max(len(a), 2)), *a[:-2]]
    for axis in range(2 - len(b), 0):
        if batch[axis] == 1:
            batch[axis] = b[axis - 2]
        elif b[axis - 2] != 1 and b[axis - 2] != batch[axis]:
            raise refusal("their batch axes must be equal or 1")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def check_blocks(name: str, format: Format, k_side: int) -> None:
    if format.block[k_side] == 1 and not format.across:
        span, other = ("span 128 of", " or (128, 128)") if format.is_block_fp8 else ("run along", "")
        raise ValueError(
            f"{name} has blocks of {format.public_block}, but a block must {span} the summed axis; "
            f"quantize it with block={format.mT.public_block}{other}"
        )


def check_operands(
    a: Described, b: Described, in_groups: bool = False, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    for name, operand, k_side in (("a", a, 1), ("b", b, 0)):
        if not isinstance(operand, Operand):
            check_tensor(name, operand, dtypes, also=", or a finegemm.Quantized")
        else:
            check_quantized(name, operand, in_groups)
            check_blocks(name, operand.format, k_side)
        check_size(name, operand.shape)
    check_device("b", b, "a", a)


def check_out(
    out: Layout | None,
    out_dtype: torch.dtype | None,
    default: Result,
    allowed: tuple[torch.dtype, ...],
    inputs: dict[str, Any],
) -> Result:
    """`inputs` starts with one that is not None. If they have a "residual", its type is the result's."""
    if out_dtype is not None and out_dtype not in allowed:
        raise TypeError(f"out_dtype is {out_dtype}; expected {_names(allowed)} for these operands")
    if (residual := inputs.get("residual")) is not None:
        check_tensor("residual", residual, allowed)
        check_device("residual", residual, *next(iter(inputs.items())))
        if residual.shape != default.shape:
            raise ValueError(f"residual has shape {residual.shape}; expected the result's, {default.shape}")
        if (asked := out_dtype or getattr(out, "dtype", residual.dtype)) != residual.dtype:
            raise TypeError(f"residual is {residual.dtype}, but the result is to be {asked}; give both one dtype")
        out_dtype = residual.dtype
    if out is None:
        return Result(default.shape, out_dtype or default.dtype, default.format)
    check_tensor("out", out, (out_dtype,) if out_dtype else allowed)
    check_device("out", out, *next(iter(inputs.items())))
    if out.shape != default.shape:
        raise ValueError(f"out has shape {out.shape}; expected {default.shape}")
    if needs_gradient(*inputs.values(), out):
        raise ValueError("out cannot be used while an argument needs a gradient; drop out, or use torch.no_grad()")
    return Result(default.shape, out.dtype, default.format)


class Keywords(NamedTuple):
    """The choices that all products share."""

    out_dtype: torch.dtype | None = None
    accumulate: bool = False
    format: Format | None = None  # as requested_format gives it


def check_result(
    a: Described,
    b: Described,
    out: Layout | None,
    bias: Layout | None,
    keywords: Keywords,
    shape: tuple[int, ...],
    bias_shapes: Sequence[tuple[int, ...]] = (),
    weight: Layout | None = None,
    residual: Layout | None = None,
) -> Result:
    check_switch("accumulate", keywords.accumulate)
    format, default, allowed = running_format(keywords.format, a, b), torch.bfloat16, RESULT_TYPES
    if format is None and isinstance(a, Layout) and isinstance(b, Layout):
        if a.dtype != b.dtype:
            raise TypeError(f"a is {a.dtype} and b is {b.dtype}; cast them to one dtype")
        default, allowed = a.dtype, RESULT_TYPES if a.dtype in HALVES else (a.dtype,)
    elif format is None and (default := float_type(a, b)) not in RESULT_TYPES:
        name, other = ("a", "b") if isinstance(a, Layout) else ("b", "a")
        raise TypeError(f"{name} is {default}, but {other} is widened to at most float32; cast it, or pass fp8=True")

    if bias is not None:
        check_tensor("bias", bias, allowed)
        check_device("bias", bias, "a", a)
        if not any(bias.shape == bias_shape for bias_shape in bias_shapes):
            expected = " or ".join(map(str, bias_shapes))
            raise ValueError(f"bias has shape {bias.shape}; expected {expected}, one value for each column")
    if keywords.accumulate and out is None:
        raise ValueError("accumulate is True, but there is no out to add to; pass out")
    if keywords.accumulate and residual is not None:
        raise ValueError("accumulate is True and there is a residual; pass one of them, or add the two beforehand")
    inputs = {"a": a, "b": b, "bias": bias, NORM_WEIGHT: weight, "residual": residual}
    return check_out(out, keywords.out_dtype, Result(shape, default, format), allowed, inputs)


def check_matmul(a: Described, b: Described, out: Layout | None, bias: Layout | None, *others: Any) -> Result:
    """Then the norm's weight, the residual, eps and the Keywords."""
    (weight, residual, eps), keywords = others[:3], Keywords(*others[3:])
    is_scaled = keywords.format is not None or isinstance(a, Operand) or isinstance(b, Operand)
    check_operands(a, b, dtypes=FLOATS if is_scaled else (*HALVES, *HIGH_PRECISION))
    shape = product_shape(a.shape, b.shape)
    check_norm("a", a, weight, eps)
    return check_result(a, b, out, bias, keywords, shape, [(b.shape[-1] if b.ndim > 1 else 1,)], weight, residual)


def _tensors(values: dict[str, Tensor | Quantized | None]) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, x in values.items() for tensor in stored(x) if tensor is not None]


def check_traceable(**values: Tensor | Quantized | None) -> None:
    """Refuses what would pass through one of our operators unnoticed, and leave a wrong result."""
    transformed, has_tangents = torch_private.is_under_functorch(), torch_private.may_have_tangents()
    if torch.compiler.is_dynamo_compiling():  # it cannot look at the tensors
        if transformed or has_tangents:
            raise RuntimeError("finegemm cannot be compiled under torch.func or forward-mode differentiation")
        return
    if torch_private.is_jit_tracing():
        raise RuntimeError("torch.jit.trace cannot record finegemm's kernels; use torch.export or torch.compile")
    for name, tensor in _tensors(values):
        if torch_private.is_functorch_wrapper(tensor) or (transformed and needs_gradient(tensor)):
            raise TypeError(
                f"{name} takes part in a transform of torch.func, such as vmap, grad or functionalize, which finegemm "
                "does not support; use batch axes and torch.autograd"
            )
        if has_tangents and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise TypeError(f"{name} has a tangent, but finegemm has no forward-mode derivative for this call")


def _is_wrapped(x: Tensor) -> bool:
    return x.is_meta or tracing.is_wrapper(x) or torch_private.is_functorch_wrapper(x)


def is_plain(x: Any) -> bool:
    """Whether it is a tensor whose values lie at its address, where a kernel can read them."""
    is_dense = isinstance(x, Tensor) and not _is_wrapped(x) and x.layout == torch.strided and not x.is_nested
    return is_dense and not (x.is_neg() or tracing.lacks_memory(x))


def check_plain(**values: Tensor | Quantized | None) -> None:
    for name, tensor in _tensors(values):
        if _is_wrapped(tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__} on {tensor.device}, with no memory to read; pass a plain tensor"
            )
        check_tensor(name, tensor)
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; call resolve_neg() on it")
        tracing.check_own_memory(name, tensor)


def are_ordinary(*values: Any) -> bool:
    """Whether these are plain tensors of one high-precision type on one device, and torch is in no special mode."""
    first = values[0]
    return (
        not tracing.is_traced()
        and all(
            type(x) in (Tensor, torch.nn.Parameter)
            and (x.dtype, x.device) == (first.dtype, first.device)
            and is_plain(x)
            for x in values
        )
        and first.dtype in HIGH_PRECISION
        and first.device.type in ("cuda", "cpu")
    )
