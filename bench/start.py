"""The start suite. It measures the time from a new Python process to the first token, and the engine's memory."""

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
from .config import NamedEngines
from .summary import spread
from .workload import Case

# The measured program imports only what a user's would. It writes a byte to a pipe after its first token and another
# after all its answers, and then stays alive until its memory has been read.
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


def pss_bytes(pid: int) -> int:
    """Returns the proportional set size of that process and its descendants.

    PSS charges a part of each shared library to this measuring process, so that part is added back.
    """
    own = psutil.Process().memory_full_info()
    root = psutil.Process(pid)
    total: int = getattr(own, "pss", own.uss) - own.uss
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # Only Linux reports PSS.
    return total


def _run_once(options: dict[str, Any], cases: list[Case], max_tokens: int) -> tuple[float, int]:
    """Runs the program once, and returns the seconds to its first token and the bytes that it holds at the end."""
    reading, writing = os.pipe()
    command = [sys.executable, "-c", _PROGRAM, str(writing)]
    environment = {**os.environ, "RAY_ADDRESS": "local"}  # A private Ray's processes are counted too.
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
        return seconds, pss_bytes(child.pid)


def measure_start(engines: NamedEngines, cases: list[Case], num_rounds: int, max_tokens: int) -> dict[str, Any]:
    """Returns each engine's start time and memory. The memory is read after all prompts have run as one batch."""
    targets = {
        name: resolve(EngineOptions(**options), needs_defaults=False).config.target for name, options in engines.items()
    }
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in engines}
    for _ in range(num_rounds):
        for name, options in engines.items():
            runs[name].append(_run_once(options, cases, max_tokens))
    return {
        name: {
            "first_token_s": spread(seconds for seconds, _ in runs[name]),
            "pss_gb": spread(pss / 1e9 for _, pss in runs[name]),
            "beyond_weights_gb": spread((pss - target.weight_bytes()) / 1e9 for _, pss in runs[name]),
        }
        for name, target in targets.items()
    }
