"""The Ray Serve application. Each replica owns one engine, and reserves nothing itself."""

import asyncio
import hashlib
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from ray import serve

from ..api.openai.errors import RETRY_AFTER_S
from ..core.errors import OutriderError
from ..core.service_options import ServerOptions
from .shared_state import SharedState

DEPLOYMENT_NAME = "Outrider"
_HEADROOM = 64  # requests beyond the engine's own limit, so that /health and /metrics never queue behind generations
_HEALTH_TIMEOUT_S = 120


def shared_state(app_name: str, topic: str) -> SharedState:
    return SharedState(f"{hashlib.sha256(app_name.encode()).hexdigest()[:16]}/{topic}")


class _Replica:
    _upkeep: asyncio.Task[None] | None = None
    _frontend: Any = None

    async def __init__(self, options: ServerOptions) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        try:
            await self._start(options, context.app_name, context.replica_id.unique_id)
        except BaseException as error:
            if isinstance(error, OutriderError):  # Serve itself passes on only a traceback
                shared_state(context.app_name, "start")["error"] = str(error)
            await self.__del__()
            raise

    async def _start(self, options: ServerOptions, app_name: str, engine: str) -> None:
        # Here, so that building the application on a small head node imports neither torch nor transformers.
        from ..api.engine.frontend import Frontend
        from ..api.engine.resolve import resolve
        from ..api.openai.service import Service
        from .admission import Admission, log_requests_to_stdout
        from .routes import build_routes

        log_requests_to_stdout()
        self._frontend = await asyncio.to_thread(lambda: Frontend(resolve(options)))
        # Adapters loaded at run time outlast a rollout, unless it changes what they were loaded onto or from.
        origin = hashlib.sha256(repr((options.model, options.lora_root, options.lora_modules)).encode()).hexdigest()
        service = Service(self._frontend, options, shared_state(app_name, f"adapters/{origin[:16]}"))
        await service.catalog.load_initial()
        self._traffic = Admission(service, options, engine, shared_state(app_name, "metrics"))
        self._routes = build_routes(service, self._traffic, options)
        self._upkeep = asyncio.create_task(self._traffic.keep_up())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes

    async def check_health(self) -> None:
        await self._traffic.check_health()

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained."""
        if self._upkeep is not None:
            self._upkeep.cancel()
            with suppress(asyncio.CancelledError):
                await self._upkeep
        if self._frontend is not None:
            await asyncio.to_thread(self._frontend.close)


def deployment_settings(options: ServerOptions) -> dict[str, Any]:
    """Serve's defaults suit short requests, handled a few at a time. These follow the engine's limits instead."""
    most_open = options.max_num_seqs + options.queue_limit + _HEADROOM
    settings: dict[str, Any] = {
        "name": DEPLOYMENT_NAME,
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": most_open,
        "max_queued_requests": most_open,  # a burst waits at the proxy for a moment, even if the engine has room
        "backpressure_config": {"status_code": 429, "retry_after_s": RETRY_AFTER_S},
        # A flood delays the check. A stopped engine fails it at once, and a frozen one is found by its own watchdog.
        "health_check_timeout_s": _HEALTH_TIMEOUT_S,
        "graceful_shutdown_timeout_s": options.drain_s,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    if options.max_replicas is None:
        return settings | {"num_replicas": options.num_replicas}
    # Below a full batch, because another engine takes a while to start.
    target = max(1, options.max_num_seqs * 3 // 4)
    bounds = {"min_replicas": options.num_replicas, "max_replicas": options.max_replicas}
    return settings | {"autoscaling_config": {**bounds, "target_ongoing_requests": target}}


def bind(options: ServerOptions, **overrides: Any) -> serve.Application:
    deployment = serve.deployment(serve.ingress()(_Replica), **deployment_settings(options) | overrides)
    application: serve.Application = deployment.bind(options)
    return application


def build_app(args: dict[str, Any]) -> serve.Application:
    """For `import_path` in a Serve or KubeRay config. `args` are the flags of `outrider serve`, less host and port."""
    return bind(ServerOptions(**{str(name).replace("-", "_"): value for name, value in args.items()}))
