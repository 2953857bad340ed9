"""What TMA cannot read or write as it is, and the ways round that."""

import torch

from finegemm.backends.hopper.common.tensor_maps import can_map
from finegemm.backends.interface import Product
from finegemm.backends.launches import Launch, Prepared, Workspace, copying
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.notices import warn_once
from finegemm.base.operand import Operand


def is_noticeable(layout: Layout) -> bool:
    """A detour for a small tensor costs about a launch, which is not worth a warning."""
    return layout.bytes // layout.dtype.itemsize >= 1 << 18


class Copies:
    """Those that one job's kernels need of its operands."""

    def __init__(self, operation: str, workspace: Workspace) -> None:
        self._operation, self._workspace = operation, workspace
        self._launches: list[Launch] = []

    def readable(self, name: str, operand: Operand, k_major: bool | None = None) -> Operand:
        """`k_major` says whether the summed axis must be the contiguous one, or the other; None for either."""
        if operand.format.bits <= 8:  # wgmma transposes only 16-bit values
            k_major = True
        source = operand.data.mT if k_major is False else operand.data
        if can_map(source) or (k_major is None and can_map(source.mT)):
            return operand
        need = {True: "its summed axis", False: "the axis that is not summed", None: "one of its last two axes"}[
            k_major
        ]
        packed = self._packed(
            name, source, f"; give {need} stride 1, and align its other strides and its start to 16 bytes"
        )
        return operand._replace(data=packed.mT if k_major is False else packed)

    def gatherable(self, name: str, operand: Operand) -> Operand:
        """The gather reads whole vectors, which must not reach past the tensor's end."""
        if operand.data.shape[2] * operand.data.dtype.itemsize % ALIGNMENT == 0:
            return self.readable(name, operand, k_major=True)
        return operand._replace(
            data=self._packed(name, operand.data, ", because its rows are no multiple of 16 bytes long")
        )

    def widenable(self, name: str, weights: Operand) -> Operand:
        """Their scales and zero points are read in vectors along K."""
        why = "; give their summed axis stride 1"

        def in_vectors(x: Layout | None) -> Layout | None:
            return self._packed(f"{name}'s scales", x, why) if x and not x.is_row_major else x

        parts = weights._replace(scales=in_vectors(weights.scales), zero_points=in_vectors(weights.zero_points))
        return self.readable(name, parts)

    def _packed(self, name: str, source: Layout, why: str) -> Layout:
        """Row-major, with every row padded to whole vectors."""
        if is_noticeable(source):
            warn_once(f"{self._operation} copies {name} on every call{why}")
        distinct = source if source.strides[0] else source.narrow(0, 0, 1)
        packed = self._workspace.rows(distinct.shape, source.dtype)
        self._launches.append(copying(packed, distinct))
        return packed.as_strided(source.shape, (source.strides[0] and packed.strides[0], *packed.strides[1:]))

    def before(self, kernel: str, *launches: Launch) -> Prepared:
        return Prepared(kernel + " after a copy" * bool(self._launches), [*self._launches, *launches])


def can_tma_store(operation: str, job: Product) -> bool:
    out = job.out
    if not can_map(out) or out.shape[2] * out.dtype.itemsize % ALIGNMENT:
        reason = "its rows are not contiguous runs of a multiple of 16 bytes that start at such a multiple"
    elif job.epilogue.accumulate and out.dtype != torch.float32:
        reason = "it accumulates into 16 bits"  # TMA would round twice
    else:
        return True
    if out.shape[1] > 128 and is_noticeable(out):
        warn_once(f"{operation} stores a result by a slower path, because {reason}")
    return False
