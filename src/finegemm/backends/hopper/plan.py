"""How one product is run: a variant of the kernel, and all that is chosen at launch."""

from typing import NamedTuple

import torch

from finegemm.backends.hopper.variants import Variant



class Problem(NamedTuple):
    """All that the choice of a plan depends on, apart from the device and the settings."""

    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    boxes: bool = True  # the copy engine can store the result
    accumulate: bool = False
    column_scales: bool = False
    a_k_major: bool = True
    b_k_major: bool = True


class Plan(NamedTuple):
    variant: Variant
    splits: int  # blocks that split a tile's K range
    shared: str  # "a" or "b": pairs of blocks share the loads of that operand; "": they do not
    clusters: int
    stages: int
    band: int = 16  # steps down the result before the walk moves right
    prefetch: int = 0  # K blocks of the weights to pull into L2 before the previous kernel ends
    trigger: int = 1
    weights_policy: int = 0
    tokens_policy: int = 0
    out_policy: int = 0
    promotion: int = 3

    @property
    def sharers(self) -> int:
        return 2 if self.shared else 1

    @property
    def step(self) -> tuple[int, int]:
        """The rows and columns that a cluster covers at a time."""
        return self.variant.rows * (1 + (self.shared == "b")), self.variant.columns * (1 + (self.shared == "a"))

    @property
    def name(self) -> str:
        return self.variant.name + f" split {self.splits}" * (self.splits > 1) + f" sharing {self.shared}" * bool(self.shared)
