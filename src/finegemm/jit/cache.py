"""Compiled kernels on disk.

An entry is the SHA-256 of a cubin followed by the cubin. It appears by one rename, so processes need
no lock: at worst two of them compile the same kernel.
"""

import contextlib
import hashlib
import itertools
import os
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from finegemm.base.notices import warn_once
from finegemm.jit import compiler
from finegemm.jit.compiler import Program

_DIGEST_BYTES = 32
_OUR_FILES = re.compile(r"\w+-[0-9a-f]{32}\.(kernel|[0-9a-f]{32}\.partial)")
_spent = threading.local()


def directory() -> Path:
    if chosen := os.environ.get("FINEGEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("finegemm")


def path_of(program: Program) -> Path:
    key = hashlib.sha256(repr((tuple(program), program.options, compiler.version())).encode()).hexdigest()
    return directory() / f"{program.name}-{key[:32]}.kernel"


def read(program: Program) -> bytes | None:
    """The cached cubin, unless it is missing or damaged."""
    try:
        entry = path_of(program).read_bytes()
    except OSError:
        return None
    digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def write(program: Program, cubin: bytes) -> None:
    path = path_of(program)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def cubin_of(program: Program) -> bytes:
    """From the cache, or else compiled now and cached if that is possible."""
    if (cubin := read(program)) is not None:
        return cubin
    with compiling():
        cubin = compiler.compile_program(program).cubin
    try:
        write(program, cubin)
    except OSError as error:
        warn_once(
            f"kernels cannot be cached in {directory()} ({error.strerror}), so every process compiles its own; "
            "set FINEGEMM_CACHE_DIR to a folder that can be written"
        )
    return cubin


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_together(programs: Iterable[Program]) -> None:
    """Caches the first programs that are missing, one for each core, in about the time of one."""
    cores = usable_cores()
    with compiling(), ThreadPoolExecutor(cores) as pool:  # NVRTC runs without Python's lock
        list(pool.map(cubin_of, itertools.islice((program for program in programs if read(program) is None), cores)))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Counts the block's time as this thread's wait for a compiler."""
    start = time.perf_counter()
    yield
    _spent.seconds = seconds_compiling() + time.perf_counter() - start


def seconds_compiling() -> float:
    """How long this thread has waited for the compiler so far."""
    return getattr(_spent, "seconds", 0.0)


def entries() -> list[Path]:
    """Only files that this module wrote: the user may have pointed the cache at a folder with others."""
    return sorted(path for path in directory().glob("*") if _OUR_FILES.fullmatch(path.name))
