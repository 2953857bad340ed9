import pytest
import torch
from support import BF16, operands

import finegemm as fg
from finegemm.base import monitoring, options
from finegemm.jit import driver


def test_rows_count_calls_and_work(device):
    a, b = operands("fp8", 16, 256, 512, device)
    fg.matmul(a, b)
    with fg.monitor() as outer:
        with fg.monitor() as report:
            for _ in range(3):
                fg.matmul(a, b)
        fg.quantize(torch.ones(16, 512, device=device, dtype=BF16))
        fg.matmul(torch.ones(2, 3, device=device), torch.ones(3, 4, device=device))
    fg.matmul(a, b)

    (row,) = report.rows
    assert (row.operation, row.shape, row.calls, row.backend) == (
        "matmul",
        (16, 256, 512),
        3,
        options.current().backend,
    )
    assert (row.flops, row.bytes) == (2 * 16 * 256 * 512, (16 + 256) * 512 + (16 + 2) * 4 * 4 + 16 * 256 * 2)
    assert row.tflops == pytest.approx(3 * row.flops / row.seconds / 1e12)
    assert row.kernel in str(report)
    assert {(r.operation, r.shape) for r in outer.rows} == {
        ("matmul", (16, 256, 512)),
        ("quantize 1x128", (16, 512)),
        ("matmul", (2, 4, 3)),
    }


def test_nothing_is_timed_while_it_is_off(device, monkeypatch):
    monkeypatch.delattr(monitoring, "timed")
    a, b = operands("fp8", 16, 256, 512, device)
    assert fg.matmul(a, b).isfinite().all()


def test_compile_time_and_captured_calls(hopper, tmp_path, monkeypatch):
    monkeypatch.setenv("FINEGEMM_CACHE_DIR", str(tmp_path))
    driver.load.cache_clear()
    a, b = operands("fp8", 11, 264, 1664, hopper)
    with fg.monitor() as report:
        fg.matmul(a, b)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            fg.matmul(a, b)
    (row,) = report.rows
    assert (row.calls, row.captured) == (2, 1)
    assert row.compile_seconds > 0
