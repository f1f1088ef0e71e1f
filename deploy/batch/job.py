"""Spreads a batch file's lines over the engines, and saves the answers in input order."""

import asyncio
import hashlib
import itertools
import os
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from pydantic import ValidationError
from tqdm.auto import tqdm

from ...api import storage
from ...api.engine.resolve import resolve
from ...api.openai.errors import ApiError, to_api_error
from ...cluster.connection import connected
from ...core.errors import ConfigError, RequestError
from ...core.service_options import BatchOptions
from .engines import Engines
from .identity import adapter_digest, identify
from .reader import Line, read_lines, survey
from .state import Output, Progress

_BATCHES_AHEAD = 4  # how far the engines may run ahead of a slow line that holds up the output
_MAX_UNSAVED = 1000
_LOG_EVERY_S = 10


async def _answer(engines: Engines, line: Line, seed: int | None) -> dict[str, Any]:
    """An engine that cannot be replaced is no fault of the line's: it ends the job, which can then be resumed."""
    body, error, status = None, None, 200
    try:
        request = line.body()
        if request.seed is None and seed is not None:
            # From the line's own id, so that the text does not depend on the engine that it meets, or on a resume.
            request.seed = int.from_bytes(hashlib.sha256(ascii((seed, line.custom_id)).encode()).digest()[:7])
        body = await engines.answer(request)
    except (ApiError, RequestError, ValidationError) as failure:
        refusal = to_api_error(failure)
        status = refusal.status
        error = refusal.body()["error"] | {"message": f"line {line.number}: {refusal}", "line": line.number}
    name = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req-{name}", "body": body}
    return {"id": f"batch-{name}", "custom_id": line.custom_id, "response": response, "error": error}


class _Meter:
    """A bar on a terminal. In a job's log, where a bar would never end its line, a line every so often."""

    def __init__(self, done: int, total: int) -> None:
        self._bar = tqdm(initial=done, total=total, unit="line", disable=not sys.stderr.isatty())
        self._total, self._shown_at = total, -float(_LOG_EVERY_S)

    def show(self, done: int) -> None:
        if not self._bar.disable:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._shown_at >= _LOG_EVERY_S or done == self._total:
            self._shown_at = time.monotonic()
            print(f"outrider: {done} of {self._total} lines answered", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


async def _answer_all(
    options: BatchOptions, engines: Engines, lines: Iterator[Line], output: Output, total: int
) -> None:
    await engines.load_adapters()
    window = _BATCHES_AHEAD * engines.num_places
    pending: deque[asyncio.Task[dict[str, Any]]] = deque()
    unsaved: list[dict[str, Any]] = []
    saved_at = time.monotonic()

    async def save() -> None:
        answers, unsaved[:] = unsaved[:], []
        output.note_adapters(engines.adapter_digests())
        if answers:
            await asyncio.to_thread(output.append, answers)

    with closing(_Meter(output.progress.num_lines, total)) as meter:
        try:
            while True:
                more = await asyncio.to_thread(list, itertools.islice(lines, window - len(pending)))
                pending.extend(asyncio.create_task(_answer(engines, line, options.seed)) for line in more)
                if not pending:
                    break
                await asyncio.wait([pending[0]], timeout=1)
                while pending and pending[0].done():
                    unsaved.append(pending.popleft().result())
                meter.show(output.progress.num_lines + len(unsaved))
                if len(unsaved) >= _MAX_UNSAVED or time.monotonic() - saved_at >= options.checkpoint_interval_s:
                    await save()
                    saved_at = time.monotonic()
        finally:  # also after a signal, or an engine's end
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            await save()


def run_batch(options: BatchOptions) -> Progress:
    source, destination = map(storage.absolute, (options.input_file, options.output_file))
    if os.path.realpath(source) == os.path.realpath(destination):
        raise ConfigError("the output would overwrite the input")
    total, input_digest = survey(options.input_file)
    resolved = resolve(options)
    output = Output(
        options.output_file, identify(options, resolved, input_digest), partial(adapter_digest, options, resolved)
    )
    done = output.progress.num_lines
    if done:
        print(f"outrider: {done} of {total} lines were answered by an earlier run", file=sys.stderr, flush=True)
    if done < total:
        with ExitStack() as stack:
            stack.enter_context(connected())  # on the main thread, where Ray can handle signals
            engines = Engines(stack, options, resolved)
            output.note_engine(device=engines.info.device, max_model_len=engines.info.max_model_len)
            lines = itertools.islice(read_lines(options.input_file), done, None)
            asyncio.run(_answer_all(options, engines, lines, output, total))
        if survey(options.input_file)[1] != input_digest:
            output.disown_input()
            raise output.cannot_resume("the input changed while the job ran")
    output.finish()
    return output.progress
