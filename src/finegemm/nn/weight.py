"""A layer's matrix: float values, or quantised data with its scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import E4M3, E8M0, SCALE_TYPES, USUAL_ZERO_POINT, Format, dtype_name, format_of, fp8
from finegemm.base.quantized import Quantized
from finegemm.ops.checks import FLOATS
from finegemm.ops.quantize import quantize


def format_for_layers(name: Any, block: Any, trainable: bool) -> Format:
    """From a user's arguments."""
    format = format_of(name, block)
    if format.block[1] == 1 or (format.is_block_fp8 and format != fp8()):
        expected = "(128, 128), (32, 32), (1, 32), (1, None) or (None, None)" if name == "fp8" else "blocks along a row"
        raise ValueError(f"block is {block!r}; expected {expected} for a layer's weights")
    if trainable and format != fp8():
        raise ValueError(
            f"format is {title(format)}, which is for frozen layers; training needs {title(fp8())}. "
            "Make a layer with trainable=False, or convert without training=True"
        )
    return format._replace(global_scale=name == "nvfp4")


def title(format: Format) -> str:
    return f"{format.name} in blocks of {format.public_block}"


class Weight(NamedTuple):
    """Its tensors may have batch axes."""

    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    # Products multiply by NVFP4's global scale, and checkpoints hold a divisor. In FP32, 1 / (1 / x) need not be x.
    global_scale: Tensor | None = None
    global_divisor: Tensor | None = None
    format: Format = fp8()  # if there are scales

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape) if self.scales is None else self.format.values_shape(self.data.shape)

    def select(self, index: int) -> "Weight":
        return Weight._make([*(None if x is None else x[index] for x in self[:-1]), self.format])

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Why this cannot be the values of a matrix of that shape, if it cannot. Meta tensors will do."""
        data, scales, format = self.data, self.scales, self.format
        if data.dtype not in (format.dtype, *FLOATS):
            return f"is {data.dtype}; expected {dtype_name(format.dtype)} or a float type"
        if scales is None and data.dtype == format.dtype:
            return f"is {'FP8' if data.dtype == E4M3 else data.dtype}, but its scales are missing"
        if scales is not None and data.dtype != format.dtype:
            return f"is {data.dtype}, but has scales; expected {dtype_name(format.dtype)}"
        if tuple(data.shape) != (expected := tuple(shape) if scales is None else format.data_shape(shape)):
            return f"has shape {tuple(data.shape)}; expected {expected}"
        types = SCALE_TYPES if format.name == "fp8" else format.scale_types
        if scales is not None and (scales.dtype not in types or tuple(scales.shape) != format.scales_shape(shape)):
            return (
                f"has {scales.dtype} scales of shape {tuple(scales.shape)}; expected "
                f"{'floats' if len(types) > 2 else dtype_name(types[-1])} of shape {format.scales_shape(shape)}, "
                f"for {title(format)}"
            )
        return None

    def draw(self, bound: float) -> None:
        """Uniform values, from -bound to bound."""
        if not self.data.is_meta:
            self.fill(Weight(self.data.new_empty(self.shape, dtype=torch.float32).uniform_(-bound, bound)))

    @torch.no_grad()
    def fill(self, source: "Weight") -> None:
        """Copies, quantises or dequantises, as the two forms need. It has room for whatever the source has."""
        if self.scales is None:
            values = source.data if source.scales is None else Quantized(source.data, source.scales).dequantize()
            self.data.copy_(values)
            return
        if self.zero_points is not None:
            self.zero_points.fill_(USUAL_ZERO_POINT)
        if source.scales is not None:
            for own, given in zip(self[:-1], source[:-1], strict=True):
                if isinstance(own, Tensor) and isinstance(given, Tensor):
                    own.copy_(given if given.dtype == own.dtype else given.float())
            return
        name, block = self.format.name, self.format.public_block
        power_of_two = self.format.power_of_two or self.scales.dtype == E8M0
        out = Quantized(self.data, self.scales, block, power_of_two, format=name, global_scale=self.global_scale)
        quantize(source.data.to(self.data.device), block, format=name, power_of_two=power_of_two, out=out)
        if self.global_scale is not None and self.global_divisor is not None:
            torch.reciprocal(self.global_scale, out=self.global_divisor)
            torch.reciprocal(self.global_divisor, out=self.global_scale)  # as after saving and loading
