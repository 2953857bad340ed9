"""Operands and checks that the tests share."""

import os
import subprocess
import sys
import textwrap

import torch

import finegemm as fg
from finegemm import reference
from finegemm.base.quantized import scales_shape

FP8, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32
# How the operands of a product are held: their blocks in FP8, or their dtype.
KINDS = {
    "fp8": ((1, 128), (128, 128)),
    "wgrad": ((1, 128), (128, 1)),
    "blocks": ((128, 128), (128, 128)),
    "transposed": ((128, 128), (128, 1)),
    "bf16": (BF16, BF16),
    "fp16": (FP16, FP16),
}
LAYOUTS = ["rows", "columns", "padded rows", "padded columns", "odd start", "odd pitch", "strided"]


def _poisoned(shape, dtype, device):
    """All bits set, which is NaN in every float type."""
    return torch.full((*shape, dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)[..., 0]


def laid_out(x, layout):
    """The same values in other strides, with NaN all around them."""
    if isinstance(x, fg.Quantized):
        return fg.Quantized(laid_out(x.data, layout), laid_out(x.scales, layout), x.block, x.power_of_two)
    if layout.endswith("columns"):
        return laid_out(x.mT, layout.replace("columns", "rows")).mT
    *batch, rows, columns = x.shape
    aligned = (columns + 47) // 16 * 16
    guard, pitch, start, step = {
        "rows": (0, columns, 0, 1),
        "padded rows": (2, aligned, 16, 1),
        "odd start": (2, aligned, 1, 1),
        "odd pitch": (2, aligned + 1, 0, 1),
        "strided": (1, 2 * aligned, 0, 2),
    }[layout]
    buffer = _poisoned((*batch, rows + 2 * guard, pitch), x.dtype, x.device)
    return buffer[..., guard : guard + rows, start : start + columns * step : step].copy_(x)


def operand(shape, form, device):
    """Row-major. Quantized, every block has a different scale."""
    if isinstance(form, torch.dtype):
        return torch.randn(shape, device=device).to(form)
    data = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(FP8)
    return fg.Quantized(data, 0.002 + 0.01 * torch.rand(scales_shape(shape, form), device=device), form)


def operands(kind, m, n, k, device, a_batch=(), b_batch=()):
    """Both K-major."""
    a, b = KINDS[kind]
    return operand((*a_batch, m, k), a, device), operand(
        (*b_batch, n, k), b if isinstance(b, torch.dtype) else b[::-1], device
    ).mT


def blank(shape, dtype, device, layout="padded rows"):
    return laid_out(_poisoned(shape, dtype, device), layout)


def bits(x):
    return x.contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize])


def same_bits(x, y):
    return x.dtype == y.dtype and torch.equal(bits(x), bits(y))


def assert_right(result, a, b, *addends):
    expected = reference.matmul(a, b, *(x for x in addends if x is not None))
    assert result.shape == expected.exact.shape
    assert expected.worst_error(result) <= 1


def assert_surroundings_untouched(view):
    """For a view from laid_out or blank."""
    everything = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage().clone())
    inside = everything.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
    inside.copy_(_poisoned(view.shape, view.dtype, view.device))
    assert (everything == 255).all()


def start_python(code, *, cwd=None, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(
        command, env=environment, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()
