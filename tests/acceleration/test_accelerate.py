import threading

import pytest
import torch
from support import BF16, FP32, FP64, routed, same_bits
from torch.nn.functional import linear

import finegemm as fg
from finegemm import acceleration

SIDE = 128
CALLS = {
    "@": lambda a, b, c: a @ b,
    "matmul": lambda a, b, c: torch.matmul(a[None], other=b),
    "linalg.matmul": lambda a, b, c: torch.linalg.matmul(a, b),
    "mm": lambda a, b, c: torch.mm(a, b) + c.mm(b),
    "bmm": lambda a, b, c: torch.bmm(torch.stack([a, c]), torch.stack([b, b])),
    "addmm": lambda a, b, c: torch.addmm(c, a, b),
    "addmm with a row": lambda a, b, c: c[0].addmm(a, b),
    "addmm with factors": lambda a, b, c: torch.addmm(c[:, :1], a, b, beta=0.5, alpha=-2),
    "addmm that ignores NaN": lambda a, b, c: torch.addmm(c + torch.nan, a, b, beta=0),
    "addmm_": lambda a, b, c: c.clone().addmm_(a, b),
    "addmm_ with factors": lambda a, b, c: c.mT.clone().addmm_(a, mat2=b, beta=0.5, alpha=-2),
    "addmm_ that ignores NaN": lambda a, b, c: (c + torch.nan).addmm_(a, b, beta=0),
    "baddbmm": lambda a, b, c: torch.baddbmm(c.mT, torch.stack([a, c]), b.expand(2, -1, -1), beta=2, alpha=0.5),
    "baddbmm with a row": lambda a, b, c: c[0].baddbmm(a[None], b[None]),
    "baddbmm_": lambda a, b, c: c[None].clone().baddbmm_(a[None], b[None], alpha=-1),
    "einsum": lambda a, b, c: torch.einsum("ik,jk->ji", a, b.conj()),
    "einsum of three": lambda a, b, c: torch.einsum("ij,jk,kl", [a, b / 8, c]),
    "einsum of batches": lambda a, b, c: torch.einsum("i...k,k...j->ij...", torch.stack([a, c], 1), b[:, None]),
    "einsum with a diagonal": lambda a, b, c: torch.einsum(c, [0, 0], a, [0, 1], b, [1, 2], [2, 0]),
    "tensordot": lambda a, b, c: torch.tensordot(a.view(8, -1, 16), b.view(16, 8, -1), ([0, 2], [1, 0])),
    "tensordot by a count": lambda a, b, c: torch.tensordot(a.view(2, -1, SIDE), b, torch.tensor([1])),
    "multi_dot": lambda a, b, c: torch.linalg.multi_dot([a, b / 8, c.mH]),
    "linear": lambda a, b, c: linear(a.view(2, -1, SIDE), b, c[0]),
    "linear with a full bias": lambda a, b, c: linear(a, b, c) + linear(a, weight=b),
}


def matrices(device, dtype=FP64):
    return [torch.randn(SIDE, SIDE, dtype=dtype, device=device) for _ in range(3)]


def accelerated(call):
    with fg.accelerate(emulate="always"):
        return routed(call)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, FP32) for name in CALLS]
    + [(name, FP64) for name in ("@", "addmm_", "einsum")]
    + [(name, torch.complex64) for name in ("@", "linear", "addmm with factors", "einsum", "multi_dot")],
    ids=str,
)
def test_plain_torch_code_is_emulated_with_its_gradients(device, name, dtype):
    inputs = [x.requires_grad_() for x in matrices(device, dtype)]
    expected, (result, rows) = CALLS[name](*inputs), accelerated(lambda: CALLS[name](*inputs))
    gradient = torch.randn_like(expected)
    gradients, backward_rows = routed(lambda: torch.autograd.grad(result, inputs, gradient, allow_unused=True))
    assert all(any(row.moduli for row in found) for found in (rows, backward_rows))
    assert all(row.moduli or "bias has shape" in row.kernel for row in rows + backward_rows)
    assert result.stride() == expected.stride()
    theirs = torch.autograd.grad(expected, inputs, gradient, allow_unused=True)
    for ours, torchs in zip((result, *gradients), (expected, *theirs), strict=True):
        if ours is torchs is None:
            continue
        assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
        assert torch.allclose(ours, torchs, rtol=0, atol=3000 * torch.finfo(dtype).eps)


