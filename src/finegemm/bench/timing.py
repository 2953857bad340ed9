"""How calls are timed."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[int], object]  # takes the number of the call, which picks a copy of the weights

REPLAYS = 7
REST_SECONDS = 0.01
GRAPH_SECONDS = 0.002


def capture(call: Call, count: int) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0)  # libraries set up a stream's workspace on its first call
        graph.capture_begin()
        for i in range(count):
            call(i)
        graph.capture_end()
    stream.synchronize()
    return graph


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # A short spin keeps the GPU busy until the graph is queued, so that its launch is not timed.
    torch.cuda._sleep(400_000)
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


def device_seconds(calls: Mapping[Key, Call], copies: int) -> dict[Key, float]:
    """Per call, from CUDA graphs of about 2 ms that go round all copies a whole number of times."""
    one_round = replay_seconds(capture(next(iter(calls.values())), copies))
    count = copies * max(1, min(round(GRAPH_SECONDS / one_round), 1000 // copies))

    def measure(graph: torch.cuda.CUDAGraph) -> Callable[[], float]:
        return lambda: replay_seconds(graph) / count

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
