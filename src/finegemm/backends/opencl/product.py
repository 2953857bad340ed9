"""Dense and grouped products. A grouped one is a dense one for each group."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.interface import GroupedProduct, Product
from finegemm.backends.launches import Prepared, Workspace, on_tensors
from finegemm.backends.opencl import device as devices
from finegemm.backends.opencl.config import Config, Problem, config_for
from finegemm.backends.opencl.device import Device
from finegemm.backends.opencl.memory import ABSENT
from finegemm.backends.opencl.programs import Program, product_program
from finegemm.backends.opencl.regions import Region, Regions, cut, optional_region, within
from finegemm.backends.segments import Segment, segments, ungrouped
from finegemm.base.formats import WHOLE, Format
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout
from finegemm.base.options import Settings

OUT = 5  # among a product's regions


def _problem(a: Layout, b: Layout) -> Problem:
    return Problem(a.shape[0], a.shape[1], b.shape[1], a.shape[2], a.dtype, b.is_row_major)


def _layouts(job: Product, bias: Layout | None) -> tuple[Layout | None, ...]:
    return *job.a.layouts, *job.b.layouts, job.b.zero_points or job.b.global_scale, job.out, bias


class Multiplier(NamedTuple):
    """Multiplies regions: a, a's scales, b, b's scales, its zero points or global scale, out and the bias."""

    device: Device
    rows_per_scale: tuple[int, int] = 1, 1
    accumulates: bool = False
    batch_invariant: bool = False
    widened: Format | None = None  # b's, if a has 16 bits and b has fewer
    stays: bool = True  # the operands may come again

    @property
    def axes(self) -> tuple[str, ...]:
        heights = zip("mn", self.rows_per_scale, strict=True)
        m, n = (name if rows == 1 else "." if rows == WHOLE else name.upper() for name, rows in heights)
        extra = "gn." if self.widened and self.widened.zero_points else "g.."
        return "gm.", f"g{m}.", "gn.", f"g{n}.", extra, "gmn", "g.n"

    def _programs(self, problem: Problem) -> tuple[Config, list[Program]]:
        device, limits = self.device, self.device.limits
        while True:
            config = config_for(problem, limits, self.batch_invariant)
            program = product_program(config.variant, problem.dtype, self.widened, limits)
            if program.items <= (most := device.most_items(device.kernel(program))):
                return config, [
                    program,
                    *[Program("add_parts", problem.dtype, limits.simple_items)] * config.adds_parts,
                ]
            limits = limits._replace(items=most)

    def compile(self, problem: Problem) -> str:
        """Gives the kernel's name."""

        def build() -> str:
            config, programs = self._programs(problem)
            for program in programs:
                self.device.kernel(program)
            return str(config.variant)

        return self.device.run(build)

    def _launch(
        self, a: Region, a_scales: Region, b: Region, b_scales: Region, b_extra: Region, out: Region, bias: Region
    ) -> None:
        device, memory, problem = self.device, self.device.memory, _problem(a.layout, b.layout)
        config, programs = self._programs(problem)
        a_stays = self.stays and problem.m > problem.n  # or else it is hardly the weights
        operands = [memory.source(x, a_stays) for x in (a, a_scales)]
        operands += [memory.source(x, self.stays) for x in (b, b_scales, b_extra)]
        ends = [memory.source(bias), memory.result(out, self.accumulates)]
        a_shift, b_shift = (rows.bit_length() - 1 for rows in self.rows_per_scale)
        blocks = self.widened.block[1] if self.widened else a_shift, b_shift
        if not config.adds_parts:
            device.launch(programs[0], config.groups(problem), operands + ends, self.accumulates, config.parts, *blocks)
            return
        shape = problem.batch * config.parts, problem.m, round_up(problem.n, 4)
        parts = memory.scratch(Layout(shape, (shape[1] * shape[2], shape[2], 1), torch.float32))
        device.launch(programs[0], config.groups(problem), [*operands, ABSENT, parts], False, config.parts, *blocks)
        groups = problem.batch * problem.m * ceil_div(problem.n, 4 * programs[1].items)
        device.launch(programs[1], groups, [parts, *ends], self.accumulates, config.parts)

    def multiply(self, products: Iterable[Regions]) -> None:
        """All are cut to the device's limit before the first one runs."""
        limit, axes, block = self.device.limits.buffer_bytes, self.axes, max(self.rows_per_scale)
        for piece in [piece for regions in products for piece in within(limit, regions, axes, block)]:
            self.device.run(self._launch, *piece)


