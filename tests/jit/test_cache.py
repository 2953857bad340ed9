import errno
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import output_of, start_python

import finegemm as fg
from finegemm.backends.hopper.catalogue import every_program
from finegemm.base import notices
from finegemm.jit import cache, compiler
from finegemm.jit.compiler import Program

PROGRAM = Program(
    "tiny",
    '#include "n.cuh"\nextern "C" __global__ void tiny(int* x) { *x = N; }',
    (("n.cuh", "#define N 1"),),
    "sm_90a",
)

# Runs the quantiser where there is a GPU for it, and otherwise only fetches it. Prints whether it was compiled.
FETCH = """
    import torch, finegemm as fg
    from finegemm.backends import hopper
    from finegemm.base.formats import fp8
    from finegemm.backends.hopper.quantize.quantizer import Quantizer, program
    from finegemm.jit import cache
    if torch.cuda.is_available() and not hopper.obstacle(torch.device("cuda:0")):
        assert fg.quantize(torch.full((1, 128), 896.0, device="cuda")).scales.item() == 2
    assert cache.cubin_of(program(Quantizer(torch.float32, fp8((1, 128)), False))).startswith(b"\\x7fELF")
    print(cache.seconds_compiling() > 0, fg.__file__)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FINEGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(notices, "_given", set())
    return tmp_path / "cache"


def compiles(program):
    before = cache.seconds_compiling()
    assert cache.cubin_of(program) == compiler.compile_program(program).cubin
    return cache.seconds_compiling() > before


def test_the_key_is_the_source_the_options_and_the_compiler(monkeypatch):
    assert compiles(PROGRAM)
    assert not compiles(PROGRAM)
    assert compiles(PROGRAM._replace(source=PROGRAM.source + " "))
    assert compiles(PROGRAM._replace(headers=(("n.cuh", "#define N 2"),)))
    assert compiles(PROGRAM._replace(architecture="sm_80"))
    major, minor = compiler.version()
    monkeypatch.setattr(compiler, "version", lambda: (major, minor - 1 if major == 12 else minor + 1))
    assert compiles(PROGRAM)


def test_a_kernels_key_covers_exactly_the_headers_that_the_compiler_reads():
    by_headers = {frozenset(dict(program.headers)): program for program in every_program()}
    for names, program in by_headers.items():
        # Each header reports itself, and the last line spares the code generation. A missing header is fatal before it.
        headers = tuple((name, f"{text}\n#warning read {name}\n") for name, text in program.headers)
        with pytest.raises(RuntimeError, match="reached the end") as log:
            compiler.compile_program(
                program._replace(source=f"{program.source}#error reached the end\n", headers=headers)
            )
        assert set(re.findall(r"#warning read (\S+)", str(log.value))) == names, program.name


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-100], lambda entry: b"", lambda entry: entry[:500] + b"?" + entry[501:]]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cache.cubin_of(PROGRAM)
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(PROGRAM)
    assert not compiles(PROGRAM)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_folder_only_warns(folder, monkeypatch, code):
    """The failure is staged, because permissions do not stop root."""
    cache.cubin_of(PROGRAM)

    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert not compiles(PROGRAM)
    with pytest.warns(fg.SlowPathWarning, match=f"{errno.errorcode[code]}.*FINEGEMM_CACHE_DIR"):
        assert compiles(PROGRAM._replace(architecture="sm_80"))
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_the_folders_place_only_warns(folder):
    folder.write_text("")
    with pytest.warns(fg.SlowPathWarning, match="cannot be cached"):
        assert compiles(PROGRAM)


def test_a_compile_error_shows_the_log_and_caches_nothing():
    with pytest.raises(RuntimeError, match=r'(?s)could not compile tiny.*"N" is undefined'):
        cache.cubin_of(PROGRAM._replace(headers=(("n.cuh", ""),)))
    assert not cache.entries()


@pytest.mark.slow
def test_eight_processes_start_on_an_empty_cache(folder):
    outputs = [output_of(process) for process in [start_python(FETCH) for _ in range(8)]]
    assert any(output.startswith("True") for output in outputs)
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]


@pytest.mark.slow
def test_a_moved_install_still_hits(tmp_path):
    for place, compiled in (("first", True), ("second", False)):
        shutil.copytree(Path(fg.__file__).parent, tmp_path / place / "finegemm")
        output = output_of(start_python(FETCH, cwd=tmp_path / place))
        assert output == f"{compiled} {tmp_path / place / 'finegemm' / '__init__.py'}"


def test_without_nvrtc_a_hopper_gpu_falls_back_and_says_what_to_install(monkeypatch):
    from finegemm import backends

    def missing():
        raise ImportError("No module named 'cuda'")

    monkeypatch.setattr(compiler, "_nvrtc", missing)
    monkeypatch.setattr(compiler, "version", compiler.version.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("finegemm.jit.driver.is_hopper", lambda device: True)
    monkeypatch.setattr(backends.ALL["triton"].package, "obstacle", lambda device: None)
    with pytest.warns(fg.SlowPathWarning, match="slower 'triton' back end.*pip install"):
        assert backends.choose("auto", torch.device("cuda:0")).name == "triton"
    monkeypatch.setattr(backends.ALL["triton"].package, "obstacle", lambda device: "Triton is missing")
    with pytest.warns(fg.SlowPathWarning, match="slow 'torch' back end.*pip install"):
        assert backends.choose("auto", torch.device("cuda:0")).name == "torch"
