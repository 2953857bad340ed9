"""The factorizations over torch.distributed."""

import os
import subprocess
import sys

import pytest
from support import HELPERS, output_of, start_python

CODE = f"import sys; sys.path.insert(0, {str(HELPERS)!r}); import linalg_rank; linalg_rank.main()"


def run_ranks(folder, size, backend, device, **more):
    shared = {"WORLD_SIZE": size, "BACKEND": backend, "DEVICE": device, "MEETING": f"file://{folder}/meeting", **more}
    for process in [start_python(CODE, RANK=rank, **shared) for rank in range(size)]:
        assert output_of(process).endswith("right")


@pytest.mark.slow
def test_two_ranks_started_by_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", HELPERS / "linalg_rank.py"]
    environment = os.environ | {"BACKEND": "gloo", "DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("right")) == (0, 2), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 4])
def test_gloo_ranks_on_the_cpu(tmp_path, size):
    run_ranks(tmp_path, size, "gloo", "cpu", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "backend"), [(3, "gloo"), (1, "nccl")])
def test_ranks_on_one_gpu(hopper, tmp_path, size, backend):
    run_ranks(tmp_path, size, backend, hopper)
