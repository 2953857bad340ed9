"""Launches the indexer's logits."""

import functools
from typing import Any, NamedTuple

import torch

from finegemm.backends.hopper.common import device, sources, tensor_maps
from finegemm.backends.hopper.common.sources import divisor, matrices, structs, type_code
from finegemm.backends.interface import Logits
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.integers import ceil_div
from finegemm.base.layout import ALIGNMENT
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

STAGE_KEYS, BOX_KEYS = 64, 32
TEAM_COST = 2  # of changing to another team's queries, in stages


class Variant(NamedTuple):
    """Of logits.cu. Unpaged, many queries see the same keys; paged, reading the keys from memory sets the pace."""

    paged: bool
    heads: int
    queries: int  # of a warpgroup

    @property
    def warpgroups(self) -> int:
        return 1 if self.paged else 3

    @property
    def team(self) -> int:
        return self.warpgroups * self.queries

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + (32 if self.paged else 128)

    @property
    def ctas_per_sm(self) -> int:
        return 1 if not self.paged else 2 if self.queries == 4 else 3

    @property
    def shared_bytes(self) -> int:
        """So much that PDL cannot crowd more CTAs onto some SMs."""
        return device.shared_bytes_of(self.ctas_per_sm)

    @property
    def stages(self) -> int:
        """More pages in flight than the memory needs only delay the next team's queries."""
        return 9 // self.ctas_per_sm


VARIANTS = [
    Variant(paged, heads, queries)
    for heads in (32, 64)
    for paged, queries in ((False, 4), (True, 1), (True, 2), (True, 4))
]


@functools.cache
def program(variant: Variant) -> Program:
    wgmma_n = min(variant.heads * variant.queries, 128)
    constants = {
        "PAGED": variant.paged,
        "HEADS": variant.heads,
        "QUERIES": variant.queries,
        "WARPGROUPS": variant.warpgroups,
        "WGMMA_N": wgmma_n,
        "STAGES": variant.stages,
        "STAGE_KEYS": STAGE_KEYS,
        "BOX_KEYS": BOX_KEYS,
        "TEAM_COST": TEAM_COST,
        "THREADS": variant.threads,
        "CTAS_PER_SM": variant.ctas_per_sm,
        "SHARED_BYTES": variant.shared_bytes,
        "PRODUCER_REGISTERS": 32,
        "CONSUMER_REGISTERS": 160,
    }
    name = f"logits_{'paged_' * variant.paged}{variant.queries}x{variant.heads}"
    wgmma = sources.wgmma("wgmma", wgmma_n, sources.FP8_WGMMA)
    return sources.program(name, "indexer/logits.cu", "LogitsParams", constants, wgmma)


def _variant_for(job: Logits, settings: Settings) -> Variant:
    tokens = job.ends.shape[2]
    # Fewer queries add up their heads in another order.
    narrow = job.table and tokens <= 2 and not settings.batch_invariant
    return Variant(bool(job.table), 32 if job.q.shape[1] <= 32 else 64, tokens if narrow else 4)


def _can_run(job: Logits, most_work: int) -> bool:
    (_, heads, size), (pages, page_keys, _) = job.q.shape, job.keys.shape
    fits = heads <= 64 and size <= tensor_maps.LINE_BYTES and size % ALIGNMENT == 0 and most_work < 2**30
    aligned = job.q.has_aligned_rows() and tensor_maps.can_map(job.keys) and job.weights.dtype == torch.float32
    whole_pages = page_keys % BOX_KEYS == 0 and (pages == 1 or job.keys.strides[0] > 0)
    return fits and aligned and (whole_pages or not job.table)


def prepare(job: Logits, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    variant, (rows, heads, size), (pages, page_keys, _) = _variant_for(job, settings), job.q.shape, job.keys.shape
    (_, sequences, tokens), keys = job.ends.shape, page_keys * (job.table.shape[2] if job.table else 1)
    teams = sequences * ceil_div(tokens, variant.team)
    if not _can_run(job, max(teams * (ceil_div(keys, STAGE_KEYS) + TEAM_COST), keys)):
        needs = f"up to 64 heads of up to 128, aligned rows, FP32 weights, and pages of a multiple of {BOX_KEYS} keys"
        return Declined(needs)

    indices = {name: layout for name in ("starts", "ends", "table") if (layout := getattr(job, name))}
    blank = structs().LogitsParams(
        **{name: matrices(getattr(job, name)) for name in ("q", "scales", "weights", "out", *indices)},
        **{f"{name}_is_int64": layout.dtype == torch.int64 for name, layout in indices.items()},
        tokens=divisor(tokens),
        teams_per_sequence=divisor(teams // sequences),
        page_keys=divisor(page_keys),
        rows=rows,
        teams=teams,
        teams_per_thread=ceil_div(teams, variant.threads),
        heads=heads,
        head_bytes=size,
        keys=keys,
        pages=pages,
        columns=job.out.shape[2],
        out_type=type_code(job.out.dtype),
        staggered=job.staggered,
        windowed=job.windowed,
        cleans=job.cleans,
        triggers_pdl=settings.pdl_trigger,
    )
    key_map = tensor_maps.encoder(job.keys, BOX_KEYS)

    def parameter(q: int, keys: int, *others: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.q.data, p.key_map = q, key_map(keys)
        p.scales.data, p.weights.data, p.starts.data, p.ends.data, p.table.data, p.out.data = others
        return p

    sms = device.describe(job.out.device.index).sms
    # Several CTAs to an SM would spread over more of them than num_sms allows.
    ctas = min(settings.num_sms, sms) or sms * variant.ctas_per_sm
    geometry = Geometry((ctas, 1, 1), variant.threads, variant.shared_bytes, pdl=settings.overlap)
    start = Launcher(program(variant), job.out.device.index, geometry, parameter)
    return Prepared(program(variant).name, [Launch(start.bind, job[:8])])
