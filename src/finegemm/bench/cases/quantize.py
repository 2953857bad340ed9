"""Quantising to FP8, beside a copy."""

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base.formats import Block
from finegemm.base.integers import round_up
from finegemm.bench.contenders import Contender, modes
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import bytes_of, copies_for, normal


class Workload:
    """Any x of `inputs`, which are equal, into `out`."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        rows, columns = case.kind.split()[1].split("x")
        self.block: Block = int(rows), int(columns)
        x = normal(case.shape, device, 0)
        self.out = fg.quantize(x, self.block)
        self.flops, self.bytes = 0, x.nbytes + bytes_of(self.out)
        self.copies = copies_for(case.kind, 0, self.bytes, x.nbytes, seconds, device)
        self.inputs = [x.clone() for _ in range(self.copies)]


def contenders(work: Workload) -> list[Contender]:
    """The peer is a copy that moves as many bytes, in whole pages as suits it best."""
    expected = reference.quantize(work.inputs[0], work.block)
    sources = [x.view(-1).view(torch.uint8)[: round_up(work.bytes // 2, 4096)] for x in work.inputs]
    target = torch.empty_like(sources[0])

    def copy(i: int) -> Tensor:
        return target.copy_(sources[i % work.copies])

    def ours(overlap: bool) -> Call:
        return lambda i: fg.quantize(work.inputs[i % work.copies], work.block, out=work.out, overlap=overlap)

    def check(call: Call) -> float:
        data, scales = work.out.data.view(torch.uint8).fill_(255), work.out.scales.zero_()
        call(0)
        return 0 if data.equal(expected.data.view(torch.uint8)) and scales.equal(expected.scales) else torch.inf

    peer = Contender("copy", "plain", copy, lambda call: 0 if sources[0].equal(call(0)) else torch.inf)
    return [*(Contender(OURS, mode, ours(mode == "overlapped"), check) for mode in modes(target.device)), peer]
