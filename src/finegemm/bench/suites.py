"""What is measured."""

import itertools
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PRODUCT_KINDS = ("fp8", "bf16", "wgrad")
HIGH_PRECISION_KINDS: tuple[str, ...] = (
    "fp32",
    "fp64",
    "fp32 scaled",
    "fp64 scaled",
    "fp32 scattered",
    "fp64 scattered",
)
HIGH_PRECISION_KINDS += "complex64", "complex128", "fp64 sparse"
SYMMETRIC_KINDS = "fp64 symmetric", "complex128 symmetric", "fp64 triangular", "fp64 relu"  # M is N
FACTORIZATION_KINDS = tuple(
    f"{name} {data}" for data in ("fp64", "fp32", "fp64 coupled") for name in ("lu", "cholesky", "qr", "solve")
)
SOLVER_KINDS = tuple(
    f"{name} fp64" for name in ("inv", "lstsq", "cholesky_solve", "likelihood", "eigh", "eigvalsh", "svd", "svdvals")
)
QUANTIZE_KINDS = ("quantize 1x128", "quantize 128x128", "quantize 128x1")
GROUPED_KINDS = ("contiguous", "masked", "skewed", "k_grouped", "contiguous bf16", "contiguous psum")
# The weights' format, and then the activations'.
_FOUR_BIT_KINDS, _SMALL_BLOCK_KINDS = ("mxfp4 bf16", "nvfp4 bf16", "int4 bf16"), ("fp8-32x32 bf16", "mxfp8 bf16")
FORMAT_KINDS = (*_FOUR_BIT_KINDS, "mxfp4 fp8", *_SMALL_BLOCK_KINDS, "fp8-row fp8")
FORMAT_MOE_KINDS = ("moe mxfp4 bf16", "moe mxfp4 fp8")
# A Linear by each recipe, and frozen in two formats; and Experts by each recipe.
TRAINING_KINDS = (
    "train linear",
    "train linear square_inputs",
    "train frozen fp8",
    "train frozen int8",
    "train experts",
    "train experts square_inputs",
)
MLP_KINDS = ("mlp fp8 fp8", "mlp mxfp4 bf16")


class Case(NamedTuple):
    """A `kind` with its shape.

    One of PRODUCT_KINDS, FORMAT_KINDS or HIGH_PRECISION_KINDS, or "host": M, N, K. "quantize RxC": rows, columns.
    "moe": tokens, top_k, experts, H, I. One of GROUPED_KINDS: groups, their mean size, and the other two sides.
    The other kinds have theirs in their modules of cases/.
    "host KIND", unless cases/host.py has it, is the host's time for that kind of call through DeepGEMM's interface.
    """

    suite: str
    kind: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.shape))}"


# N and K of DeepSeek-V3's dense layers.
_WEIGHTS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]

# N and K of other layers of Qwen3, GLM-4.5, Llama-3.1, Kimi-K2 and DeepSeek, whole and as one shard of eight.
_OTHER_WEIGHTS = [
    (6144, 4096), (768, 4096), (4096, 4096), (4096, 512), (10240, 5120), (1280, 5120), (5120, 8192), (5120, 1024),
    (5120, 2048), (2048, 4096), (9216, 4096), (14336, 5120), (1792, 5120), (5120, 12288), (10240, 8192), (8192, 1024),
    (1536, 7168), (3072, 1536), (12288, 1536), (16384, 512), (7168, 8192), (576, 2048), (4608, 7168), (7168, 2304),
    (21888, 2048), (2048, 10944), (24576, 4096), (4096, 1536), (5120, 3200), (8192, 3584),
]  # fmt: skip

# More of those models' layers, among them the longest and the widest.
_FRESH_WEIGHTS = [
    (5120, 25600), (51200, 5120), (4096, 8192), (7168, 18432), (8192, 8192), (3072, 4096), (10240, 5120), (2048, 512),
    (6400, 5120), (8192, 28672), (1280, 8192), (5120, 1536), (36864, 7168), (7168, 1024), (3072, 2048),
]  # fmt: skip
_FRESH_ROWS = 8, 32, 128, 512, 2048, 8192

