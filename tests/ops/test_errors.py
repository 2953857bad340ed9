"""Bad input names the argument at fault, and nothing is written."""

import pytest
import torch
from support import BF16, FP8, FP16, FP32, operand, operands

import finegemm as fg


def half(*shape, dtype=BF16):
    return lambda device: torch.ones(shape, dtype=dtype, device=device)


def quantized(*shape, block):
    return lambda device: operand(shape, block, device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is a list"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"a": half(4, 256, dtype=torch.int32)}, TypeError, "a is torch.int32"),
        ({"a": half(4, 256, dtype=torch.complex64)}, TypeError, "a is torch.complex64"),
        ({"b": lambda d: torch.ones(256, 8, device=d).to(FP8)}, TypeError, "Wrap FP8 data"),
        ({"a": lambda d: torch.ones(4, 256, device=d).to_sparse()}, TypeError, "a is a sparse"),
        ({"a": half(4, 256), "b": half(256, 8, dtype=FP16)}, TypeError, "one dtype"),
        ({"a": half()}, ValueError, "at least one axis"),
        ({"a": half(4, 255)}, ValueError, "255 columns must match b's 256 rows"),
        ({"b": quantized(8, 256, block=(128, 128))}, ValueError, r"pass b\.mT"),
        ({"a": half(2, 4, 256), "b": half(3, 256, 8)}, ValueError, "batch axes"),
        ({"a": quantized(4, 256, block=(128, 1))}, ValueError, r"a has blocks of \(128, 1\).*block=\(1, 128\)"),
        ({"b": quantized(256, 8, block=(1, 128))}, ValueError, r"b has blocks of \(1, 128\).*block=\(128, 1\)"),
        ({"b": torch.ones(256, 8, device="meta")}, ValueError, "b is on meta"),
        ({"a": lambda d: torch.ones(1, 256, device=d).expand(2**30 + 1, 256)}, ValueError, r"a has shape.*2\*\*30"),
        ({"a": lambda d: torch.ones(4, 256, device=d, dtype=torch.complex64).conj().imag}, ValueError, "resolve_neg"),
        ({"a": lambda d: torch.ones(4, 256, device=d, requires_grad=True)}, ValueError, "needs a gradient"),
        ({"bias": half(4)}, ValueError, r"bias has shape \(4,\); expected \(8,\)"),
        ({"bias": half(8, dtype=torch.int64)}, TypeError, "bias is torch.int64"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"out": half(8, 4)}, ValueError, r"out has shape \(8, 4\); expected \(4, 8\)"),
        ({"out": half(4, 8, dtype=torch.float64)}, TypeError, "out is torch.float64"),
        ({"out": lambda d: torch.ones(1, 8, device=d).expand(4, 8)}, ValueError, "out has strides"),
        ({"out": quantized(4, 8, block=(1, 128))}, TypeError, "out is a Quantized"),
        ({"out": torch.ones(4, 8, device="meta")}, ValueError, "out is on meta"),
        ({"out_dtype": FP16}, TypeError, "out is torch.bfloat16; expected torch.float16"),
        ({"out_dtype": FP8}, TypeError, "out_dtype is torch.float8"),
        ({"out_dtype": ["bf16"]}, TypeError, "out_dtype is"),
        ({"out": None, "accumulate": True}, ValueError, "pass out"),
        ({"accumulate": "no"}, TypeError, "accumulate is 'no'"),
        ({"num_sms": -1}, ValueError, "num_sms is -1"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
        ({"alpha": 2}, TypeError, "unexpected keyword argument 'alpha'"),
    ],
)
def test_matmul_refuses(device, changes, error, message):
    a, b = operands("fp8", 4, 8, 256, device)
    arguments = {"a": a, "b": b, "out": half(4, 8)(device)}
    fg.matmul(**{**arguments, "out": half(4, 8)(device)})  # a kept plan must not let the next call through
    arguments |= {name: value(device) if callable(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=message):
        fg.matmul(**arguments)
    if isinstance(out := arguments["out"], torch.Tensor) and not out.is_meta:
        assert (out == 1).all()


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_out_may_not_overlap_an_operand(device, dtype):
    buffer = torch.ones(4, 64, 64, device=device, dtype=dtype)
    a, b, out, spare = buffer
    fg.matmul(a, b, bias=a[0], out=spare)
    shifted = buffer.flatten()[64 * 64 - 8 :][: 64 * 64].view(64, 64)
    for name, arguments in (
        ("a", (out, b, a[0], out)),
        ("b", (a, out, a[0], out)),
        ("bias", (a, b, out[-1], out)),
        ("a", (a, out, a[0], shifted)),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name} in memory"):
            fg.matmul(*arguments[:2], bias=arguments[2], out=arguments[3])
    assert (buffer[:3] == 1).all()


def test_out_may_not_overlap_scales(device):
    a, b = operands("fp8", 4, 2, 256, device)
    with pytest.raises(ValueError, match="out overlaps a's scales"):
        fg.matmul(a, b, out=a.scales)


def test_a_quantized_whose_parameters_were_cast_is_refused(device):
    a, b = operands("fp8", 4, 8, 256, device)
    module = torch.nn.ParameterDict({"scales": torch.nn.Parameter(b.scales, requires_grad=False)})
    b = fg.Quantized(b.data, module["scales"])
    fg.matmul(a, b)
    module.to(BF16)
    with pytest.raises(ValueError, match="b's data or scales were cast"):
        fg.matmul(a, b)


def test_tensors_without_memory_are_refused():
    x = torch.ones(4, 4, device="meta", dtype=BF16)
    with pytest.raises(TypeError, match="no memory"):
        fg.matmul(x, x)


def test_a_back_end_that_cannot_serve_the_device_is_refused():
    with pytest.raises(ValueError, match="backend is 'hopper', but cpu is no NVIDIA GPU"):
        fg.matmul(torch.ones(2, 2), torch.ones(2, 2), backend="hopper")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": quantized(4, 256, block=(1, 128))}, TypeError, "x is a Quantized"),
        ({"x": half(4, 256, dtype=torch.int8)}, TypeError, "x is torch.int8"),
        ({"x": half(256)}, ValueError, "two axes"),
        ({"x": half(5, 256)}, ValueError, r"out has shape \(4, 256\)"),
        ({"block": (1, 64)}, ValueError, r"block is \(1, 64\)"),
        ({"block": 128}, ValueError, "block is 128"),
        ({"block": (128, 128)}, ValueError, r"out has.*block \(1, 128\)"),
        ({"power_of_two": True}, ValueError, "power_of_two=False"),
        ({"out": half(4, 256)}, TypeError, "out is a Tensor"),
    ],
)
def test_quantize_refuses(device, changes, error, message):
    out = operand((4, 256), (1, 128), device)
    before = out.dequantize()
    arguments = {"x": half(4, 256)(device), "out": out}
    arguments |= {name: value(device) if callable(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=message):
        fg.quantize(**arguments)
    assert torch.equal(out.dequantize(), before)


def test_quantize_refuses_to_overwrite_its_input(device):
    x = torch.ones(4, 256, device=device)
    with pytest.raises(ValueError, match=r"out\.data overlaps x"):
        fg.quantize(x, out=fg.Quantized(x.view(FP8)[:, :256], torch.ones(4, 2, device=device), (1, 128)))
    assert (x == 1).all()
