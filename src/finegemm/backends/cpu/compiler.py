"""A kernel's Python function to machine code in this process, by LLVM."""

import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from finegemm.backends.cpu import code
from finegemm.backends.cpu.target import Target
from finegemm.base import forks
from finegemm.jit import cache

Source = Callable[..., None]  # takes the kernel's integers by position, and a target and its variant by keyword

_lock = threading.Lock()


class Kernel(NamedTuple):
    address: int
    function: Callable[..., None]  # runs without Python's lock
    engine: Any  # owns the code


def _words(source: Source) -> int:
    return sum(each.kind != each.KEYWORD_ONLY for each in inspect.signature(source).parameters.values())


def module_of(source: Source, target: Target, **variant: Hashable) -> tuple[Any, Any]:
    """And the machine that compiles it. Kernels are written as they should run, so LLVM's optimiser is left out."""
    name = source.__name__
    text = code.written(name, functools.partial(source, target=target, **variant), _words(source))
    try:
        machine = llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as log:
        raise RuntimeError(f"LLVM could not compile {name} for {target.cpu}:\n{log}") from None
    return module, machine


@functools.cache
def _compiled(source: Source, target: Target, **variant: Hashable) -> Kernel:
    with cache.compiling():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        engine = llvm.create_mcjit_compiler(*module_of(source, target, **variant))
        engine.finalize_object()
    address = engine.get_function_address(source.__name__)
    return Kernel(address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _words(source))(address), engine)


def compiled(source: Source, target: Target, **variant: Hashable) -> Kernel:
    """Once for each process, and kept for good: other kernels hold its address."""
    with forks.delayed(_lock):
        return _compiled(source, target, **variant)
