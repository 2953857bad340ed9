"""How a program written for DeepGEMM comes to use ours, and what the serving engines then call."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from support import BF16, FP8, FP16, FP32, assert_right, blank, operand, output_of, start_python

import finegemm as fg
from finegemm.compat import deep_gemm as dg

OURS = "finegemm.compat.deep_gemm"


@pytest.fixture
def other(tmp_path):
    """A folder with another package called deep_gemm."""
    (tmp_path / "deep_gemm").mkdir()
    (tmp_path / "deep_gemm" / "__init__.py").write_text("is_the_other = True")
    return os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))


def finegemm_run(*command, **environment):
    arguments = [sys.executable, "-m", "finegemm", "run", "--", *command]
    return subprocess.run(arguments, env=os.environ | environment, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_run_reaches_child_processes_and_passes_on_the_status(other):
    child = "import deep_gemm.utils.layout; print(deep_gemm.__name__, deep_gemm.get_tma_aligned_size(5, 4))"
    done = finegemm_run("sh", "-c", f'"$0" -c "{child}"; exit 7', sys.executable, PYTHONPATH=other)
    assert (done.stdout.strip(), done.returncode) == (f"{OURS} 8", 7), done.stderr


@pytest.mark.slow
def test_run_names_a_missing_command():
    done = finegemm_run("no-such-program")
    assert done.returncode == 127
    assert "cannot run no-such-program" in done.stderr


@pytest.mark.slow
def test_only_install_shadows_the_real_package(other):
    code = f"""
        import importlib.util, sys, warnings, torch, finegemm, finegemm.compat.deep_gemm
        sys.modules["transformers"] = None
        import deep_gemm
        assert deep_gemm.is_the_other
        with warnings.catch_warnings(record=True) as caught:
            finegemm.compat.install()
            finegemm.compat.install()
        assert len(caught) == 1 and "imported already" in str(caught[0].message)
        import deep_gemm, deep_gemm.testing.numeric, deep_gemm.mega
        from deep_gemm.utils import layout
        assert layout is sys.modules["{OURS}.utils.layout"] and importlib.util.find_spec("deep_gemm")
        print(deep_gemm.__name__, torch.cuda.is_initialized())
    """
    assert output_of(start_python(code, PYTHONPATH=other)) == f"{OURS} False"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_transformers_finds_ours():
    code = """
        import finegemm
        finegemm.compat.install()
        from transformers.integrations.hub_kernels import lazy_load_kernel
        print(lazy_load_kernel("deep-gemm").__name__)
    """
    assert output_of(start_python(code, HF_HUB_OFFLINE=1)) == OURS


def test_names_that_callers_probe_for():
    for name in "transform_weights_for_mega_moe", "get_symm_buffer_for_mega_moe", "fp8_fp4_mega_moe":
        with pytest.raises(NotImplementedError, match=name):
            getattr(dg, name)()
    assert not hasattr(dg, "fp8_mega_moe")  # SGLang would take it for its own kernel
    assert dg.get_theoretical_mk_alignment_for_contiguous_layout(20, 8) == dg.get_m_alignment_for_contiguous_layout()


def test_a_linear_layer_as_vllm_calls_it(device):
    w, scales = dg.per_block_cast_to_fp8(operand((192, 384), BF16, device), use_ue8m0=True)
    keywords = {"recipe": (1, 128, 128), "num_groups": 1, "is_sfa": False, "disable_ue8m0_cast": False}
    scales = dg.transform_sf_into_required_layout(sf=scales[None], mn=192, k=384, **keywords)[0]
    x, x_scales = dg.per_token_cast_to_fp8(operand((7, 384), BF16, device), use_ue8m0=True)
    d = blank((7, 192), BF16, device)
    dg.fp8_gemm_nt((x, dg.get_mn_major_tma_aligned_tensor(x_scales)), (w, scales), d, disable_ue8m0_cast=False)
    assert_right(d, fg.Quantized(x, x_scales, (1, 128)), fg.Quantized(w, scales).mT)


def test_sglang_warms_up_on_uninitialised_memory(device):
    x, scales = blank((2, 40, 128), FP8, device), blank((2, 40, 1), FP32, device)
    w, d = operand((2, 64, 128), (128, 128), device), torch.ones(2, 40, 64, dtype=BF16, device=device)
    nobody = torch.zeros(2, dtype=torch.int32, device=device)
    for m in range(1, 41):
        dg.fp8_m_grouped_gemm_nt_masked((x, scales), (w.data, w.scales), d, masked_m=nobody, expected_m=m)
    assert (d == 1).all()
    for m in range(1, 41):
        dg.fp8_gemm_nt((x[0, :m], scales[0, :m]), (w.data[0], w.scales[0]), d[0, :m])
        assert d[0, :m].isnan().all()
        assert (d[0, m:] == 1).all()


def test_experts_in_fp16_as_transformers_calls_them(device):
    groups = torch.tensor([1] * 5 + [-1] * 123 + [2] * 9, dtype=torch.int32, device=device)
    a, w = (
        dg.utils.per_token_cast_to_fp8(operand((137, 256), FP16, device), False),
        operand((3, 72, 256), (128, 128), device),
    )
    d = blank((137, 72), FP16, device)
    dg.m_grouped_fp8_fp4_gemm_nt_contiguous(a, (w.data, w.scales), d, groups, use_psum_layout=False)
    for g, rows in (1, slice(5)), (2, slice(128, None)):
        assert_right(d[rows], fg.Quantized(*a, (1, 128))[rows], w[g].mT)
