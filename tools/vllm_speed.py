"""Times vLLM on a cut-down model with random weights. Write the model once, and then run it with each set of kernels:

    python tools/vllm_speed.py write dense-fp8 FOLDER
    python tools/vllm_speed.py run FOLDER
    VLLM_USE_DEEP_GEMM=0 python tools/vllm_speed.py run FOLDER
    finegemm run -- python tools/vllm_speed.py run FOLDER

`run` prints one line of JSON. Runs may start together, since they take turns to be timed; but then their start-up times
and their room for the KV cache mean little.
"""

import collections
import fcntl
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import typer

import finegemm as fg
from finegemm.bench.cases.model import CONFIGS

DENSE, MOE, GPT_OSS = CONFIGS["qwen3-8b"], CONFIGS["qwen3-30b-a3b"], {"model_type": "gpt_oss"}  # by default, the 120B
MODELS: dict[str, tuple[dict[str, Any], int, dict[str, Any]]] = {
    "dense-fp8": (DENSE, 8, {}),
    "dense-fp8-row": (DENSE, 8, {"block": (1, None)}),
    "dense-int4": (DENSE, 8, {"format": "int4"}),
    "dense-int8": (DENSE, 8, {"format": "int8"}),
    "moe-fp8": (MOE, 6, {}),
    "gpt-oss": (GPT_OSS, 3, {"format": "mxfp4", "skip": ["lm_head", "*self_attn*"]}),
}
VOCABULARY, BATCHES = 32768, (1, 64)  # the vocabulary is cut like the depth
app = typer.Typer(help=__doc__)


@app.command()
def write(name: str, folder: Path, changes: str = typer.Option("{}", help="to the model's config, as JSON")) -> None:
    shape, layers, options = MODELS[name]
    sizes = {"num_hidden_layers": layers, "vocab_size": VOCABULARY} | json.loads(changes)
    config = transformers.AutoConfig.for_model(**shape | sizes)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fg.save(fg.convert(model, **{"skip": ["lm_head"]} | options), folder)


def seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def latest_graph() -> collections.deque[Callable[[], None]]:
    """From now on it holds the last replay of a CUDA graph."""
    found, replay = collections.deque[Callable[[], None]](maxlen=1), torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (found.append(partial(replay, graph)), replay(graph))[1]
    return found


@contextmanager
def turn(kind: int) -> Iterator[None]:
    with Path(tempfile.gettempdir(), "vllm_speed.lock").open("w") as file:
        fcntl.flock(file, kind)
        yield


@app.command()
def run(folder: Path, prompt: int = 8192, steps: int = 128, options: str = typer.Option("{}", help="for LLM")) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    graph = latest_graph()

    def generate(batch: int, length: int, new: int, **keywords: Any) -> Any:
        tokens = torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(0)).tolist()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **keywords)
        return llm.generate([{"prompt_token_ids": x} for x in tokens], sampling, use_tqdm=False)[0]

    with turn(fcntl.LOCK_SH):
        import vllm

        sizes = {"max_model_len": max(prompt, 32 + steps) + 1, "max_num_batched_tokens": prompt, "max_num_seqs": 64}
        usual, start = {"skip_tokenizer_init": True, "enable_prefix_caching": False}, time.perf_counter()
        llm = vllm.LLM(str(folder), **sizes | usual | json.loads(options))
        config = llm.llm_engine.vllm_config
        found = {"start_up_s": time.perf_counter() - start, "kv_cache_blocks": config.cache_config.num_gpu_blocks}
        vocabulary = config.model_config.get_vocab_size()
        answer = generate(1, 32, 1, prompt_logprobs=0)
        found["log_probabilities"] = [x.logprob for step in answer.prompt_logprobs[1:9] for x in step.values()]
        for shape in (1, prompt, 1), *((batch, 32, 3) for batch in BATCHES):
            generate(*shape)
    with turn(fcntl.LOCK_EX):
        found["prefill_tokens_per_s"] = prompt / seconds(partial(generate, 1, prompt, 1))
        for batch in BATCHES:
            first, whole = (seconds(partial(generate, batch, 32, new)) for new in (1, 1 + steps))
            found[f"decode_{batch}_us"] = (whole - first) / steps * 1e6
            if graph:  # so few layers leave the engine waiting for the host
                found[f"decode_{batch}_graph_us"] = seconds(lambda: [graph[0]() for _ in range(50)]) / 50 * 1e6
    print(json.dumps(found))


if __name__ == "__main__":
    app()
