"""The class that `Dataset.map_batches` runs in each of its actors. Each instance owns one engine."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from ..cluster.group_keeper import remove_with_this_process
from ..core.errors import EngineError
from ..core.options import EngineOptions
from .config import RowSettings
from .rows import PACKED_COLUMN, Row, unpack

if TYPE_CHECKING:
    from .answering import RowAnswerer

logger = logging.getLogger(__name__)

_CANCEL_WAIT_S = 2.0


def _is_cancelled() -> bool:
    """True if Ray Data has cancelled the calling thread's task, as it does when a job fails or has enough rows."""
    return bool(ray.get_runtime_context().is_canceled())


class EngineStage:
    """Ray restarts a lost map actor and retries its batches. If only the engine is lost, this class replaces it."""

    def __init__(
        self, options: EngineOptions, settings: RowSettings, group_keeper: Any, finish: Callable[[Row], Row]
    ) -> None:
        """`finish` turns an answered row into a row of this stage's output."""
        self._finish = finish
        self._options = options
        self._settings = settings
        self._group_keeper = group_keeper
        self._lock = threading.Lock()  # It guards the next three fields.
        self._num_batches = 0
        self._is_job_over = False
        self._answerer = self._start()

    def _start(self) -> "RowAnswerer":
        # These imports take seconds. The driver and Ray Data's tasks import this module too, and never need them.
        from ..api.engine.frontend import Frontend
        from ..api.engine.resolve import resolve
        from ..cluster.ray_engine import RayEngine
        from .answering import RowAnswerer

        resolved = resolve(self._options, needs_defaults=False)
        engine = RayEngine(resolved.config, on_group=partial(remove_with_this_process, self._group_keeper))
        return RowAnswerer(Frontend(resolved, engine), self._settings)

    def __call__(self, batch: Mapping[str, Sequence[bytes]]) -> dict[str, list[Any]]:
        with self._closing_after_the_job():
            answered = self._answer([unpack({PACKED_COLUMN: packed}) for packed in batch[PACKED_COLUMN]])
            rows = [self._finish(row) for row in answered]
        columns = dict.fromkeys(column for row in rows for column in row)
        return {column: [row.get(column) for row in rows] for column in columns}

    @contextmanager
    def _closing_after_the_job(self) -> Iterator[None]:
        """Surrounds a batch. Once one has failed or been cancelled, the last batch to end closes the engine.

        A failed job's exception keeps its map actors alive, and their devices must be free for the next job. If the job
        goes on after all, its next batch starts another engine.
        """
        with self._lock:
            if self._is_job_over and not self._num_batches:
                self._start_again()
            self._num_batches += 1
        has_succeeded = False
        try:
            yield
            has_succeeded = not _is_cancelled()
        finally:
            with self._lock:
                self._num_batches -= 1
                self._is_job_over |= not has_succeeded
                if self._is_job_over and not self._num_batches:
                    self._answerer.frontend.close()

    def _start_again(self) -> None:
        """Starts an engine for a batch that comes after a failure, unless Ray Data cancels that batch in time."""
        deadline = time.monotonic() + _CANCEL_WAIT_S
        while time.monotonic() < deadline:
            if _is_cancelled():
                raise EngineError("the batch was cancelled")
            time.sleep(0.1)
        self._answerer = self._start()
        self._is_job_over = False

    def _answer(self, rows: list[Row]) -> list[Row]:
        num_restarts = 0
        while True:
            with self._lock:
                answerer = self._answerer
            try:
                return answerer.answer(rows, _is_cancelled)
            except EngineError as error:
                if not answerer.frontend.has_stopped or num_restarts == self._options.max_restarts or _is_cancelled():
                    raise
                num_restarts += 1
                self._replace(answerer, error)

    def _replace(self, stopped: "RowAnswerer", cause: EngineError) -> None:
        """Starts another engine, unless the thread of another batch has already done so."""
        with self._lock:
            if self._answerer is stopped:
                logger.warning("Starting another engine, since %s", cause)
                stopped.frontend.close()
                self._answerer = self._start()
