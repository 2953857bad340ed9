"""Bad input to the grouped operations names the argument at fault, and nothing is written."""

import pytest
import torch
from support import BF16, FP16, FP32, ends_of, grouped_case, layer_case, operand

import finegemm as fg

pytestmark = pytest.mark.kernels


def ones(*shape, dtype=BF16):
    return lambda device: torch.ones(shape, dtype=dtype, device=device)


def integers(*shape):
    return ones(*shape, dtype=torch.int32)


def quantized(*shape, block=(128, 128)):
    return lambda device: operand(shape, block, device)


def in_groups(device):
    return fg.quantize(torch.ones(256, 9, device=device), (128, 1), offs=ends_of([3, 4], device))


def assert_refused(function, arguments, changes, error, message, device):
    function(**{**arguments, "out": arguments["out"].clone()})  # a kept plan must not let the next call through
    arguments = arguments | {name: value(device) if callable(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=message):
        function(**arguments)
    assert (arguments["out"] == 1).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"counts": integers(2)}, ValueError, "offs and counts are both given"),
        ({"offs": None}, ValueError, "offs and counts are both None"),
        ({"offs": [4, 9]}, TypeError, "offs is a list"),
        ({"offs": ones(2)}, TypeError, "offs is torch.bfloat16; expected torch.int32 or torch.int64"),
        ({"offs": torch.ones(2, dtype=torch.int32, device="meta")}, ValueError, "offs is on meta"),
        ({"offs": integers(3)}, ValueError, "offs has 3 entries"),
        ({"offs": integers(2, 1)}, ValueError, r"offs has shape \(2, 1\)"),
        ({"offs": integers(1025), "b": ones(1025, 256, 8)}, ValueError, "up to 1024 groups"),
        ({"offs": None, "counts": integers(2)}, ValueError, r"with counts, expected \[G, M, K\]"),
        ({"offs": None, "counts": integers(2), "a": ones(3, 9, 256)}, ValueError, "counts has 2 entries"),
        ({"a": ones(2, 9, 256)}, ValueError, r"with offs, expected \[M, K\]"),
        ({"b": quantized(2, 8, 256)}, ValueError, r"pass b\.mT"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"b": quantized(256, 8, block=(128, 1))}, ValueError, "a's blocks do not restart at each group"),
        ({"a": lambda d: in_groups(d).mT}, ValueError, "a was quantised with offs"),
        ({"a": ones(9, 256), "b": in_groups}, ValueError, "not the tensor that b was quantised with"),
        ({"a": ones(9, 256), "b": ones(2, 256, 8, dtype=FP16)}, TypeError, "one dtype"),
        (
            {"a": ones(9, 256, dtype=FP32), "b": ones(2, 256, 8, dtype=FP32), "out": ones(9, 8, dtype=FP32)},
            TypeError,
            "or fp8=True",
        ),
        ({"bias": ones(3, 8)}, ValueError, r"expected \(8,\) or \(2, 8\)"),
        ({"out": ones(2, 9, 8)}, ValueError, r"expected \(9, 8\)"),
        ({"a": lambda d: torch.ones(9, 256, device=d, requires_grad=True)}, ValueError, "needs a gradient"),
    ],
)
def test_grouped_mm_refuses(device, changes, error, message):
    a, b, sizes, shape = grouped_case("rows", "fp8", [4, 5], 8, 256, device, spare=0)
    assert_refused(
        fg.grouped_mm, {"a": a, "b": b, **sizes, "out": ones(*shape)(device)}, changes, error, message, device
    )


def test_equal_offsets_in_other_memory_are_refused_on_a_kept_plan(device):
    a, b, sizes, shape = grouped_case("summed", "fp8", [4, 5], 8, 16, device)
    arguments = {"a": a, "b": b, **sizes, "out": ones(*shape)(device)}
    assert_refused(fg.grouped_mm, arguments, {"offs": sizes["offs"].clone()}, ValueError, r"a\.offs", device)


def test_out_may_not_overlap_the_offsets(device):
    out = torch.ones(9, 8, device=device)
    with pytest.raises(ValueError, match="out overlaps offs"):
        fg.grouped_mm(ones(9, 16)(device), ones(2, 16, 8)(device), offs=out.view(torch.int32)[0, :2], out=out)


