"""The jobs that a back end is given. Their arguments are checked by then, and no size is 0.

A job's layouts are batches of matrices, and say where their tensors lie. Its `kind` picks a back end's kernel.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from finegemm.base.formats import SMALLEST_AMAX, WHOLE, Format
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand

FEW_ROWS = 16  # up to so many, a step's latency counts for more than its traffic
ActivationName = Literal["swiglu", "swiglu_oai", "geglu"]
_GELU = 2 * math.sqrt(2 / math.pi)
_COEFFICIENTS = {"swiglu": (1.0, 0.0, 0.0), "swiglu_oai": (1.702, 0.0, 1.0), "geglu": (_GELU, 0.044715 * _GELU, 0.0)}


class Activation(NamedTuple):
    """Of a gate and an up value, as reference.activate has it."""

    name: ActivationName = "swiglu"
    limit: float | None = None  # caps the gate from above, and the up value on both sides

    @property
    def coefficients(self) -> tuple[float, float, float]:
        """Each is gate * sigmoid(linear * gate + cubic * gate^3) * (up + offset)."""
        return _COEFFICIENTS[self.name]


class Norm(NamedTuple):
    """RMSNorm of each row, bit for bit as reference.rms_norm."""

    weight: Layout  # [1, 1, columns]
    eps: float


RowFunction = Norm | Activation  # for an activation, a row has FP32 gates and then as many up values


def name_of(function: RowFunction) -> str:
    return "norm" if isinstance(function, Norm) else "activation"


class Gaps(NamedTuple):
    """Each head's columns go to the first and the last part of its slot in the result."""

    first: int
    middle: int
    last: int


class Prologue(NamedTuple):
    """What happens to a product's left operand on its way in."""

    quantize: Format | None = None
    gather: Layout | None = None  # [1, 1, M] int32: the row that each row of the product reads
    norm: Norm | None = None  # before it is quantised


class Gating(NamedTuple):
    """A product's sums are gates, and `up` gives the up values, with a bias and a scale of its own.

    If those follow the gate's in one tensor, the product's b and bias may have both, so that one product can serve.
    """

    activation: Activation
    up: Operand
    bias: Layout | None = None
    scale: Layout | None = None


class Epilogue(NamedTuple):
    """What happens to a product's sums on their way out, in this order. Every back end serves the first two."""

    bias: Layout | None = None  # [1 or groups, 1, N]
    accumulate: bool = False  # adds the old result
    activation: Gating | None = None
    quantize: tuple[Format, Layout] | None = None  # the result's format, and its scales
    gaps: Gaps | None = None
    scale: Layout | None = None  # before all those, a factor like the bias, or [batch, 1, 1]
    residual: Layout | None = None  # added in place of the old result, whose shape and type it has. It may be that one

    def viewed(self, view: Callable[..., Any], *arguments: Any) -> "Epilogue":
        """With a method of Layout applied to the parts that have the result's rows."""
        quantize = self.quantize and (self.quantize[0], view(self.quantize[1], *arguments))
        return self._replace(quantize=quantize, residual=self.residual and view(self.residual, *arguments))


_FUSIONS = *Prologue._fields, "activation", "quantized result", "gaps", "scale", "residual"


def meeting(a: Format, b: Format) -> str:
    """What it takes to multiply operands of these formats, beyond two of one 16-bit type or two in block FP8.

    widening: b's elements are decoded and scaled, exactly or with one rounding to a's type.
    widening to fp8: a is e4m3, and b is MXFP4, which is e4m3 too within a window of scales.
    row scales: both are e4m3, and one has scales that cover all of K.
    across: b is stored for a sum along its other axis.
    """
    if b.across:
        return "across"
    if not a.is_scaled and a.bits > 16:
        return "widening to fp32" if b.is_scaled else "fp32"
    if not a.is_scaled:
        return "widening" if b.is_scaled else ""
    if a.is_block_fp8 and b.is_block_fp8:
        return ""
    if not a.is_plain_fp8:
        return "mixed formats"
    return "row scales" if b.is_plain_fp8 else "widening to fp8" if b.name == "mxfp4" else "mixed formats"


