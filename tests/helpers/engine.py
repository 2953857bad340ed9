"""Runs the real vLLM, each time in a process of its own. Without a GPU it has the worker of vllm_on_cpu.py."""

import contextlib
import functools
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

HAS_GPU = torch.cuda.is_available()
ENVIRONMENT = {
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
OPTIONS = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 64 << 20}
OPTIONS |= {"max_logprobs": -1, "skip_tokenizer_init": True, "kernel_config": {"enable_jit_warmup": False}}
COMPILED = {"enforce_eager": False, "compilation_config": {"custom_ops": ["none"]}}
if HAS_GPU:  # with CUDA graphs
    OPTIONS |= {"gpu_memory_utilization": 0.02, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
else:  # with no device visible, vLLM takes Triton's interpreter for a GPU's Triton
    ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    ENVIRONMENT |= {"FINEGEMM_BACKEND": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    OPTIONS |= COMPILED | {"enforce_eager": True, "worker_cls": "vllm_on_cpu.Worker"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["vllm.entrypoints.llm"])  # importing takes longer than a small model's whole run


class Ran(NamedTuple):
    result: object
    lines: list  # that the plugin logged, if it ran in the engine's own process


@functools.cache
def lines_of_the_plugin():
    lines = []  # by a filter, since vLLM removes handlers
    logging.getLogger("vllm.finegemm").addFilter(lambda record: lines.append(record.getMessage()) or True)
    return lines


def _in_process(work, folder, environment, options):
    os.environ.update(environment)
    import vllm

    lines = lines_of_the_plugin()
    llm = vllm.LLM(str(folder), **OPTIONS | options)
    try:
        return Ran(work(llm), lines)
    finally:
        llm.llm_engine.engine_core.shutdown()


def in_a_process(function, *arguments):
    with mock.patch.dict(os.environ, ENVIRONMENT), ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(function, *arguments).result()


def run(work, folder, environment=None, **options):
    """Calls work(vllm.LLM), with the plugin on unless the environment says otherwise."""
    return in_a_process(_in_process, work, folder, {"FINEGEMM_VLLM": "1"} | (environment or {}), options)


def _start(folder, has_kernel, options):
    with contextlib.suppress(*[Exception] * (not has_kernel)):
        _in_process(id, folder, {"FINEGEMM_VLLM": "1"}, options)
    return lines_of_the_plugin()


def lines_of_a_start(folder, has_kernel=True, **options):
    """The start may fail if vLLM has no kernel for a layer that the plugin leaves to it, as always on a CPU."""
    return in_a_process(_start, folder, has_kernel and HAS_GPU, options)


def scores(llm, prompts=(range(0, 84, 7), range(200, 195, -1)), new=3):
    """For each prompt: its tokens with the new ones, and all log-probabilities of each token but the first."""
    import vllm

    options = {"temperature": 0, "max_tokens": new, "ignore_eos": True, "detokenize": False}
    sampling = vllm.SamplingParams(prompt_logprobs=-1, logprobs=-1, **options)
    found = []
    for answer in llm.generate([{"prompt_token_ids": [*x]} for x in prompts], sampling, use_tqdm=False):
        steps = *answer.prompt_logprobs[1:], *answer.outputs[0].logprobs
        tokens = [*answer.prompt_token_ids, *answer.outputs[0].token_ids]
        found.append((tokens, [[step[token].logprob for token in range(len(step))] for step in steps]))
    return found
