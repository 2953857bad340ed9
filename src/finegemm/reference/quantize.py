"""What `quantize` computes, bit for bit."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.base.formats import E4M3, SMALLEST_AMAX, Block, fp8
from finegemm.base.quantized import Quantized

LARGEST_E4M3 = 448.0


def quantize(
    x: Tensor, block: Block = (1, 128), power_of_two: bool = False, smallest_amax: float = SMALLEST_AMAX
) -> Quantized:
    *batch, rows, columns = x.shape
    row_blocks, column_blocks = fp8(block).scales_shape(x.shape)[-2:]
    padded = pad(x.float(), (0, column_blocks * block[1] - columns, 0, row_blocks * block[0] - rows)).contiguous()
    blocks = padded.view(*batch, row_blocks, block[0], column_blocks, block[1])

    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=smallest_amax) * (1 / LARGEST_E4M3)
    if power_of_two:
        rounded_up = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, rounded_up)
    data = (blocks * scales.reciprocal()).to(E4M3).view(padded.shape)
    return Quantized(data[..., :rows, :columns], scales[..., 0, :, 0], block, power_of_two)
