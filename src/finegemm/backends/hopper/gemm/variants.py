"""What is fixed when the GEMM kernel is compiled: its tile, mainloop and epilogue."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.common.sources import SHORT_NAMES, type_code
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.base.formats import BF16, SCALED, SMALLEST_AMAX, Format
from finegemm.base.integers import round_up
from finegemm.jit.compiler import Program

BOX_BYTES = 16 * LINE_BYTES  # what a warp stores at a time
QUEUE_BYTES = 200  # of scheduler/queue.cuh
COUNTERS = 1 << 14  # of scheduler/dynamic.cuh, in each grouped kernel

# What the scheduler's tiles follow: a plain raster; K that runs on through the batch; groups of A's rows, or of K.
Grouping = Literal["dense", "batch", "rows", "k"]
# What is fused into the kernel's two ends, as a Product's prologue and epilogue ask. Any variant adds a bias.
LoadFusion = Literal["", "gather", "norm", "quantize", "quantize by row"]  # the last two may norm first
StoreFusion = Literal["", "gaps", "gated", "residues"]  # the last takes each matrix modulo a number of its own


# The formats that differ in how mainloop/decoders.cuh widens them. MXFP8 stands for e4m3 with any scales.
DECODERS = tuple(name for name in SCALED if name != "fp8")


def decoder_of(format: Format) -> str:
    return "mxfp8" if format.name == "fp8" else format.name


def has_row_scales(format: Format) -> bool:
    return format.is_scaled and format.block[0] == 1


class Variant(NamedTuple):
    """The kernel computes A B^T in tiles of `block_m` rows of A by `block_n` rows of B."""

    format: Format  # B's. A has its elements, and scale blocks of any height.
    block_m: int  # 64 for each consumer warpgroup
    block_n: int
    tma_dtype: torch.dtype | None = None  # the result's type if TMA stores it; None picks the split-K epilogue
    buffers: int = 0  # boxes that a warp can have on their way out
    swapped: bool = False  # A is the product's right operand
    a_k_major: bool = True
    b_k_major: bool = True
    grouping: Grouping = "dense"
    prologue: LoadFusion = ""
    epilogue: StoreFusion = ""
    # If A is widened to B's format, it is swapped too.
    decoder: str = ""
    teams: int = 1  # sets of consumer warpgroups, which split each K step
    team_k: int = 0  # the values of a K step that each takes
    x_dtype: torch.dtype | None = None  # of the rows that the prologue norms or quantises, and leaves resident as B

    @property
    def block_k(self) -> int:
        return self.teams * self.team_k or 8 * LINE_BYTES // self.format.bits

    @property
    def a_row_bytes(self) -> int:
        """In a K step."""
        return self.block_k * SCALED[self.decoder].bits // 8 if self.decoder else LINE_BYTES

    @property
    def a_line(self) -> int:
        return min(self.a_row_bytes, LINE_BYTES)

    @property
    def scaled(self) -> bool:
        return self.format.is_scaled

    @property
    def column_scales(self) -> bool:
        return has_row_scales(self.format)

    @property
    def is_grouped(self) -> bool:
        return self.grouping in ("rows", "k")

    @property
    def parameter(self) -> str:
        """The name of the kernel's parameter struct."""
        usual = "GroupedParams" if self.is_grouped else "PrologueParams" if self.x_dtype else "GemmParams"
        return {"residues": "ResidueGemmParams", "gated": "GatedParams"}.get(self.epilogue, usual)

    @property
    def producer(self) -> str:
        """Its header in producer/."""
        if not self.is_grouped:
            return "dense"
        return "widened_groups" if self.decoder else "gated" if self.prologue == "gather" else "grouped"

    @property
    def height_step(self) -> int:
        """A group's rows are loaded in boxes of up to eight heights, which differ by so many lines."""
        return round_up(self.block_n, 64) // 8 if self.swapped else 16

    @property
    def mainloop(self) -> str:
        """Its header in mainloop/."""
        if self.decoder:
            return "widening_fp8" if self.scaled else "widening_narrow" if self.block_n <= 16 else "widening_wide"
        if not self.scaled:
            return "unscaled"
        if self.column_scales and not self.swapped:
            return "fp8_outer"
        return "fp8_narrow" if self.block_n <= 128 and self.block_m <= 128 else "fp8_wide"

    @property
    def store(self) -> str:
        """Its header in epilogue/."""
        if self.epilogue in ("gated", "residues"):
            return "swapped_" * self.swapped + self.epilogue
        return "swapped_" * self.swapped + "tma_store" if self.tma_dtype else "split_k_reduce"

    @property
    def consumer_warps(self) -> int:
        return self.block_m // (32 if self.mainloop == "widening_narrow" else 16) * self.teams

    @property
    def parts(self) -> int:
        """An FP8 mainloop needs a K step's sum beside the total, so it takes a wide tile in halves."""
        return 2 if self.scaled and self.block_n > 192 else 1

    @property
    def scale_span(self) -> int:
        """How many neighbouring columns of any tile are sure to have the same scale."""
        return 1 if self.column_scales else math.gcd(self.block_n, 128)

    @property
    def scale_bytes(self) -> int:
        """The shared memory for one stage's scales."""
        if self.decoder:
            return 36 * self.block_m * (1 + (self.decoder == "int4")) + self.scaled * self.block_n * self.block_k // 32
        if self.mainloop == "fp8_outer":
            return 16 * (self.block_m + self.block_n)
        return 4 * (self.block_m + round_up(self.block_n // self.scale_span, 4)) if self.scaled else 0

    @property
    def b_bytes(self) -> int:
        """In a K step."""
        return self.block_n * self.block_k * self.format.bits // 8

    @property
    def tile_bytes(self) -> int:
        return self.block_m * self.a_row_bytes + (0 if self.x_dtype else self.b_bytes)

    @property
    def resident_step_bytes(self) -> int:
        """With a scale for each line."""
        return self.b_bytes + self.scaled * self.b_bytes // LINE_BYTES * 4

    @property
    def adds_residual(self) -> bool:
        return self.grouping == "dense" and not self.epilogue and self.tma_dtype != torch.float32

    @property
    def stored_lines(self) -> int:
        """Of a box that TMA stores. Swapped, it takes all buffers of a warpgroup."""
        return 64 * self.buffers if self.swapped else 16

    @property
    def piece_columns(self) -> int:
        """The unit in which the split-K epilogue divides a tile among the CTAs."""
        return 8 if self.swapped else 16

    @property
    def unsplit_pieces(self) -> int:
        """Those that the split-K epilogue's buffer holds if K is not split."""
        return min(self.block_n // self.piece_columns, 4) if self.swapped else self.block_n // self.piece_columns

    @property
    def can_split(self) -> bool:
        return self.store == "split_k_reduce" and not self.is_grouped and self.block_n <= 128

    @property
    def has_stream_k(self) -> bool:
        """Small tiles are for products too short to pay for it, and the others left out have no registers for it."""
        is_plain = self.grouping == "dense" and not (self.prologue or self.epilogue)
        has_room = self.mainloop not in ("fp8_outer", "widening_fp8") and self.tma_dtype != torch.float32
        return is_plain and has_room and self.block_m >= 128 and bool(self.decoder or self.tma_dtype)

    # Shared memory holds the barriers, any tile queue, any teams' sums, each stage's scales, each stage's tiles, and a
    # buffer for every 16 rows. What a prologue needs comes last.
    # A CTA with only one tile may borrow a finished stage for the buffers, which leaves room for one more stage.

    @property
    @functools.cache  # noqa: B019 (there are few variants)
    def can_borrow(self) -> bool:
        fits = self.consumer_warps * self.warp_buffer_bytes(1) <= self.tile_bytes
        # The host must know which stage is the last, so all tiles need the same number of K steps.
        return self.grouping == "dense" and self.store == "tma_store" and fits

    @property
    def most_stages(self) -> int:
        buffers = self.team_sums_bytes + (0 if self.can_borrow else self.block_m // 16 * self.warp_buffer_bytes(1))
        # With few tokens, more loads in flight only delay the first stage, and decoding does not catch up.
        is_brief = self.decoder and self.block_n <= 32 and not self.is_grouped
        most = max((64 << 10) // (self.block_m * self.a_row_bytes), 3) if is_brief else 16
        return min((SHARED_BYTES - buffers) // (self.tile_bytes + self.scale_bytes), most)

    @property
    def queue_at(self) -> int:
        return 16 * self.most_stages + 8 * self.consumer_warps

    @property
    def team_sums_bytes(self) -> int:
        return 4 * (self.teams - (self.mainloop != "widening_narrow")) * self.block_m * self.block_n

    @property
    def scales_at(self) -> int:
        return round_up(self.queue_at + QUEUE_BYTES * self.is_grouped, 128) + self.team_sums_bytes

    @property
    @functools.cache  # noqa: B019
    def tiles_at(self) -> int:
        return round_up(self.scales_at + self.most_stages * self.scale_bytes, 1024)

    def stage_at(self, index: int) -> int:
        return self.tiles_at + index * self.tile_bytes

    def shared_bytes(self, stages: int, splits: int, borrows: bool = False) -> int:
        return self.stage_at(stages) + (0 if borrows else self.block_m // 16 * self.warp_buffer_bytes(splits))

    @functools.cache  # noqa: B019
    def stages_within(self, room: int, splits: int, borrows: bool = False) -> int:
        return min((room - self.shared_bytes(0, splits, borrows)) // self.tile_bytes, self.most_stages)

    def warp_buffer_bytes(self, splits: int) -> int:
        if self.store != "split_k_reduce":
            return self.buffers * BOX_BYTES
        pieces = self.unsplit_pieces if splits == 1 else round_up(self.block_n // self.piece_columns, splits)
        return pieces * self.piece_columns * 16 * 4

    @property
    def batch_k(self) -> int:
        """The values of a row that are widened at a time."""
        return 64 if self.team_k >= 128 and self.block_n <= 64 and self.consumer_warps <= 12 else 32

    @property
    def registers(self) -> int:
        """About what a consumer thread needs."""
        total = self.block_n // 2
        beside_total = {
            "unscaled": total // 2 if self.tma_dtype else 8,
            "fp8_narrow": 2 * total + (total // 2 if self.column_scales else 8),
            "fp8_outer": 2 * total,
            "fp8_wide": total // self.parts + 2 * self.block_n // self.scale_span,
        }
        return total + beside_total.get(self.mainloop, 64) + 32

    @property
    def ctas_per_sm(self) -> int:
        fits_twice = self.registers <= {64: 128, 128: 80 if self.scaled else 96}.get(self.block_m, 0)
        return 2 if fits_twice and not (self.is_grouped or self.decoder) else 1

    @property
    def register_split(self) -> tuple[int, int]:
        """Registers of a producer and of a consumer thread, where equal counts would leave the consumers too few."""
        if self.decoder:
            return {
                8: (40, 232) if self.block_n * (1 + self.scaled) + self.block_m > 192 else (0, 0),
                12: (56, 152),
                16: (32, 112),
            }.get(self.consumer_warps, (0, 0))
        if self.prologue == "gather" and self.block_m == 128:
            return 56, 224
        if self.block_m == 192:
            return 32, 160
        return (40, 232) if self.block_m == 128 and self.registers > 160 else (0, 0)

    @property
    @functools.cache  # noqa: B019
    def threads(self) -> int:
        # setmaxnreg moves registers between whole warpgroups only.
        return 32 * self.consumer_warps + (128 if self.scaled or self.decoder or any(self.register_split) else 64)

    @property
    @functools.cache  # noqa: B019
    def name(self) -> str:
        majors = "".join("k" if k_major else "m" for k_major in (self.a_k_major, self.b_k_major))
        words = [
            "gemm",
            self.decoder,
            f"{self.format.name}_{self.block_m}x{self.block_n}" + f"x{self.block_k}" * bool(self.decoder),
            f"teams{self.teams}" * (self.teams > 1),
            "gated" if self.epilogue == "gated" else {"rows": "ragged", "k": "raggedk"}.get(self.grouping, ""),
            "" if self.decoder else "swapped" if self.swapped else "colscaled" * self.column_scales,
            "gaps" * (self.epilogue == "gaps") + "batchsum" * (self.grouping == "batch"),
            majors * (majors != "kk"),
            f"{self.prologue.replace(' ', '_')}_{SHORT_NAMES[self.x_dtype]}" if self.x_dtype else "",
            f"to_{SHORT_NAMES[self.tma_dtype]}x{self.buffers}" if self.tma_dtype else "sums",
        ]
        return "_".join(filter(None, words))


def _wgmmas(variant: Variant) -> str:
    wgmma_n = variant.block_n // variant.parts
    if variant.scaled and variant.decoder:
        return sources.wgmma_from_registers(wgmma_n, sources.FP8_WGMMA)
    if variant.scaled:
        outer = sources.wgmma("wgmma_outer", wgmma_n, "k8.f32.tf32.tf32", sources.NO_SWIZZLE)
        return sources.wgmma("wgmma", wgmma_n, sources.FP8_WGMMA) + outer * (variant.mainloop == "fp8_outer")
    if variant.format.bits == 8:
        return sources.wgmma("wgmma", wgmma_n, "k32.s32.u8.u8")
    kind = "k16.f32.bf16.bf16" if variant.format == BF16 else "k16.f32.f16.f16"
    if variant.decoder:
        return sources.wgmma_from_registers(wgmma_n, kind)
    transposes = f", {int(not variant.a_k_major)}, {int(not variant.b_k_major)}"
    return sources.wgmma("wgmma", wgmma_n, kind, transposes=transposes)


@functools.cache
def program(variant: Variant) -> Program:
    constants = {
        "OPERAND_TYPE": type_code(variant.format.dtype),
        "OUT_TYPE": type_code(variant.tma_dtype or torch.float32),
        "BLOCK_M": variant.block_m,
        "BLOCK_K": variant.block_k,
        "A_LINE": variant.a_line,
        "A_BOXES": variant.a_row_bytes // variant.a_line,
        "TEAMS": variant.teams,
        "CONSUMER_WARPS": variant.consumer_warps,
        "WIDENS": bool(variant.decoder),
        "GATED": variant.epilogue == "gated",
        "RESIDENT": bool(variant.x_dtype),
        "ADDS_RESIDUAL": variant.adds_residual,
        "CAN_SPLIT": variant.can_split,
        "STREAM_K": variant.has_stream_k,
        "UNSPLIT_PIECES": variant.unsplit_pieces,
        "WGMMA_N": variant.block_n // variant.parts,
        "PARTS": variant.parts,
        "RAGGED_ROWS": variant.grouping == "rows",
        "RAGGED_K": variant.grouping == "k",
        "THREADS_FILL_STAGES": variant.prologue == "gather" or variant.mainloop == "fp8_outer",
        "COUNTERS": COUNTERS,
        "MAINLOOP_KEEPS_PACE": variant.mainloop == "fp8_outer",
        "GAPS": variant.epilogue == "gaps",
        "SUMS_BATCH": variant.grouping == "batch",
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
        "CTAS_PER_SM": variant.ctas_per_sm,
        "PRODUCER_REGISTERS": variant.register_split[0],
        "CONSUMER_REGISTERS": variant.register_split[1],
    }
    parts = {"producer": variant.producer, "mainloop": variant.mainloop, "epilogue": variant.store}
    parts["prologue"] = "resident" if variant.x_dtype else "none"
    headers = "".join(f'#define {part.upper()}_HEADER "gemm/{part}/{file}.cuh"\n' for part, file in parts.items())
    epilogue = variant.store.title().replace("_", "")
    extra = (
        f"{headers}#define EPILOGUE {epilogue}\nusing Sum = {'u32' if variant.epilogue == 'residues' else 'float'};\n"
    )
    if variant.decoder:
        weights = SCALED[variant.decoder]
        constants |= {
            "ELEMENT": sources.code_of("Element", weights.element),
            "SCALE_TYPE": type_code(weights.scale_types[0]),  # only those of e2m1 are fixed
            "BATCH_K": variant.batch_k,
            "HEIGHT_STEP": variant.height_step,
            "TEAM_SUMS_AT": variant.scales_at - variant.team_sums_bytes,
        }
        extra += "#define WIDENS_WEIGHTS\n"
    if variant.x_dtype:
        constants |= {"X_TYPE": type_code(variant.x_dtype), "BY_ROW": variant.prologue == "quantize by row"}
        extra += "#define HAS_PROLOGUE\n"
    extra += f"#define SMALLEST_AMAX {SMALLEST_AMAX.hex()}f\n"
    return sources.program(variant.name, "gemm/gemm.cu", variant.parameter, constants, extra + _wgmmas(variant))