def test_modules_and_out(device):
    (a, b, c), layer = matrices(device), torch.nn.Linear(SIDE, SIDE, device=device, dtype=FP64)
    result, (row,) = accelerated(lambda: layer(a))
    assert row.moduli
    assert torch.allclose(result, layer(a))
    expected = c + a @ b
    assert accelerated(lambda: torch.addmm(c, a, b, out=c))[0] is c
    assert torch.allclose(c, expected)
    for out in c, c.new_empty(0):
        assert accelerated(lambda: torch.mm(a, b, out=out))[0] is out  # noqa: B023
        assert torch.allclose(out, a @ b)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: a[:100] @ b,
        lambda a, b: a.to(BF16) @ b.to(BF16),
        lambda a, b: a.diag().diag().to_sparse() @ b,
        lambda a, b: torch.vmap(torch.mm)(a[None], b[None]),
        lambda a, b: torch.func.grad(lambda x: (x @ b).sum())(a),
        lambda a, b: (a + 1j * b).conj().imag @ b,
        lambda a, b: (a.as_subclass(type("Own", (torch.Tensor,), {})) @ b).as_subclass(torch.Tensor),
        lambda a, b: torch.autocast(a.device.type, BF16)(torch.mm)(a, b),
        lambda a, b: torch.addmm(a, a * torch.nan, b, alpha=0).nan_to_num(),
        lambda a, b: torch.einsum("ij,ij->i", a, b),
        lambda a, b: torch.einsum("ij,ij->ij", a, b),
        lambda a, b: torch.vmap(lambda x: torch.einsum("ij,jk", x, b))(a[None]),
        lambda a, b: torch.autocast(a.device.type, BF16)(torch.einsum)("ij,jk", a, b),
    ],
)
def test_other_calls_stay_torchs_own(device, call):
    a, b, _ = matrices(device, FP32)
    result, rows = accelerated(lambda: call(a, b))
    assert all(row.kernel.startswith("left to torch") for row in rows)
    assert same_bits(result, call(a, b))


@pytest.mark.parametrize(
    ("call", "settings", "operation", "reason"),
    [
        (lambda x: x @ x, {"emulate": "never"}, "matmul", "emulation is off"),
        (lambda x: x.mm(x), {"workspace_bytes": 0}, "mm", "workspace_bytes is too small"),
        (lambda x: x.view(-1, 64, 16).bmm(x.view(-1, 16, 64)), {}, "bmm", "too small to gain"),
        # A GPU sums a sparse product in any order, which only integers do not show.
        (lambda x: x.round().to_sparse() @ x.round(), {}, "matmul", "no plain tensors of one type and device"),
        (lambda x: x.clone().addmm_(x, x, alpha=0), {}, "addmm_", "alpha is 0"),
        (lambda x: torch.mm(x, x, out=x.new_empty(0)), {}, "mm", "out has shape (0,)"),
        (lambda x: torch.einsum("ij,j", x, x[0]), {}, "einsum", "too small to gain"),
        (lambda x: torch.linalg.multi_dot([x, x], out=x.clone()), {}, "multi_dot", "it has out"),
        (lambda x: torch.autocast(x.device.type, BF16)(torch.tensordot)(x, x, 1), {}, "tensordot", "under autocast"),
    ],
)
def test_the_monitor_says_why_a_large_call_was_left(device, call, settings, operation, reason):
    x = torch.randn(256, 256, device=device)
    with fg.accelerate(**{"emulate": "always"} | settings):
        result, (row,) = routed(lambda: call(x))
    assert (row.operation, row.kernel) == (operation, f"left to torch ({reason})")
    assert same_bits(result, call(x))


def test_in_place_sums_without_gradients(device):
    a, b, c = matrices(device, FP32)
    for keywords in {}, {"beta": 0}, {"alpha": -1}:
        ours, saved = c.clone(), c.clone().requires_grad_()
        loss = (saved * ours).sum()
        result, (row,) = accelerated(lambda: ours.addmm_(a, b, **keywords))  # noqa: B023
        assert (result is ours, row.moduli) == (True, 7)
        assert torch.allclose(ours, c.addmm(a, b, **keywords), atol=1e-4)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_contraction_is_right_after_others_like_it_and_in_inference_mode(device):
    a, b, _ = matrices(device, FP32)
    for equation, x in ("ab,bc->ca", a), ("ab,cb->ca", a), ("ab,cb->ca", a.mT), ("ab,cb->ca", a.mT.flip(0)):
        with torch.inference_mode():
            result, (row,) = accelerated(lambda: torch.einsum(equation, x, b))  # noqa: B023
        assert row.moduli
        assert torch.allclose(result, torch.einsum(equation, x, b), atol=1e-4)