_QWEN3_8B_WEIGHTS = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]

# N and K of an expert's two products, in DeepSeek-V3 and in Qwen3-30B-A3B.
_DEEPSEEK_EXPERT, _QWEN_EXPERT = [(4096, 7168), (7168, 2048)], [(1536, 2048), (2048, 768)]
_DEEPSEEK_V4_EXPERTS = [(4096, 4096), (4096, 2048), (6144, 7168), (7168, 3072)]  # Flash's and Pro's


def _grouped(weights: list[tuple[int, int]], *groups_and_rows: tuple[int, int]) -> list[tuple[int, ...]]:
    return [(*groups, *sides) for groups in groups_and_rows for sides in weights]


_SMALL_GROUPS = _grouped(_DEEPSEEK_EXPERT, (32, 256)) + _grouped(_QWEN_EXPERT, (128, 32), (128, 256))
_CONTIGUOUS = _grouped(_DEEPSEEK_EXPERT, (4, 8192), (8, 4096)) + _SMALL_GROUPS
_MASKED_GROUPS = (6, 20), (32, 20), (32, 64), (32, 192), (6, 1024)
_LAYERS = [(128, 2048, 768), (32, 7168, 2048)]


def _unseen() -> list[tuple[int, ...]]:
    """Odd M, evenly spread on a logarithmic scale up to 10,000. The planner is never fitted to these."""
    count = len(_OTHER_WEIGHTS)
    weights = random.Random(0).sample(_OTHER_WEIGHTS, count)
    return [(int(9999 ** ((i + 1) / count)) | 1, *shape) for i, shape in enumerate(weights)]


def _suite(name: str, kind: str, shapes: Iterable[tuple[int, ...]]) -> list[Case]:
    return [Case(name, kind, shape) for shape in shapes]


_LOGITS = [
    *_suite("logits", "logits", [(queries, keys) for queries in (2048, 4096) for keys in (8192, 32768)]),
    *_suite("logits", "paged logits", itertools.product((64, 256), (1, 2), (8192, 32768))),
]
# The heads and their two sides: in DeepSeek-V3's attention, and in DeepSeek-V4's output projection.
_HEADS = [(tokens, *heads) for heads in ((128, 512, 128), (8, 4096, 1024)) for tokens in (4, 32, 128, 4096)]
_SUMMED = [(batch, *sides) for batch in (129, 4096) for sides in ((128, 384, 128), (256, 256, 256), (384, 128, 384))]
_EINSUMS = [
    *_suite("einsum", "bf16 bhr,hdr->bhd", _HEADS),
    *_suite("einsum", "bf16 bhd,hdr->bhr", _HEADS),
    *_suite("einsum", "fp8 bhr,hdr->bhd", _HEADS[4:]),
    *_suite("einsum", "bf16 bmk,bnk->mn", _SUMMED),
]
_SMALL_CALLS = {
    "fp8": (16, 512, 512),
    "bf16": (16, 512, 512),
    "contiguous": (4, 32, 512, 512),
    "masked": (4, 32, 512, 512),
    "k_grouped": (4, 256, 256, 384),
    "logits": (16, 256),
    "paged logits": (4, 1, 256),
    "fp8 bhr,hdr->bhd": (4, 8, 256, 256),
    "bf16 bmk,bnk->mn": (4, 128, 128, 128),
    "skip_head_mid": (16, 512, 512),
    "prenorm": (16, 24, 512, 1),
}


def _cubes(*sides: int) -> list[tuple[int, ...]]:
    return [(side, side, side) for side in sides]


_SKINNY = [(1, 8192, 8192), (16384, 64, 16384), (16384, 16384, 256), (512, 512, 262144), (262144, 1024, 1024)]
_AUTO = [
    *(case for kind in ("fp32", "fp64") for case in _suite("auto", kind, _cubes(16, 256, 2048, 5120) + _SKINNY)),
    *_suite("auto", "fp32 scaled", _cubes(4096, 16384)),
    *_suite("auto", "fp32 scattered", _cubes(4096, 5120, 12288)),
    *_suite("auto", "fp64 scaled", _cubes(8192, 16384)),
    *_suite("auto", "fp64 scattered", _cubes(6144, 16384)),
]


