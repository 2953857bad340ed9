"""CUDA source to machine code, by NVRTC. Needs no GPU."""

import functools
from typing import Any, NamedTuple


class CompilerMissingError(RuntimeError):
    """NVRTC cannot be loaded, or is too old."""


class Program(NamedTuple):
    """Everything that a kernel's machine code depends on, but for the compiler's version."""

    name: str  # of the kernel
    source: str
    headers: tuple[tuple[str, str], ...]  # name and text
    architecture: str

    @property
    def options(self) -> tuple[str, ...]:
        return f"--gpu-architecture={self.architecture}", "--std=c++17", "--minimal", "--ptxas-options=-v"


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


OLDEST_VERSION = (12, 6)


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc  # here, because importing finegemm must work without it

    return nvrtc


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


@functools.cache
def version() -> tuple[int, int]:
    advice = (
        "install a cuda-bindings and an NVRTC of torch's CUDA major version: "
        "`pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'` for CUDA 13, "
        "`pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12` for CUDA 12"
    )
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except Exception as error:  # the loader's exception types differ between releases
        raise CompilerMissingError(f"NVRTC cannot be loaded ({str(error).splitlines()[0]}); {advice}") from error
    if (major, minor) < OLDEST_VERSION:
        raise CompilerMissingError(
            f"NVRTC {major}.{minor} is older than {OLDEST_VERSION[0]}.{OLDEST_VERSION[1]}; {advice}"
        )
    return major, minor


def compile_program(program: Program) -> Compiled:
    # From 12.9 on NVRTC has a cache of its own, for which it would start the driver.
    options = [option.encode() for option in (*program.options, *["--no-cache"] * (version() >= (12, 9)))]
    names, texts = ([part[i].encode() for part in program.headers] for i in (0, 1))
    nvrtc = _nvrtc()
    handle = _check(
        nvrtc.nvrtcCreateProgram(program.source.encode(), f"{program.name}.cu".encode(), len(names), texts, names)
    )

    def read(what: str) -> bytes:
        buffer = bytearray(_check(getattr(nvrtc, f"nvrtcGet{what}Size")(handle)))
        _check(getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer))
        return bytes(buffer)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise RuntimeError(f"NVRTC could not compile {program.name}:\n{log}")
        return Compiled(read("CUBIN"), read("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
