"""What is fixed when the GEMM kernel is compiled: its tile, main loop and epilogue."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.common.sources import SHORT_NAMES, type_code
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.base.integers import round_up
from finegemm.base.quantized import FP8
from finegemm.jit.compiler import Program

BOX_BYTES = 16 * LINE_BYTES  # what a warp stores at a time
QUEUE_BYTES = 200  # of schedule_queue.cuh
COUNTERS = 1 << 14  # of dealer.cuh, in each grouped kernel

# The groups cut nothing, A's rows, or K; or they cut A's rows, which are gathered, and SwiGLU follows.
Schedule = Literal["dense", "rows", "k", "gated"]


class Variant(NamedTuple):
    """The kernel computes A B^T in tiles of `rows` rows of A by `columns` rows of B."""

    dtype: torch.dtype
    rows: int  # 64 for each warpgroup
    columns: int
    box_dtype: torch.dtype | None = None  # the result's type for store_boxes.cuh; None picks store_sums.cuh
    buffers: int = 0  # boxes that a warp can have on their way out
    swapped: bool = False  # A is the product's right operand
    column_scales: bool = False  # B has a scale for each row, not one for 128
    a_k_major: bool = True
    b_k_major: bool = True
    schedule: Schedule = "dense"
    gaps: bool = False  # the result leaves out some boxes' columns
    sums_batch: bool = False  # K runs on through the operands' batch

    @property
    def scaled(self) -> bool:
        return self.dtype == FP8

    @property
    def residues(self) -> bool:
        """Whether each matrix of the batch is multiplied modulo a number of its own."""
        return self.dtype == torch.uint8

    @property
    def parameter(self) -> str:
        """The kernel's struct."""
        dense = "ResidueGemmParams" if self.residues else "GemmParams"
        return {"dense": dense, "gated": "GatedParams"}.get(self.schedule, "GroupedParams")

    @property
    def loop(self) -> str:
        """The main loop's header."""
        if not self.scaled:
            return "unscaled"
        if self.column_scales and not self.swapped:
            return "fp8_outer"
        return "fp8_narrow" if self.columns <= 128 and self.rows <= 128 else "fp8_wide"

    @property
    def epilogue(self) -> str:
        """Its header."""
        if self.residues:
            return "residues"
        return "swiglu" if self.schedule == "gated" else "tma_store" if self.box_dtype else "split_k_reduce"

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return self.rows // 16

    @property
    def parts(self) -> int:
        """The FP8 loop needs a K block's sum beside the total, so it takes a wide tile in halves."""
        return 2 if self.scaled and self.columns > 192 else 1

    @property
    def scale_span(self) -> int:
        """How many neighbouring columns of any tile are sure to have the same scale."""
        return 1 if self.column_scales else math.gcd(self.columns, 128)

    @property
    def scale_bytes(self) -> int:
        """Of one stage."""
        if self.loop == "fp8_outer":
            return 16 * (self.rows + self.columns)
        return 4 * (self.rows + round_up(self.columns // self.scale_span, 4)) if self.scaled else 0

    @property
    def tile_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES

    @property
    def piece_columns(self) -> int:
        """The unit in which store_sums.cuh shares out a tile."""
        return 8 if self.swapped else 16

    # Shared memory holds the barriers, any queue, each stage's scales, each stage's tiles, and each warp's buffer.
    # A block with only one tile may borrow a finished stage for the buffers, which leaves room for one more.

    @property
    def can_borrow(self) -> bool:
        fits = self.warps * self.warp_buffer_bytes(1) <= self.tile_bytes
        # The host must know which stage is the last, so all tiles need the same number of K blocks.
        return self.schedule == "dense" and not self.sums_batch and self.box_dtype is not None and fits

    @property
    def most_stages(self) -> int:
        buffers = 0 if self.can_borrow else self.warps * self.warp_buffer_bytes(1)
        return min((SHARED_BYTES - buffers) // (self.tile_bytes + self.scale_bytes), 16)

    @property
    def queue_at(self) -> int:
        return 16 * self.most_stages + 8 * self.warps

    @property
    def scales_at(self) -> int:
        return round_up(self.queue_at + QUEUE_BYTES * (self.schedule != "dense"), 128)

    @property
    @functools.cache  # noqa: B019 (there are few variants)
    def tiles_at(self) -> int:
        return round_up(self.scales_at + self.most_stages * self.scale_bytes, 1024)

    def stage_at(self, index: int) -> int:
        return self.tiles_at + index * self.tile_bytes

    def shared_bytes(self, stages: int, splits: int, borrows: bool = False) -> int:
        return self.stage_at(stages) + (0 if borrows else self.warps * self.warp_buffer_bytes(splits))

    def stages_within(self, room: int, splits: int, borrows: bool = False) -> int:
        return min((room - self.shared_bytes(0, splits, borrows)) // self.tile_bytes, self.most_stages)

    def warp_buffer_bytes(self, splits: int) -> int:
        if self.box_dtype:
            return self.buffers * BOX_BYTES
        return round_up(self.columns // self.piece_columns, splits) * self.piece_columns * 16 * 4

    @property
    def registers(self) -> int:
        """About what a multiplying thread needs."""
        total = self.columns // 2
        beside_total = {
            "unscaled": total // 2 if self.box_dtype else 8,
            "fp8_narrow": 2 * total + (total // 2 if self.column_scales else 8),
            "fp8_outer": 2 * total,
            "fp8_wide": total // self.parts + 2 * self.columns // self.scale_span,
        }
        return total + beside_total[self.loop] + 32

    @property
    def blocks_per_sm(self) -> int:
        fits_twice = self.registers <= {64: 128, 128: 80 if self.scaled else 96}.get(self.rows, 0)
        return 2 if fits_twice and self.schedule == "dense" else 1

    @property
    def register_split(self) -> tuple[int, int]:
        """Registers of a loading and of a multiplying thread, where an even share would be too few."""
        if self.schedule == "gated":
            return 56, 224
        if self.rows == 192:
            return 32, 160
        return (40, 232) if self.rows == 128 and self.registers > 160 else (0, 0)

    @property
    def threads(self) -> int:
        # Registers move between whole warpgroups only.
        return 32 * self.warps + (128 if self.scaled or any(self.register_split) else 64)

    @property
    def name(self) -> str:
        majors = "".join("k" if k_major else "m" for k_major in (self.a_k_major, self.b_k_major))
        words = [
            f"gemm_{SHORT_NAMES[self.dtype]}_{self.rows}x{self.columns}",
            {"dense": "", "rows": "ragged", "k": "raggedk", "gated": "swiglu"}[self.schedule],
            "swapped" if self.swapped else "colscaled" * self.column_scales,
            "gaps" * self.gaps + "batchsum" * self.sums_batch,
            majors * (majors != "kk"),
            f"to_{SHORT_NAMES[self.box_dtype]}x{self.buffers}" if self.box_dtype else "sums",
        ]
        return "_".join(filter(None, words))


def _wgmmas(variant: Variant) -> str:
    width = variant.columns // variant.parts
    if variant.scaled:
        outer = sources.wgmma("wgmma_outer", width, "k8.f32.tf32.tf32", sources.UNSWIZZLED)
        return sources.wgmma("wgmma", width, sources.FP8_WGMMA) + outer * (variant.loop == "fp8_outer")
    if variant.residues:
        return sources.wgmma("wgmma", width, "k32.s32.u8.u8")
    kind = "k16.f32.bf16.bf16" if variant.dtype == torch.bfloat16 else "k16.f32.f16.f16"
    return sources.wgmma(
        "wgmma", width, kind, transposes=f", {int(not variant.a_k_major)}, {int(not variant.b_k_major)}"
    )


@functools.cache
def program(variant: Variant) -> Program:
    constants = {
        "OPERAND_TYPE": type_code(variant.dtype),
        "OUT_TYPE": type_code(variant.box_dtype or torch.float32),
        "WARPGROUPS": variant.rows // 64,
        "WIDTH": variant.columns // variant.parts,
        "PARTS": variant.parts,
        "RAGGED_ROWS": variant.schedule in ("rows", "gated"),
        "RAGGED_K": variant.schedule == "k",
        "THREADS_FILL_STAGES": variant.schedule == "gated" or variant.loop == "fp8_outer",
        "COUNTERS": COUNTERS,
        "LOOP_KEEPS_PACE": variant.loop == "fp8_outer",
        "GAPS": variant.gaps,
        "SUMS_BATCH": variant.sums_batch,
        "SWAPPED": variant.swapped,
        "A_K_MAJOR": variant.a_k_major,
        "B_K_MAJOR": variant.b_k_major,
        "SCALE_SPAN": variant.scale_span,
        "SCALE_BYTES": variant.scale_bytes,
        "MOST_STAGES": variant.most_stages,
        "QUEUE_AT": variant.queue_at,
        "SCALES_AT": variant.scales_at,
        "TILES_AT": variant.tiles_at,
        "CAN_BORROW": variant.can_borrow,
        "BUFFERS": variant.buffers,
        "PIECE_COLUMNS": variant.piece_columns,
        "THREADS": variant.threads,
        "BLOCKS_PER_SM": variant.blocks_per_sm,
        "LOADING_REGISTERS": variant.register_split[0],
        "MULTIPLYING_REGISTERS": variant.register_split[1],
    }
    producer = "grouped" if variant.schedule in ("rows", "k") else variant.schedule
    parts = {"producer": producer, "mainloop": variant.loop, "epilogue": variant.epilogue}
    headers = "".join(f'#define {part.upper()}_HEADER "gemm/{part}/{file}.cuh"\n' for part, file in parts.items())
    epilogue = variant.epilogue.title().replace("_", "")
    extra = f"{headers}#define EPILOGUE {epilogue}\nusing Sum = {'u32' if variant.residues else 'float'};\n"
    return sources.program(variant.name, "gemm/gemm.cu", variant.parameter, constants, extra + _wgmmas(variant))
