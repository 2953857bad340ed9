"""The block sizes (LAPACK's nb), and the sizes from which our algorithm pays: pure functions of a problem's shape.

All are for an H100.
"""

import torch

from finegemm.backends.panels import Method
from finegemm.base.integers import ceil_div, round_up
from finegemm.linalg.spread import BlockCyclic, Span

# Pairs of a matrix's least side and the block size from there on.
BLOCKS: dict[Method, list[tuple[int, int]]] = {
    "lu": [(22000, 4096), (10240, 2048), (8193, 1024), (0, 512)],
    "cholesky": [(22000, 4096), (8193, 2048), (2048, 1024), (0, 512)],
    "qr": [(10240, 2048), (8193, 1024), (0, 512)],
}
WIDEST_SENT = 2048  # columns of a panel that is broadcast
INNER_BLOCK = 256  # a panel is halved down to this many columns, which are factored subpanel by subpanel
STAIR = 1024  # the lower triangle is updated in rectangles that wide
STRIP = 512  # a triangle of QR's is multiplied in strips of so many rows
FEW_COLUMNS = 16  # so many right-hand sides travel to the matrix; with more, the matrix travels to them
SMALLEST_REFINED = 20000, 28000  # side from which refining pays, for one right-hand side and for a few
NEVER_REFINED = 16  # side up to which an LU's few roundings leave less than refinement does
SMALLEST_SPREAD = 8192  # side for which num_gpus counts
SMALLEST_LOOPED = 128  # side from which emulate="always" takes a batch, one matrix at a time

# The shorter side from which a routine beats torch's on one GPU.
SMALLEST = {"lu_factor": 3072, "lu": 3072, "solve": 3072, "cholesky": 6144, "geqrf": 2048, "qr": 2048}
SMALLEST |= {"lstsq": 3072, "slogdet": 4096, "inv": 4096, "cholesky_inverse": 4096, "eigh": 4096, "eigvalsh": 4096}
SMALLEST |= {"solve_triangular": 8192, "cholesky_solve": 8192, "lu_solve": 8192}
SMALLEST |= {"svd": 1536, "svdvals": 1536}  # random matrices gain from 1024, but singular ones take more steps
SMALLEST_IN_SINGLE_PRECISION = {"eigh": 6144}  # half of our time does not fall with the precision
SMALLEST_WITH_GRADIENT = {"cholesky_solve": 4096}  # if it is real, its backward pass takes far fewer flops
FEWEST_ENTRIES = min(SMALLEST.values()) ** 2  # of a matrix on which any routine of ours pays
MANY_COLUMNS = 4096  # right-hand sides, from which a solve with given factors is mostly emulated products
LEAF_TRIANGLE = 1024  # side up to which a triangle is multiplied whole
SOLVED_TRIANGLE = 256  # side up to which the back end solves with one at once

# A Halley step brings the singular values above its reach near 1. A lower reach takes fewer steps, which round more.
FILTER_REACH = 0.055  # of the two steps that part a spectrum
REPEATED_REACH = 0.2  # of the steps that repeat until small values are lifted, 7-fold each time
LANCZOS_STEPS, POLAR_LANCZOS_STEPS = 48, 16  # to choose a shift, and to bound the singular values
MOST_WORK = 0.4  # of a split's two subproblems, as a share of the whole's; 0.25 at best
COUPLING = 2.0  # the most that a deflation drops, in sqrt(n) eps |A|. On a CPU, rounding leaves about 0.3.
POLISHED_RATIO = 0.02  # LAPACK's, for the residual of eigh or svd, above which a step of refinement follows
LARGEST_LEAF = 6144  # side up to which torch solves a subproblem of eigh or svd
LARGEST_JACOBI = 512  # side up to which torch's eigh may use Jacobi's method
SMALLEST_SPLIT = 32  # side below which eigh and svd are one leaf, whatever the settings say
# The shorter sides at which torch's default driver finds one matrix's singular values faster than "gesvd".
JACOBI_SIDES = {torch.float32: range(96, 1 << 31), torch.float64: range(96, 1024), torch.complex64: range(96, 1024)}


def smallest(name: str, dtype: torch.dtype) -> int:
    is_single = dtype in (torch.float32, torch.complex64)
    return SMALLEST_IN_SINGLE_PRECISION.get(name, SMALLEST[name]) if is_single else SMALLEST[name]


def pays(name: str, side: int, columns: int | None, dtype: torch.dtype, has_gradient: bool) -> bool:
    """On one GPU. `columns` counts the right-hand sides of a solve with given factors."""
    if has_gradient and name == "eigvalsh":  # that needs the vectors
        name = "eigh"
    if has_gradient and name in SMALLEST_WITH_GRADIENT and not dtype.is_complex:
        return side >= SMALLEST_WITH_GRADIENT[name]
    is_wide = columns is None or columns >= MANY_COLUMNS
    return name in SMALLEST and side >= smallest(name, dtype) and is_wide


def block_for(method: Method, rows: int, columns: int, parts: int) -> int:
    """Wide blocks make the updates fast, and narrow ones the panels. Every part should have a few."""
    side = min(rows, columns)
    block = next(block for least, block in BLOCKS[method] if side >= least)
    if parts == 1:
        return block
    most = max(ceil_div(columns, 4 * parts), 1)
    return min(block, WIDEST_SENT, round_up(most, 16 if most < 256 else 256))


def halves(side: int, upper: bool = False) -> tuple[slice, slice]:
    """Of a triangle, in the order of substitution. The cut keeps addresses aligned, and the products' tiles whole."""
    cut = round_up(side // 2, SOLVED_TRIANGLE)
    return (slice(cut, None), slice(cut)) if upper else (slice(cut), slice(cut, None))


def panels(method: Method, rows: int, cyclic: BlockCyclic) -> list[Span]:
    """A lone part's panels get narrower as the rest of the matrix shrinks."""
    steps = min(rows, cyclic.columns)
    if cyclic.parts > 1:
        return cyclic.spans(steps)
    spans, first = [], 0
    while first < steps:
        spans.append(Span(first, min(first + block_for(method, rows - first, cyclic.columns - first, 1), steps), 0))
        first = spans[-1].end
    return spans
