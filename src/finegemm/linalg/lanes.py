"""CUDA streams, in a form that a CPU has too."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch


class Lane(NamedTuple):
    """Work in one lane runs in order. Without a stream it is done at once."""

    stream: torch.cuda.Stream | None

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def follow(self, other: "Lane") -> None:
        """What comes next here waits for all that the other lane has been given so far."""
        if self.stream and other.stream and self.stream != other.stream:
            self.stream.wait_stream(other.stream)


def current_lane(device: torch.device) -> Lane:
    return Lane(torch.cuda.current_stream(device) if device.type == "cuda" else None)


@functools.cache
def side_lane(device: torch.device, part: int, urgent: bool) -> Lane:
    """Kept, because torch caches memory for each stream separately."""
    return Lane(torch.cuda.Stream(device, priority=-urgent) if device.type == "cuda" else None)
