"""A back end whose library may be missing, and which leaves to torch the jobs that it has no kernel for."""

import functools
import importlib
from typing import Protocol, cast

import torch

from finegemm.backends import emulator, plain
from finegemm.backends.interface import GroupedProduct, Prepared, Product, Quantization, Special
from finegemm.base import forks
from finegemm.base.options import Settings


class Package(Protocol):
    """As Backend. None leaves a job to torch."""

    EMULATES: bool

    def obstacle(self, device: torch.device) -> str | None: ...

    def prepare_product(self, job: Product, settings: Settings) -> Prepared | None: ...

    def prepare_grouped_product(self, job: GroupedProduct, settings: Settings) -> Prepared | None: ...

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared: ...

    def emulator(self, device: torch.device, settings: Settings) -> emulator.Emulator | None: ...


# Not cached properties: before Python 3.12 those hold a lock, which a forked child would inherit.


@functools.cache
def _imported(package: str) -> Package | str:
    """Or the reason why it cannot be."""
    try:
        with forks.delayed():
            return cast(Package, importlib.import_module(f"finegemm.backends.{package}"))
    except (ImportError, OSError) as error:
        return str(error)


@functools.cache
def _has_fast_device(package: str) -> bool:
    with forks.delayed():
        return not torch.accelerator.is_available() and getattr(_imported(package), "has_fast_device", bool)()


class Portable:
    """Its package is imported when it is first needed."""

    TUNED = False
    PanelKernels = plain.PanelKernels
    prepare_mixture = None

    def __init__(self, name: str, package: str, remedy: str) -> None:
        self.NAME, self._package, self.remedy = name, package, remedy

    @property
    def _kernels(self) -> Package:
        return cast(Package, _imported(self._package))

    @property
    def EMULATES(self) -> bool:  # noqa: N802
        return self._kernels.EMULATES

    @property
    def is_preferred(self) -> bool:
        """Whether it has a device of its own that beats the CPU, where torch has none."""
        return _has_fast_device(self._package)

    def obstacle(self, device: torch.device) -> str | None:
        if isinstance(found := _imported(self._package), str):
            return f"its library cannot be imported ({found}); {self.remedy}"
        return found.obstacle(device)

    def prepare_product(self, job: Product, settings: Settings) -> Prepared:
        return self._kernels.prepare_product(job, settings) or plain.prepare_product(job, settings)

    def prepare_grouped_product(self, job: GroupedProduct, settings: Settings) -> Prepared:
        return self._kernels.prepare_grouped_product(job, settings) or plain.prepare_grouped_product(job, settings)

    def prepare_special(self, job: Special, settings: Settings) -> Prepared | None:
        return None

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared:
        return self._kernels.prepare_quantization(job, settings)

    def Emulator(self, device: torch.device, settings: Settings) -> emulator.Emulator:  # noqa: N802
        return self._kernels.emulator(device, settings) or plain.Emulator(device, settings)
