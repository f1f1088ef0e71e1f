import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HELPERS = {"_finish", "_own_rows", "_nothing_seen", "_merge", "_scramble", "_best"}  # compiled as parts of the others
MAX_SHARED_BYTES = 99 * 1024  # what the smaller cards since sm_80 have


def compile_kernels(cache, *arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *arguments]
    report = json.loads(subprocess.check_output(command, env=environment))
    assert {kernel["name"] for kernel in report["compiled"]} == set(report["declared"]) - HELPERS
    return report["compiled"]


@pytest.mark.parametrize("capability", ["80", "90"])
def test_each_kernel_compiles_in_bf16(capability, tmp_path):
    compiled = compile_kernels(tmp_path, capability, "bfloat16")
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_BYTES
    on_tensor_cores = {kernel["name"] for kernel in compiled if kernel["multiplies_bf16"]}
    assert on_tensor_cores == {"_multiply", "_attend", "_shrink", "_expand"}


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [("90", "bfloat16"), ("80", "float16"), ("80", "float32")])
def test_the_probes_launches_compile_too(capability, dtype, tmp_path):
    compiled = compile_kernels(tmp_path, capability, dtype, "--probe")
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_BYTES