def _factorizations(suite: str, kinds: Iterable[str], sides: Iterable[int], parts: int = 1) -> list[Case]:
    return [Case(suite, kind, (side, parts)) for kind, side in itertools.product(kinds, sides)]


_FORMAT_WEIGHTS = [(4096, 7168), (7168, 2048), (24576, 4096), (4096, 12288)]

# N and K in Qwen3-8B, -32B (two) and -30B-A3B, Llama-3.1-70B, DeepSeek-V3, -V4-Flash, -V4-Pro and -V4.1, and Kimi-K3.
_OTHER_FORMAT_WEIGHTS = [
    (6144, 4096), (5120, 8192), (5120, 25600), (1536, 2048), (10240, 8192),
    (2112, 7168), (4096, 2048), (7168, 3072), (4608, 5120), (3584, 3072),
]  # fmt: skip


def _format_suites(name: str, kinds: Sequence[str], rows: Sequence[int]) -> dict[str, list[Case]]:
    """One on the weights that the kernels are tuned on, and one on the others."""
    return {
        suite: [Case(suite, kind, (m, *sides)) for kind, sides, m in itertools.product(kinds, weights, rows)]
        for suite, weights in ((name, _FORMAT_WEIGHTS), (f"{name}_unseen", _OTHER_FORMAT_WEIGHTS))
    }


