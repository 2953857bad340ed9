"""Dense and grouped products. A grouped one is a dense one for each group."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.interface import GroupedProduct, Prepared, Product
from finegemm.backends.opencl.device import Device
from finegemm.backends.opencl.memory import ABSENT
from finegemm.backends.opencl.plan import Plan, Problem, plan_for
from finegemm.backends.opencl.programs import Program, product_program
from finegemm.backends.opencl.regions import Region, Regions, cut, optional_region, within
from finegemm.backends.segments import Segment, segments, ungrouped
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout, contiguous_strides

OUT = 4  # among a product's regions, which are in the order of its tensors


def _problem(a: Layout, b: Layout) -> Problem:
    return Problem(a.shape[0], a.shape[1], b.shape[1], a.shape[2], a.dtype, b.is_row_major)


class Multiplier(NamedTuple):
    """Multiplies regions: a, a's scales, b, b's scales, out and the bias."""

    device: Device
    rows_per_scale: tuple[int, int] = 1, 1
    accumulates: bool = False
    batch_invariant: bool = False
    stays: bool = True  # the operands may come again

    @property
    def axes(self) -> tuple[str, ...]:
        m, n = (name if rows == 1 else name.upper() for name, rows in zip("mn", self.rows_per_scale, strict=True))
        return "gm.", f"g{m}.", "gn.", f"g{n}.", "gmn", "g.n"

    def _programs(self, problem: Problem) -> tuple[Plan, list[Program]]:
        device, limits = self.device, self.device.limits
        while True:
            plan = plan_for(problem, limits, self.batch_invariant)
            program = product_program(plan.variant, problem.dtype, limits)
            if program.items <= (most := device.most_items(device.kernel(program))):
                return plan, [program, *[Program("add_parts", problem.dtype, limits.simple_items)] * plan.adds_parts]
            limits = limits._replace(items=most)

    def compile(self, problem: Problem) -> str:
        """Gives the kernel's name."""

        def build() -> None:
            for program in self._programs(problem)[1]:
                self.device.kernel(program)

        self.device.run(build)
        return str(self._programs(problem)[0].variant)

    def _launch(self, a: Region, a_scales: Region, b: Region, b_scales: Region, out: Region, bias: Region) -> None:
        device, memory, problem = self.device, self.device.memory, _problem(a.layout, b.layout)
        plan, programs = self._programs(problem)
        a_stays = self.stays and problem.m > problem.n  # or else it is hardly the weights
        operands = [memory.source(x, a_stays) for x in (a, a_scales)]
        operands += [memory.source(x, self.stays) for x in (b, b_scales)]
        ends = [memory.source(bias), memory.result(out, self.accumulates)]
        shifts = [rows.bit_length() - 1 for rows in self.rows_per_scale]
        if not plan.adds_parts:
            device.launch(programs[0], plan.groups(problem), operands + ends, self.accumulates, plan.parts, *shifts)
            return
        shape = problem.batch * plan.parts, problem.m, round_up(problem.n, 4)
        parts = memory.scratch(Layout(shape, (shape[1] * shape[2], shape[2], 1), torch.float32))
        device.launch(programs[0], plan.groups(problem), [*operands, ABSENT, parts], False, plan.parts, *shifts)
        groups = problem.batch * problem.m * ceil_div(problem.n, 4 * programs[1].items)
        device.launch(programs[1], groups, [parts, *ends], self.accumulates, plan.parts)

    def multiply(self, products: Iterable[Regions]) -> None:
        """All are cut to the device's limit before the first one runs."""
        limit, axes = self.device.limits.buffer_bytes, self.axes
        for piece in [piece for regions in products for piece in within(limit, regions, axes)]:
            self.device.run(self._launch, *piece)


def _regions_of(job: Product, matrices: int) -> Callable[..., Regions]:
    """From the job's tensors. The bias gets that many matrices."""
    bias = job.bias and job.bias._replace(shape=(matrices, 1, job.out.shape[2]))
    layouts = job.a.data, job.a.scales, job.b.data, job.b.scales, job.out, bias
    return lambda *tensors: list(map(optional_region, tensors, layouts))


def _multiplier(job: Product, device: Device, batch_invariant: bool) -> Multiplier:
    return Multiplier(device, (job.a.rows_per_scale, job.b.rows_per_scale), job.accumulate, batch_invariant)


def prepare_dense(job: Product, device: Device, batch_invariant: bool) -> Prepared:
    multiplier, regions_of = _multiplier(job, device, batch_invariant), _regions_of(job, job.out.shape[0])
    kernel = multiplier.compile(_problem(job.a.data, job.b.data))
    return Prepared(kernel, lambda *tensors: multiplier.multiply([regions_of(*tensors)]))


def _rows_of_group(job: GroupedProduct, regions: Regions, axes: tuple[str, ...], segment: Segment) -> Iterator[Regions]:
    """Rows that start inside a block of a's scales are a product of their own."""
    shared = "..." if job.groups.form != "counts" else "g.."
    own = cut(regions, (shared, shared, "g..", "g..", shared, "g.."), "g", segment.group, segment.group + 1)
    edge = min(round_up(segment.start, job.product.a.rows_per_scale), segment.end)
    for start, stop in (segment.start, edge), (edge, segment.end):
        if start < stop:
            yield cut(own, axes, "m", start, stop)


def _sum_of_group(job: GroupedProduct, regions: Regions, segment: Segment) -> Regions:
    own = cut(regions, ("...",) * 4 + ("g..",) * 2, "g", segment.group, segment.group + 1)
    start = segment.place if job.product.a.scales and job.groups.form == "ends" else segment.start
    a, a_scales, b, b_scales, *ends = cut(own, ("..k", "..K") * 2 + ("...",) * 2, "k", start, start + segment.size)

    def in_turn(whole: Region | None) -> Region:
        assert whole
        shape = 1, whole.shape[1], segment.size
        layout = Layout(shape, (0, contiguous_strides(shape)[1], 1), whole.layout.dtype)
        return Region(whole.owner, whole.address + shape[1] * start, layout)

    if job.flat and a_scales:
        a, b = in_turn(regions[0]), in_turn(regions[2])
    return [a, a_scales, b, b_scales, *ends]


def prepare_grouped(job: GroupedProduct, device: Device, batch_invariant: bool) -> Prepared:
    multiplier, regions_of = (
        _multiplier(job.product, device, batch_invariant),
        _regions_of(job.product, job.groups.number),
    )
    whole = _problem(job.product.a.data, job.product.b.data)._replace(batch=1)
    for rows in () if job.cuts_k else (1, 2, 16, 64, 128):  # a group of any size then finds its kernel
        multiplier.compile(whole._replace(m=min(rows, whole.m)))

    def run(*tensors: Tensor) -> None:
        regions, found = regions_of(*tensors[:-1]), segments(job.groups, tensors[-1])
        if job.cuts_k:
            multiplier.multiply(_sum_of_group(job, regions, segment) for segment in found)
            return
        multiplier.multiply(rows for part in found for rows in _rows_of_group(job, regions, multiplier.axes, part))
        if job.clears_tail and (out := regions[OUT]):
            for start, end in ungrouped(job.groups, found):
                out.cut(1, start, end).elements().fill(0)

    return Prepared(multiplier.compile(whole), run)
