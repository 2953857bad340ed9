"""Runs a Mixture-of-Experts layer in five kernels: sort, quantise, gather with gate, up and SwiGLU, down, combine."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper.common import device, tensor_maps
from finegemm.backends.hopper.common.detours import Repack, gatherable, readable
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.hopper.gemm import grouped, launch
from finegemm.backends.hopper.gemm.dense import problem_of
from finegemm.backends.hopper.gemm.planning import grouped_planner
from finegemm.backends.hopper.gemm.planning.config import Config
from finegemm.backends.hopper.moe import routing
from finegemm.backends.hopper.quantize import quantizer
from finegemm.backends.interface import GroupedProduct, Groups, Mixture, Operand, Prepared, Product, Quantization
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import Launcher, address


class Workspace(NamedTuple):
    """What passes between the kernels, in one allocation. A row is a slot, sorted by expert."""

    ends: Layout
    token_of_row: Layout
    row_of_slot: Layout
    x: Layout  # empty unless it is quantised here
    x_scales: Layout
    activation: Layout
    activation_scales: Layout
    results: Layout

    @property
    def offsets(self) -> list[int]:
        """Of each part, and of the end. TMA is fastest on whole lines."""
        return [0, *itertools.accumulate(round_up(part.bytes, 256) for part in self)]


def _quantizes(job: Mixture) -> bool:
    return bool(job.down.scales) and not job.x.scales


def workspace_of(job: Mixture) -> Workspace:
    def padded(rows: int, columns: int, dtype: torch.dtype) -> Layout:
        pitch = round_up(columns, ALIGNMENT // dtype.itemsize)
        return Layout((1, rows, pitch), (0, pitch, 1), dtype)

    def with_scales(rows: int, columns: int) -> tuple[Layout, Layout]:
        scale_blocks = ceil_div(columns, 128) if job.down.scales else 0
        return padded(rows, columns, dtype), padded(scale_blocks, rows, torch.float32).mT

    (experts, hidden, inner), dtype, (_, tokens, top_k) = job.down.data.shape, job.down.data.dtype, job.ids.shape
    ends, indices = (padded(1, count, torch.int32) for count in (experts, tokens * top_k))
    x, activation = with_scales(tokens * _quantizes(job), hidden), with_scales(tokens * top_k, inner)
    results = padded(tokens * top_k, hidden, torch.bfloat16 if job.down.scales else dtype)
    return Workspace(ends._replace(shape=(1, 1, experts)), indices, indices, *x, *activation, results)


def _products(job: Mixture, space: Workspace) -> tuple[GroupedProduct, GroupedProduct]:
    rows, inner = space.activation.shape[1], job.down.data.shape[2]
    unpadded = space.activation._replace(shape=(1, rows, inner))
    activation = Operand(unpadded, space.activation_scales if job.down.scales else None)
    groups = Groups(space.ends, "ends", rows, space.ends.shape[2])
    x = Operand(space.x._replace(shape=job.x.data.shape), space.x_scales) if _quantizes(job) else job.x
    first = Product(x, job.gate, space.activation, None, False, job.device)
    second = Product(activation, job.down, space.results, None, False, job.device)
    return GroupedProduct(first, groups, cuts_k=False), GroupedProduct(second, groups, cuts_k=False)


def _activator(job: Mixture, first: GroupedProduct, space: Workspace, config: Config, settings: Settings) -> Launcher:
    blank = grouped.template(structs().GatedParams, first, problem_of(first.product), config, settings)
    blank.raster.cluster_columns = 128
    x = first.product.a.data
    blank.input_stride, blank.row_bytes = x.byte_strides[1], x.shape[2] * x.dtype.itemsize
    blank.line_bytes = tensor_maps.LINE_BYTES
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

    return launch.start(config, job.device.index, settings.overlap, parameter)


def _made_readable(job: Mixture) -> tuple[Mixture, dict[int, Repack]]:
    """Also gives the function that copies each of `run`'s arguments that needs it, by position."""
    x = (job.x, None) if _quantizes(job) else gatherable("x", job.x)
    operands = [x, *(readable("moe", name, getattr(job, name), k_major=True) for name in ("gate", "up", "down"))]
    repacks = {2 * i: repack for i, (_, repack) in enumerate(operands) if repack}
    return job._replace(x=operands[0][0], gate=operands[1][0], up=operands[2][0], down=operands[3][0]), repacks


def prepare_mixture(job: Mixture, settings: Settings) -> Prepared:
    job, repacks = _made_readable(job)
    space, index = workspace_of(job), job.device.index
    first, second = _products(job, space)
    gpu, down_problem = device.describe(index), problem_of(second.product)
    gated_config = grouped_planner.best_config("gated", problem_of(first.product), first.groups, gpu, settings)
    down_config = grouped_planner.best_config("rows", down_problem, second.groups, gpu, settings)
    sort, combine = routing.sorter(job, settings), routing.combiner(job, space.results, settings)
    activate = _activator(job, first, space, gated_config, settings)
    project_down = grouped.launcher(second, down_problem, down_config, settings)
    quantize_x = None
    if _quantizes(job):
        x_job = Quantization(job.x.data, first.product.a.data, space.x_scales, (1, 128), job.power_of_two, job.device)
        _, quantize_x = quantizer.launcher(x_job, settings, runs_beside=True)
    *offsets, size = space.offsets

    def run(*arguments: Tensor) -> None:
        tensors = [repacks[i](tensor) if i in repacks else tensor for i, tensor in enumerate(arguments)]
        x, x_scales, *gate_and_up, down, down_scales, ids, weights, out = map(address, tensors)
        memory = torch.empty(size, dtype=torch.uint8, device=job.device)
        start, counter = memory.data_ptr(), grouped.counter_for(index)
        ends, token_of_row, row_of_slot, *quantized, activation, scales, results = [start + at for at in offsets]
        sort(ids, ends, token_of_row, row_of_slot)
        if quantize_x:
            quantize_x(x, *quantized, 0)
            x, x_scales = quantized
        activate(x, x_scales, *gate_and_up, ends, token_of_row, activation, scales, counter)
        project_down(activation, scales, down, down_scales, results, 0, ends, counter)
        combine(results, row_of_slot, weights, out)

    return Prepared(f"{gated_config.name}, {down_config.name}" + " after a copy" * bool(repacks), run)
