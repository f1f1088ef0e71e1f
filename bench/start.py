"""The time from a new Python process to an engine's first token, and the memory of all the engine's processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from ..api.engine.resolve import resolve
from ..core.errors import EngineError
from ..core.options import EngineOptions
from .summary import spread
from .workload import Case

# Written as a user would, so that it imports nothing else. It pauses twice, for the clock and for the memory.
_PROGRAM = """
import json, os, sys
from outrider import LLM, SamplingParams

options, chats, max_tokens = json.loads(input())
with LLM(**options) as llm:
    llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1), use_tqdm=False)
    os.write(int(sys.argv[1]), b".")
    llm.chat(chats, SamplingParams(temperature=0, max_tokens=max_tokens), use_tqdm=False)
    os.write(int(sys.argv[1]), b".")
    sys.stdin.read()
"""


def _pss_bytes(pid: int) -> int:
    """With the pages that this process shares, which would otherwise take a part of the libraries' off the sum."""
    own, root = psutil.Process().memory_full_info(), psutil.Process(pid)
    total: int = getattr(own, "pss", own.uss) - own.uss
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # only Linux has PSS
    return total


def _run_once(options: dict[str, Any], cases: list[Case], max_tokens: int) -> tuple[float, int]:
    reading, writing = os.pipe()
    command = [sys.executable, "-c", _PROGRAM, str(writing)]
    environment = {**os.environ, "RAY_ADDRESS": "local"}  # so that all of Ray is counted
    started = time.perf_counter()
    with (
        open(reading, "rb", buffering=0) as signals,
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], env=environment, text=True) as child,
    ):
        os.close(writing)
        print(json.dumps([options, [case.messages for case in cases], max_tokens]), file=child.stdin, flush=True)
        signals.read(1)
        seconds = time.perf_counter() - started
        if not signals.read(1):
            raise EngineError("the engine under measurement failed; its error is above")
        return seconds, _pss_bytes(child.pid)


def measure_start(
    configurations: dict[str, dict[str, Any]], cases: list[Case], num_rounds: int, max_tokens: int
) -> dict[str, Any]:
    """The memory is read after all the prompts have been answered at once."""
    targets = {name: resolve(EngineOptions(**options)).config.target for name, options in configurations.items()}
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in configurations}
    for _ in range(num_rounds):
        for name, options in configurations.items():
            runs[name].append(_run_once(options, cases, max_tokens))
    return {
        name: {
            "first_token_s": spread(seconds for seconds, _ in runs[name]),
            "pss_gb": spread(pss / 1e9 for _, pss in runs[name]),
            "beyond_weights_gb": spread((pss - target.spec.weight_bytes(target.dtype)) / 1e9 for _, pss in runs[name]),
        }
        for name, target in targets.items()
    }
