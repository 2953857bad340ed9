"""The heart of `matmul`: operands that need no more preparing go to a back end."""

from collections.abc import Callable

from torch import Tensor

from finegemm import backends
from finegemm.backends.interface import Operand, Product
from finegemm.base.layout import Layout, layout_of, plain_layout
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized
from finegemm.ops.calls import Run, dtype_name, monitored
from finegemm.ops.checks import LONGEST_AXIS

# Takes a, b, out and bias.
Fill = Callable[..., object]


def operand_of(value: Tensor | Quantized, batch_shape: tuple[int, ...], row_axes: int = 1) -> Operand | None:
    def layout(tensor: Tensor) -> Layout | None:
        return layout_of(tensor.expand(*batch_shape, *tensor.shape[-2:]), row_axes)

    if isinstance(value, Tensor):
        data = layout(value)
        return data and Operand(data)
    data, scales = layout(value.data), layout(value.scales)
    return data and scales and Operand(data, scales, value.block[0])


def matrices_of(value: Tensor | Quantized) -> Operand:
    """For two or three axes, which any strides allow."""
    if isinstance(value, Tensor):
        return Operand(plain_layout(value))
    return Operand(plain_layout(value.data), plain_layout(value.scales), value.block[0])


def describe(
    a: Tensor | Quantized, b: Tensor | Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
) -> Product | None:
    """The product of two matrices or batches, unless their batch axes cannot be read as one."""
    batch_shape = tuple(out.shape[:-2])
    # Against one matrix, a batch is best read as more rows.
    stacks = b.shape[:-2].numel() == 1 and (isinstance(a, Tensor) or a.block[0] == 1)
    for stacked in (True, False) if stacks else (False,):
        row_axes = out.ndim - 1 if stacked else 1
        left, result = operand_of(a, batch_shape, row_axes), layout_of(out, row_axes)
        right = operand_of(b.mT, (1,) * len(batch_shape) if stacked else batch_shape, 1)
        if left and right and result and max(result.shape) <= LONGEST_AXIS:
            return Product(left, right, result, None if bias is None else layout_of(bias[None]), accumulate, out.device)
    return None


def work_of(job: Product, backend: str = "") -> Work:
    (batch, m, n), k = job.out.shape, job.a.data.shape[2]
    shape = (batch, m, n, k) if batch > 1 else (m, n, k)
    return Work("matmul", shape, dtype_name(job.a.data.dtype), backend, "", 2 * batch * m * n * k, job.bytes)


def run_of(job: Product, settings: Settings) -> Run:
    backend = backends.choose(settings.backend, job.device)
    return monitored(lambda: backend.prepare_product(job, settings), work_of(job, backend.NAME), job.device)


def on_backend(job: Product, settings: Settings) -> Fill:
    run = run_of(job, settings)
    if job.a.scales:
        return lambda a, b, out, bias: run(a._data, a._scales, b._data, b._scales, out, bias)
    return lambda a, b, out, bias: run(a, None, b, None, out, bias)
