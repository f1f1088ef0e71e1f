"""The class that `Dataset.map_batches` runs in each of its actors. Each instance owns one engine."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..cluster.group_keeper import remove_with_this_process
from ..core.errors import EngineError
from ..core.options import EngineOptions
from .config import RowSettings
from .rows import PACKED_COLUMN, Row, unpack

if TYPE_CHECKING:
    from .answering import RowAnswerer

logger = logging.getLogger(__name__)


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
        self._replacing = threading.Lock()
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
        answered = self._answer([unpack({PACKED_COLUMN: packed}) for packed in batch[PACKED_COLUMN]])
        rows = [self._finish(row) for row in answered]
        columns = dict.fromkeys(column for row in rows for column in row)
        return {column: [row.get(column) for row in rows] for column in columns}

    def _answer(self, rows: list[Row]) -> list[Row]:
        num_restarts = 0
        while True:
            with self._replacing:
                answerer = self._answerer
            try:
                return answerer.answer(rows)
            except EngineError as error:
                if not answerer.frontend.has_stopped or num_restarts == self._options.max_restarts:
                    raise
                num_restarts += 1
                self._replace(answerer, error)

    def _replace(self, stopped: "RowAnswerer", cause: EngineError) -> None:
        """Starts another engine, unless the thread of another batch has already done so."""
        with self._replacing:
            if self._answerer is stopped:
                logger.warning("Starting another engine, since %s", cause)
                stopped.frontend.close()
                self._answerer = self._start()
