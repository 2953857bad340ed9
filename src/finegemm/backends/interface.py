"""What a back end is asked to do. The arguments are checked by then, and no size is 0."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.base.quantized import Block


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


class Groups(NamedTuple):
    """Sizes that stay on the device: cumulative ends along an axis of `length`, or counts of at most `length`."""

    entries: Layout  # [1, 1, G]
    cumulative: bool
    length: int

    @property
    def number(self) -> int:
        return self.entries.shape[2]


class GroupedProduct(NamedTuple):
    """Group g's product has b[g] and bias[g] if the groups cut a's rows, and out[g] and bias[g] if they cut K.

    In FP8, operands whose K is cut are laid out as base/groups.py says. Its `run` takes a Product's tensors, then
    the groups' entries.
    """

    product: Product
    groups: Groups
    cuts_k: bool
    clears_tail: bool  # the rows after the last end become zero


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


class Prepared(NamedTuple):
    """A job ready to run on any tensors of its layouts. A tensor counts for its first element's address only."""

    kernel: str
    run: Callable[..., None]


class Backend(Protocol):
    NAME: str

    def obstacle(self, device: torch.device) -> str | None:
        """Why this back end cannot serve the device, if it cannot."""

    def prepare_product(self, job: Product, settings: Settings) -> Prepared: ...

    def prepare_grouped_product(self, job: GroupedProduct, settings: Settings) -> Prepared: ...

    @property
    def prepare_mixture(self) -> Callable[[Mixture, Settings], Prepared] | None:
        """None leaves the layer to be composed of grouped products."""

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared: ...
