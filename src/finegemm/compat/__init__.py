"""Other libraries' interfaces, served by finegemm."""

import importlib
import importlib.util
import pkgutil
import sys
import warnings
from types import ModuleType

__all__ = ["install"]

_OURS = f"{__name__}.deep_gemm"


def take_name() -> ModuleType:
    """Makes `deep_gemm` and its submodules name ours."""
    package = importlib.import_module(_OURS)
    for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
        del sys.modules[name]
    for name in _OURS, *(found.name for found in pkgutil.walk_packages(package.__path__, f"{_OURS}.")):
        sys.modules[name.removeprefix(f"{__name__}.")] = importlib.import_module(name)
    return package


def install() -> None:
    """Makes `import deep_gemm` give finegemm's in this process, and has transformers use it too.

    Call it before anything imports DeepGEMM.
    """
    if (earlier := sys.modules.get("deep_gemm")) and earlier.__name__ != _OURS:
        warnings.warn("finegemm: DeepGEMM is imported already, and code that holds it keeps it", stacklevel=2)
    package = take_name()
    if importlib.util.find_spec("transformers"):
        # transformers fetches DeepGEMM as a kernel from its hub, unless this table has it.
        loaded = getattr(
            importlib.import_module("transformers.integrations.hub_kernels"), "_KERNEL_MODULE_MAPPING", None
        )
        if loaded is None:
            warnings.warn("finegemm: this transformers has no place to plug DeepGEMM into", stacklevel=2)
        else:
            loaded["deep-gemm"] = package
