"""Models how the factorizations would scale over several GPUs, from the times of their steps on one.

Each part's panels and updates are timed alone. The model then gives each part a GPU, on which nothing overlaps but the
sending of panels.
"""

import time
from unittest import mock

import torch

import finegemm as fg
from finegemm.bench.cases.linalg import Workload
from finegemm.bench.suites import Case
from finegemm.linalg import methods

SIDE, DEVICE = 32768, torch.device("cuda", 0)
LINK_BYTES_PER_SECOND = 300e9  # assumed, for a broadcast over NVLink


def timed_steps(method, call):
    """Each step's name, part, seconds and, for a panel, bytes; in the order in which the host gives them out."""
    steps = []

    def timing(name):
        original = getattr(method, name)

        def step(worker, *arguments):
            torch.cuda.synchronize()
            start = time.perf_counter()
            original(worker, *arguments)
            torch.cuda.synchronize()
            sent = sum(x.nbytes for x in arguments[1]) if name == "factor" else 0
            steps.append((name, worker.part, time.perf_counter() - start, sent))

        return step

    call()
    with mock.patch.multiple(method, **{name: timing(name) for name in ("factor", "update", "finish")}):
        call()
    return steps


def modelled_seconds(steps, parts):
    rounds = []
    for name, part, seconds, sent in steps:
        if name == "factor":
            rounds.append((part, seconds, sent, [[] for _ in range(parts)]))
        else:
            rounds[-1][3][part].append(seconds)
    free, put_off = [0.0] * parts, 0.0
    for index, (owner, seconds, sent, updates) in enumerate(rounds):
        arrival = free[owner] + seconds + sent / LINK_BYTES_PER_SECOND * (parts > 1)
        free[owner] += seconds + put_off
        following = rounds[index + 1][0] if index + 1 < len(rounds) else None
        for part, times in enumerate(updates):
            if part == following:  # it looks ahead, and puts off all but its first update
                times, put_off = times[:1], sum(times[1:])
            free[part] = max(free[part], arrival) + sum(times)
    return max(free)


if __name__ == "__main__":
    for name, method in ("lu", methods.Lu), ("cholesky", methods.Cholesky), ("qr", methods.Qr):
        work, times = Workload(Case("", f"{name} fp64", (SIDE, 1)), DEVICE), {}
        for parts in 1, 2, 4, 8:
            torch.cuda.empty_cache()
            steps = timed_steps(method, lambda: work.run(fg.linalg, devices=[DEVICE] * parts))  # noqa: B023
            times[parts] = modelled_seconds(steps, parts)
        print(name, *(f"{parts} GPUs: {1e3 * seconds:.0f} ms," for parts, seconds in times.items()))
