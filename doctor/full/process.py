"""This module runs a function in a child process, under a time limit."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

# Forking spares each stage the import of torch. It is safe because the parent never initializes CUDA.
CONTEXT = multiprocessing.get_context("fork")
_EXIT_WAIT_S = 5.0

Send = Callable[[Any], None]


class ProcessError(Exception):
    """The process died, or passed its time limit."""


def _child(function: Callable[[Send], None], sender: Connection, limit_s: float) -> None:
    os.setsid()  # A new process group lets the parent kill this process's compilers and other children with it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limit_s + 2 * _EXIT_WAIT_S))  # The alarm ends the child even if the parent has been killed.
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    function(sender.send)
    sender.send(None)


def messages_from(function: Callable[[Send], None], limit_s: float) -> Iterator[Any]:
    """Runs function(send) in a child, and yields each message that it sends.

    It raises ProcessError if the child dies or times out. In every case, the child and its own children are killed.
    """
    receiver, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_child, args=(function, sender, limit_s))
    deadline = time.monotonic() + limit_s
    process.start()
    assert process.pid is not None
    try:
        # The parent keeps the sender open, so the receiver is ready only if it holds a message.
        while (remaining_s := deadline - time.monotonic()) > 0:
            if wait([receiver], min(remaining_s, 0.2)):
                if (message := receiver.recv()) is None:
                    return
                yield message
            elif (code := process.exitcode) is not None and not receiver.poll():
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise ProcessError(f"its process {how}")
        raise ProcessError(f"it did not finish within its time limit of {limit_s:.0f} s")
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join(_EXIT_WAIT_S)  # A process that is stuck in the driver may never exit.
        receiver.close()
        sender.close()
