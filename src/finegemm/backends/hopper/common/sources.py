"""The kernels' source files, and what Python learns from them."""

import ctypes
import functools
import re
from collections.abc import Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any

import torch

from finegemm.backends.interface import Groups
from finegemm.base.cache import once
from finegemm.base.formats import E8M0, dtype_name
from finegemm.base.layout import Layout
from finegemm.jit.compiler import Program
from finegemm.jit.structs import parse_enum, parse_structs

ARCHITECTURE = "sm_90a"
SHORT_NAMES = {
    torch.uint8: "u8",
    torch.float8_e4m3fn: "fp8",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
# A wgmma descriptor's upper word holds shared memory's swizzle mode, and the distance from 8 lines to the next 8.
SWIZZLE_128B, NO_SWIZZLE = 1 << 30 | 1024 >> 4, 128 >> 4
FP8_WGMMA = "k32.f32.e4m3.e4m3"


@functools.cache
def text(file: str) -> str:
    """`file` is a path from hopper/, as in an #include."""
    return resources.files("finegemm.backends.hopper").joinpath(file).read_text(encoding="utf-8")


@functools.cache
def _params() -> str:
    """Every folder's params.cuh, after the common one on which they build."""
    folders = "common", "gemm", "moe", "quantize", "ozaki", "linalg", "indexer", "hyper_connection"
    return "".join(text(f"{folder}/params.cuh") for folder in folders)


@once  # ctypes would refuse the classes of a second reading
def structs() -> SimpleNamespace:
    """The parameter structs, by name."""
    return SimpleNamespace(**parse_structs(_params()))


@functools.cache
def code_of(enum: str, name: str) -> int:
    return parse_enum(text("common/numbers.cuh") + text("common/elements.cuh") + _params(), enum).index(name.upper())


@functools.cache
def cache_policy(name: str) -> int:
    return int(re.findall(rf"\b{name} = (\w+)", text("common/ptx.cuh"))[0], 0)


@functools.cache
def type_code(dtype: torch.dtype) -> int:
    return code_of("Type", dtype_name(dtype))


def scale_code(dtype: torch.dtype) -> int:
    return type_code(E8M0 if dtype == torch.uint8 else dtype)


def matrices(layout: Layout | None) -> Any:
    """The Matrices struct, without its address."""
    return structs().Matrices(0, *layout.byte_strides if layout else ())


def groups(sizes: Groups) -> Any:
    """The Groups struct, without its address."""
    return structs().Groups(
        stride=sizes.entries.byte_strides[2],
        count=sizes.number,
        form=code_of("Form", sizes.form),
        is_int64=sizes.entries.dtype == torch.int64,
        limit=sizes.length,
        alignment=divisor(min(sizes.alignment, sizes.length)),
    )


@functools.lru_cache(1024)
def divisor(value: int) -> Any:
    """The Divisor struct, exact for dividends below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return structs().Divisor(-(-(1 << shift) // value), shift, value)


def runs(units: int, count: int) -> Any:
    """The Runs struct for `count` runs."""
    return structs().Runs(*divmod(units, count))


def wgmma(name: str, wgmma_n: int, kind: str, upper_word: int = SWIZZLE_128B, transposes: str = "") -> str:
    """A wrapper for one wgmma instruction. PTX wants every register named, so no template can say this."""
    count = wgmma_n // 2
    slots = ", ".join(f"%{i}" for i in range(count))
    number, constraint, signs = ("u32", "r", "") if ".s32." in kind else ("float", "f", ", 1, 1")
    registers = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    return (
        f"DEVICE void {name}({number} (&d)[{count}], u32 a, u32 b, int accumulate) {{ asm volatile("
        f'"{{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{count + 2}, 0; '
        f"mov.b64 a, {{%{count}, {upper_word}}}; mov.b64 b, {{%{count + 1}, {upper_word}}}; "
        f'wgmma.mma_async.sync.aligned.m64n{wgmma_n}{kind} {{{slots}}}, a, b, p{signs}{transposes};}}" '
        f': {registers} : "r"(a), "r"(b), "r"(accumulate)); }}\n'
    )


def wgmma_from_registers(wgmma_n: int, kind: str) -> str:
    """As `wgmma`, for one that takes A from registers."""
    count, transposes = wgmma_n // 2, ", 0" * (kind != FP8_WGMMA)
    slots, fragment = (", ".join(f"%{i}" for i in run) for run in (range(count), range(count, count + 4)))
    registers = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        f"DEVICE void wgmma(float (&d)[{count}], const u32 (&a)[4], u32 b, int accumulate = 1) {{ asm volatile("
        f'"{{.reg .pred p; .reg .b64 b; setp.ne.b32 p, %{count + 5}, 0; mov.b64 b, {{%{count + 4}, {SWIZZLE_128B}}}; '
        f'wgmma.mma_async.sync.aligned.m64n{wgmma_n}{kind} {{{slots}}}, {{{fragment}}}, b, p, 1, 1{transposes};}}" '
        f': {registers} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(accumulate)); }}\n'
    )


@functools.cache
def _included(source: str) -> frozenset[str]:
    """The files that it includes or names in a #define, and all that those include. Only they enter the cache key."""
    files = frozenset(re.findall(r'^#.*"(\S+/\w+\.cuh)"', source, re.MULTILINE))
    return files.union(*(_included(text(file)) for file in files))


def program(name: str, file: str, parameter: str, constants: Mapping[str, int], extra: str = "") -> Program:
    """One variant of the kernel in `file`, whose argument is the struct `parameter` of its folder's params.cuh."""
    lines = [
        f'#pragma once\n#include "{file.split("/")[0]}/params.cuh"',
        f"#define KERNEL_NAME {name}",
        f"using Params = {parameter};",
        f'static_assert(sizeof(Params) == {ctypes.sizeof(getattr(structs(), parameter))}, "Python misread it");',
        *(f"[[maybe_unused]] constexpr int {constant} = {int(value)};" for constant, value in constants.items()),
        extra,
    ]
    variant = "\n".join(lines)
    headers = [(header, text(header)) for header in sorted(_included(text(file)) | _included(variant))]
    return Program(name, text(file), (*headers, ("variant.cuh", variant)), ARCHITECTURE)
