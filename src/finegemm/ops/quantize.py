"""`quantize`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.interface import Quantization
from finegemm.base import options
from finegemm.base.layout import contiguous_strides, layout_of, padded_strides
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8, Block, Quantized, scales_shape, unchecked
from finegemm.ops import library
from finegemm.ops.aliasing import check_distinct_elements, overlap_check
from finegemm.ops.calls import dtype_name, keep, monitored, signature
from finegemm.ops.checks import LONGEST_AXIS, check_plain, check_quantize

Route = Callable[[Tensor, Quantized | None], Quantized]
_routes: dict[Hashable, Route] = {}


def quantize(
    x: Tensor, block: Block = (1, 128), *, power_of_two: bool = False, out: Quantized | None = None, **settings: Any
) -> Quantized:
    """Rounds `x` to FP8 e4m3, with one FP32 scale for each block of its last two axes. No gradient flows through it.

    Args:
        x: a float tensor [..., rows, columns], in any strides.
        block: (1, 128) for a left operand, (128, 1) for a right one, (128, 128) for either.
        power_of_two: round each scale up to a power of two.
        out: a Quantized of the same shape, block and power_of_two to write into.
        **settings: as in `finegemm.settings`, for this call.
    """
    if torch.compiler.is_compiling():
        block = check_quantize(x, block, power_of_two, out)
        result = _allocator(x, block, power_of_two)() if out is None else out
        arguments = result.data, result.scales, x.detach(), list(block), power_of_two
        torch.ops.finegemm.quantize_into(*arguments, *library.setting_arguments(settings))
        return result

    chosen = options.current(settings)
    try:
        key = signature(x), signature(out), tuple(block), power_of_two, chosen
        route = _routes.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check_quantize(x, block, power_of_two, out)  # names the argument at fault
        check_plain(x=x, out=out)
        raise
    if route is None:
        route = keep(
            _routes, key, _find_route(x, check_quantize(x, block, power_of_two, out), power_of_two, out, chosen)
        )
    return route(x, out)


def _allocator(x: Tensor, block: Block, power_of_two: bool, row_major: bool | None = None) -> Callable[[], Quantized]:
    """Makes results laid out as `matmul` reads them fastest: the data runs along the blocks, in aligned
    rows, and one-row blocks have their scales running across the rows."""
    if row_major is None:
        row_major = block[0] == 1 or (block[1] != 1 and (x.stride(-2) != 1 or x.stride(-1) == 1))
    shape = tuple(x.shape) if row_major else (*x.shape[:-2], x.shape[-1], x.shape[-2])
    stored_block = block if row_major else (block[1], block[0])
    blocks = scales_shape(shape, stored_block)
    data_strides, device = padded_strides(shape, FP8), x.device
    if stored_block[0] == 1:
        row_strides = contiguous_strides(blocks[:-1])
        scale_strides = (*row_strides, padded_strides((1, row_strides[0] * blocks[0]), torch.float32)[0])
    else:
        scale_strides = contiguous_strides(blocks)

    new_data = partial(torch.empty_strided, shape, data_strides, dtype=FP8, device=device)
    new_scales = partial(torch.empty_strided, blocks, scale_strides, dtype=torch.float32, device=device)
    return lambda: unchecked(new_data(), new_scales(), stored_block, power_of_two, not row_major)


def quantizer(
    x: Tensor, block: Block, power_of_two: bool, settings: Settings, row_major: bool | None = None
) -> tuple[Callable[[Tensor], Quantized], Quantized]:
    """A function that quantises any tensor laid out like `x`, and a blank laid out like its results."""
    allocate = _allocator(x, block, power_of_two, row_major)
    blank = allocate()
    fill = _find_fill(x, blank, settings)
    return lambda x: fill(x, allocate()), blank


def _find_route(x: Tensor, block: Block, power_of_two: bool, out: Quantized | None, settings: Settings) -> Route:
    check_plain(x=x, out=out)
    if out is None:
        into_new, _ = quantizer(x, block, power_of_two, settings)
        return lambda x, _: into_new(x)

    check_distinct_elements("out.data", out._data)
    check_distinct_elements("out.scales", out._scales)
    fill = _find_fill(x, out, settings)
    check_data = overlap_check("out.data", out._data, {"x": x, "out.scales": out._scales})
    check_scales = overlap_check("out.scales", out._scales, {"x": x})

    def into_out(x: Tensor, out: Quantized | None) -> Quantized:
        assert out is not None
        check_data(out._data, x, out._scales)
        check_scales(out._scales, x)
        torch.autograd.graph.increment_version((out._data, out._scales))
        return fill(x, out)

    return into_out


def _find_fill(x: Tensor, out: Quantized, settings: Settings) -> Callable[[Tensor, Quantized], Quantized]:
    backend = backends.choose(settings.backend, x.device)
    block, power_of_two = out.block, out.power_of_two

    def again(x: Tensor, out: Quantized) -> Quantized:
        return quantize(x, block, power_of_two=power_of_two, out=out, **settings._asdict())

    def each_in_first_axis(x: Tensor, out: Quantized) -> Quantized:
        for i in range(len(x)):
            again(x[i], out[i])
        return out

    if x.numel() == 0:
        return lambda x, out: out
    if x.dtype == torch.float64:
        return lambda x, out: again(x.float(), out)
    # One-row blocks do not care where a matrix ends, so the whole batch can be one matrix.
    for row_axes in (x.ndim - 1 if block[0] == 1 else 1, 1):
        source, data, scales = (layout_of(tensor, row_axes) for tensor in (x, out.data, out.scales))
        if source and data and scales and max(source.shape) <= LONGEST_AXIS:
            break
    else:
        return each_in_first_axis

    job = Quantization(source, data, scales, block, power_of_two, x.device)
    name = f"quantize {block[0]}x{block[1]}"
    work = Work(
        name, tuple(x.shape), dtype_name(x.dtype), backend.NAME, "", 0, source.bytes + data.bytes + scales.bytes
    )
    run = monitored(lambda: backend.prepare_quantization(job, settings), work, x.device)

    def directly(x: Tensor, out: Quantized) -> Quantized:
        run(x, out._data, out._scales)
        return out

    return directly


@library.define("quantize_into(Tensor(a!) data, Tensor(b!) scales, Tensor x, int[] block, bool power_of_two")
def _quantize_into(data: Tensor, scales: Tensor, x: Tensor, block: Block, power_of_two: bool, **settings: Any) -> None:
    quantize(x, block, power_of_two=power_of_two, out=Quantized(data, scales, block, power_of_two), **settings)
