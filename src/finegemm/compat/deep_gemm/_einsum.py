"""The einsums, and the hyper-connection product."""

from functools import partial
from typing import Any

from torch import Tensor

from finegemm.backends.interface import Epilogue
from finegemm.base.layout import Layout
from finegemm.compat.deep_gemm._arguments import Blocks, Pair, blocks_of, check_axes, entry, parts, refuse
from finegemm.compat.deep_gemm._dense import dense
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.compat.deep_gemm._operands import operand
from finegemm.compat.deep_gemm._operations import check_product, into_d, operation, product_of
from finegemm.ops.checks import check_shape
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.matmul import matmul
from finegemm.ops.prenorm import prenorm
from finegemm.ops.product import work_of

_EXPRESSIONS = "bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"


def _batch_sum(plan: Plan, d: Layout, c: Layout | None, a: Layout, b: Layout) -> None:
    check_shape("b", b, (a.shape[0], None, a.shape[2]), "a", a)
    check_product(a, b.mT, d, (a.shape[1], b.shape[1]))
    into_d(plan, d, c, a, b)
    job, settings = product_of(a, b.mT, d, Epilogue(None, c is not None)), plan.settings._asdict()

    def as_one_product(a: Tensor, b: Tensor, d: Tensor) -> None:
        left, right = (x.transpose(0, 1).flatten(1) for x in (a, b))
        matmul(left, right.mT, out=d, accumulate=c is not None, **settings)

    def report() -> Any:
        return work_of(job)._replace(backend="torch", kernel="composed of matmul")

    compose = partial(plan.call, as_one_product, a, b, d, report=report)
    return compose() if a.is_empty or b.is_empty else plan.submit(job, work_of, compose)


@operation(tensors=6)
def _einsum(
    plan: Plan,
    d: Layout,
    c: Layout | None,
    a: Layout,
    a_scales: Layout | None,
    b: Layout,
    b_scales: Layout | None,
    blocks: Blocks,
    expr: str,
    in_place: bool = False,
) -> None:
    c, known = d if in_place else c, _EXPRESSIONS if a_scales is None else _EXPRESSIONS[:1]
    if expr not in known:
        raise ValueError(f"expr is {expr!r}; expected {' or '.join(known)}")
    for name, value in ("a", a), ("b", b), ("a's scales", a_scales or a):
        check_axes(3, name, value)
    check_axes(2 if expr == "bmk,bnk->mn" else 3, "d", d)
    if expr == "bmk,bnk->mn":
        return _batch_sum(plan, d, c, a, b)
    check_shape("b", b, (a.shape[1], None, None), "a", a)
    left = operand(plan, "a", a.permute(1, 0, 2), a_scales and a_scales.permute(1, 0, 2), blocks[0], 3)
    right = operand(plan, "b", b, b_scales, blocks[1], 3, expr == "bhd,hdr->bhr").mT
    if a_scales is None and d.device.type == "cuda":  # callers expect the bits of torch.einsum, which sums K in order
        plan.settings = plan.settings._replace(batch_invariant=True)
    dense(plan, d, c, left, right, d.permute(1, 0, 2))


@entry
def einsum(
    expr: str,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: Any = None,
) -> None:
    if epilogue is not None:
        refuse(epilogue=epilogue)
    _einsum((d, None if c is d else c, a, None, b, None), ((None, None), expr, c is d), knobs)


@entry
def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Any = (1, 128, 128),
    epilogue: Any = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    if epilogue is not None or use_128x4_sfd_layout is not False:
        refuse(epilogue=epilogue, use_128x4_sfd_layout=use_128x4_sfd_layout)
    _einsum((d, None if c is d else c, *parts("a", a), *parts("b", b)), (blocks_of(recipe), expr, c is d), knobs)


_prenorm = operation(tensors=4)(prenorm)


@entry
def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """d = a @ b.mT, and sqr_sum = each row's sum of squares. With num_splits, both for that many ranges of K."""
    _prenorm((a, b, d, sqr_sum), (num_splits,), knobs)