def test_what_would_run_natively_is_left_alone(device):
    a, b, _ = matrices(device)
    with fg.accelerate():
        assert not routed(lambda: a @ b)[1]
        with fg.settings(emulate="always"):
            assert routed(lambda: a @ b)[1]


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: a @ b[1:],
        lambda a, b: a @ b.float(),
        lambda a, b: torch.mm(a[None], b),
        lambda a, b: torch.bmm(a[None], b.expand(2, -1, -1)),
        lambda a, b: torch.addmm(a[0, 1:], a, b),
        lambda a, b: linear(a, b, a[0, 1:]),
        lambda a, b: torch.mm(a.requires_grad_(), b, out=b.clone()),
        lambda a, b: a @ "b",
        lambda a, b: a[0].clone().addmm_(a, b),
        lambda a, b: a[:1].expand_as(a).addmm_(b, b),
        lambda a, b: a[:1].expand_as(a).addmm_(b, b, alpha=2),
        lambda a, b: a.requires_grad_().addmm_(b, b),
        lambda a, b: a.addmm(a, b, alpha=1j),
        lambda a, b: torch.addmm(a.requires_grad_(), a, b, alpha=2, out=b.clone()),
        lambda a, b: torch.baddbmm(a.expand(2, -1, -1), a[None], b[None]),
        lambda a, b: torch.einsum("ij,jk->il", a, b),
        lambda a, b: torch.einsum("ij,jk", a, b[1:]),
        lambda a, b: torch.einsum("ij,jk", a, b.float()),
        lambda a, b: torch.tensordot(a, b, 3),
        lambda a, b: torch.linalg.multi_dot([a, b[1:], a]),
    ],
)
def test_bad_calls_get_torchs_errors(device, call):
    a, b, _ = matrices(device)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        call(a, b)
    with pytest.raises(expected.type) as found:
        accelerated(lambda: call(a, b))
    assert str(found.value) == str(expected.value)


def test_it_holds_for_its_block_and_its_thread_only(device):
    a, b, _ = matrices(device)
    with fg.monitor() as report, fg.settings(emulate="always"):
        with fg.accelerate(), fg.accelerate():
            thread = threading.Thread(target=torch.mm, args=(a, b))
            thread.start()
            thread.join()
            a @ b
        a @ b
    assert [row.calls for row in report.rows] == [1]


def test_the_librarys_own_calls_of_torch_are_not_rerouted(device):
    a, b, _ = matrices(device, FP32)
    for keywords, calls in ({"emulate": "never"}, 1), ({}, 1), ({"fp8": True}, 3):
        assert sum(row.calls for row in accelerated(lambda: fg.matmul(a, b, **keywords))[1]) == calls  # noqa: B023


def test_compiled_code_is_left_to_the_compiler(device):
    a, b, _ = matrices(device)
    function = torch.compile(lambda a, b: a @ b + 1, fullgraph=True, backend="aot_eager")
    assert torch.allclose(accelerated(lambda: function(a, b))[0], a @ b + 1)


@pytest.mark.parametrize(("answer", "kernels"), [(None, []), ("a reason", ["left to torch (a reason)"])])
def test_the_monitor_lists_a_call_that_a_stand_in_leaves_with_a_reason(device, monkeypatch, answer, kernels):
    a, b, _ = matrices(device)
    monkeypatch.setitem(acceleration._STAND_INS, torch.linalg.multi_dot, lambda tensors: answer)
    result, rows = accelerated(lambda: torch.linalg.multi_dot([a[:5], b]))
    assert same_bits(result, a[:5] @ b)
    assert [row.kernel for row in rows] == kernels
    for row in rows:
        assert (row.operation, row.shape, row.dtype, row.backend, row.calls) == (
            "multi_dot",
            b.shape,
            "float64",
            "torch",
            1,
        )
        assert row.seconds > 0
    with fg.accelerate():
        assert same_bits(torch.linalg.multi_dot([a[:5], b]), result)
