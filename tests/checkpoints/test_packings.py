"""Decoding, on what the formats' own tools give for the row 0.75, -1.5, 0.1, 2.6, -0.3, 0, 1.25, -3.2."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from published import integers
from support import FP8, output_of, start_python

from finegemm.checkpoints.packings import decode
from finegemm.nn.weight import format_for_layers


def _bytes(text, length, dtype=torch.uint8):
    return torch.tensor([[*bytes.fromhex(text).ljust(length, b"\0")]], dtype=torch.uint8).view(dtype)


def _word(value, *shape):
    return torch.full(shape, value, dtype=torch.int32)


_CODES = [(x - 8) * 0.5 for x in (10, 4, 8, 14, 7, 8, 11, 0)]
_HALVES = torch.full((1, 8), 0.5)
_GPTQ = {"data": _word(0x0B87E84A, 16, 8), "scales": _HALVES, "zeros": _word(0x77777777, 1, 1)}
_MXFP4 = {"data": _bytes("d37009f4", 16), "scales": _bytes("7e", 1)}
_NVFP4 = {"data": _bytes("d36009f4", 8), "scales": _bytes("71", 1, FP8)}
_NVFP4_VALUES = [x * 144 / 268.8 for x in (1.5, -3, 0, 4, -0.5, 0, 2, -6)]


@pytest.mark.parametrize(
    ("name", "method", "parts", "expected"),
    [
        ("mxfp4", "mxfp4", _MXFP4, [0.75, -1.5, 0, 3, -0.25, 0, 1, -3]),
        ("nvfp4", "compressed-tensors", _NVFP4 | {"divisor": torch.tensor([268.8])}, _NVFP4_VALUES),
        ("nvfp4", "modelopt", _NVFP4 | {"multiplier": torch.tensor(10 / 2688)}, _NVFP4_VALUES),
        ("int4", "compressed-tensors", {"data": _word(0x0B87E84A, 1, 16), "scales": _HALVES[:, :1]}, _CODES),
        ("int4", "gptq", _GPTQ, _CODES),
        ("int4", "awq", {"data": _word(0x08E4B78A, 128, 1), "scales": _HALVES}, _CODES),
    ],
)
def test_the_examples(name, method, parts, expected):
    values = decode(parts, format_for_layers(name, None, False), method).dequantize()
    found = values[:8, 0] if method == "awq" else values[0, :8]  # its words run down a column
    torch.testing.assert_close(found, torch.tensor(expected), rtol=1e-6, atol=0)


@given(st.sampled_from(["gptq", "gptq_v2", "awq"]), st.integers(1, 5), st.integers(1, 4), st.sampled_from([32, 64, 96]))
def test_integers_of_any_shape(method, words, groups, size):
    parts, expected = integers(torch.randn(8 * words, groups * size), method, size, symmetric=False)
    roles = {"data": parts["qweight"], "zeros": parts["qzeros"], "scales": parts["scales"]}
    format = format_for_layers("int4", (1, size), False)._replace(zero_points=True)
    assert torch.equal(decode(roles, format, method).dequantize(), expected)


@pytest.mark.slow
def test_neither_the_package_nor_its_decoders_import_transformers():
    code = """
        import sys
        from finegemm import *
        from finegemm.checkpoints import encodings, packings, scheme
        print([name for name in ("transformers", "safetensors", "huggingface_hub") if name in sys.modules])
    """
    assert output_of(start_python(code)).strip() == "[]"
