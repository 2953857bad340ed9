"""What `quantize` computes, bit for bit. Beyond FP8 it follows compressed-tensors, unless FP16 over- or underflows."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.base.formats import E2M1_VALUES, E4M3, E8M0, SMALLEST_AMAX, USUAL_ZERO_POINT, WHOLE, Format, format_of
from finegemm.base.quantized import Quantized, from_parts

LARGEST_E4M3, LARGEST_E2M1 = 448.0, 6.0


def quantize(
    x: Tensor,
    block: Any = None,
    power_of_two: bool = False,
    smallest_amax: float = SMALLEST_AMAX,
    format: str = "fp8",
) -> Quantized:
    found = format_of(format, (1, 128) if block is None and format == "fp8" else block, power_of_two)
    x = x.float() if x.dtype == torch.float64 else x
    return rounded(x, found, found.scale_dtype_for(x.dtype), matrix_amax(x, found), smallest_amax)


def matrix_amax(x: Tensor, format: Format) -> Tensor | None:
    """If the format needs it. Under NVFP4 a value that is not finite shows in its own block only."""
    if format.name != "nvfp4" and format.block != (WHOLE, WHOLE):
        return None
    magnitudes = x.abs().nan_to_num(0, 0) if format.name == "nvfp4" else x.abs()
    return pad(magnitudes.flatten(-2), (0, 1)).amax(-1)[..., None, None]


def rounded(
    x: Tensor, format: Format, scale_dtype: torch.dtype, largest: Tensor | None, smallest_amax: float
) -> Quantized:
    """`x` may be some rows of a matrix whose `matrix_amax` is `largest`."""
    if format.packing[0] == 2:
        return rounded(x.mT, format.mT, scale_dtype, largest, smallest_amax).mT
    *batch, rows, columns = x.shape
    down, across = format.scales_shape(x.shape)[-2:]
    height, width = (max(n, 1) if side == WHOLE else side for side, n in zip(format.block, x.shape[-2:], strict=True))
    padded = pad(x, (0, across * width - columns, 0, down * height - rows)).contiguous()
    blocks, largest = (
        padded.view(*batch, down, height, across, width),
        largest if largest is None else largest[..., None, None],
    )
    amax = blocks.abs().amax((-3, -1), keepdim=True) if largest is None or format.name == "nvfp4" else largest

    extra: tuple[Tensor, ...] = ()
    if format.name == "fp8":
        scales = _fp8_scales(amax.float().clamp(min=smallest_amax), format)
        scales = (scales.clamp(min=2.0**-24) if scale_dtype == torch.float16 else scales).to(scale_dtype)  # never zero
        ratios = blocks.float() * scales.reciprocal() if format.is_block_fp8 else blocks.float() / scales.float()
    elif format.name == "nvfp4":
        assert largest is not None
        factor = _nvfp4_factor(largest)
        scales, extra = _nvfp4_scales(amax, factor), (factor.reciprocal()[..., 0, 0],)
        ratios, format = blocks / (scales.float() / factor), format._replace(global_scale=True)
    elif format.element in ("e2m1", "e4m3"):
        scales = _mx_scales(amax.float(), format).view(scale_dtype)
        ratios = blocks / scales.view(E8M0).float()
    else:
        scales = _divided(amax, 2 ** (format.bits - 1) - 0.5).to(scale_dtype)
        ratios = blocks / (scales := torch.where(scales == 0, torch.finfo(scale_dtype).eps, scales))
    data = encoded(ratios.view(padded.shape)[..., :rows, :columns], format)
    return from_parts((data, scales[..., 0, :, 0], *extra), format)


def _divided(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_full((), divisor)  # on a GPU, torch would multiply by a number's reciprocal


def _fp8_scales(amax: Tensor, format: Format) -> Tensor:
    scales = amax * (1 / LARGEST_E4M3) if format.is_block_fp8 else _divided(amax, LARGEST_E4M3)
    if not format.power_of_two:
        return scales
    rounded_up = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded_up)


def _nvfp4_factor(largest: Tensor) -> Tensor:
    """In the source's type. FP16 overflows for a matrix below 0.041, which compressed-tensors then leaves unscaled."""
    own, wide = (LARGEST_E4M3 * LARGEST_E2M1 / x for x in (largest, largest.float()))
    return torch.where(own.isfinite(), own, wide).nan_to_num(1, 1)


def _nvfp4_scales(amax: Tensor, factor: Tensor) -> Tensor:
    scales = (factor * _divided(amax, LARGEST_E2M1)).clamp(max=LARGEST_E4M3).to(E4M3).float()
    return torch.where(amax.isfinite(), torch.where(scales == 0, 0.125, scales), torch.nan).to(E4M3)


def _mx_scales(amax: Tensor, format: Format) -> Tensor:
    """The bytes that put amax into the elements' top binade, or the one below if its significand is 1.75 or more."""
    exponents = ((amax.view(torch.int32) + 0x200000) >> 23).clamp(max=254) - (2 if format.bits == 4 else 8)
    return torch.where(amax.isfinite(), exponents.clamp(min=0), 255).to(torch.uint8)


def encoded(ratios: Tensor, format: Format) -> Tensor:
    """To nearest, with ties to even, and saturating."""
    if format.element == "e4m3":
        return ratios.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(E4M3)
    if format.element == "e2m1":
        codes, magnitudes = (ratios.signbit() & ~ratios.isnan()).to(torch.uint8) << 3, ratios.abs()
        for code, (low, high) in enumerate(itertools.pairwise(E2M1_VALUES)):
            codes += magnitudes >= (low + high) / 2 if code % 2 else magnitudes > (low + high) / 2
    else:
        most = 2 ** (format.bits - 1)
        codes = ratios.nan_to_num(0).clamp(-most, most - 1).round().to(torch.int8)
        if format.bits == 8:
            return codes
        codes = (codes + USUAL_ZERO_POINT).view(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4
