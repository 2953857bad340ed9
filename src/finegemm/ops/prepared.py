"""Products that are checked and planned once, for callers that keep their own routes.

Each function takes operands that need no quantising, and returns a `run` as in backends/interface.py: it takes (a,
a's scales, b, b's scales, out, None) and any groups' entries, laid out like the examples. Unless a function says
otherwise, they may be other views that start at the same element, such as transposes.
"""

from torch import Tensor

from finegemm.backends.interface import BatchSum, Form, GappedProduct, GroupedProduct, Product
from finegemm.base.groups import MOST_GROUPS
from finegemm.base.layout import Layout, plain_layout
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized
from finegemm.ops import grouped_mm, product
from finegemm.ops.calls import Run, groups_of, special
from finegemm.ops.checks import (
    HALVES,
    INDEX_TYPES,
    check_matmul,
    check_operands,
    check_result,
    check_shape,
    check_tensor,
    product_shape,
)
from finegemm.ops.matmul import matmul
from finegemm.ops.product import matrices_of

Operand = Tensor | Quantized


def _describe(a: Operand, b: Operand, out: Tensor, accumulate: bool) -> Product:
    return Product(matrices_of(a), matrices_of(b.mT), plain_layout(out), None, accumulate, out.device)


def _check(a: Operand, b: Operand, out: Tensor, shape: tuple[int, ...], accumulate: bool) -> None:
    check_operands(a, b)
    product_shape(a.shape[-2:], b.shape[-2:])
    check_result(a, b, shape, out, None, None, [], accumulate, False)
    if isinstance(a, Tensor):
        check_tensor("a", a, HALVES)


def _without_sum(accumulate: bool) -> Run:
    def run(*tensors: Tensor) -> None:
        if not accumulate:
            tensors[4].zero_()

    return run


def dense(a: Operand, b: Operand, out: Tensor, accumulate: bool, settings: Settings) -> Run:
    """Of matrices, or of batches of one size."""
    check_operands(a, b)
    check_matmul(a, b, out, None, None, accumulate, False)
    if out.numel() == 0 or a.shape[-1] == 0:
        return _without_sum(accumulate)
    job = _describe(a, b, out, accumulate)
    if job.a.scales or job.a.data.dtype in HALVES:
        return product.run_of(job, settings)

    def natively(a: Tensor, _: None, b: Tensor, __: None, out: Tensor, bias: None) -> None:
        matmul(job.a.data.view(a), job.b.data.view(b).mT, out=job.out.view(out), accumulate=accumulate, emulate="never")

    return natively


def _grouped(
    job: Product, entries: Tensor, form: Form, alignment: int, cuts_k: bool, flat: bool, settings: Settings
) -> Run:
    number, length = (job.out.shape[0], job.a.data.shape[2]) if cuts_k else (job.b.data.shape[0], job.out.shape[1])
    name = "masked_m" if form == "counts" else "grouped_layout"
    check_tensor(name, entries, INDEX_TYPES)
    if entries.device != job.device:
        raise ValueError(f"{name} is on {entries.device} and the result on {job.device}; move them to one device")
    count, each = (length, "row") if form == "labels" else (number, "group")
    if entries.shape != (count,):
        raise ValueError(f"{name} has shape {tuple(entries.shape)}; expected ({count},), one for each {each}")
    if 0 in job.out.shape or (cuts_k and length == 0):
        return _without_sum(job.accumulate)
    if not 0 < number <= MOST_GROUPS or job.a.data.shape[2] == 0:
        raise ValueError(
            f"there are {number} groups and K is {job.a.data.shape[2]}; expected 1 to {MOST_GROUPS}, and K > 0"
        )
    groups = groups_of(entries, form, length)._replace(number=number, alignment=alignment)
    return grouped_mm.run_of(GroupedProduct(job, groups, cuts_k, form == "labels", flat), settings)


def grouped_rows(
    a: Operand, b: Operand, out: Tensor, entries: Tensor, form: Form, alignment: int, settings: Settings
) -> Run:
    """[M, K] or, with counts, [G, M, K] by [G, K, N]."""
    _check(a, b, out, (*a.shape[:-1], b.shape[-1]), False)
    if form == "counts":
        check_shape("a", a, (b.shape[0], None, None), "b", b)
    return _grouped(_describe(a, b, out, False), entries, form, alignment, False, False, settings)


def grouped_sums(
    a: Operand, b: Operand, out: Tensor, sizes: Tensor, accumulate: bool, flat: bool, settings: Settings
) -> Run:
    """[M, T] by [T, N] gives [G, M, N]. In FP8 the sizes are multiples of 128."""
    _check(a, b, out, (len(out), a.shape[0], b.shape[1]), accumulate)
    alignment = 128 if isinstance(a, Quantized) else 1
    return _grouped(_describe(a, b, out, accumulate), sizes, "sizes", alignment, True, flat, settings)


def gapped(a: Operand, b: Operand, out: Tensor, parts: tuple[int, int, int], settings: Settings) -> Run:
    """As GappedProduct says. Its `run` needs `out` itself."""
    (first, middle, last), rows, columns = parts, a.shape[0], b.shape[1]
    if min(parts) < 0 or first + last == 0 or columns % (first + last):
        raise ValueError(f"head_splits is {parts}; its first and last must add up to a divisor of N = {columns}")
    heads = columns // (first + last)
    _check(a, b, out, (rows, heads * sum(parts)), False)
    if out.numel() == 0:
        return _without_sum(True)
    if a.shape[1] == 0:
        raise ValueError("K is 0; expected at least 1")
    job = _describe(a, b, out, False)
    packed = job._replace(out=Layout((1, rows, columns), (0, columns, 1), out.dtype))
    if run := special(GappedProduct(job, parts), product.work_of(packed), job.device, settings):
        return run
    multiply = product.run_of(packed, settings)

    def composed(*tensors: Tensor) -> None:
        slots = tensors[4].unflatten(1, (heads, -1))
        results = slots.new_empty(rows, heads, first + last)
        multiply(*tensors[:4], results, None)
        slots[..., :first], slots[..., first + middle :] = results.split((first, last), -1)

    return composed


def batch_sum(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, settings: Settings) -> Run:
    """The sum of a[i] @ b[i].mT. Its `run` needs the tensors themselves."""
    check_shape("b", b, (a.shape[0], None, a.shape[2]), "a", a)
    _check(a, b.mT, out, (a.shape[1], b.shape[1]), accumulate)
    if a.numel() and b.numel():
        job = _describe(a, b.mT, out, accumulate)
        work = product.work_of(job._replace(out=job.out._replace(shape=(len(a), a.shape[1], b.shape[1]))))
        if run := special(BatchSum(job), work._replace(operation="batch_sum"), job.device, settings):
            return run

    def composed(a: Tensor, _: None, b: Tensor, __: None, out: Tensor, bias: None) -> None:
        left, right = (x.transpose(0, 1).flatten(1) for x in (a, b))
        matmul(left, right.mT, out=out, accumulate=accumulate, **settings._asdict())

    return composed
