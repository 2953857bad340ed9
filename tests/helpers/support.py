"""Operands and checks that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import finegemm as fg
from finegemm import reference
from finegemm.backends.hopper.common.device import Device
from finegemm.backends.interface import Epilogue, Product
from finegemm.base import options
from finegemm.base.cache import Cache
from finegemm.base.formats import fp8
from finegemm.base.integers import round_up
from finegemm.base.layout import layout_of
from finegemm.base.operand import as_operand, described
from finegemm.base.quantized import PER_MATRIX, mapped
from finegemm.ops.dispatch import operation
from finegemm.ops.rows import fill as fill_rows
from finegemm.reference.matmul import is_fp8

HELPERS = Path(__file__).parent
DATA, EXAMPLES = HELPERS.parent / "data", HELPERS.parents[1] / "examples"
FP8, BF16, FP16, FP32, FP64 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.float64
H100 = Device((132, 66, 39, 30, 22, 17, 15, 15), 3352320.0)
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


def forget_plans(monkeypatch):
    """For a test that changes what planners do."""
    for name in "_plans", "_guarded":
        monkeypatch.setattr(operation, name, Cache())


def planner_as_call(planner):
    """It runs what planner(plan, *descriptions) adds to a plan."""
    run = operation.Operation([], lambda *_: None, lambda plan, _, *given: planner(plan, *given), None)
    return lambda *values: run.eagerly(values, (), {})


def planned(planner, *values):
    return planner_as_call(planner)(*values)


def activated(x, activation, dtype):
    """The pass that `mlp` makes over its gates and up values."""
    out = blank((*x.shape[:-1], x.shape[-1] // 2), dtype, x.device)
    planned(lambda plan, x, out: fill_rows(plan, x, out, activation), x, out)
    return out


def product_of(a, b, out, bias=None, accumulate=False, **fusions):
    """From tensors and Quantized, or their descriptions."""
    a, b, out, bias = (described(x, layout_of) for x in (a, b, out, bias))
    epilogue = Epilogue(bias and bias.unsqueeze(-2).matrices, accumulate, **fusions)
    return Product(as_operand(a).matrices, as_operand(b).mT.matrices, out.matrices, epilogue)


def is_interpreted(device):
    """Triton's interpreter takes tens of milliseconds for each tile, so it gets the largest tests in a smaller size."""
    return device.type == "cpu" and options.current().backend == "triton"


def _poisoned(shape, dtype, device):
    """All bits set, which is NaN in every float type."""
    return torch.full((*shape, dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)[..., 0]


def laid_out(x, layout):
    """The same values in other strides, with NaN all around them."""
    if isinstance(x, fg.Quantized):
        return mapped(x, lambda part, kind: part if kind == PER_MATRIX else laid_out(part, layout))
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
    return fg.Quantized(data, 0.002 + 0.01 * torch.rand(fp8(form).scales_shape(shape), device=device), form)


def operands(kind, m, n, k, device, a_batch=(), b_batch=()):
    """Both K-major."""
    a, b = KINDS[kind]
    return operand((*a_batch, m, k), a, device), operand(
        (*b_batch, n, k), b if isinstance(b, torch.dtype) else b[::-1], device
    ).mT


def as_passed(a, b, layout="nt"):
    """A product's operands as DeepGEMM takes them."""
    pair = a.mT if layout[0] == "t" else a, b.mT if layout[1] == "t" else b
    return [(x.data, x.scales) if isinstance(x, fg.Quantized) else x for x in pair]


def replayed(call, device):
    """What repeats the call: on a GPU, from a CUDA graph."""
    call()
    if (
        device.type != "cuda" or "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
    ):  # memcheck sets that, and it bars graphs
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def blank(shape, dtype, device, layout="padded rows"):
    return laid_out(_poisoned(shape, dtype, device), layout)


def bits(x):
    return x.contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[min(x.itemsize, 4)])


def same_bits(x, y):
    return x.dtype == y.dtype and torch.equal(bits(x), bits(y))


def assert_right(result, a, b, *addends):
    expected = reference.matmul(a, b, *(x for x in addends if x is not None))
    assert result.shape == expected.exact.shape
    assert expected.worst_error(result) <= 1


def ends_of(sizes, device, dtype=torch.int32):
    return torch.tensor(sizes, device=device, dtype=dtype).cumsum(0).to(dtype)


def poison_rows(x, rows):
    """NaN in the rows that the mask or index names, and in their own scales."""
    if isinstance(x, fg.Quantized):
        x.data.view(torch.uint8)[rows] = 255
        if x.block[0] == 1:
            x.scales[rows] = torch.nan
    else:
        x[rows] = torch.nan


def padded_groups(sizes, alignment):
    """DeepGEMM's contiguous layout: each row's label, and each group's end."""
    rooms = [round_up(size, alignment) for size in sizes]
    labels = [g if row < size else -1 for g, size in enumerate(sizes) for row in range(rooms[g])]
    return labels, [sum(rooms[:g]) + size for g, size in enumerate(sizes)]


