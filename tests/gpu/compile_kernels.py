"""This program compiles kernels for a compute capability and a dtype, and prints what their machine code shows.

It needs no GPU. It runs in its own process, because Triton decides at import whether it interprets or compiles.
"""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import torch
from triton.runtime.jit import JITFunction

from outrider.doctor import models
from outrider.doctor.full import compile_ahead
from outrider.doctor.full.compiler import compile_jobs
from outrider.doctor.full.scale import REAL
from outrider.model.kernels import gpu
from outrider.model.kernels.gpu import back_end, launch  # noqa: F401 (the back end imports every kernel)
from outrider.model.kernels.gpu.tiles import read_tiles
from outrider.model.kernels.reference import Kernels
from outrider.model.quantization.rounding import to_int8

ODD_DEPTH = 2372
ODD_WIDTH = 251
ONE_KEY_HEAD_NO_ROPE = replace(models.attention_of(models.LLAMA_1B), num_heads=64, num_kv_heads=1, rope=None)


def launch_other_matmul(path, depth, int8):
    """Launches a decoding step through another version of matmul.py, which has the interface of the first release."""
    launch.FEW_ROWS = 64
    spec = spec_from_file_location(f"{gpu.__name__}.other_matmul", path)
    spec.loader.exec_module(module := module_from_spec(spec))
    matrix = torch.zeros(1024, depth, dtype=dtype)
    weight = Kernels(torch.device("cpu"), 1).pack(to_int8(matrix) if int8 else matrix)
    module.linear(torch.zeros(1, depth), weight, None)


capability = divmod(int(sys.argv[1]), 10)
dtype = getattr(torch, sys.argv[2])
# This is "decoding", "model", "attention", "wide-heads", "quantized", "all", or the path of another matmul.py
what = sys.argv[3]
tiles = read_tiles(capability, dtype)
if what == "decoding":  # These are the kernels that most of a dense model's step is spent in.
    jobs = [
        partial(compile_ahead.launch_attention, tiles, dtype, models.attention_of(models.LLAMA_8B), 1),
        partial(compile_ahead.launch_matmul, tiles, dtype, 4096, 1),
    ]
elif what == "model":
    jobs = [
        *compile_ahead.model_jobs(tiles, dtype, models.MIXTRAL_4_LAYERS),
        partial(compile_ahead.launch_matmul, tiles, dtype, ODD_DEPTH, 1),
        partial(compile_ahead.launch_matmul, tiles.with_trials(), dtype, 4096, REAL.step_tokens, True, ODD_WIDTH),
        partial(compile_ahead.launch_attention, tiles, dtype, ONE_KEY_HEAD_NO_ROPE, 1),
        partial(compile_ahead.launch_attention, tiles, dtype, models.attention_of(models.LLAMA_8B), 1, fp8=True),
        partial(compile_ahead.launch_block_attention, tiles, dtype, models.attention_of(models.LLAMA_8B), 1),
        partial(compile_ahead.launch_experts, tiles, dtype, *REAL.mixtures["Qwen3-Next"], 1),
    ]
elif what == "attention":
    shares = [models.attention_of(models.per_rank_spec(models.LLAMA_8B, count)) for count in REAL.rank_counts]
    jobs = [
        partial(compile_ahead.launch_attention, tiles.with_trials(), dtype, heads, num_rows, fp8)
        for fp8 in (False, True)
        for heads in shares
        for num_rows in (1, REAL.step_tokens)
    ]
elif what == "wide-heads":
    wide = (models.QWEN3_5_ATTENTION, models.GEMMA4_ATTENTION)
    jobs = [partial(compile_ahead.launch_attention, tiles, dtype, heads, 1) for heads in wide]
    jobs.append(partial(compile_ahead.launch_attention, tiles, dtype, models.GEMMA4_ATTENTION, 1, fp8=True))
elif what == "quantized":  # The largest tile needs the most registers and shared memory.
    jobs = [partial(compile_ahead.launch_quantized, tiles, dtype, name, REAL.step_tokens) for name in sys.argv[4:]]
elif what == "all":
    jobs = compile_ahead.all_jobs(tiles, dtype, replace(REAL, layouts=()))
else:
    jobs = [partial(launch_other_matmul, what, *case) for case in ((4096, False), (4096, True), (ODD_DEPTH, False))]

if what == "model":
    jobs.append(partial(compile_ahead.launch_recurrence, tiles, models.QWEN3_5_RECURRENCE))
if what in ("model", "all"):
    jobs.append(partial(compile_ahead.launch_quantized, tiles, dtype, "int4", 1))
    jobs.append(partial(compile_ahead.launch_quantized, tiles, dtype, "int4", 1, REAL.quantized_mixture[0]))

results = compile_jobs(capability, jobs)
assert [result for result in results if isinstance(result, str)] == []
modules = [module for name, module in sys.modules.items() if name.startswith(f"{gpu.__name__}.")]
declared = [name for module in modules for name, value in vars(module).items() if isinstance(value, JITFunction)]
compiled = [{**asdict(kernel), "fault": kernel.fault} for result in results for kernel in result]
print(json.dumps({"compiled": compiled, "declared": declared}))
