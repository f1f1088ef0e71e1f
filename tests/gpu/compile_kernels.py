"""Compiles each launch that a layer of an 8B model makes, for a compute capability and a dtype. It needs no GPU.

It is a program of its own because Triton either interprets or compiles, as decided when it is imported.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.model.kernels import gpu
from outrider.model.kernels.gpu.back_end import TritonKernels
from outrider.model.kernels.operands import LoraStack, Rows
from outrider.model.kernels.probe import cases


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, warmup, **options):
    compiled = run(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"]
    found[compiled.hash] = {
        "name": kernel.__name__,
        "shared_bytes": compiled.metadata.shared,
        "multiplies_bf16": any("mma" in line and ".bf16" in line for line in compiled.asm["ptx"].splitlines()),
    }


found, run, JITFunction.run = {}, JITFunction.run, compile_only
triton.runtime.driver.set_active(AbsentGpu())

kernels, width, dtype = TritonKernels(torch.device("cpu")), 4096, getattr(torch, sys.argv[2])
matrix, vector = torch.zeros(1024, width, dtype=dtype), torch.zeros(width)
for num_rows in (1, 100):
    x, index = torch.zeros(num_rows, width), torch.zeros(num_rows, dtype=torch.int64)
    rows = Rows(index, index, torch.zeros(1, 32, dtype=torch.int64))
    kernels.linear(x, kernels.pack(matrix), vector)
    kernels.expert_linear(x, kernels.pack_experts(zip(matrix.chunk(2))), kernels.route(x[:, :2], 1, rows))
    kernels.add_lora(x, 0, x, LoraStack(matrix.view(-1, 16, width), matrix.view(-1, 16, width), index, vector), index)
    kernels.rms_norm(x, vector, 1e-5, x)
    kernels.norm_heads(x, vector.view(-1, 128), 1e-5)
    kernels.silu_mul(x)
    kernels.attention(torch.zeros(num_rows, 48 * 128), matrix.view(-1, 8, 2, 16, 128), vector, rows, 0)
    kernels.argmax(torch.zeros(num_rows, 128_256), index.repeat(2))
if "--probe" in sys.argv:
    for _, case in cases(kernels.device, dtype, is_queued=True):
        case(kernels, slice(0, 1))
        case(kernels, slice(0, 70))

modules = [module for name, module in sys.modules.items() if name.startswith(f"{gpu.__name__}.")]
declared = [name for module in modules for name, value in vars(module).items() if isinstance(value, JITFunction)]
print(json.dumps({"compiled": list(found.values()), "declared": declared}))
