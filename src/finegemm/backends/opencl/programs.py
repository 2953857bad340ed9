"""The kernels' sources. Nothing here needs a device."""

import functools
from importlib import resources
from typing import NamedTuple

import torch

from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, UNIT
from finegemm.backends.opencl.config import Limits, Variant
from finegemm.base.formats import USUAL_ZERO_POINT, Format
from finegemm.base.moduli import MOST_MODULI, period

_DTYPES = "float8_e4m3fn", "float8_e8m0fnu", "bfloat16", "float16", "float32", "float64", "int8", "uint8", "int32"
TYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_DTYPES, 1)}
DECODERS = {"mxfp4": 1, "nvfp4": 2, "int4": 3, "int8": 4, "fp8": 5, "mxfp8": 5}  # of widening.cl, by format
WORDS = period(MOST_MODULI).bit_length() // 32 + 1  # of an emulated product's integers

# Each kernel's headers. They are pasted before it, since drivers differ in how they find and cache an #include.
_PRODUCT = "chunks", "product", "widening", "operands"
KERNELS = {
    "shared_rows": _PRODUCT,
    "own_rows": _PRODUCT,
    "shared_tiles": (*_PRODUCT, "stages"),
    "own_tiles": (*_PRODUCT, "stages"),
    "add_parts": ("product",),
    "quantize": ("chunks",),
    "survey": ("high_precision",),
    "split": ("high_precision",),
    "recombine": ("high_precision",),
}
_CONSTANTS = {
    **{name.upper(): code for code, name in enumerate(_DTYPES, 1)},
    **{f"WIDEN_{name.upper()}": code for name, code in DECODERS.items()},
    **{"FORMAT": 0, "USUAL_ZERO_POINT": USUAL_ZERO_POINT},
    **{"UNIT_BITS": UNIT.bit_length() - 1, "ALL_ZERO": ALL_ZERO, "NOT_FINITE": NOT_FINITE, "WORDS": WORDS},
}


class Program(NamedTuple):
    """One kernel, for elements of `dtype` and work-groups of `items`."""

    kernel: str
    dtype: torch.dtype
    items: int
    constants: tuple[tuple[str, int], ...] = ()

    def source(self) -> str:
        constants = {**_CONSTANTS, "DTYPE": TYPE_CODES[self.dtype], "ITEMS": self.items, **dict(self.constants)}
        folder = resources.files(__package__) / "kernels"
        files = (f"{name}.cl" for name in ("matrices", *KERNELS[self.kernel], self.kernel))
        defines = "".join(f"#define {name} ({value})\n" for name, value in constants.items())
        return defines + "".join(f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}' for name in files)


@functools.cache
def product_program(variant: Variant, dtype: torch.dtype, widened: Format | None, limits: Limits) -> Program:
    """If b is `widened`, one program serves both 16-bit types of a."""
    sizes = [(name.upper(), value) for name, value in variant._asdict().items() if name not in ("kernel", "items")]
    options = ("KEEPS_SUBNORMALS", int(limits.keeps_subnormals)), ("FORMAT", DECODERS[widened.name] if widened else 0)
    return Program(variant.kernel, torch.bfloat16 if widened else dtype, variant.items, (*sizes, *options))
