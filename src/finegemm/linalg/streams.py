"""CUDA streams, in a form that a CPU has too."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from finegemm import backends


class Stream(NamedTuple):
    """Work in one stream runs in order. Without a handle, as on a CPU, it is done at once."""

    handle: torch.Stream | None  # far quicker to switch to than a torch.cuda.Stream

    def active(self) -> contextlib.AbstractContextManager[Any]:
        if (own := self.handle) is None:
            return contextlib.nullcontext()
        # A handle remembers the stream that it replaced, so each use needs a new one.
        return torch.Stream(stream_id=own.stream_id, device_index=own.device_index, device_type=own.device_type)

    def wait_for(self, other: "Stream") -> None:
        """What comes next here waits for all that the other stream has been given so far."""
        if self.handle is not None and other.handle is not None and self.handle != other.handle:
            self.handle.wait_stream(other.handle)


def current_stream(device: torch.device) -> Stream:
    return Stream(torch.accelerator.current_stream(device) if device.type == "cuda" else None)


@functools.cache
def _kept_stream(device: torch.device, part: int, high_priority: bool) -> torch.Stream:
    """Kept, because torch caches memory for each stream separately."""
    return torch.Stream(device, priority=-high_priority)


def side_stream(device: torch.device, part: int, high_priority: bool) -> Stream:
    """In a green context it is the current one, since torch's other streams would leave the partition."""
    if device.type != "cuda" or backends.partition_of(device):
        return current_stream(device)
    return Stream(_kept_stream(device, part, high_priority))
