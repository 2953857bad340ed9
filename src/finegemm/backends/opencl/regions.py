"""Parts of tensors in the host's memory, and how to cut a job's until each fits a device's buffer."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout, plain_layout

Array = np.ndarray[Any, Any]


class Region(NamedTuple):
    """A batch of matrices in the memory of `tensor`."""

    tensor: Tensor
    layout: Layout

    @property
    def address(self) -> int:
        return self.tensor.data_ptr() + self.layout.offset

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def span(self) -> int:
        return self.layout.span

    def cut(self, axis: int, start: int, stop: int) -> "Region":
        return Region(self.tensor, self.layout.narrow(axis, start, stop))

    def memory(self) -> Array:
        """All of its span, gaps included."""
        return np.frombuffer(memoryview((ctypes.c_ubyte * self.span).from_address(self.address)), np.uint8)

    def elements(self) -> Array:
        """The bits of the distinct ones."""
        shape = [size if stride else 1 for size, stride in zip(self.shape, self.layout.strides, strict=True)]
        return np.ndarray(shape, f"u{self.layout.dtype.itemsize}", self.memory(), strides=self.layout.byte_strides)


def region_of(tensor: Tensor) -> Region:
    return Region(tensor, plain_layout(tensor))


def optional_region(tensor: Tensor | None) -> Region | None:
    return None if tensor is None else region_of(tensor)


Regions = Sequence[Region | None]


def cut(regions: Regions, axes: Sequence[str], name: str, start: int, stop: int, block: int = 128) -> Regions:
    """Along the axis of that name.

    `axes` has three letters for each region. A capital is that axis in units of `block`, and a dot is never cut.
    """

    def part(region: Region | None, letters: str) -> Region | None:
        if region and name in letters:
            return region.cut(letters.index(name), start, stop)
        if region and name.upper() in letters:
            first = start // block
            return region.cut(letters.index(name.upper()), first, first + ceil_div(stop - start, block))
        return region

    return [part(*pair) for pair in zip(regions, axes, strict=True)]


def within(limit: int, regions: Regions, axes: Sequence[str], block: int = 128) -> list[Regions]:
    """The job in pieces, none of whose regions has more than `limit` bytes. The rest is as in `cut`."""
    sizes = [region.layout.bytes if region else 0 for region in regions]
    if max(sizes) <= limit:
        return [regions]
    largest, letters = regions[sizes.index(max(sizes))], axes[sizes.index(max(sizes))]
    assert largest
    for letter, stride in sorted(zip(letters, largest.layout.strides, strict=True), key=lambda pair: -pair[1]):
        name = letter.lower()
        if letter == "." or stride == 0:
            continue
        length = max(x.shape[own.index(name)] for x, own in zip(regions, axes, strict=True) if x and name in own)
        middle = round_up(ceil_div(length, 2), block if name.upper() in "".join(axes) else 1)
        if middle < length:
            halves = cut(regions, axes, name, 0, middle, block), cut(regions, axes, name, middle, length, block)
            return [piece for half in halves for piece in within(limit, half, axes, block)]
    raise ValueError(
        f"a {'x'.join(map(str, largest.shape))} part of an argument takes {max(sizes)} bytes and cannot be split; "
        f"the OpenCL device's limit for a buffer is {limit} bytes"
    )
