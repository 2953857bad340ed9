"""The time that a call takes on the host."""

import torch

import finegemm as fg
from finegemm import reference
from finegemm.bench.contenders import Contender
from finegemm.bench.results import OURS
from finegemm.bench.workloads import ProductWorkload


def contenders(work: ProductWorkload) -> list[Contender]:
    """Calls as a user writes them: no settings, and a new result each time."""
    xq, wq = work.x, work.weights[0]
    x, w = xq.dequantize(torch.bfloat16), wq.dequantize(torch.bfloat16)
    return [
        Contender(
            OURS,
            "plain",
            lambda i: fg.matmul(xq, wq.mT),
            lambda: reference.matmul(xq, wq.mT).worst_error(fg.matmul(xq, wq.mT)),
        ),
        Contender(
            "torch.mm",
            "plain",
            lambda i: torch.mm(x, w.mT),
            lambda: reference.matmul(x, w.mT).worst_error(torch.mm(x, w.mT)),
        ),
    ]
