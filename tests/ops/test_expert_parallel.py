"""The example that spreads a layer's experts over processes."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import EXAMPLES, output_of, start_python

from finegemm.base import options

EXAMPLE = EXAMPLES / "expert_parallel.py"


@pytest.mark.slow
def test_two_gloo_processes_agree_with_one(device, tmp_path):
    code = """
        import os, runpy, torch
        rank, folder = int(os.environ["RANK"]), os.environ["FOLDER"]
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        results = runpy.run_path(os.environ["EXAMPLE"])["run"](torch.device(os.environ["DEVICE"]))
        torch.save(results, f"{folder}/{rank}.pt")
        torch.distributed.destroy_process_group()
        print(end="", flush=True)
        os._exit(0)  # gloo's threads can abort an ordinary exit
    """
    shared = {"FOLDER": tmp_path, "EXAMPLE": EXAMPLE, "DEVICE": device, "FINEGEMM_BACKEND": options.current().backend}
    shared["FINEGEMM_BATCH_INVARIANT"] = True  # else an expert's number of rows may decide how it sums
    for process in [start_python(code, RANK=rank, **shared) for rank in range(2)]:
        output_of(process)
    for rank in range(2):
        spread, alone = torch.load(tmp_path / f"{rank}.pt")
        assert alone.abs().mean() > 0.01
        torch.testing.assert_close(spread, alone, rtol=2**-7, atol=1e-6)  # only the order of the last sum differs


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", EXAMPLE], env=environment, capture_output=True, text=True, timeout=200
    )
    differences = re.findall(r"at most (\d\.\de.\d\d)", done.stdout)
    assert len(differences) == 2, done.stderr
    assert all(float(difference) < 0.01 for difference in differences)
