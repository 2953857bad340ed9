"""How calls are timed."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

from finegemm.base import torch_private
from finegemm.base.graphs import captured

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[int], Any]  # takes the number of the call, which picks a copy of the weights

REPLAYS = 7
REST_SECONDS = 0.01
SUSTAINED_SECONDS = 1.0


def capture(call: Call, count: int) -> torch.cuda.CUDAGraph:
    def calls() -> None:
        for i in range(count):
            call(i)

    return captured(lambda: call(0), calls)[0]


@functools.cache
def _filler(device: int) -> torch.Tensor:
    return torch.ones(torch.cuda.get_device_properties(device).L2_cache_size // 2 + 1, device=device)


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # Reading this empties L2 of what the last replay left. It and the spin also keep the GPU busy until the
    # graph is queued, so that its launch is not timed.
    _filler(torch.cuda.current_device()).sum()
    torch_private.spin(300_000)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _in_turns(measures: Mapping[Key, Callable[[], float]]) -> dict[Key, float]:
    samples: dict[Key, list[float]] = {key: [] for key in measures}
    for _ in range(1 + REPLAYS):
        for key, measure in measures.items():
            time.sleep(REST_SECONDS)
            samples[key].append(measure())
    return {key: statistics.median(values[1:]) for key, values in samples.items()}


def device_seconds(calls: Mapping[Key, Call], count: int) -> dict[Key, float]:
    """Per call, from CUDA graphs of `count` calls."""

    def measure(graph: torch.cuda.CUDAGraph) -> Callable[[], float]:
        return lambda: replay_seconds(graph) / count

    torch.cuda.empty_cache()  # a capture cannot free what earlier cases and their graphs have left cached
    return _in_turns({key: measure(capture(call, count)) for key, call in calls.items()})


def host_seconds(calls: Mapping[Key, Call], count: int, device: torch.device) -> dict[Key, float]:
    """Per call, by the host's clock. On a GPU that is the cost of launching, elsewhere of the work."""

    def measure(call: Call) -> Callable[[], float]:
        def once() -> float:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            start = time.perf_counter()
            for i in range(count):
                call(i)
            return (time.perf_counter() - start) / count

        return once

    return _in_turns({key: measure(call) for key, call in calls.items()})


def sustained_seconds(call: Call, device: torch.device) -> float:
    """Per call, by the host's clock, once the device's clock has settled under the load. It may wait for the device."""

    def run(count: int) -> float:
        wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
        wait(device)
        start = time.perf_counter()
        for i in range(count):
            call(i)
        wait(device)
        return time.perf_counter() - start

    count = 1
    while (seconds := run(count)) < SUSTAINED_SECONDS / 8:
        count *= 2
    if seconds >= SUSTAINED_SECONDS:
        return seconds / count
    count = math.ceil(count * SUSTAINED_SECONDS / seconds)
    return run(count) / count


class TokenClock:
    """A streamer for `generate` that notes when the prompt and each new token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def seconds_to_first(self) -> float:
        return self.times[1] - self.times[0]

    @property
    def seconds_each(self) -> float:
        """Of the tokens after the first."""
        return (self.times[-1] - self.times[1]) / (len(self.times) - 2)
