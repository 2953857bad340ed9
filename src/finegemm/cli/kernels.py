"""`finegemm compile` and `finegemm cache`."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer
from rich.progress import track

from finegemm.backends.hopper.catalogue import every_program
from finegemm.base.formats import SCALED
from finegemm.cli.console import fail
from finegemm.jit import cache, compiler


def compile_all(
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Kernels to compile at once.", show_default="one for each core")
    ] = None,
    match: Annotated[str, typer.Option(help="Only the kernels whose name contains this, such as gemm_fp8.")] = "",
    format: Annotated[
        list[str] | None,
        typer.Option(help=f"The weights' format: {', '.join(SCALED)} or all. May be repeated.", show_default="fp8"),
    ] = None,
) -> None:
    """Compile every kernel that a format may need, ahead of time. Needs no GPU."""
    formats = format or ["fp8"]
    if unknown := set(formats) - {*SCALED, "all"}:
        fail(f"--format is {min(unknown)!r}; expected {', '.join(SCALED)} or all")
    every = every_program(SCALED if "all" in formats else formats)
    start, programs = time.perf_counter(), [program for program in every if match in program.name]
    if not programs:
        fail(f"no kernel's name contains {match!r}; most start with gemm_fp8, gemm_bf16, quantize, moe or logits")
    # NVRTC runs without Python's lock, so threads are enough.
    pool = ThreadPoolExecutor(jobs or cache.usable_cores())
    try:
        missing = [program for program in programs if cache.read(program) is None]
        done = pool.map(lambda program: cache.write(program, compiler.compile_program(program).cubin), missing)
        for _ in track(done, "Compiling", total=len(missing), disable=not missing):
            pass
    except compiler.CompilerMissingError as error:
        fail(str(error), 1)
    except OSError as error:
        fail(f"cannot write to {cache.directory()} ({error.strerror}); point FINEGEMM_CACHE_DIR elsewhere", 1)
    finally:
        pool.shutdown(cancel_futures=True)
    seconds = time.perf_counter() - start
    typer.echo(
        f"{len(programs)} kernels are in {cache.directory()}; {len(missing)} were compiled now, in {seconds:.0f} s."
    )


def cache_summary() -> str:
    sizes = [path.stat().st_size for path in cache.entries()]
    return f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB, in {cache.directory()}"


def show_cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the compiled kernels, and nothing else in the folder.")
    ] = False,
    names: Annotated[bool, typer.Option("--list", help="Name each entry.")] = False,
) -> None:
    """Show or clear the cache of compiled kernels."""
    for path in cache.entries():
        if names:
            typer.echo(path.name)
        if clear:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                fail(f"cannot delete {path} ({error.strerror})", 1)
    typer.echo(cache_summary())
