"""How a problem is cut, and whether it is worth our algorithm: pure functions of its shape."""

from finegemm.backends.panels import Method
from finegemm.base.integers import ceil_div, round_up
from finegemm.linalg.spread import Dealing, Run

# From which side on each width of block is used.
BLOCKS: dict[Method, list[tuple[int, int]]] = {
    "lu": [(22000, 4096), (10240, 2048), (8193, 1024), (0, 512)],
    "cholesky": [(22000, 4096), (8193, 2048), (2048, 1024), (0, 512)],
    "qr": [(10240, 2048), (8193, 1024), (0, 512)],
}
WIDEST_SENT = 2048
INNER_BLOCK = 256  # a panel is halved down to this many columns, which its leaves take in turn
STAIR = 1024  # the lower triangle is updated in rectangles that wide
FEW_COLUMNS = 16  # so many right-hand sides travel to the matrix; with more, the matrix travels to them
SMALLEST: dict[Method, int] = {"lu": 3072, "cholesky": 6144, "qr": 2048}  # side on which tuned leaves beat torch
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


def panels(method: Method, rows: int, dealing: Dealing) -> list[Run]:
    """A lone part's panels get narrower as the rest of the matrix shrinks."""
    steps = min(rows, dealing.columns)
    if dealing.parts > 1:
        return dealing.runs(steps)
    runs, first = [], 0
    while first < steps:
        runs.append(Run(first, min(first + block_for(method, rows - first, dealing.columns - first, 1), steps), 0))
        first = runs[-1].end
    return runs