class Product(NamedTuple):
    """out = epilogue(prologue(a) @ b.mT). If the operands are a batch and `out` is one matrix, it gets their sum."""

    a: Operand
    b: Operand
    out: Layout
    epilogue: Epilogue = Epilogue()
    prologue: Prologue = Prologue()

    @property
    def product(self) -> "Product":
        """This and `with_product` let it stand in for a GroupedProduct."""
        return self

    def with_product(self, product: "Product") -> "Product":
        return product

    def columns(self, start: int, stop: int) -> "Product":
        """For some of the result's, from the start of a block. Under a Gating, b and the bias lose any up rows."""
        stop, (bias, _, gating, quantize, gaps, scale, residual) = min(stop, self.out.shape[2]), self.epilogue
        assert not (gaps or scale or (quantize and start))  # nothing cuts those

        def cut(x: Any) -> Any:
            return x and x.narrow(2, start, stop).matrices

        gating = gating and gating._replace(up=gating.up.rows(start, stop), bias=cut(gating.bias))
        epilogue = self.epilogue._replace(bias=cut(bias), activation=gating, residual=cut(residual))
        return self._replace(b=self.b.rows(start, stop), out=cut(self.out), epilogue=epilogue)

    @property
    def fusions(self) -> list[str]:
        """They are part of its kind, so no kernel can overlook one."""
        values, formats = (
            self.prologue + self.epilogue[2:],
            meeting(self.prologue.quantize or self.a.format, self.b.format),
        )
        return [*itertools.compress(_FUSIONS, values), *[formats] * bool(formats)]

    @property
    def kind(self) -> str:
        is_sum = self.a.data.shape[0] > self.out.shape[0]
        return " with ".join(["sum of products" if is_sum else "product", *self.fusions])

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        return self.a.data, self.a.scales, self.b.data, self.b.scales, self.out, self.epilogue.bias

    @property
    def bytes(self) -> int:
        """Read and written."""
        layouts = *self.a.parts, *self.b.parts, self.out, self.epilogue.bias, self.epilogue.residual
        return sum(layout.bytes for layout in layouts if layout) + self.out.bytes * self.epilogue.accumulate


Form = Literal["counts", "ends", "sizes", "labels", "slots"]


class Groups(NamedTuple):
    """Where `number` groups lie along an axis of `length`. Their entries stay on the device, in one of five forms.

    counts: each group has that many first rows of a matrix of its own.
    ends: each group ends there, and the next one starts. They are rounded up to `alignment`.
    sizes: likewise, but not added up.
    labels: one for each row. The first in each run of `alignment` rows names the run's group, if any. Rows labelled -1
        at the end of a run are padding.
    slots: a lone token's experts, one for each row. A row of no expert is left alone. It is for Hopper's `moe`.

    Padding rows, after an end or a run's last label, get zeros or the product of whatever the operand has there.
    """

    entries: Layout  # [1, 1, entries]
    form: Form
    length: int
    number: int
    alignment: int = 1
    known_early: bool = False  # the slots were written before the previous kernel passed its wait under PDL

    @property
    def is_padded(self) -> bool:
        return self.form in ("ends", "labels") and self.alignment > 1


class GroupedProduct(NamedTuple):
    """Group g's product has b[g] and bias[g] if the groups cut a's rows, and out[g] and bias[g] if they cut K.

    Scaled operands whose K is cut by ends are laid out as base/groups.py says, and their sizes are aligned to 128.
    """

    product: Product
    groups: Groups
    cuts_k: bool
    clears_tail: bool = False  # rows in no group become zero; with labels they always do
    flat: bool = False  # scaled data cut by sizes is contiguous, and holds each group's [rows, size] matrix in turn

    def with_product(self, product: Product) -> "GroupedProduct":
        return self._replace(product=product)

    @property
    def kind(self) -> str:
        return " with ".join(["grouped product", *self.product.fusions])

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        return *self.product.layouts, self.groups.entries