def zero_rows(x, rows):
    (x.data.view(torch.uint8) if isinstance(x, fg.Quantized) else x)[rows] = 0


def grouped_case(form, kind, sizes, n, k, device, spare=5):
    """Operands with NaN in every row of no group, the keyword with the sizes, and the result's shape.

    For the form "summed" the result is [G, n, k].
    """
    count, length = len(sizes), sum(sizes) + spare
    if form == "masked":
        room, counts = max(sizes) + spare, torch.tensor(sizes, device=device, dtype=torch.int32)
        a, b = operands(kind, room, n, k, device, (count,), (count,))
        poison_rows(a, torch.arange(room, device=device) >= counts[:, None])
        return a, b, {"counts": counts}, (count, room, n)
    offs = ends_of(sizes, device)
    if form == "rows":
        a, b = operands(kind, length, n, k, device, (), (count,))
        poison_rows(a, slice(sum(sizes), None))
        return a, b, {"offs": offs}, (length, n)
    dtype = {"bf16": BF16, "fp16": FP16}.get(kind)
    pair = [operand((length, width), dtype or FP32, device) for width in (n, k)]
    for x in pair:
        x *= 0.5 + torch.rand(x.shape[1], device=device)
        poison_rows(x, slice(sum(sizes), None))
    blocks = (128, 1), (128, 128 if kind == "square inputs" else 1)
    a, b = pair if dtype else (fg.quantize(x, block, offs=offs) for x, block in zip(pair, blocks, strict=True))
    return a.mT, b, {"offs": offs}, (count, n, k)


def layer_case(kind, tokens, top_k, experts, hidden, inner, device):
    """The positional arguments of `moe`, with gate and up as a pair. Every block of weights has its own size."""
    dtype = FP16 if kind == "fp16" else BF16

    def weights(rows, columns):
        if kind != "fp8":
            return (torch.randn(experts, rows, columns, device=device) / columns**0.5).to(dtype)
        w = operand((experts, rows, columns), (128, 128), device)
        w.scales.mul_(1.4 / columns**0.5)
        return w

    ids = torch.randint(experts, (tokens, top_k), device=device)
    x, pair = operand((tokens, hidden), dtype, device), (weights(inner, hidden), weights(inner, hidden))
    return x, pair, weights(hidden, inner), ids, torch.rand(ids.shape, device=device)


def norm_for(columns, dtype, device):
    """The keyword `rms_norm`."""
    return (0.5 + torch.rand(columns, device=device)).to(dtype), 1e-5


def assert_grouped_right(result, a, b, sizes, bias=None, old=None):
    expected = reference.grouped_mm(a, b, **sizes, bias=bias, old=old)
    assert result.shape == expected.exact.shape
    assert expected.worst_error(result) <= 1


def as_multiplied(x, w, fp8=False):
    """A left operand as a product with the weights `w` takes it."""
    if not isinstance(w, fg.Quantized) or isinstance(x, fg.Quantized) or not (fp8 or is_fp8(w)):
        return x
    return reference.quantize(x, (1, None if w._format.is_rowwise_fp8 else 128), w.power_of_two)


def assert_layer_right(result, x, gate_and_up, down, ids, weights, limit=None, **options):
    expected = reference.moe(as_multiplied(x, down), *gate_and_up, down, ids, weights, limit, **options)
    assert result.shape == expected.exact.shape
    assert expected.worst_error(result) <= 1


def assert_mlp_right(result, x, gate_and_up, down, rms_norm=None, fp8=False, **options):
    rows = as_multiplied(reference.rms_norm(x, *rms_norm) if rms_norm else x, down, fp8)
    expected = reference.mlp(rows, *gate_and_up, down, **options)
    assert result.shape == expected.exact.shape
    assert expected.worst_error(result) <= 1


def compiled(function, device, **keywords):
    torch.compiler.reset()
    # On a CPU, inductor would need a C++ compiler.
    return torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager", **keywords
    )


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


def spread_out(shape, phi, dtype, device):
    """Magnitudes that vary the more, the larger phi is."""
    x = (torch.rand(shape, dtype=FP64) - 0.5) * torch.exp(phi * torch.randn(shape, dtype=FP64))
    return x.to(device, dtype)


def routed(call):
    """The call's result, and the monitor's rows."""
    with fg.monitor() as report:
        result = call()
    return result, report.rows


def emulated(a, b, **keywords):
    """The product under emulate="always", and the monitor's one row."""
    result, (row,) = routed(lambda: fg.matmul(a, b, emulate="always", **keywords))
    return result, row


def assert_promised(result, a, b):
    assert result.shape == (len(a), b.shape[1])
    assert reference.roundings(result, a, b) <= len(b) ** 0.5 + 1


def captured(call):
    """Captures the call in a CUDA graph. Gives a function that replays it and gives its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay


def assert_overlap_changes_no_bit(chain):
    """In a CUDA graph, where kernels follow each other most closely."""
    with fg.settings(overlap=False):
        expected = chain()
    assert expected.abs().mean() > 1e-3
    replay = captured(chain)
    for _ in range(10):
        assert same_bits(replay(), expected)
