"""What `grouped_mm` approximates, and how closely."""

import itertools

import torch
from torch import Tensor

from finegemm.base.quantized import Quantized
from finegemm.reference.matmul import Expected, exact_values, may_sum_in_fp8, product, widened_type


def group_slices(offs: Tensor, length: int) -> list[slice]:
    ends = [min(end, length) for end in itertools.accumulate(offs.tolist(), max, initial=0)]
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def grouped_mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    old: Tensor | None = None,
) -> Expected:
    """In FP64, added to `old` if that is given. Rows in no group are zero, or as in `old`."""
    left, fp8, widened = exact_values(a), may_sum_in_fp8(a, b), widened_type(a, b)
    pieces: list[tuple[int | slice | tuple[int, slice], Tensor, Tensor | Quantized]]
    if counts is not None:
        shape = (*a.shape[:2], b.shape[2])
        pieces = [((g, slice(max(n, 0))), left[g, : max(n, 0)], b[g]) for g, n in enumerate(counts.tolist())]
    elif offs is not None and b.ndim == 3:
        shape = a.shape[0], b.shape[2]
        pieces = [(rows, left[rows], b[g]) for g, rows in enumerate(group_slices(offs, a.shape[0]))]
    else:
        assert offs is not None
        shape, right = (len(offs), a.shape[0], b.shape[1]), exact_values(b)
        pieces = [(g, left[:, k], right[k]) for g, k in enumerate(group_slices(offs, a.shape[1]))]

    exact = left.new_zeros(shape) if old is None else old.to(torch.float64, copy=True)
    slack = torch.zeros_like(exact)
    for g, (place, rows, columns) in enumerate(pieces):
        addends = [exact[place]] + ([] if bias is None else [bias[g] if bias.ndim == 2 else bias])
        exact[place], slack[place] = product(rows, exact_values(columns), fp8, *addends, widened=widened)
    return Expected(exact, slack)
