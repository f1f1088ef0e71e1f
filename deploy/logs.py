"""The request log, which has one JSON line for each request, and the format of a replica's other log lines.

Ray forwards what a worker prints with a prefix, merges lines that look alike, and acts on some words in them. So under
`outrider serve`, the lines go to an actor that collects them, and the command prints them itself.
"""

import asyncio
import json
import logging
import re
import string
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import ray
from ray.exceptions import RayError

from ..cluster.placement import on_callers_node
from ..core.logs import LINE_PREFIX, configure_logging

logger = logging.getLogger(__name__)
request_log = logging.getLogger("outrider.requests")

ASCII_TEXT = string.punctuation + " "  # With these as its safe characters, `quote` keeps all printable ASCII.

_COLLECTOR: dict[str, Any] = {"name": "request-log", "namespace": "outrider"}
_MAX_HELD_BYTES = 2**28
_NULL_UNLESS_GIVEN = dict.fromkeys(("id", "adapter", "version"))  # Every line has these keys.
_POLL_S = 0.5
_FLUSH_S = 5
# Ray cuts or drops a line that holds one of its markers, such as ":info_message:". This matches their underscore.
_IN_RAYS_MARKER = re.compile(
    r"(?<=:info)_(?=message:)|(?<=:event)_(?=summary:)|(?<=:job)_(?=id:)|(?:(?<=:actor)|(?<=:task))_(?=name:)"
    r"|(?<=__ray)_(?=tqdm_magic_token__)"
)


def as_one_line(text: str) -> str:
    """Escapes what would end a line, steer a terminal or be taken by Ray for a marker. JSON keeps its meaning."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return _IN_RAYS_MARKER.sub(r"\\u005f", text)


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return as_one_line(super().formatMessage(record))


def configure_replica_logs(name: str | None = None) -> None:
    """Sends the request log to stdout as bare lines, and keeps users' text within its line in the other logs.

    Those lines carry the replica's `name`, if one is given.
    """
    request_log.handlers = [logging.StreamHandler(sys.stdout)]
    request_log.setLevel(logging.INFO)
    request_log.propagate = False
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter(f"{LINE_PREFIX}{f'replica {name}: ' if name else ''}%(message)s"))
    logging.basicConfig(handlers=[handler])  # This does nothing if the user has configured logging.
    configure_logging()


class RequestLog:
    """Writes the request log: to the collector if it is given one, and otherwise to the logger `outrider.requests`."""

    def __init__(self, collector: Any = None) -> None:
        self._collector = collector
        self._last_sent: Any = None

    @classmethod
    def to_collector(cls) -> Self:
        """Returns a log that uses the collector of `outrider serve`, if that command started this cluster's Serve."""
        try:
            return cls(ray.get_actor(**_COLLECTOR))
        except ValueError:
            return cls()

    def write(
        self, route: str, status: int, seconds: float, engine: str | None = None, model: str | None = None, **rest: Any
    ) -> None:
        fields = {"time": round(time.time(), 3), "engine": engine, "route": route, "model": model, "status": status}
        line = as_one_line(json.dumps({**fields, "seconds": round(seconds, 3), **_NULL_UNLESS_GIVEN, **rest}))
        if self._collector is None:
            request_log.info(line)
        else:
            self._last_sent = self._collector.add.remote(line)

    async def flush(self) -> None:
        """Waits until the collector has the lines that were written."""
        if self._last_sent is not None:
            with suppress(TimeoutError, RayError):
                await asyncio.wait_for(self._last_sent, _FLUSH_S)


class RequestLogCollector:
    """An actor that holds lines until the command takes them. If nobody reads stdout, it drops lines past a limit."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._num_dropped = 0
        self._has_lines = asyncio.Event()

    async def add(self, line: str) -> None:
        if len(self._text) < _MAX_HELD_BYTES:
            self._text += f"{line}\n".encode()
        else:
            self._num_dropped += 1
        self._has_lines.set()

    async def take(self) -> tuple[bytes, int]:
        """Waits briefly for lines. It returns them, and the number that were dropped since the last call."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_lines.wait(), _POLL_S)
        taken = bytes(self._text), self._num_dropped
        self._text.clear()
        self._num_dropped = 0
        self._has_lines.clear()
        return taken


def _print_lines(collector: Any, descriptor: int, stopping: threading.Event, abandoned: threading.Event) -> None:
    """Copies lines to the descriptor. Once `stopping` is set it takes them one last time."""
    can_write = True
    is_last = False
    while not is_last and not abandoned.is_set():
        is_last = stopping.is_set()
        try:
            text, num_dropped = collector.take.remote().future().result()
        except RayError:  # Ray is starting the collector again, or has itself stopped.
            stopping.wait(_POLL_S)
            continue
        if num_dropped:
            logger.warning("The request log lost %d lines, because standard output was not read", num_dropped)
        if text:
            try:
                with open(descriptor, "wb", closefd=False) as output:
                    output.write(text)
                can_write = True
            except OSError as error:
                if can_write:
                    logger.warning("The request log is losing lines, since writing it failed: %s", error.strerror)
                can_write = False


@contextmanager
def printing_request_log(descriptor: int) -> Iterator[None]:
    """Starts the collector, and writes its lines to a file descriptor for the length of the context."""
    options = {**_COLLECTOR, **on_callers_node(), "max_restarts": -1, "enable_task_events": False}
    collector = ray.remote(RequestLogCollector).options(**options).remote()
    stopping = threading.Event()
    abandoned = threading.Event()
    printer = threading.Thread(target=_print_lines, args=(collector, descriptor, stopping, abandoned), daemon=True)
    printer.start()
    try:
        yield
    finally:
        stopping.set()
        printer.join(_FLUSH_S)
        abandoned.set()  # The thread must not call Ray once that has been shut down.
        if printer.is_alive():
            logger.warning("The last lines of the request log may be missing")
