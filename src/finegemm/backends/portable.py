"""A back end whose library may be missing, and which leaves to torch the jobs that it has no kernel for."""

import functools
import importlib
from typing import Protocol, cast

import torch

from finegemm.backends import emulator, plain
from finegemm.backends.interface import GroupedProduct, Prepared, Product, Quantization, Special
from finegemm.base.options import Settings


class Package(Protocol):
    """As Backend. None leaves a job to torch."""

    EMULATES: bool

    def obstacle(self, device: torch.device) -> str | None: ...

    def prepare_product(self, job: Product, settings: Settings) -> Prepared | None: ...

    def prepare_grouped_product(self, job: GroupedProduct, settings: Settings) -> Prepared | None: ...

    def prepare_quantization(self, job: Quantization, settings: Settings) -> Prepared: ...

    def emulator(self, device: torch.device, settings: Settings) -> emulator.Emulator | None: ...


class Portable:
    """Its package is imported when it is first needed."""

    TUNED = False
    Leaves = plain.Leaves
    prepare_mixture = None

    def __init__(self, name: str, package: str, remedy: str) -> None:
        self.NAME, self._package, self.remedy = name, package, remedy

    @functools.cached_property
    def _imported(self) -> Package | str:
        try:
            return cast(Package, importlib.import_module(f"finegemm.backends.{self._package}"))
        except (ImportError, OSError) as error:
            return f"its library cannot be imported ({error}); {self.remedy}"

    @functools.cached_property
    def _kernels(self) -> Package:
        assert not isinstance(self._imported, str)
        return self._imported

    @property
    def EMULATES(self) -> bool:  # noqa: N802
        return self._kernels.EMULATES

    @functools.cached_property
    def is_preferred(self) -> bool:
        """Whether it has a device of its own that beats the CPU, where torch has none."""
        if torch.accelerator.is_available() or isinstance(self._imported, str):
            return False
        return getattr(self._imported, "has_fast_device", bool)()

    def obstacle(self, device: torch.device) -> str | None:
        return self._imported if isinstance(self._imported, str) else self._imported.obstacle(device)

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
