"""The benchmark's problems tell a right result from a slightly wrong one."""

import pytest
import torch
from torch.utils._pytree import tree_map

import finegemm as fg
from finegemm.bench.cases import linalg
from finegemm.bench.suites import Case


@pytest.mark.parametrize("name", linalg.PROBLEMS)
def test_residuals(device, name):
    work = linalg.Workload(Case("custom", f"{name} fp64", (64, 2)), device)
    result = work.run(fg.linalg, **work.where)
    assert work.residual(result) < 1e4
    assert work.residual(tree_map(lambda x: x * (1 + 1e-9) if x.is_floating_point() else x, result)) > 1e6


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_a_wrong_sign_or_order_shows(name):
    work = linalg.Workload(Case("custom", f"{name} fp64", (64, 1)), torch.device("cpu"))
    values = work.run(torch.linalg)
    assert all(work.residual(wrong) > 1e12 for wrong in (-values, values.flip(0), -values.flip(0)))
