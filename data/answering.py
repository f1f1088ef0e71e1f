"""Answers batches of rows on one engine. The batches come from several threads, and their requests run together."""

import asyncio
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import wait

from ..api.engine.frontend import Frontend
from ..api.engine.stream import RequestHandle, Stream
from ..api.inputs.prompts import Prepared, RequestBuilder
from ..core.errors import EngineError, OutriderError, is_users_error
from ..core.lora_request import LoRARequest
from ..core.sampling_params import SamplingParams
from .config import RowSettings
from .inputs import adapter_of, prepare
from .outputs import answered_row, carried, failed_row, job_error
from .rows import ERROR_FIELD, Row

_CANCEL_POLL_S = 0.5

_Builders = dict[LoRARequest | None, RequestBuilder | OutriderError]


class RowAnswerer:
    def __init__(self, frontend: Frontend, settings: RowSettings) -> None:
        self.frontend = frontend
        self._settings = settings
        self._room = asyncio.Semaphore(settings.max_pending_requests or sys.maxsize)

    def answer(self, rows: list[Row], is_cancelled: Callable[[], bool] = lambda: False) -> list[Row]:
        """Returns the rows in order, with their output fields. A row that has failed earlier keeps its error.

        Once `is_cancelled`, it raises and leaves the requests running, so the caller must close the engine.
        """
        batch_uuid = uuid.uuid4().hex
        answered = list(rows)
        builders: _Builders = {}
        prepared: dict[int, Prepared] = {}
        params: dict[int, SamplingParams] = {}
        for index, row in enumerate(rows):
            if row.get(ERROR_FIELD):
                answered[index] = carried(row)
                continue
            try:
                prepared[index], params[index] = prepare(row, self._builder(row, builders), self._settings)
            except OutriderError as error:
                answered[index] = self._failed(row, error, batch_uuid)
        running = self.frontend.call(self._run(prepared))
        while not wait([running], _CANCEL_POLL_S).done:
            if is_cancelled():
                raise EngineError("the batch was cancelled")
        for index, stream in running.result().items():
            if stream.error is None:
                answered[index] = answered_row(rows[index], stream.output, params[index], batch_uuid)
            else:
                answered[index] = self._failed(rows[index], stream.error, batch_uuid)
        return answered

    def _failed(self, row: Row, error: OutriderError, batch_uuid: str) -> Row:
        if not is_users_error(error):  # A failure of the engine or of storage says nothing about the row.
            raise error
        if not self._settings.continues_on_error:
            raise job_error(row, error) from None
        return failed_row(row, error, batch_uuid)

    def _builder(self, row: Row, builders: _Builders) -> RequestBuilder:
        """Returns the builder for the row's adapter. Through `builders`, a batch looks each adapter up only once."""
        if (adapter := adapter_of(row, self._settings)) not in builders:
            try:
                found = self.frontend.find_builder(adapter)
                builders[adapter] = found or self.frontend.call(self.frontend.builder_for(adapter)).result()
            except OutriderError as error:
                builders[adapter] = error
        if isinstance(builder := builders[adapter], OutriderError):
            raise builder.with_traceback(None)
        return builder

    async def _run(self, prepared: dict[int, Prepared]) -> dict[int, Stream]:
        """Runs the requests to their end, and returns their streams by index. It runs on the frontend's loop."""
        handle = RequestHandle()

        async def open_all() -> None:
            # Requests for one adapter are kept together, so that a batch loads each adapter into a slot only once.
            for index in sorted(prepared, key=lambda index: prepared[index].request.adapter_name):
                await self._room.acquire()
                self.frontend.open({index: prepared[index]}, handle)

        finished: dict[int, Stream] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(open_all())
            while len(finished) < len(prepared):
                for index in await handle.changes():
                    if handle.streams[index].output.finished:
                        finished[index] = handle.streams.pop(index)
                        self._room.release()
        return finished
