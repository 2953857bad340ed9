"""The GEMM kernel's parameters, without a GPU."""

import pytest
import torch
from caches import cold_caches
from recording import recording
from support import BF16, FP32, operands

import finegemm as fg
from finegemm.backends.hopper.common.sources import structs
from finegemm.backends.hopper.gemm import launch
from finegemm.compat import deep_gemm


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_what_many_m_share_is_what_each_would_get(monkeypatch, kind):
    (a, b), out = operands(kind, 600, 2048, 512, torch.device("cpu")), torch.empty(600, 2048, dtype=BF16)

    def launches():
        with cold_caches(), recording() as driver:
            for m in 1, 8, 9, 17, 40, 64, 65, 128, 129, 192, 193, 255, 256, 257, 384, 385, 600:
                rows = fg.Quantized(a.data[:m], a.scales[:m], (1, 128)) if kind == "fp8" else a[:m]
                fg.matmul(rows, b, out=out[:m], backend="hopper")
        return driver.launches

    shared = launches()
    monkeypatch.setattr(launch, "round_up", lambda m, step: m)
    monkeypatch.setattr(launch, "_shared", launch._shared.__wrapped__)
    assert len(shared) == 17
    assert shared == launches()


@pytest.mark.parametrize(
    ("batch", "n", "dtype", "launches"), [(4, 128, FP32, 1), (400, 128, FP32, 2), (4, 126, FP32, 2), (4, 128, BF16, 2)]
)
def test_a_short_batch_sum_goes_straight_into_a_result_that_tma_can_add_to(batch, n, dtype, launches):
    a, d = torch.empty(batch, 128, 128, dtype=BF16), torch.empty(128, 128, dtype=dtype)[:, :n]
    with cold_caches(), recording() as driver, fg.settings(backend="hopper"):
        deep_gemm.einsum("bmk,bnk->mn", a, a[:, :n], d, d)
    first = structs().GemmParams.from_buffer_copy(driver.launches[0].parameter).out
    assert len(driver.launches) == launches
    assert (first.at.data == d.data_ptr()) == bool(first.accumulate) == (launches == 1)
