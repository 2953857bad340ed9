"""Runs a Mixture-of-Experts layer as four kernels: sort, gather with gate, up and SwiGLU, down, and combine."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper import device, grouped, grouped_planner, launch, routing, tensor_maps
from finegemm.backends.hopper.detours import readable
from finegemm.backends.hopper.gemm import problem_of
from finegemm.backends.hopper.plan import Plan
from finegemm.backends.hopper.sources import matrices, structs
from finegemm.backends.interface import GroupedProduct, Groups, Mixture, Operand, Prepared, Product
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import Launcher, address


class Workspace(NamedTuple):
    """What passes between the kernels, in one allocation. A row is a slot, sorted by expert."""

    ends: Layout
    token_of_row: Layout
    row_of_slot: Layout
    activation: Layout
    activation_scales: Layout
    results: Layout

    @property
    def offsets(self) -> list[int]:
        """Of each part, and of the end. The copy engine is fastest on whole lines."""
        return [0, *itertools.accumulate(round_up(part.bytes, 256) for part in self)]


def workspace_of(job: Mixture) -> Workspace:
    def padded(rows: int, columns: int, dtype: torch.dtype) -> Layout:
        pitch = round_up(columns, ALIGNMENT // dtype.itemsize)
        return Layout((1, rows, pitch), (0, pitch, 1), dtype)

    (experts, hidden, inner), dtype = job.down.data.shape, job.down.data.dtype
    rows, blocks = job.ids.shape[1] * job.ids.shape[2], ceil_div(inner, 128) if job.down.scales else 0
    ends, indices = (Layout((1, 1, count), (0, 0, 1), torch.int32) for count in (experts, rows))
    activation, scales = padded(rows, inner, dtype), padded(blocks, rows, torch.float32).mT
    results = padded(rows, hidden, torch.bfloat16 if job.down.scales else dtype)
    return Workspace(ends, indices, indices, activation, scales, results)


def _products(job: Mixture, space: Workspace) -> tuple[GroupedProduct, GroupedProduct]:
    rows, inner = space.activation.shape[1], job.down.data.shape[2]
    unpadded = space.activation._replace(shape=(1, rows, inner))
    activation = Operand(unpadded, space.activation_scales if job.down.scales else None)
    groups = Groups(space.ends, cumulative=True, length=rows)
    first = Product(job.x, job.gate, space.activation, None, False, job.device)
    second = Product(activation, job.down, space.results, None, False, job.device)
    return GroupedProduct(first, groups, False, False), GroupedProduct(second, groups, False, False)


def _gated_launcher(job: Mixture, first: GroupedProduct, space: Workspace, plan: Plan, settings: Settings) -> Launcher:
    blank = grouped.template(structs().GatedParams, first, problem_of(first.product), plan, settings)
    blank.walk.column_step = 128
    blank.input_stride, blank.row_bytes = job.x.data.byte_strides[1], job.x.data.shape[2] * job.x.data.dtype.itemsize
    blank.up_batched, blank.up_scales = job.up.data.strides[0] != 0, launch.scales(job.up)
    blank.has_limit, blank.limit = job.limit is not None, job.limit or 0
    blank.out_scales, blank.power_of_two = matrices(space.activation_scales), job.power_of_two
    gate_map, up_map = tensor_maps.encoder(job.gate.data, 128), tensor_maps.encoder(job.up.data, 128)
    out_map = tensor_maps.windows_up_to_each_row(space.activation)

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.inputs, p.a_scales.at.data, gate, p.b_scales.at.data, up, p.up_scales.at.data = addresses[:6]
        p.groups.data, p.tokens, out, p.out_scales.data, p.counter = addresses[6:]
        p.b_maps.whole, p.up_map, p.out_map = gate_map(gate), up_map(up), out_map(out)
        return p

    return launch.start(plan, job.device.index, settings.overlap, parameter)


def prepare_mixture(job: Mixture, settings: Settings) -> Prepared:
    names = "x", "gate", "up", "down"
    operands, repacks = zip(*(readable("moe", name, getattr(job, name), k_major=True) for name in names), strict=True)
    job = job._replace(**dict(zip(names, operands, strict=True)))
    space, index = workspace_of(job), job.device.index
    first, second = _products(job, space)
    gpu, down_problem = device.describe(index), problem_of(second.product)
    gated_plan = grouped_planner.plan("gated", problem_of(first.product), first.groups, gpu, settings)
    down_plan = grouped_planner.plan("rows", down_problem, second.groups, gpu, settings)
    sort, combine = routing.sorter(job, settings), routing.combiner(job, space.results, settings)
    activate = _gated_launcher(job, first, space, gated_plan, settings)
    project_down = grouped.launcher(second, down_problem, down_plan, settings)
    *offsets, size = space.offsets
    copies = [(2 * i, repack) for i, repack in enumerate(repacks) if repack]

    def run(*arguments: Tensor) -> None:
        tensors = list(arguments)
        for i, repack in copies:
            tensors[i] = repack(tensors[i])
        *inputs, down, down_scales, ids, weights, out = map(address, tensors)
        memory = torch.empty(size, dtype=torch.uint8, device=job.device)
        start, counter = memory.data_ptr(), grouped.counter_for(index)
        ends, token_of_row, row_of_slot, activation, scales, results = [start + offset for offset in offsets]
        sort(ids, ends, token_of_row, row_of_slot)
        activate(*inputs, ends, token_of_row, activation, scales, counter)
        project_down(activation, scales, down, down_scales, results, 0, ends, counter)
        combine(results, row_of_slot, weights, out)

    return Prepared(f"{gated_plan.name}, {down_plan.name}" + " after a copy" * bool(copies), run)
