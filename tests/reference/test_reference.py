"""The oracle itself, against values worked out by hand."""

import pytest
import torch
from support import BF16, FP32, KINDS, operands

from finegemm import reference


def test_quantize_by_hand():
    x = torch.zeros(2, 130)
    x[0, :4] = torch.tensor([896.0, -2.0, 34.0, 38.0])  # halved, the last two are ties between e4m3 values
    x[0, 128] = 3.0
    q = reference.quantize(x)
    assert torch.equal(q.scales, torch.tensor([[896.0, 3.0], [2.0**-60, 2.0**-60]]) * torch.tensor(1 / 448))
    assert q.data[0, :4].float().tolist() == [448, -1, 16, 20]
    assert q.data[0, 128].float() == 448
    assert not q.data[1].float().any()


@pytest.mark.parametrize(("largest", "scale"), [(448.0, 1.0), (449.0, 2.0), (3.0, 2.0**-7), (0.0, 2.0**-68)])
def test_power_of_two_scales_round_up(largest, scale):
    assert reference.quantize(torch.tensor([[largest]]), power_of_two=True).scales.item() == scale


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_check_notices_one_bad_element(kind, dtype):
    a, b = operands(kind, 40, 50, 1000, "cpu")
    expected = reference.matmul(a, b)
    result = expected.exact.to(dtype)
    assert expected.worst_error(result) <= 1
    result[7, 9] += 0.03 * expected.exact.std()
    assert expected.worst_error(result) > 1
    result[7, 9] = torch.nan
    assert expected.worst_error(result) == torch.inf
