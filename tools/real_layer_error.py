"""The error of an FP8 product on one layer of a real language model, beside DeepGEMM's if that is installed.

python tools/real_layer_error.py record layer.pt   # downloads the model; needs transformers
python tools/real_layer_error.py measure layer.pt
"""

import importlib
import sys
from pathlib import Path

import torch

import finegemm as fg
from finegemm import reference
from finegemm.bench.contenders import has_deepgemm

MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.15.mlp.down_proj"
# The start of the Gettysburg Address.
TEXT = """Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in
Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war,
testing whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great
battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those who
here gave their lives that that nation might live. It is altogether fitting and proper that we should do this."""


def record(path: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    layer = model.get_submodule(LAYER)
    layer.register_forward_pre_hook(lambda _, inputs: torch.save((inputs[0][0], layer.weight.detach()), path))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))


def measure(path: Path) -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    x, w = torch.load(path, map_location=device)
    xq, wq = fg.quantize(x), fg.quantize(w, (128, 128))
    results = {"finegemm": (fg.matmul(xq, wq.mT), xq, wq)}
    if has_deepgemm(device):
        peer, out = importlib.import_module("deep_gemm"), x.new_empty(len(x), len(w))
        a, b = peer.per_token_cast_to_fp8(x, use_ue8m0=False), peer.per_block_cast_to_fp8(w, use_ue8m0=False)
        peer.fp8_gemm_nt(a, b, out)
        results["DeepGEMM"] = out, fg.Quantized(*a, (1, 128)), fg.Quantized(*b)

    print(f"{MODEL}, {LAYER}: {len(x)} x {len(w)} x {w.shape[1]}. Relative error against FP64 products")
    for name, (result, left, right) in results.items():
        exact = reference.matmul(x, w.mT).exact, reference.matmul(left, right.mT).exact
        original, quantised = ((result - values).norm() / values.norm() for values in exact)
        print(f"{name}: {original:.4%} of the original operands, {quantised:.4%} of the quantised ones")


if __name__ == "__main__":
    {"record": record, "measure": measure}[sys.argv[1]](Path(sys.argv[2]))
