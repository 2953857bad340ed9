"""Other CUDA contexts than the primary one, and stream handles that stand for several queues."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from calls import MAKERS, case_of
from lapack import ROUTINES, check, matrix
from support import BF16, FP64, assert_grouped_right, assert_right, grouped_case, layer_case, operands, same_bits

import finegemm as fg
from finegemm.backends.hopper.common import device
from finegemm.base import options
from finegemm.jit import driver


def _green(sms):
    return pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(num_sms=sms, device_id=0)


@contextmanager
def _current(context):
    context.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's thread has another default stream
            yield
    finally:
        context.pop_context()


@contextmanager
def _on_its_stream(context):
    with torch.cuda.stream(context.Stream()):
        yield


@contextmanager
def in_a_partition(way, sms=16):
    context = _green(sms)
    torch.cuda.synchronize()
    with way(context):
        yield
        torch.cuda.current_stream().synchronize()


WAYS = pytest.mark.parametrize("way", [_current, _on_its_stream])


@WAYS
def test_a_product_keeps_its_order_in_a_green_context(gpu, way):
    x, out, copied = (torch.zeros(2048, 2048, dtype=BF16, device=gpu) for _ in range(3))
    fg.matmul(x, x.mT, out=out)
    with in_a_partition(way):
        for value in 1, 2, 0.5:
            torch.cuda._sleep(20_000_000)
            fg.matmul(x.fill_(value), x.mT, out=out)
            assert (copied.copy_(out) == 2048 * value**2).all()


@WAYS
@pytest.mark.parametrize("name", MAKERS)
def test_every_operation_in_a_green_context_after_the_whole_device(hopper, way, name):
    cases = [case_of(name, form, hopper) for form in range(4)]
    for case in cases:
        case.on(*case.tensors)
    with in_a_partition(way):
        results = [[x.clone() for x in case.on(*case.tensors)] for case in cases]
    for case, found in zip(cases, results, strict=True):
        case.check(found)


@WAYS
@pytest.mark.parametrize("name", ROUTINES)
def test_a_factorization_whose_panel_kernels_would_not_fit_the_partition(hopper, way, name):
    a = matrix("random", 6200, 6200, FP64, hopper, name == "cholesky")
    with in_a_partition(way):
        check(name, a)


def test_plans_fit_each_partition_although_handles_come_again(hopper):
    a, b = operands("fp8", 1, 576, 7168, hopper)
    for sms in 40, 16, 8, 40:
        with in_a_partition(_current, sms):
            assert device.describe(0).sms == sms
            assert_right(fg.matmul(a, b), a, b)
    assert device.describe(0).sms == torch.cuda.get_device_properties(0).multi_processor_count


def test_a_partition_that_allows_no_large_cluster(hopper):
    """Its multiprocessors are taken without regard to the groups that clusters need."""
    cuda, check = driver.api(), driver.check
    kind, (a, b) = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM, operands("fp8", 1, 576, 7168, hopper)
    x, *weights = layer_case("fp8", 5000, 2, 4, 256, 128, hopper)
    fg.matmul(a, b)
    expected, everything = fg.moe(x, *weights), check(cuda.cuDeviceGetDevResource(0, kind))
    ignore_coscheduling = 1  # older bindings have no name for this flag
    parts = cuda.cuDevSmResourceSplitByCount(1, everything, ignore_coscheduling, 6)[1]
    description = check(cuda.cuDevResourceGenerateDesc(parts, 1))
    green = check(cuda.cuGreenCtxCreate(description, 0, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
    stream = check(cuda.cuGreenCtxStreamCreate(green, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        assert device.describe(0).clusters[-1] == 0
        assert_right(fg.matmul(a, b), a, b)
        assert same_bits(fg.moe(x, *weights), expected)


def _at_once(*calls):
    """Each in a thread, on the handle of the per-thread stream."""
    start, settings = threading.Barrier(len(calls)), options.current()._asdict()

    def work(call):
        with fg.settings(**settings), torch.cuda.stream(stream := torch.cuda.ExternalStream(2)):
            start.wait()
            torch.cuda._sleep(50_000_000)
            call()
            stream.synchronize()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls))


def test_two_threads_on_their_per_thread_streams(gpu):
    def calls():
        a, b, sizes, shape = grouped_case("rows", "fp8", [700, 0, 1300, 90] * 4, 1024, 1024, gpu, spare=0)
        layer = layer_case("fp8", 2000, 2, 4, 512, 256, gpu)
        expected, outs = fg.moe(*layer), [torch.zeros(8, *x, dtype=BF16, device=gpu) for x in (shape, (2000, 512))]

        def call():
            for first, second in zip(*outs, strict=True):
                fg.grouped_mm(a, b, **sizes, out=first)
                if options.current().backend == "hopper":  # elsewhere it is made of torch's own operations
                    fg.moe(*layer, out=second)

        def check():
            for first, second in zip(*outs, strict=True):
                assert_grouped_right(first, a, b, sizes)
                assert options.current().backend != "hopper" or same_bits(second, expected)

        return call, check

    both, checks = zip(calls(), calls(), strict=True)
    _at_once(*both)
    for each in checks:
        each()