SUITES = {
    "dense": _suite("dense", "fp8", [(m, n, k) for m in (1, 16, 64, 128, 512, 4096) for n, k in _WEIGHTS]),
    "unseen": _suite("unseen", "fp8", _unseen()),
    "fresh": _suite("fresh", "fp8", [(m, *w) for m, w in zip(itertools.cycle(_FRESH_ROWS), 2 * _FRESH_WEIGHTS)]),
    "wgrad": _suite("wgrad", "wgrad", [(m, n, 4096) for m, n in _WEIGHTS if m in (2112, 4096, 7168)]),
    "bf16": _suite("bf16", "bf16", [(m, n, k) for m in (16, 128, 4096) for n, k in _WEIGHTS]),
    "contiguous": _suite("contiguous", "contiguous", _CONTIGUOUS),
    "masked": _suite("masked", "masked", _grouped(_DEEPSEEK_EXPERT, *_MASKED_GROUPS)),
    "masked_v4": _suite("masked_v4", "masked", _grouped(_DEEPSEEK_V4_EXPERTS, *_MASKED_GROUPS)),
    "skewed": _suite("skewed", "skewed", _SMALL_GROUPS),
    "k_grouped": _suite("k_grouped", "k_grouped", _grouped(_DEEPSEEK_EXPERT, (4, 8192), (16, 2048))),
    "grouped_bf16": _suite("grouped_bf16", "contiguous bf16", _CONTIGUOUS),
    "psum": _suite("psum", "contiguous psum", _SMALL_GROUPS),
    "logits": _LOGITS,
    "einsum": _EINSUMS,
    "skip_head_mid": _suite("skip_head_mid", "skip_head_mid", itertools.product((128, 4096), (8192, 32768), [512])),
    "prenorm": _suite("prenorm", "prenorm", itertools.product((16, 128, 4096), [24], (7168, 28672), (1, 16))),
    "moe": _suite("moe", "moe", [(tokens, 8, *layer) for layer in _LAYERS for tokens in (1, 32, 512, 4096)]),
    "training": [
        *(Case("training", kind, (8192, 4096, 7168)) for kind in TRAINING_KINDS[:-2]),
        *(Case("training", kind, (32, 1024, 7168, 2048)) for kind in TRAINING_KINDS[-2:]),
    ],
    "training_step": [Case("training_step", f"step qwen3-8b {x}", (8, 4, 2048)) for x in ("deepseek", "square_inputs")],
    "lora": [Case("lora", "lora qwen3-8b fp8", (8, 4, 2048))],
    "float_operand": _suite("float_operand", "float operand", [(m, *w) for m in (1, 16) for w in _QWEN3_8B_WEIGHTS]),
    "mlp": [Case("mlp", kind, (4096, 4096, 12288)) for kind in MLP_KINDS],
    "model": [
        Case("model", "eager qwen3-8b fp8", (1, 992, 32)),
        Case("model", "prefill qwen3-8b fp8", (1, 4096, 1)),
        *_suite("model", "decode qwen3-8b fp8", [(1, 896, 128), (16, 896, 128)]),
        Case("model", "decode qwen3-8b mxfp4", (1, 896, 128)),
        Case("model", "decode qwen3-30b-a3b fp8", (1, 896, 128)),
    ],
    "emulated": [
        *_suite("emulated", "fp32", _cubes(4096, 8192, 16384)),
        *_suite("emulated", "fp64", _cubes(8192, 16384, 32768)),
    ],
    "emulated_forms": [
        *(Case("emulated_forms", kind, (16384,) * 3) for kind in ("complex128", "fp64 symmetric")),
        *(Case("emulated_forms", kind, (8192,) * 3) for kind in ("fp64 triangular", "fp64 relu", "fp64 sparse")),
    ],
    "auto": _AUTO,
    "linalg": _factorizations("linalg", FACTORIZATION_KINDS[:4], (8192, 16384, 32768)),
    "linalg_fp32": _factorizations("linalg_fp32", FACTORIZATION_KINDS[4:7], (16384, 32768)),
    "linalg_refused": _factorizations("linalg_refused", FACTORIZATION_KINDS[8:], (16384, 32768)),
    "linalg_small": _factorizations("linalg_small", FACTORIZATION_KINDS[:4], (16, 512, 2048, 4096)),
    "linalg_parts": _factorizations("linalg_parts", FACTORIZATION_KINDS[:3], [32768], parts=4),
    "linalg_solves": _factorizations("linalg_solves", SOLVER_KINDS[:4], (4096, 8192, 16384)),
    "eigh": _factorizations("eigh", SOLVER_KINDS[4:6], (4096, 8192, 16384)),
    "svd": _factorizations("svd", SOLVER_KINDS[6:], (2048, 4096, 8192)),
    "solvers_small": _factorizations("solvers_small", SOLVER_KINDS, (16, 128, 1024)),
    "quantize": [Case("quantize", kind, (8192, 7168)) for kind in QUANTIZE_KINDS],
    "cpu": _suite("cpu", "fp8", [(m, n, k) for m in (1, 4, 512) for n, k in _WEIGHTS]),
    "opencl": _suite("opencl", "opencl", [(m, n, k) for m in (1, 512) for n, k in _WEIGHTS]),
    "host": [
        Case("host", "host", (16, 512, 512)),
        Case("host", "host linear", (1, 4096, 4096)),
        Case("host", "host experts", (1, 2, 8, 1024, 512)),
        Case("host", "host new M", (4096, 7168)),
    ],
    "drop_in_host": [Case("drop_in_host", f"host {kind}", shape) for kind, shape in _SMALL_CALLS.items()],
    **_format_suites("four_bit", _FOUR_BIT_KINDS, (1, 16, 64, 256, 4096)),
    **_format_suites("four_bit_decode", _FOUR_BIT_KINDS, [1]),  # for the other back ends
    **_format_suites("four_bit_fp8", ["mxfp4 fp8"], (16, 256, 4096)),
    **_format_suites("small_blocks", _SMALL_BLOCK_KINDS, (1, 16, 4096)),
    **_format_suites("rowwise", ["fp8-row fp8"], (1, 16, 64, 4096)),
    "gpt_oss": [
        Case("gpt_oss", kind, (tokens, 4, 128, 2880, 2880))
        for kind in FORMAT_MOE_KINDS
        for tokens in (1, 16, 256, 4096)
    ],
}


NEEDS = {"model": ("transformers",), "training_step": ("transformers",), "lora": ("transformers", "peft")}


def short_suite(on_gpu: bool) -> list[Case]:
    """A few seconds' worth."""
    rows, n, k = ((1, 128, 4096), 4096, 7168) if on_gpu else ((1, 128), 1024, 1024)
    products = [Case("short", kind, (m, n, k)) for kind in ("fp8", "bf16") for m in rows]
    return [*products, Case("short", "quantize 1x128", (2 * n, k))]
