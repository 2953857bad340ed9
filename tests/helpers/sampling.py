"""Which cases CI has time for: of the tests of kernels on the CPU's slower back ends, and of sweeps."""

import subprocess
import zlib
from pathlib import Path

# One in so many of each test function's cases, and at least one.
SHARES = {("torch", "cpu"): 1, ("opencl", "cpu"): 1, ("triton", "cpu"): 10}


def rotation_of_the_commit():
    """So a commit always runs the same cases, and the next one others."""
    if not (Path(__file__).parents[2] / ".git").exists():
        return 0
    found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, check=True)
    return int(found.stdout[:6], 16)


def turn(names, every, rotation):
    """Of one function's cases. Any `every` rotations in a row cover them all."""
    shuffled = sorted(names, key=lambda name: zlib.crc32(name.encode()))  # or a turn would keep one parameter fixed
    step = min(every, len(shuffled))
    return shuffled[rotation % step :: step]


def left_out(items, rotation):
    functions, dropped = {}, set()
    for item in items:
        target = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if target in SHARES:
            functions.setdefault((target, item.path, item.originalname), {})[item.name] = item
    for (target, _, _), cases in functions.items():
        marker = next(iter(cases.values())).get_closest_marker
        is_slow = SHARES[target] == 1 and marker("slow")
        kept = turn(cases, SHARES[target], rotation) if marker("kernels") and not is_slow else ()
        dropped |= {item for name, item in cases.items() if name not in kept}
    return dropped


def out_of_turn(items, rotation):
    """The cases of tests marked `rotating(every=n)` whose turn it is not."""
    functions = {}
    for item in items:
        if marker := item.get_closest_marker("rotating"):
            functions.setdefault((item.path, item.originalname, marker.kwargs["every"]), {})[item.name] = item
    kept = {cases[name] for (*_, every), cases in functions.items() for name in turn(cases, every, rotation)}
    return {item for cases in functions.values() for item in cases.values()} - kept
