"""How a program written for DeepGEMM comes to use ours."""

import importlib.util
import os
import subprocess
import sys

import pytest
from support import output_of, start_python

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


@pytest.mark.slow
def test_a_transformers_model_runs_on_ours(hopper, tmp_path):
    pytest.importorskip("transformers", "5.27"), pytest.importorskip("accelerate")
    code = """
        import torch, finegemm, transformers as tf
        finegemm.compat.install()
        sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64, "vocab_size": 500}
        counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 4}
        torch.manual_seed(0)
        plain = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(num_hidden_layers=2, **sizes, **counts))
        plain.to("cuda", torch.bfloat16).save_pretrained(".")
        options = {"quantization_config": tf.FineGrainedFP8Config(), "experts_implementation": "deepgemm"}
        model = tf.AutoModelForCausalLM.from_pretrained(".", device_map="cuda", use_kernels=False, **options)
        tokens = torch.randint(500, (2, 70), device="cuda")
        with torch.no_grad(), finegemm.monitor() as report:
            expected, found = (each(tokens).logits.float() for each in (plain, model))
            assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 73)
        assert (found - expected).norm() < 0.2 * expected.norm(), (found - expected).norm() / expected.norm()
        print(sorted({(row.operation, row.backend) for row in report.rows}))
    """
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    output = output_of(start_python(code, cwd=tmp_path, HF_HUB_OFFLINE=1, PYTHONPATH=paths))
    assert output.endswith("[('grouped_mm', 'hopper'), ('matmul', 'hopper'), ('quantize 1x128', 'hopper')]")