def test_blocks_that_restart_serve_nothing_else(device):
    xq = in_groups(device)
    plain = fg.quantize(torch.ones(xq.data.shape, device=device), (128, 1))
    fg.matmul(plain.mT, plain)  # a kept plan for the same strides
    for call in (
        lambda: fg.matmul(xq.mT, xq),
        lambda: fg.quantize(torch.ones(256, 9, device=device), (128, 1), out=xq),
        lambda: xq[:128],
    ):
        with pytest.raises(ValueError, match="with offs"):
            call()


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((256, 9), {"offs": integers(2)}, r"offs needs two axes and block=\(128, 1\)"),
        ((2, 256, 9), {"offs": integers(2), "block": (128, 1)}, "offs needs two axes"),
        ((256, 9), {"counts": integers(2)}, r"counts needs shape \(2, rows, columns\)"),
        ((3, 256, 9), {"counts": integers(2)}, "counts needs shape"),
        ((2, 256, 9), {"counts": integers(2), "block": (128, 128)}, r"block=\(1, 128\)"),
        ((256, 9), {"offs": integers(2), "counts": integers(2)}, "both given"),
        ((256, 9), {"offs": integers(3), "block": (128, 1), "out": in_groups}, "no room"),
        ((256, 9), {"offs": integers(2), "block": (128, 1), "out": quantized(256, 9, block=(128, 1))}, "no room"),
    ],
)
def test_quantize_refuses(device, shape, keywords, message):
    keywords = {name: value(device) if callable(value) else value for name, value in keywords.items()}
    with pytest.raises(ValueError, match=message):
        fg.quantize(torch.ones(shape, device=device), **keywords)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(1, 5, 128)}, ValueError, "flatten the other axes"),
        ({"x": ones(5, 256)}, ValueError, r"down has shape.*expected \[G, 256, I\]"),
        ({"x": quantized(5, 128, block=(128, 1))}, ValueError, r"x has blocks.*\(1, 128\)"),
        ({"gate_up": quantized(4, 256, 128)}, ValueError, r"gate_up has shape.*expected \(3, 256, 128\)"),
        ({"gate_up": quantized(3, 256, 128, block=(1, 128))}, ValueError, r"block=\(128, 128\)"),
        ({"gate_up": quantized(3, 192, 128), "down": quantized(3, 128, 96)}, ValueError, r"pass \(gate, up\)"),
        ({"gate_up": lambda d: (ones(3, 128, 128)(d), ones(3, 64, 128)(d))}, ValueError, "up has shape"),
        ({"gate_up": ()}, ValueError, "gate_up has 0 parts"),
        ({"gate_up": ones(3, 256, 128), "down": ones(3, 128, 128, dtype=FP16)}, TypeError, "down is torch.float16"),
        ({"gate_up": ones(1025, 2, 128), "down": ones(1025, 128, 1)}, ValueError, "G up to 1024"),
        ({"down": None}, TypeError, "down is a NoneType"),
        ({"expert_ids": ones(5, 2)}, TypeError, "expert_ids is torch.bfloat16"),
        ({"expert_ids": integers(4, 2)}, ValueError, r"expected \[5, top_k\] for both"),
        ({"expert_ids": torch.ones(5, 2, dtype=torch.int32, device="meta")}, ValueError, "expert_ids is on meta"),
        ({"expert_weights": ones(5, 3)}, ValueError, r"expert_weights \(5, 3\)"),
        ({"expert_weights": integers(5, 2)}, TypeError, "expert_weights is torch.int32"),
        ({"swiglu_limit": 0}, ValueError, "swiglu_limit is 0"),
        ({"swiglu_limit": float("nan")}, ValueError, "swiglu_limit is nan"),
        ({"swiglu_limit": ones()}, TypeError, "swiglu_limit is a Tensor"),
        ({"out": ones(5, 256)}, ValueError, r"expected \(5, 128\)"),
        ({"expert_weights": lambda d: torch.ones(5, 2, device=d, requires_grad=True)}, ValueError, "needs a gradient"),
    ],
)
def test_moe_refuses(device, changes, error, message):
    names = "x", "gate_up", "down", "expert_ids", "expert_weights"
    arguments = dict(zip(names, layer_case("fp8", 5, 2, 3, 128, 128, device), strict=True))
    assert_refused(fg.moe, {**arguments, "out": ones(5, 128)(device)}, changes, error, message, device)


def test_moe_may_not_write_over_its_input(device):
    x, *rest = layer_case("bf16", 5, 2, 3, 128, 128, device)
    with pytest.raises(ValueError, match="out overlaps x"):
        fg.moe(x, *rest, out=x)
