"""How a scaled operand is stored, as the decoder of kernels/decoding.py is told."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from finegemm.backends.triton.launch import Size, matrices
from finegemm.backends.triton.targets import Target
from finegemm.base.formats import E4M3, E8M0, WHOLE
from finegemm.base.operand import Operand

_SCALES_IN_BYTES = {E8M0: "e8m0", torch.uint8: "e8m0", E4M3: "e4m3"}


@dataclass(frozen=True)
class Encoding:
    """One constant of a kernel."""

    element: str
    bits: int
    scale_type: str  # "e8m0", "e4m3" or "float"
    rows_per_scale: int
    group: int  # the values along K under one scale
    span: int  # the largest power of two that divides it
    in_words: bool  # each row of the data is whole, aligned 32-bit words
    scale_vector: int  # so many neighbouring scales, or zero points, are aligned together
    in_ptx: bool

    @property
    def is_rowwise(self) -> bool:
        return self.group == WHOLE


def encoded_arguments(name: str, index: int, third: int, x: Operand, target: Target) -> dict[str, Any]:
    """The data's address is at `index`, the scales' follows it, and the zero points' or global scale's is `third`."""
    assert x.scales
    format, scale_type = x.format, _SCALES_IN_BYTES.get(x.scales.dtype, "float")
    in_quads = all(part.has_aligned_quads and not part.misalignment for part in (x.scales, x.zero_points) if part)
    encoding = Encoding(
        format.element,
        format.bits,
        scale_type,
        *format.block,
        span=math.gcd(format.block[1], WHOLE),
        in_words=x.data.has_aligned_quads,
        scale_vector=4 if in_quads else 1,
        in_ptx=target.capability > 0,
    )
    return {
        name: matrices(index, x.data, torch.uint8),
        f"{name}_scales": matrices(index + 1, x.scales, None if scale_type == "float" else torch.uint8, in_quads),
        "zero_points": matrices(third, x.zero_points, vectors=in_quads),
        "global_scale": matrices(third, x.global_scale, vectors=False),
        "widths": (Size(x.data.shape[2]), x.scales.shape[2]),
        "ENCODING": encoding,
    }
