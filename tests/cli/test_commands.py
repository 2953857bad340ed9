"""`finegemm doctor`, `compile` and `cache`."""

import torch
from commands import break_backend, invoke

from finegemm import backends


def test_doctor():
    output = invoke("doctor")
    assert all(word in output for word in ("torch", "NVRTC", "kernel cache", "hopper", "self-check passed"))
    assert f"takes {backends.choose('auto', torch.device('cpu')).name}, the first available" in output


def test_doctor_fails_on_a_wrong_result(monkeypatch):
    break_backend(monkeypatch)
    assert "self-check FAILED" in invoke("doctor", status=1)


def test_compile_then_show_then_clear(tmp_path, monkeypatch):
    monkeypatch.setenv("FINEGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.kernel").write_text("not ours")
    assert "6 were compiled now" in invoke("compile", "--match", "quantize_fp16_128x128")
    assert "0 were compiled now" in invoke("compile", "--match", "quantize_fp16_128x128")
    assert "quantize_fp16_128x128_transposing-" in invoke("cache", "--list")
    assert invoke("cache").startswith("6 kernels")
    assert invoke("cache", "--clear").startswith("0 kernels")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.kernel"]
    assert "no kernel's name contains" in invoke("compile", "--match", "gemm_int4", status=2)
    assert "1 were compiled now" in invoke("compile", "--match", "gemm_int4_bf16_64x16x", "--format", "int4")
    assert "--format is 'int3'" in invoke("compile", "--format", "int3", status=2)
    monkeypatch.setenv("FINEGEMM_CACHE_DIR", str(tmp_path / "notes.kernel"))
    assert "cannot write" in invoke("compile", "--match", "probe", status=1)
