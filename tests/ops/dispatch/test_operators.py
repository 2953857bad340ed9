"""The operators that torch.compile sees."""

import formats
import pytest
import torch
from caches import cold_caches
from support import BF16, as_passed, compiled, grouped_case, layer_case, norm_for, operand, operands, same_bits
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import finegemm as fg
from finegemm.base import torch_private
from finegemm.compat import deep_gemm

WITH_OUT = "matmul", "grouped_mm", "moe", "mlp", "quantize"
OPERATORS = *WITH_OUT, *(f"{name}_into" for name in WITH_OUT), "cast_transpose", "rms_norm", "drop_in"


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def around(self, function):
        def recorded(*arguments):
            with self:
                return function(*arguments)

        return recorded

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "finegemm":
            self.calls.append((function, arguments))
        return function(*arguments, **keywords or {})


def _zeros(*arguments, allocator=torch_private.allocator):
    return lambda: allocator(*arguments)().zero_()


def test_these_are_all():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("finegemm::")}
    assert registered == {f"finegemm::{name}" for name in OPERATORS}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, monkeypatch, name):
    (a, b), x = operands("fp8", 20, 128, 256, device), operand((128, 256), BF16, device)
    left, right, sizes, _ = grouped_case("rows", "fp8", [5, 9], 128, 256, device, spare=0)
    layer, experts = layer_case("fp8", 5, 2, 3, 256, 128, device), fg.nn.Experts(1, 256, 128, device)
    tokens, offs = x.clone().requires_grad_(), torch.tensor([128], device=device)
    int4, nvfp4 = (formats.weights(kind, (2, 128, 256), device) for kind in ("int4-32z", "nvfp4"))
    packed, room, bias = formats.experts("nvfp4", 5, 2, 3, 256, 128, device), nvfp4[0], x[:3].clone()
    dense, norm = formats.mlp_case("nvfp4", 5, 256, 64, device), norm_for(256, BF16, device)
    torch.compiler.reset()
    calls = {
        "matmul": lambda: (fg.matmul(a, b), fg.matmul(x, x.mT, rms_norm=norm), fg.matmul(x, int4.mT)),
        "matmul_into": lambda: fg.matmul(a, b, out=x[:20, :128].clone(), residual=x[:20, 128:].clone()),
        "grouped_mm": lambda: (fg.grouped_mm(left, right, **sizes), fg.grouped_mm(x, nvfp4.mT, **sizes)),
        "grouped_mm_into": lambda: fg.grouped_mm(left, right, **sizes, out=x[:14, :128].clone()),
        "moe": lambda: (fg.moe(*layer), fg.moe(*packed, activation="swiglu_oai", down_bias=bias)),
        "moe_into": lambda: fg.moe(*layer, out=x[:5].clone()),
        "mlp": lambda: fg.mlp(*dense, rms_norm=norm, residual=dense[0]),
        "mlp_into": lambda: fg.mlp(x, x.repeat(2, 1), x.mT, out=x.clone()),
        "rms_norm": lambda: fg.matmul(tokens, b, rms_norm=norm),
        "quantize": lambda: (
            fg.quantize(x),
            fg.quantize(x, (128, 1), rms_norm=norm),
            fg.quantize(x[None], counts=offs),
            fg.quantize(x, format="nvfp4"),
            fg.quantize(x, format="mxfp4"),
            fg.quantize(x, format="int4"),
        ),
        "quantize_into": lambda: (
            fg.quantize(x[:20], out=a, rms_norm=norm),
            fg.quantize(x, format="nvfp4", out=room),
        ),
        "cast_transpose": lambda: experts(tokens, offs=offs),
        "drop_in": lambda: deep_gemm.fp8_gemm_nt(*as_passed(a, b), x[:20, :128].clone()),
    }
    mode = Recording()
    result = torch.compile(calls[name], fullgraph=True, backend=lambda graph, inputs: mode.around(graph))()
    if name == "cast_transpose":
        with torch.autograd.set_multithreading_enabled(False):
            mode.around(result.sum().backward)()
    # To see whether an operator changed its inputs, opcheck calls this, which has no kernel for FP8.
    close = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda x, y, **options: close(x.double(), y.double(), **options))
    monkeypatch.setattr(torch_private, "allocator", _zeros)  # between groups, a result is left as it was allocated
    found = [call for call in mode.calls if call[0].__name__ == f"{name}.default"]
    assert found
    with cold_caches():
        for function, arguments in found:
            torch.library.opcheck(function, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments))


def test_a_graph_that_was_saved_without_the_fused_ends_still_runs():
    x, settings = operand((4, 128), BF16, "cpu"), [None] * 8
    plain = [part for y in (x, x.mT) for part in (y, None, None, None)]
    assert same_bits(torch.ops.finegemm.matmul((4, 4), BF16, *plain, None, False, None, *settings), fg.matmul(x, x.mT))
    assert same_bits(torch.ops.finegemm.quantize(x, None, None, "fp8 1x128", True, *settings)[0], fg.quantize(x).data)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_quantize_says_that_it_drops_a_gradient(device, is_compiled):
    x = operand((4, 128), BF16, device).requires_grad_()

    def data(x):
        return fg.quantize(x).data

    with pytest.warns(UserWarning, match="none flows through quantize"):
        (compiled(data, device) if is_compiled else data)(x)


def test_a_training_step_needs_no_functionalizing():
    """The compiler may copy the blank of an operator that writes into one."""
    model, targets = torch.nn.Sequential(*(fg.nn.Linear(128, 128) for _ in range(2))), []

    def note_targets(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=note_targets, partition_fn=min_cut_rematerialization_partition)
    torch.compile(model, fullgraph=True, backend=backend)(torch.ones(128, 128, requires_grad=True)).sum().backward()
    assert targets.count("finegemm.matmul.default") == 6
    assert not [target for target in targets if "functionalized" in target or "_into" in target]
