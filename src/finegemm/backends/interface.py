"""What a back end is asked to do. The arguments are checked by then, and no size is 0."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch

from finegemm.backends import emulator, panels
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.base.quantized import SMALLEST_AMAX, Block


class Operand(NamedTuple):
    """[batch, rows, K] values. In FP8, one scale covers 128 of K in each of `rows_per_scale` rows."""

    data: Layout
    scales: Layout | None = None
    rows_per_scale: int = 1


class Product(NamedTuple):
    """out = a @ b.mT + bias, plus the old `out` when accumulating. The bias is [1, 1, N].

    Its `run` takes the tensors (a, a's scales, b, b's scales, out, bias), with None for those that are absent.
    """

    a: Operand
    b: Operand
    out: Layout
    bias: Layout | None
    accumulate: bool
    device: torch.device

    @property
    def bytes(self) -> int:
        """Read and written."""
        layouts = self.a.data, self.a.scales, self.b.data, self.b.scales, self.bias
        return sum(layout.bytes for layout in layouts if layout) + self.out.bytes * (1 + self.accumulate)


Form = Literal["counts", "ends", "sizes", "labels"]


class Groups(NamedTuple):
    """Where `number` groups lie along an axis of `length`. Their entries stay on the device, in one of four forms.

    counts: each group has that many first rows of a matrix of its own.
    ends: each group ends there, and the next one starts. They are rounded up to `alignment`.
    sizes: likewise, but not added up.
    labels: one for each row. The first in each run of `alignment` rows names the run's group, if any. Rows labelled -1
        at the end of a run are padding.

    Padding rows, after an end or a run's last label, get zeros or the product of whatever the operand has there.
    """

    entries: Layout  # [1, 1, entries]
    form: Form
    length: int
    number: int
    alignment: int = 1

    @property
    def is_padded(self) -> bool:
        return self.form in ("ends", "labels") and self.alignment > 1


class GroupedProduct(NamedTuple):
    """Group g's product has b[g] and bias[g] if the groups cut a's rows, and out[g] and bias[g] if they cut K.

    In FP8, operands whose K is cut by ends are laid out as base/groups.py says, and sizes are aligned to 128. Its `run`
    takes a Product's tensors, then the groups' entries.
    """

    product: Product
    groups: Groups
    cuts_k: bool
    clears_tail: bool = False  # rows in no group become zero; with labels they always do
    flat: bool = False  # FP8 data cut by sizes is contiguous, and holds each group's [rows, size] matrix in turn


class Mixture(NamedTuple):
    """A Mixture-of-Experts layer, with weights in blocks of 128 rows. With FP8 weights, a float x is quantised.

    Its `run` takes the data and the scales of x, gate, up and down, then ids, weights and out.
    """

    x: Operand
    gate: Operand
    up: Operand
    down: Operand
    ids: Layout
    weights: Layout
    out: Layout
    limit: float | None
    power_of_two: bool  # of the scales of a float x and of the activation
    device: torch.device


class Quantization(NamedTuple):
    """Its `run` takes the tensors (x, data, scales, the groups' entries or None).

    Counts go with blocks of one row, and leave the other rows alone. Ends go with blocks of one column, and
    lay the result out as base/groups.py says.
    """

    x: Layout
    data: Layout
    scales: Layout
    block: Block
    power_of_two: bool
    device: torch.device
    groups: Groups | None = None
    smallest_amax: float = SMALLEST_AMAX


class GappedProduct(NamedTuple):
    """Each head's columns go to the first and the last part of its slot in out. Its `run` is a Product's."""

    product: Product
    parts: tuple[int, int, int]  # the columns of a slot's first, middle and last part


class BatchSum(NamedTuple):
    """A 16-bit product whose one result is the sum over the operands' batch. Its `run` is a Product's."""

    product: Product


class Prenorm(NamedTuple):
    """out = a @ b.mT with at least TF32's precision, and the sum of each row's squares in a.

    Each matrix of the results has the sums over one range of K, which may be empty. Its `run` takes these four tensors.
    """

    a: Layout
    b: Layout
    out: Layout
    squares: Layout  # [splits, rows, 1]
    device: torch.device


class Logits(NamedTuple):
    """As ops/indexer.py says, for rows that are the tokens of sequences. Its `run` takes the tensors in this order."""

    q: Layout  # [rows, heads, D]
    keys: Layout  # [pages, keys of a page, D]
    scales: Layout  # [pages, 1, keys of a page], `scales_offset` bytes after its tensor's start
    weights: Layout  # [1, rows, heads]
    starts: Layout | None  # [1, sequences, tokens]; 0 if None
    ends: Layout
    table: Layout | None  # [1, sequences, pages]; if None, one page holds all keys
    out: Layout  # [1, rows, columns], with aligned rows
    scales_offset: int
    staggered: bool  # an end is the last token's, and each earlier token sees one key less
    windowed: bool  # column 0 has the key at a row's start
    cleans: bool  # columns outside a row's range become -inf; else they may hold anything
    device: torch.device


Origin = Literal["plain", "swiglu", "swiglu_gradient"]


class TwoWays(NamedTuple):
    """A `step` to a column-major result, with a row-major twin: (128, 1) and (1, 128), or both in (128, 128).

    From "swiglu", x holds gates and then up values, whose SwiGLU is quantised; `gate_up` gets x itself in (1, 128).
    From "swiglu_gradient", x is the gradient of that SwiGLU, and the gradient of `gate_up` is quantised. Both have
    groups, and round to BF16 first. Rows in no group may be left out. Its `run` takes a Quantization's tensors, then
    the data and scales of the twin and of gate_up.
    """

    step: Quantization
    twin: Operand
    origin: Origin
    gate_up: Operand | None
    limit: float | None


Special = TwoWays | GappedProduct | BatchSum | Prenorm | Logits


class Prepared(NamedTuple):
    """A job ready to run on any tensors of its layouts. A tensor counts for its first element's address only."""

    kernel: str
    run: Callable[..., None]
    launch: Callable[..., None] | None = None  # the same from the bare addresses, 0 for None, where those are enough


class Backend(Protocol):
    NAME: str
    TUNED: bool  # its leaves can beat torch's own

    @property
    def EMULATES(self) -> bool:  # noqa: N802
        """Whether its emulated products can beat torch's own."""

    def obstacle(self, device: torch.device) -> str | None:
        """Why this back end cannot serve the device, if it cannot."""

    def prepare_product(self, job: Product, settings: Settings) -> Prepared: ...

    def prepare_grouped_product(self, job: GroupedProduct, settings: Settings) -> Prepared: ...

    @property
    def prepare_mixture(self) -> Callable[[Mixture, Settings], Prepared] | None:
        """None leaves the layer to be composed of grouped products."""

    def prepare_special(self, job: Special, settings: Settings) -> Prepared | None:
        """None leaves the job to be composed of products."""

    @property
    def Emulator(self) -> Callable[[torch.device, Settings], emulator.Emulator]: ...  # noqa: N802

    @property
    def PanelKernels(self) -> Callable[[torch.dtype, torch.device, Settings], panels.PanelKernels]: ...  # noqa: N802

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared: ...
