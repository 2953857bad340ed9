"""CUDA streams, in a form that a CPU has too."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from finegemm import backends


class Lane(NamedTuple):
    """Work in one lane runs in order. Without a stream it is done at once."""

    stream: torch.Stream | None  # far quicker to switch to than a torch.cuda.Stream

    def active(self) -> contextlib.AbstractContextManager[Any]:
        if (stream := self.stream) is None:
            return contextlib.nullcontext()
        # A stream remembers what it replaced, so each use needs a handle of its own.
        return torch.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )

    def follow(self, other: "Lane") -> None:
        """What comes next here waits for all that the other lane has been given so far."""
        if self.stream is not None and other.stream is not None and self.stream != other.stream:
            self.stream.wait_stream(other.stream)


def current_lane(device: torch.device) -> Lane:
    return Lane(torch.accelerator.current_stream(device) if device.type == "cuda" else None)


@functools.cache
def _side_stream(device: torch.device, part: int, urgent: bool) -> torch.Stream:
    """Kept, because torch caches memory for each stream separately."""
    return torch.Stream(device, priority=-urgent)


def side_lane(device: torch.device, part: int, urgent: bool) -> Lane:
    """In a green context it is the current one, since torch's other streams would leave the partition."""
    if device.type != "cuda" or backends.partition_of(device):
        return current_lane(device)
    return Lane(_side_stream(device, part, urgent))
