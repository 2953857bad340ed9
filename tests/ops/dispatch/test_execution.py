"""Where and when the operations run: threads, streams, processes, graphs and torch.compile."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import cold_caches
from support import (
    BF16,
    FP32,
    assert_overlap_changes_no_bit,
    assert_right,
    captured,
    compiled,
    laid_out,
    operands,
    output_of,
    same_bits,
    start_python,
)

import finegemm as fg
from finegemm.base import forks, notices, options
from finegemm.jit import cache, driver


def layer(x, wq, bias):
    return fg.matmul(fg.quantize(x), wq.mT, bias=bias) + fg.matmul(x, wq.mT, batch_invariant=True)


def weights(n, k, device):
    return fg.quantize(torch.randn(n, k, device=device) / k**0.5, (128, 128))


@pytest.mark.slow
def test_torch_compile_with_changing_token_counts(device):
    wq, bias, function = weights(200, 384, device), torch.randn(200, device=device), compiled(layer, device)
    for m in (7, 40, 301):
        x = torch.randn(m, 384, device=device).to(BF16)
        assert same_bits(function(x, wq, bias), layer(x, wq, bias))


@pytest.mark.slow
def test_torch_compile_with_out_and_with_gradients(device):
    backend = options.current().backend

    def step(x, w, total):
        fg.matmul(fg.quantize(x, (128, 1)).mT, fg.quantize(x, (128, 1)), out=total, accumulate=True)
        return fg.matmul(x, w.mT, fp8=True, backend=backend)

    x, w = (torch.randn(shape, device=device).to(BF16).requires_grad_() for shape in ((50, 256), (72, 256)))
    outcomes = []
    for function in (step, compiled(step, device)):
        total = torch.ones(256, 256, device=device)
        result = function(x, w, total)
        outcomes.append((result, total, *torch.autograd.grad(result, (x, w), result.detach())))
    assert all(map(same_bits, *outcomes))


def test_threads_with_streams_of_their_own(device):
    settings = options.current()._asdict()
    problems = [[operands("fp8", 40, 264, 1024, device) for _ in range(5)] for _ in range(2)]
    expected = [[fg.matmul(*pair) for pair in pairs] for pairs in problems]
    if device.type == "cuda":
        torch.cuda.synchronize()

    def work(pairs):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return [fg.matmul(*pair, **settings) for pair in 20 * pairs][-5:]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, problems))
    if device.type == "cuda":
        torch.cuda.synchronize()
    for ours, theirs in zip(results, expected, strict=True):
        assert all(map(same_bits, ours, theirs))


@pytest.mark.parametrize("m", [9, 9000])
def test_a_thread_that_has_no_current_context(gpu, m):
    a, b = operands("fp8", m, 136, 896, gpu)
    out, backend = torch.empty(m, 136, device=gpu, dtype=BF16), options.current().backend

    def work():
        for _ in range(2):  # the first call prepares, the second only launches
            driver.api().cuCtxSetCurrent(None)
            fg.matmul(a, b, out=out, backend=backend)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert_right(out, a, b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_operands_on_a_device_that_is_not_current():
    a, b = operands("fp8", 40, 264, 1024, torch.device("cuda:1"))
    assert_right(fg.matmul(a, b), a, b)
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
def test_importing_does_nothing_and_forking_afterwards_works(device, tmp_path):
    code = f"""
        import os, sys, torch
        import finegemm as fg
        assert not torch.cuda.is_initialized() and not os.listdir({str(tmp_path)!r})
        assert not {{"typer", "rich", "matplotlib", "cuda.bindings.nvrtc"}} & set(sys.modules)
        if os.fork() == 0:
            x = torch.ones(4, 256, device="{device}")
            print(fg.matmul(x, x.mT, fp8=True, backend="{options.current().backend}").unique().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(start_python(code, FINEGEMM_CACHE_DIR=tmp_path)) == "256.0"


def test_a_graph_captured_cold_replays_with_new_values(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FINEGEMM_CACHE_DIR", str(tmp_path))
    driver.load.cache_clear()
    x, bias = torch.randn(37, 1152, device=gpu).to(BF16), torch.randn(392, device=gpu)
    wq = weights(392, 1152, gpu)
    replay = captured(lambda: layer(x, wq, bias))
    assert cache.entries() or options.current().backend == "triton"  # which has a cache of its own
    for _ in range(3):
        x.normal_(), wq.scales.mul_(1.5)
        assert same_bits(replay(), layer(x, wq, bias))


@pytest.mark.parametrize("m", [8, 128, 1000])
def test_overlapped_products_read_the_result_of_the_one_before(gpu, m):
    """The kernels that split K let the next one start while they work."""
    weights = [(torch.randn(n, 4608 - n, device=gpu) / (4608 - n) ** 0.5).to(BF16) for n in (512, 4096)]
    start = torch.randn(m, 4096, device=gpu).to(BF16)

    def chain():
        x = start
        for i in range(20):
            x = fg.matmul(x, weights[i % 2].mT)
        return x

    assert_overlap_changes_no_bit(chain)


@pytest.mark.parametrize("m", [8, 128, 1000])
def test_overlapped_kernels_see_what_the_one_before_wrote(gpu, m):
    """Each kernel's operands, weights included, come from the kernel just before it, through reused buffers."""
    sources = [torch.randn(1024, 1024, device=gpu) / 32 for _ in range(3)]
    start = torch.randn(m, 1024, device=gpu).to(BF16)

    def chain():
        x, xq, wq = start.clone(), fg.quantize(start), fg.quantize(sources[0], (128, 128))
        for i in range(30):
            steps = [lambda: fg.quantize(x, out=xq), lambda i=i: fg.quantize(sources[i % 3], (128, 128), out=wq)]
            steps[i % 2](), steps[1 - i % 2]()
            fg.matmul(xq, wq.mT, out=x)
            fg.matmul(xq, wq.mT, out=x, accumulate=i % 5 == 0)
        return x

    assert_overlap_changes_no_bit(chain)


def test_nothing_waits_for_the_gpu(gpu):
    x, wq, bias = (
        torch.randn(50, 300, device=gpu).to(BF16),
        weights(100, 300, gpu),
        torch.randn(100, device=gpu),
    )
    layer(x, wq, bias)
    torch.cuda._sleep(500_000_000)
    layer(x, wq, bias)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("num_sms", [1, 7, 100, 1000])
@pytest.mark.parametrize("m", [2, 700])
def test_num_sms(hopper, num_sms, m):
    a, b = operands("fp8", m, 2112, 1024, hopper)
    assert_right(fg.matmul(a, b, num_sms=num_sms), a, b)


@pytest.mark.parametrize("backend", ["hopper", "torch"])
def test_workspace_is_bounded(hopper, backend):
    x, wq = torch.randn(12000, 7168, device=hopper, dtype=BF16), weights(2048, 7168, hopper)
    xq = fg.quantize(x)
    fg.matmul(xq[:1], wq.mT, backend=backend)  # cuBLAS keeps a workspace of its own
    for a in (xq, x) if backend == "hopper" else (xq,):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        size = fg.matmul(a, wq.mT, backend=backend).nbytes
        assert torch.cuda.max_memory_allocated() - before <= size + 64e6


def test_slow_paths_warn_once_and_tuned_ones_never(hopper, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    a, b = operands("fp8", 640, 648, 656, hopper)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fg.matmul(a, b, out_dtype=FP32)
        assert not caught
        for m in (640, 639):
            fg.matmul(a[:m], laid_out(b, "rows"))
            fg.matmul(a[:m], b[:, :647])
    assert [str(warning.message)[:40] for warning in caught] == [
        "finegemm: matmul copies b on every call;",
        "finegemm: matmul stores a result by a sl",
    ]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_first_call():
    """Each trial is a fresh process, whose main thread forks while the other is in the import or in the compiler."""
    code = """
        import faulthandler, os, signal, threading, time, torch
        import finegemm as fg
        torch.set_num_threads(1)
        a, b = torch.ones(4, 256), torch.ones(4, 256).mT

        def product():  # the other thread calls nothing else: torch's own first calls do not survive a fork
            return fg.matmul(a, b, fp8=True)

        def in_child(function):
            if (child := os.fork()) == 0:
                faulthandler.register(signal.SIGALRM, chain=True), signal.alarm(40)
                os._exit(not function())
            return os.waitpid(child, 0)[1] == 0

        def trial(delay):
            threading.Thread(target=product).start(), time.sleep(delay)
            return in_child(lambda: product().unique().item() == 256)

        print(all(in_child(lambda: trial(delay)) for delay in (0.002, 0.01, 0.03, 0.1, 0.3)))
    """
    assert output_of(start_python(code, CUDA_VISIBLE_DEVICES="")) == "True"


def test_forks_wait_for_the_whole_of_a_first_call(monkeypatch):
    """Its allocation may be torch's first, which holds a lock that a child would inherit."""
    allocate, delayed = torch.empty_strided, []
    monkeypatch.setattr(torch, "empty_strided", lambda *x, **y: delayed.append(bool(forks._busy)) or allocate(*x, **y))
    x = torch.ones(4, 256, dtype=BF16)
    with cold_caches():
        fg.matmul(x, x.mT)
        assert set(delayed) == {True}
        delayed.clear()
        fg.matmul(x, x.mT)
        assert set(delayed) == {False}
