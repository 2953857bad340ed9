"""LU, Cholesky, QR and solve, beside torch's with each of its libraries."""

from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm.bench.cases.high_precision import DTYPES
from finegemm.bench.contenders import Contender
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.reference.residuals import row_order

PROBES = 4
REFLECTORS = 4096  # at a time: cuSOLVER's ormqr refuses the largest matrices


class Workload:
    """The shape is the side and the number of parts, which all lie on the one device. "qr" is geqrf.

    A "coupled" matrix holds two interleaved systems, with entries 2^-60 as large between them. So does every Schur
    complement, and the guard refuses each update.
    """

    copies = 1

    def __init__(self, case: Case, device: torch.device, seconds: float = 0) -> None:
        (self.name, dtype, *data), (side, parts) = case.kind.split(), case.shape
        generator = torch.Generator(device).manual_seed(0)
        self.a, self.x = (
            torch.randn(side, n, dtype=DTYPES[dtype], device=device, generator=generator) for n in (side, PROBES)
        )
        self.is_coupled = data == ["coupled"]
        if self.is_coupled:
            self.a[::2, 1::2] *= 2.0**-60
            self.a[1::2, ::2] *= 2.0**-60
        if self.name == "cholesky":
            self.a = self.a + self.a.mT
            self.a.diagonal().add_(4 * side**0.5)
        self.where = {"devices": [device] * parts} if parts > 1 else {}
        self.flops, self.bytes = {"cholesky": 1, "qr": 4}.get(self.name, 2) * side**3 // 3, 2 * self.a.nbytes

    def run(self, library: Any, **where: Any) -> Any:
        if self.name == "solve":
            return library.solve(self.a, self.x[:, 0], **where)
        if self.name == "qr":
            return (torch.geqrf if library is torch.linalg else library.geqrf)(self.a, **where)
        return (library.lu_factor if self.name == "lu" else library.cholesky)(self.a, **where)

    def residual(self, result: Any) -> float:
        """Of a few vectors, in units of u."""
        a, x, expected = self.a, self.x, self.a @ self.x
        found: Tensor
        if self.name == "solve":
            found, expected = a @ result, x[:, 0]
        elif self.name == "cholesky":
            found = result @ (result.mT @ x)
        elif self.name == "qr":
            found = result[0].triu() @ x
            for first in reversed(range(0, len(a), REFLECTORS)):
                some = slice(first, first + REFLECTORS)
                found[first:] = torch.ormqr(result[0][first:, some], result[1][some], found[first:])
        else:
            upper, order = result[0].triu() @ x, row_order(result[1], len(a))
            found, expected = result[0].tril(-1) @ upper + upper, expected[order]
        error = (found - expected).norm() / expected.norm() / (torch.finfo(a.dtype).eps / 2)
        return error.nan_to_num(torch.inf).item()


def _by_torch(work: Workload, library: str) -> Call:
    def call(i: int) -> Any:
        before = torch.backends.cuda.preferred_linalg_library()
        torch.backends.cuda.preferred_linalg_library(library)
        try:
            return work.run(torch.linalg)
        finally:
            torch.backends.cuda.preferred_linalg_library(before)

    return call


def contenders(work: Workload) -> list[Contender]:
    """Each may have three times the residual of torch's default."""
    allowed = 3 * max(work.residual(work.run(torch.linalg)), 1)
    calls: dict[str, Call] = {OURS: lambda i: work.run(fg.linalg, **work.where)}
    if work.is_coupled:
        calls["never emulated"] = lambda i: work.run(fg.linalg, **work.where, emulate="never")
    elif work.where:
        calls["one part"] = lambda i: work.run(fg.linalg)
    elif work.a.is_cuda and len(work.a) >= 8192 and torch.cuda.has_magma:
        calls |= {name: _by_torch(work, name.lower()) for name in ("cuSOLVER", "MAGMA")}
    else:
        calls["torch"] = lambda i: work.run(torch.linalg)
    return [Contender(name, "plain", x, lambda call: work.residual(call(0)) / allowed) for name, x in calls.items()]
