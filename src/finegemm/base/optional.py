"""Packages that only models and checkpoints need."""

import importlib
from types import ModuleType


def need(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"checkpoints need {package}; install it with `pip install 'finegemm[models]'`") from error
