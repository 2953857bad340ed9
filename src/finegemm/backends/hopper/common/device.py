"""What the planner knows of a GPU."""

import functools
from typing import NamedTuple

from finegemm.backends.hopper.common import sources
from finegemm.jit import driver
from finegemm.jit.compiler import Program

LARGEST_CLUSTER = 8
SHARED_BYTES = 227 * 1024  # the most shared memory that a CTA can have


def shared_bytes_of(ctas_per_sm: int) -> int:
    """The most shared memory for each CTA. The system keeps 1 KiB for every one."""
    return (SHARED_BYTES + 1024) // ctas_per_sm - 1024


class Device(NamedTuple):
    # clusters[n - 1]: how many clusters of n CTAs run at once, with one CTA on each SM.
    # A cluster stays within one GPC, so large ones leave some SMs unused.
    clusters: tuple[int, ...]
    bytes_per_us: float  # the memory's peak rate

    @property
    def sms(self) -> int:
        return self.clusters[0]

    @property
    def largest_cluster(self) -> int:
        """A green context may allow no large one."""
        return sum(map(bool, self.clusters))


def probe() -> Program:
    return Program("probe", sources.text("common/probe.cu"), (), sources.ARCHITECTURE)


def describe(index: int) -> Device:
    """The device, or the part of it on which a launch would run now."""
    return _described(index, driver.current_partition(index))


@functools.cache
def _described(index: int, partition: int) -> Device:
    sms = driver.multiprocessors(index)
    shapes = [(size, 1, 1) for size in range(2, LARGEST_CLUSTER + 1)]
    geometries = [driver.Geometry(shape, 128, SHARED_BYTES, shape) for shape in shapes]
    clusters = [driver.resident_clusters(probe(), index, geometry) for geometry in geometries]
    kilohertz, bits = (driver.attribute(index, name) for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    return Device((sms, *clusters), 2 * kilohertz / 1000 * bits / 8)
