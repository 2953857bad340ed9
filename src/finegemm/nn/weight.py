"""A layer's matrix: float values, or quantised data with its scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import E4M3, E8M0, SCALE_TYPES, USUAL_ZERO_POINT, Format, dtype_name, format_of, fp8
from finegemm.base.quantized import Quantized, from_parts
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


def nibbles(data: Tensor) -> Tensor:
    """The two codes of each byte, side by side."""
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _columns(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-1, order.long().unsqueeze(-2).expand_as(x))


class Weight(NamedTuple):
    """[N, K]. Its tensors may have batch axes."""

    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    # Products multiply by NVFP4's global scale, and checkpoints hold a divisor. In FP32, 1 / (1 / x) need not be x.
    global_scale: Tensor | None = None
    global_divisor: Tensor | None = None
    permutation: Tensor | None = None  # GPTQ's desc_act: column j of the data meets the input's column permutation[j]
    format: Format = fp8()  # if there are scales

    @classmethod
    def blank(cls, like: Tensor, format: Format) -> "Weight":
        """With room for those float values, once they are quantised."""

        def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=like.device)

        data = empty(format.data_shape(like.shape), format.dtype)
        scales = empty(format.scales_shape(like.shape), cls(like).scale_dtype(format))
        both = [empty((*like.shape[:-2], 1, 1), torch.float32) if format.global_scale else None for _ in range(2)]
        return cls(data, scales, global_scale=both[0], global_divisor=both[1], format=format)

    @classmethod
    def of(cls, values: Tensor, format: Format, amax: Tensor | None = None) -> "Weight":
        """Those float values, quantised. `amax` is as for `fill`."""
        (result := cls.blank(values, format)).fill(cls(values), amax)
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape) if self.scales is None else self.format.values_shape(self.data.shape)

    @property
    def quantized(self) -> Quantized:
        """Its columns are in the order of the data."""
        parts = tuple(x for x in self[:4] if isinstance(x, Tensor))
        return from_parts(parts, self.format._replace(zero_points=self.zero_points is not None))

    def scale_dtype(self, format: Format) -> torch.dtype:
        """In which a layer of that format holds the scales that it copies from this, or makes of it."""
        if self.scales is not None and self.scales.dtype in format.scale_types:
            return self.scales.dtype
        dtype = format.scale_dtype_for(self.data.dtype)
        return torch.uint8 if dtype == E8M0 else dtype

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        return Weight._make([*(function(x) if isinstance(x, Tensor) else None for x in self[:-1]), self.format])

    def select(self, index: int) -> "Weight":
        return self.map(lambda x: x[index])

    def with_room(self, scale_dtype: torch.dtype, zero_points: bool, permutation: bool) -> "Weight":
        """With scales of that type, and with or without the optional parts. New ones leave the values as they are."""
        assert self.scales is not None
        scales, points, order = self.scales, self.zero_points, self.permutation
        if scales.dtype != scale_dtype:
            scales = scales.float().to(scale_dtype)
        if zero_points and points is None:
            points = torch.full_like(scales, USUAL_ZERO_POINT, dtype=torch.uint8)
        if permutation and order is None:
            *batch, _, columns = self.shape
            order = torch.arange(columns, dtype=torch.int32, device=scales.device).repeat(*batch, 1)
        return self._replace(
            scales=scales, zero_points=points if zero_points else None, permutation=order if permutation else None
        )

    def by_group(self, g_idx: Tensor) -> "Weight":
        """INT4 whose column k is in the group g_idx[k], with its columns sorted by group."""
        *batch, _, columns = self.shape
        if g_idx.is_floating_point() or g_idx.shape != (*batch, columns):
            raise ValueError(f"is {g_idx.dtype} of shape {tuple(g_idx.shape)}; expected integers, {(*batch, columns)}")
        groups, order = g_idx.to(self.data.device).sort(stable=True)
        if not (groups == torch.arange(columns, device=groups.device) // self.format.block[1]).all():
            raise ValueError(f"does not put {min(self.format.block[1], columns)} columns in each group")
        if torch.equal(groups, g_idx.to(groups.device)):
            return self
        return self._replace(data=paired(_columns(nibbles(self.data), order)), permutation=order.int())

    def g_idx(self) -> tuple["Weight", Tensor]:
        """Undoes `by_group`."""
        assert self.permutation is not None
        places = self.permutation.argsort()
        data = paired(_columns(nibbles(self.data), places))
        return self._replace(data=data, permutation=None), (places // self.format.block[1]).int()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.data.to(dtype) if self.scales is None else self.quantized.dequantize(dtype)
        return values if self.permutation is None else _columns(values, self.permutation.argsort())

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
        self.fill(Weight(self.data.new_empty(self.shape, dtype=torch.float32).uniform_(-bound, bound)))

    @torch.no_grad()
    def fill(self, source: "Weight", amax: Tensor | None = None) -> None:
        """Copies, quantises or dequantises, as the two forms need. It has room for whatever the source has.

        NVFP4 then takes its global scale from `amax`, one for each matrix, if that is larger than the matrix's own.
        """
        if self.data.is_meta:
            return
        if self.scales is None:
            self.data.copy_(source.data if source.scales is None else source.dequantize())
            return
        if source.scales is not None:
            source = source.with_room(self.scales.dtype, self.zero_points is not None, self.permutation is not None)
            for own, given in zip(self[:-1], source[:-1], strict=True):
                if isinstance(own, Tensor) and isinstance(given, Tensor):
                    own.copy_(given)
            return
        if self.zero_points is not None:
            self.zero_points.fill_(USUAL_ZERO_POINT)
        values = source.data.to(self.data.device)
        values = values if self.permutation is None else _columns(values, self.permutation)
        if amax is not None and self.global_scale is not None:  # as one more row, which is then dropped
            row = amax.to(values)[..., None, None].expand(*values.shape[:-2], 1, values.shape[-1])
            longer = Weight.of(torch.cat((values, row), -2), self.format)
            assert longer.scales is not None
            return self.fill(longer._replace(data=longer.data[..., :-1, :], scales=longer.scales[..., :-1, :]))
        name, block = self.format.name, self.format.public_block
        power_of_two = self.format.power_of_two or self.scales.dtype == E8M0
        out = Quantized(self.data, self.scales, block, power_of_two, format=name, global_scale=self.global_scale)
        quantize(values, block, format=name, power_of_two=power_of_two, out=out)
        if self.global_scale is not None and self.global_divisor is not None:
            torch.reciprocal(self.global_scale, out=self.global_divisor)
            torch.reciprocal(self.global_divisor, out=self.global_scale)  # as after saving and loading
