"""The choice of tests for the slower back ends."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sampling import turn

from finegemm import backends


@given(st.integers(1, 60), st.integers(0, 2**24))
def test_every_turn_has_a_case_and_ten_turns_have_all(count, first):
    names = [f"test[{i}]" for i in range(count)]
    turns = [turn(names, 10, rotation) for rotation in range(first, first + 10)]
    assert all(1 <= len(each) <= -(-count // 10) for each in turns)
    assert {name for each in turns for name in each} == set(names)


@pytest.mark.slow
@pytest.mark.skipif(
    backends.ALL["triton"].obstacle(torch.device("cpu")) is not None, reason="needs Triton's interpreter"
)
def test_each_test_of_kernels_runs_on_triton():
    def functions(*options):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--collect-only",
            "-q",
            "-m",
            "kernels",
            *options,
            Path(__file__).parent,
        ]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return {line.partition("[")[0] for line in lines if "triton-cpu" in line}

    assert functions() == functions("--whole-suite") != set()
