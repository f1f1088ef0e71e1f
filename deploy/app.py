"""Puts one replica's HTTP application together: an engine, the OpenAI service, admission control and the routes."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, MutableMapping
from contextlib import asynccontextmanager, nullcontext, suppress

from fastapi import FastAPI

from ..api.engine.launch import launch
from ..api.engine.resolve import resolve
from ..api.engine.summary import log_summary
from ..api.engine.versions import ModelVersion
from ..api.openai.service import Service
from ..api.recording.recorder import Recorder
from ..api.responses.background import BackgroundRuns
from ..api.responses.store import ResponseStore
from ..core.logs import phase
from ..core.service_options import ServerOptions
from .admission import Admission
from .first_model import FirstModel
from .logs import RequestLog
from .peers import Peers
from .routes import build_routes


@asynccontextmanager
async def running_app(
    options: ServerOptions,
    engine_name: str,
    shared_state: Callable[[str], MutableMapping[str, str]],
    deployment: str = "",
    log: RequestLog | None = None,
    peers: Peers | None = None,
) -> AsyncIterator[tuple[FastAPI, Admission]]:
    """Starts an engine, and yields the ASGI application in front of it. Leaving the context closes the engine.

    `engine_name` labels the replica's metrics and log lines. `shared_state` returns, for a topic, the mapping that all
    replicas share. `peers` take the requests for which this replica has no room.

    Replicas with the same `deployment` serve the versions of the model and the adapters that were read first.
    """
    # Adapters loaded at run time survive a rollout, unless it changes the model, lora_root or lora_modules.
    origin = hashlib.sha256(repr((options.model, options.lora_root, options.lora_modules)).encode()).hexdigest()[:16]
    first_model = FirstModel(shared_state(f"first-model/{origin}{deployment}"))
    first = await first_model.get()
    resolved = await asyncio.to_thread(resolve, first.pin(options) if first else options)
    recorder = None
    if (location := options.record_answers) is not None:
        recorder = await asyncio.to_thread(Recorder, location, options.max_recorded_answers, resolved.config)
        await asyncio.to_thread(recorder.check_location, joins=first is not None)
    frontend = await asyncio.to_thread(launch, resolved, logs_summary=False)
    try:
        service = Service(frontend, options, shared_state(f"adapters/{origin}"))
        first_adapters = shared_state(f"first-adapters/{origin}{deployment}")
        with phase("reading the adapters") if options.lora_modules else nullcontext():
            await service.served_models.load_initial(first_adapters, joins=first is not None)
        await first_model.record_or_check(ModelVersion.of(resolved, frontend.engine))
        admission = Admission(service, options, engine_name, shared_state("metrics"), log, recorder)
        if recorder is not None:
            recorder.start()
        loops = [admission.run_background_loop(), service.served_models.follow_changes()]
        background_runs = None
        if options.enable_responses_api_store:
            limits = (options.max_stored_responses, options.max_stored_response_bytes)
            background_runs = BackgroundRuns(ResponseStore(shared_state, engine_name, *limits))
            loops.append(background_runs.watch())
        log_summary(resolved.config, frontend.engine.info)
        background_task = asyncio.gather(*loops, return_exceptions=True)
        try:
            yield build_routes(service, admission, options, peers, background_runs), admission
        finally:
            background_task.cancel()
            with suppress(asyncio.CancelledError):
                await background_task
            if recorder is not None:
                await asyncio.to_thread(recorder.close)
    finally:
        await asyncio.to_thread(frontend.close)
