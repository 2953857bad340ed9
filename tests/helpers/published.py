"""Checkpoints in each published form, written from its description with nothing of finegemm's.

A packer takes a float matrix [N, K]. It gives the module's tensors by their last names, and the values they stand for.
"""

import re
from functools import partial

import torch
from models import edit_json, safetensors, write_shards
from support import BF16, FP8

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E8M0 = torch.float8_e8m0fnu
MATRICES = r"(proj(_with_mqa)?|\.w\d|wq_[ab]|wkv|wo_[ab]|c_attn|c_fc)\.weight$"


def _largest(w, block):
    """Of each block."""
    rows, columns = (side or whole for side, whole in zip(block, w.shape, strict=True))
    padded = torch.nn.functional.pad(w.abs(), (0, -w.shape[1] % columns, 0, -len(w) % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def _spread(scales, block, w):
    for axis, side in enumerate(block):
        scales = scales.float().repeat_interleave(side or w.shape[axis], axis).narrow(axis, 0, w.shape[axis])
    return scales


def words(codes, bits=4, order=None):
    """Along the last axis, in int32, with the first of `order` lowest."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (codes << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _e2m1(x):
    codes = (x[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def fp8(w, block=(128, 128), name="weight_scale_inv", scale_type=torch.float32, shape=None, **others):
    scales = _largest(w, block) / 448
    if scale_type in (E8M0, torch.uint8, "power of two"):
        scales = scales.log2().ceil().exp2()
    scales = scales.to({torch.uint8: E8M0, "power of two": torch.float32}.get(scale_type, scale_type))
    data = (w / _spread(scales, block, w)).clamp(-448, 448).to(FP8)
    stored = scales.view(torch.uint8) if scale_type == torch.uint8 else scales
    found = {"weight": data, name: stored if shape is None else stored.reshape(shape)}
    return found | {key: torch.tensor(x) for key, x in others.items()}, data.float() * _spread(scales, block, w)


def mxfp4(w):
    scales = (_largest(w, (1, 32)) / 6).log2().ceil().exp2()
    data, values = _e2m1(w / _spread(scales, (1, 32), w))
    return {"weight": data.view(torch.int8), "scale": scales.to(E8M0)}, values * _spread(scales, (1, 32), w)


def modelopt_nvfp4(w):
    top = w.abs().max() / 2688
    scales = (_largest(w, (1, 16)) / 6 / top).to(FP8)
    data, values = _e2m1(w / _spread(scales, (1, 16), w) / top)
    found = {"weight": data, "weight_scale": scales, "weight_scale_2": top, "input_scale": torch.tensor(0.1)}
    return found, values * _spread(scales, (1, 16), w) * top


def integers(w, method, size=128, bits=4, symmetric=True, ordered=False):
    count = w.shape[1] // (size := size or w.shape[1])
    groups = (torch.randperm if ordered else torch.arange)(w.shape[1]) // size
    scales = torch.stack([w[:, groups == i].abs().amax(1) for i in range(count)], 1).div(2 ** (bits - 1) - 2).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(7, 10, scales.shape)
    if not symmetric:
        zeros[0], zeros[1] = 0, 15  # GPTQ's z - 1 wraps around
    codes = ((w / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    values, order = (codes - zeros[:, groups]) * scales[:, groups].float(), [0, 2, 4, 6, 1, 3, 5, 7]
    if method == "awq":
        return {"qweight": words(codes.mT, 4, order), "qzeros": words(zeros.mT, 4, order), "scales": scales.mT}, values
    zeros = (zeros - int(method == "gptq")) % 2**bits
    found = {"qweight": words(codes, bits).mT, "qzeros": words(zeros.mT, bits), "scales": scales.mT}
    return found | {"g_idx": groups.int()}, values


FP8_SECTION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UE8M0 = FP8_SECTION | {"scale_fmt": "ue8m0"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_BY_TENSOR = partial(fp8, block=(None, None), name="weight_scale", shape=(), input_scale=0.1)
_MXFP8 = partial(fp8, block=(1, 32), scale_type=torch.uint8)
_MIXED = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}

# Each with its quantization_config, its packer, and the formats and blocks that our layers must have.
FORMS = {
    "fp8": (FP8_SECTION, fp8, ("fp8", (128, 128))),
    "fp8 with BF16 scales": (
        FP8_SECTION | {"fmt": "float8_e4m3fn"},
        partial(fp8, scale_type=BF16),
        ("fp8", (128, 128)),
    ),
    "fp8 with ue8m0": (UE8M0, partial(fp8, scale_type="power of two"), ("fp8", (128, 128))),
    "fp8 in 32x32": (
        UE8M0 | {"weight_block_size": [32, 32]},
        partial(fp8, block=(32, 32), name="scale", scale_type=E8M0),
        ("fp8", (32, 32)),
    ),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, _BY_TENSOR, ("fp8", (None, None))),
    "mxfp8": ({"quant_method": "mxfp8"}, _MXFP8, ("mxfp8", (1, 32))),
    "modelopt FP8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, _BY_TENSOR, ("fp8", (None, None))),
    "modelopt FP8 by channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        partial(fp8, block=(1, None), name="weight_scale", shape=-1),
        ("fp8", (1, None)),
    ),
    "modelopt MXFP8": (
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        partial(_MXFP8, name="weight_scale"),
        ("mxfp8", (1, 32)),
    ),
    "modelopt NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4, ("nvfp4", (1, 16))),
    "modelopt mixed": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED},
        {"self_attn": _BY_TENSOR, "": modelopt_nvfp4},
        ("fp8", (None, None)),
        ("nvfp4", (1, 16)),
    ),
    "gptq": (GPTQ, partial(integers, method="gptq"), ("int4", (1, 128))),
    "gptq by row": (GPTQ | {"group_size": -1}, partial(integers, method="gptq", size=None), ("int4", (1, None))),
    "gptq in 8 bits": (GPTQ | {"bits": 8}, partial(integers, method="gptq", bits=8), ("int8", (1, 128))),
    "gptq with desc_act": (
        GPTQ | {"desc_act": True, "sym": False, "group_size": 32},
        partial(integers, method="gptq", size=32, symmetric=False, ordered=True),
        ("int4", (1, 32)),
    ),
    "gptq_v2": (
        GPTQ | {"checkpoint_format": "gptq_v2", "sym": False},
        partial(integers, method="gptq_v2", symmetric=False),
        ("int4", (1, 128)),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
        partial(integers, method="awq", size=64, symmetric=False),
        ("int4", (1, 64)),
    ),
}


def write(folder, tensors, section, shards=1):
    write_shards(folder, {name: x.contiguous() for name, x in tensors.items()}, shards)
    edit_json(folder / "config.json", quantization_config=section)


def publish(model, folder, section=FP8_SECTION, packer=fp8, shards=1, pattern=MATRICES):
    """Writes `folder`, and beside it "floats" with the same values. Returns the former's tensors.

    `packer` may be a dict of them, by a part of the names that they are for.
    """
    floats, tensors = folder.with_name("floats"), {}
    model.save_pretrained(folder), model.save_pretrained(floats)
    values = {name: x.clone() for name, x in safetensors.load_file(folder / "model.safetensors").items()}
    for name, x in values.items():
        pack = next(y for part, y in packer.items() if part in name) if isinstance(packer, dict) else packer
        if re.search(pattern, name) and pack:
            is_conv1d = ".c_" in name
            parts, rounded = pack((x.mT if is_conv1d else x).float())
            values[name] = rounded.mT if is_conv1d else rounded
            tensors |= {name.removesuffix("weight") + last: part for last, part in parts.items()}
        else:
            tensors[name] = x
    write(folder, tensors, section, shards), write(floats, values, None)
    return tensors