def _multiplier(job: Product, settings: Settings) -> Multiplier:
    device, heights = devices.chosen(settings.opencl_device), (job.a.format.block[0], job.b.format.block[0])
    widened = job.b.format if job.b.scales and not job.a.scales else None
    return Multiplier(device, heights, job.epilogue.accumulate, settings.batch_invariant, widened)


def prepare_dense(job: Product, settings: Settings, workspace: Workspace) -> Prepared:
    multiplier, bias = _multiplier(job, settings), job.epilogue.bias
    layouts = _layouts(job, bias and bias.expand(job.out.shape[:1]))
    launch = on_tensors(lambda *tensors: multiplier.multiply([list(map(optional_region, tensors))]), *layouts)
    return Prepared(multiplier.compile(_problem(job.a.data, job.b.data)), [launch])


def _rows_of_group(job: GroupedProduct, regions: Regions, axes: tuple[str, ...], segment: Segment) -> Iterator[Regions]:
    """Rows that start inside a block of a's scales are a product of their own."""
    shared = "..." if job.groups.form != "counts" else "g.."
    own = cut(regions, (shared, shared, "g..", "g..", "g..", shared, "g.."), "g", segment.group, segment.group + 1)
    edge = min(round_up(segment.start, job.product.a.format.block[0]), segment.end)
    for start, stop in (segment.start, edge), (edge, segment.end):
        if start < stop:
            yield cut(own, axes, "m", start, stop)


def _sum_of_group(job: GroupedProduct, regions: Regions, segment: Segment) -> Regions:
    own = cut(regions, ("...",) * 5 + ("g..",) * 2, "g", segment.group, segment.group + 1)
    start = segment.place if job.product.a.format.is_scaled and job.groups.form == "ends" else segment.start
    a, a_scales, b, b_scales, *ends = cut(own, ("..k", "..K") * 2 + ("...",) * 3, "k", start, start + segment.size)

    def in_turn(whole: Region | None) -> Region:
        assert whole
        shape = 1, whole.shape[1], segment.size
        return Region(whole.tensor, whole.layout.as_strided(shape, (0, max(segment.size, 1), 1), shape[1] * start))

    if job.flat and a_scales:
        a, b = in_turn(regions[0]), in_turn(regions[2])
    return [a, a_scales, b, b_scales, *ends]


def prepare_grouped(job: GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared:
    multiplier = _multiplier(job.product, settings)
    whole = _problem(job.product.a.data, job.product.b.data)._replace(batch=1)
    for rows in () if job.cuts_k else (1, 2, 16, 64, 128):  # a group of any size then finds its kernel
        multiplier.compile(whole._replace(m=min(rows, whole.m)))

    def run(*tensors: Tensor) -> None:
        regions, found = list(map(optional_region, tensors[:-1])), segments(job.groups, tensors[-1])
        if job.cuts_k:
            multiplier.multiply(_sum_of_group(job, regions, segment) for segment in found)
            return
        multiplier.multiply(rows for part in found for rows in _rows_of_group(job, regions, multiplier.axes, part))
        if job.clears_tail and (out := regions[OUT]):
            for start, end in ungrouped(job.groups, found):
                out.cut(1, start, end).elements().fill(0)

    layouts = *_layouts(job.product, job.product.epilogue.bias), job.groups.entries
    return Prepared(multiplier.compile(whole), [on_tensors(run, *layouts)])
