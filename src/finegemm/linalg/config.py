"""The block sizes (LAPACK's nb), and the sizes from which our algorithm pays: pure functions of a problem's shape."""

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
FEW_COLUMNS = 16  # so many right-hand sides travel to the matrix; with more, the matrix travels to them
SMALLEST: dict[Method, int] = {"lu": 3072, "cholesky": 6144, "qr": 2048}  # side on which tuned panel kernels beat torch
SMALLEST_REFINED = 20000, 28000  # side from which refining pays, for one right-hand side and for a few
NEVER_REFINED = 16  # side up to which an LU's few roundings leave less than refinement does
SMALLEST_SPREAD = 8192  # side for which num_gpus counts


def block_for(method: Method, rows: int, columns: int, parts: int) -> int:
    """Wide blocks make the updates fast, and narrow ones the panels. Every part should have a few."""
    side = min(rows, columns)
    block = next(block for least, block in BLOCKS[method] if side >= least)
    if parts == 1:
        return block
    most = max(ceil_div(columns, 4 * parts), 1)
    return min(block, WIDEST_SENT, round_up(most, 16 if most < 256 else 256))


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
