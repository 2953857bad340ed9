"""Times `fg.load` against `from_pretrained`, on a random checkpoint of Qwen3-8B's shape in the page cache.

    python tools/load_speed.py [LAYERS]

It needs accelerate, and 25 GB in the temporary folder.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import finegemm as fg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}


def report(name: str, load: Callable[[], Any]) -> None:
    """The first of the three runs may compile a kernel."""
    seconds, peak = [], ""
    for _ in range(3):
        gc.collect()
        if DEVICE == "cuda":
            torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        size = sum(x.nbytes for x in load().state_dict().values())
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            peak = f", at most {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU"
        seconds.append(f"{time.perf_counter() - start:.2f}")
    print(f"{name}: {', '.join(seconds)} s; {size / 1e9:.2f} GB of weights{peak}")


def main(layers: int = 36) -> None:
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as floats, tempfile.TemporaryDirectory() as quantized:
        with torch.device(DEVICE):
            model = auto.from_config(transformers.Qwen3Config(num_hidden_layers=layers, **SIZES), dtype=torch.bfloat16)
        model.save_pretrained(floats, max_shard_size="4GB")
        fg.save(fg.convert(model), quantized)
        del model
        for kind, folder in ("BF16", floats), ("FP8", quantized):
            report(f"from_pretrained, {kind}", lambda x=folder: auto.from_pretrained(x, device_map=DEVICE))
            report(f"fg.load, {kind}", lambda x=folder: fg.load(x, progress=False))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
