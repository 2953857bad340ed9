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


class Quantization(NamedTuple):
    """Its `run` takes the tensors (x, data, scales)."""

    x: Layout
    data: Layout
    scales: Layout
    block: Block
    power_of_two: bool
    device: torch.device


class Prepared(NamedTuple):
    """A job ready to run on any tensors of its layouts. A tensor counts for its first element's address only."""

    kernel: str
    run: Callable[..., None]


class Backend(Protocol):
    NAME: str

    def obstacle(self, device: torch.device) -> str | None:
        """Why this back end cannot serve the device, if it cannot."""

    def prepare_product(self, job: Product, settings: Settings) -> Prepared: ...

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared: ...
