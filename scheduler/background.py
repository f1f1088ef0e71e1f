"""Tasks that run while the step loop goes on, such as loading an adapter or compiling a grammar."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class BackgroundTasks:
    def __init__(self, on_done: Callable[[BaseException | None], None]) -> None:
        """`on_done` is called with each task's exception, or with None, unless the task was cancelled."""
        self._on_done = on_done
        self.running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self.running.remove(task)
        if not task.cancelled():
            self._on_done(task.exception())