class Moe(NamedTuple):
    """A Mixture-of-Experts layer. If there is a `format`, a float x and the activation are quantised to it."""

    x: Operand
    gate: Operand
    up: Operand
    down: Operand
    ids: Layout
    weights: Layout
    out: Layout
    activation: Activation
    format: Format | None
    biases: tuple[Layout | None, ...] = (None, None, None)  # of gate, up and down: [experts, 1, N]

    @property
    def kind(self) -> str:
        x = self.x.format if self.x.scales or not self.format else self.format
        found = {meeting(x, w.format) for w in (self.gate, self.up)} | {meeting(self.format or x, self.down.format)}
        return " with ".join(["moe", *sorted(found - {""})])


class RowPass(NamedTuple):
    """Each row of `out` is a function of that row of x. Its rows are aligned, and after a norm it has x's type."""

    x: Layout
    out: Layout
    function: RowFunction

    @property
    def kind(self) -> str:
        return name_of(self.function)


class Quantization(NamedTuple):
    """Counts go with blocks of one row, and leave the other rows alone. Ends go with blocks of 128 rows, and lay the
    result out as base/groups.py says."""

    x: Layout
    data: Layout
    scales: Layout
    format: Format
    groups: Groups | None = None
    smallest_amax: float = SMALLEST_AMAX
    global_scale: Layout | None = None
    function: RowFunction | None = None  # of x, which is quantised in its place; an activation's values stay FP32

    @property
    def kind(self) -> str:
        by_row = self.format.name == "fp8" and self.format.block == (1, WHOLE) and self.scales.dtype == torch.float32
        blocks = "" if self.format.is_block_fp8 else " by row" if by_row else " of weights"
        return f"quantization{blocks}" + (f" with {name_of(self.function)}" if self.function else "")

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        return self.x, self.data, self.scales, self.groups and self.groups.entries


class Dequantization(NamedTuple):
    """Rounds the values once, from FP32. The result has aligned rows."""

    x: Operand
    out: Layout

    @property
    def kind(self) -> str:
        return "dequantization"


class Transposition(NamedTuple):
    """Copies FP8 data into a column-major result."""

    x: Layout
    out: Layout

    @property
    def kind(self) -> str:
        return "transposition"


class CastTranspose(NamedTuple):
    """One pass to a column-major result and a row-major one: (128, 1) or (128, 128) and (1, 128), or both square.

    With an activation, x holds gates and then up values. Their activation is quantised, and `gate_up` gets x itself in
    (1, 128). In the `backward` pass, x is the activation's gradient, and that of `gate_up` is quantised. Both round to
    BF16 first. Rows in no group may be left out.
    """

    columnwise: Quantization
    rowwise: Operand
    activation: Activation | None = None
    gate_up: Operand | None = None
    backward: bool = False

    @property
    def kind(self) -> str:
        return "cast-transpose"


class Prenorm(NamedTuple):
    """out = a @ b.mT with at least TF32's precision, and the sum of each row's squares in a.

    Each matrix of the results has the sums over one range of K, which may be empty.
    """

    a: Layout
    b: Layout
    out: Layout
    squares: Layout  # [splits, rows, 1]

    @property
    def kind(self) -> str:
        return "hyper-connection product"


class Logits(NamedTuple):
    """As ops/indexer.py says, for rows that are the tokens of sequences."""

    q: Layout  # [rows, heads, D]
    keys: Layout  # [pages, keys of a page, D]
    scales: Layout  # [pages, 1, keys of a page]
    weights: Layout  # [1, rows, heads]
    starts: Layout | None  # [1, sequences, tokens]; 0 if None
    ends: Layout
    table: Layout | None  # [1, sequences, pages]; if None, one page holds all keys
    out: Layout  # [1, rows, columns], with aligned rows
    staggered: bool  # an end is the last token's, and each earlier token sees one key less
    windowed: bool  # column 0 has the key at a row's start
    cleans: bool  # columns outside a row's range become -inf; else they may hold anything

    @property
    def kind(self) -> str:
        return "indexer"


Job = (
    Product
    | GroupedProduct
    | Moe
    | RowPass
    | Quantization
    | Dequantization
    | Transposition
    | CastTranspose
    | Prenorm
    | Logits
)
