"""The dispatcher: what a warm call does, what planners see, and the chain of fall-backs."""

import pytest
import torch
from caches import cold_caches
from calls import moved
from recording import recording
from support import BF16, assert_right, forget_plans, layer_case, operand, operands, planned, product_of

import finegemm as fg
from finegemm import backends
from finegemm.backends.interface import Activation, Epilogue, Gaps, Norm, Prologue
from finegemm.backends.launches import Declined
from finegemm.base import notices, torch_private
from finegemm.base.formats import SCALED, fp8, from_text
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand
from finegemm.compat import deep_gemm
from finegemm.ops.dispatch import operation

CPU = torch.device("cpu")


def _calls():
    """With the allocations and the launches that each takes."""
    x, d, layer = operand((3, 256), BF16, CPU), torch.empty(3, 256), layer_case("fp8", 3, 2, 2, 256, 128, CPU)
    linear, experts = fg.nn.Linear(256, 256, trainable=False), fg.nn.Experts(2, 256, 128, trainable=False)
    w, unaligned = operand((256, 256), BF16, CPU), operand((256, 257), BF16, CPU)[:, 1:]
    return {
        "linear": (linear, x, 1, 1),
        "experts": (lambda x: experts(x, *layer[3:]), x, 2, 5),
        "both quantised": (lambda x: fg.matmul(x, w.mT, fp8=True), x, 2, 2),
        "after a copy": (lambda x: fg.matmul(x, unaligned.mT), x, 2, 1),
        "drop-in": (lambda x: deep_gemm.bf16_gemm_nt(x, w, d, d), x, 0, 1),
    }


@pytest.mark.parametrize("name", ["linear", "experts", "both quantised", "after a copy", "drop-in"])
def test_a_warm_call_at_any_address_only_allocates_and_launches(monkeypatch, name):
    (call, x, allocations, launches), made, allocator = _calls()[name], [], torch_private.allocator
    monkeypatch.setattr(torch_private, "allocator", lambda *given: lambda: made.append(1) or allocator(*given)())
    with cold_caches(), recording() as driver, fg.settings(backend="hopper"):
        call(x)
        made.clear(), driver.launches.clear()
        monkeypatch.delattr(operation, "described")
        call(moved(x))
        assert (len(made), len(driver.launches)) == (allocations, launches)


def test_a_planner_sees_no_tensor():
    x, seen = operand((3, 128), BF16, CPU), []
    planned(lambda plan, *given: seen.extend(given), x, None, fg.quantize(x).mT)
    assert [type(value) for value in seen] == [Layout, type(None), Operand]
    assert (seen[2].format, seen[2].shape, seen[2].scales.buffer) == (fp8((128, 1)), (128, 3), 2)


def test_more_kinds_of_weights_for_one_input_than_there_are_guards(device):
    x = operand((2, 128), BF16, device)
    weights = [operand((8 * n, 128), BF16, device).mT for n in range(1, operation.MOST_GUARDED + 3)]
    for w in 2 * weights:
        assert_right(fg.matmul(x, w), x, w)


def test_a_storage_that_comes_back_too_small_is_refused(device):
    """The allocator is apt to give it its old address."""
    x, w = (operand((4, 128), BF16, device) for _ in range(2))
    out = fg.matmul(x, w.mT)
    fg.matmul(x, w.mT, out=out)
    for size in 0, x.nbytes - 2:
        x.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="but no memory for it"):
        fg.matmul(x, w.mT, out=out)


def test_a_declined_job_goes_to_torch_with_one_warning(monkeypatch):
    forget_plans(monkeypatch), monkeypatch.setattr(notices, "_given", set())
    monkeypatch.setitem(backends.ALL["cpu"].package.KERNELS, "product", lambda *given: Declined("a full moon"))
    a, b = operands("fp8", 5, 8, 128, CPU)
    with pytest.warns(fg.SlowPathWarning, match="own kernel needs a full moon"), fg.monitor() as report:
        assert_right(fg.matmul(a, b, backend="cpu"), a, b)
    assert [row.kernel for row in report.rows] == ["bmm"]


def test_every_fusion_changes_a_products_kind():
    """So a kernel that does not know it never gets it."""
    job = product_of(*operands("fp8", 5, 8, 128, CPU), torch.empty(5, 8))
    values = {
        "scale": job.out,
        "quantize": fp8(),
        "gather": job.out,
        "activation": (Activation(), job.b),
        "norm": Norm(job.out, 1e-6),
        "residual": job.out,
        "gaps": Gaps(4, 4, 4),
    }
    fused = [job._replace(prologue=Prologue(**{name: values[name]})) for name in Prologue._fields]
    fused += [job._replace(epilogue=Epilogue(**{name: values[name]})) for name in Epilogue._fields[2:]]
    assert len({job.kind, *(other.kind for other in fused)}) == 1 + len(fused)


def test_a_format_comes_back_from_its_text():
    flagged = SCALED["int4"]._replace(zero_points=True), SCALED["nvfp4"]._replace(global_scale=True)
    for format in fp8((1, 128)), fp8(power_of_two=True), fp8((None, 1)), *flagged, *[*SCALED.values()][1:]:
        assert from_text(format.mT.text) == format.mT
