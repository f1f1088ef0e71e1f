"""The Ray Serve application. Each replica owns one engine, whose placement group holds all the CPUs and GPUs."""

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
# Serve admits this many requests beyond the engine's limit, so that /health and /metrics never wait for generations.
_HEADROOM = 64
_HEALTH_TIMEOUT_S = 120


def shared_state(app_name: str, topic: str) -> SharedState:
    """Returns the mapping that all replicas of this application share for one topic."""
    return SharedState(f"{hashlib.sha256(app_name.encode()).hexdigest()[:16]}/{topic}")


class _Replica:
    """One Serve replica: an engine, and the HTTP routes in front of it."""

    _background_task: asyncio.Task[None] | None = None
    _frontend: Any = None

    async def __init__(self, options: ServerOptions) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        try:
            await self._start(options, context.app_name, context.replica_id.unique_id)
        except BaseException as error:
            if isinstance(error, OutriderError):  # Serve passes on only a traceback, so `outrider serve` reads this.
                shared_state(context.app_name, "start")["error"] = str(error)
            await self.__del__()
            raise

    async def _start(self, options: ServerOptions, app_name: str, engine: str) -> None:
        # These imports are local so that building the application on a small head node does not load torch.
        from ..api.engine.frontend import Frontend
        from ..api.engine.resolve import resolve
        from ..api.openai.service import Service
        from .admission import Admission, log_requests_to_stdout
        from .routes import build_routes

        log_requests_to_stdout()
        self._frontend = await asyncio.to_thread(lambda: Frontend(resolve(options)))
        # Adapters loaded at run time survive a rollout, unless it changes the model, lora_root or lora_modules.
        origin = hashlib.sha256(repr((options.model, options.lora_root, options.lora_modules)).encode()).hexdigest()
        service = Service(self._frontend, options, shared_state(app_name, f"adapters/{origin[:16]}"))
        await service.catalog.load_initial()
        self._admission = Admission(service, options, engine, shared_state(app_name, "metrics"))
        self._routes = build_routes(service, self._admission, options)
        self._background_task = asyncio.create_task(self._admission.run_background_loop())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes

    async def check_health(self) -> None:
        await self._admission.check_health()

    async def __del__(self) -> None:
        """Closes the engine. Serve awaits this once the replica has drained."""
        if self._background_task is not None:
            self._background_task.cancel()
            with suppress(asyncio.CancelledError):
                await self._background_task
        if self._frontend is not None:
            await asyncio.to_thread(self._frontend.close)


def deployment_settings(options: ServerOptions) -> dict[str, Any]:
    """Returns Serve settings that follow the engine's limits. Serve's defaults suit a few short requests at a time."""
    most_open = options.max_num_seqs + options.queue_limit + _HEADROOM
    settings: dict[str, Any] = {
        "name": DEPLOYMENT_NAME,
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": most_open,
        "max_queued_requests": most_open,  # A burst waits briefly at the proxy, even if the engine has room.
        "backpressure_config": {"status_code": 429, "retry_after_s": RETRY_AFTER_S},
        # The timeout is long because heavy load delays the check. A stopped engine fails the check at once, and the
        # engine's own watchdog finds a frozen one.
        "health_check_timeout_s": _HEALTH_TIMEOUT_S,
        "graceful_shutdown_timeout_s": options.drain_s,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    if options.max_replicas is None:
        return settings | {"num_replicas": options.num_replicas}
    # Scaling up begins before the batch is full, because another engine takes a while to start.
    target = max(1, options.max_num_seqs * 3 // 4)
    bounds = {"min_replicas": options.num_replicas, "max_replicas": options.max_replicas}
    return settings | {"autoscaling_config": {**bounds, "target_ongoing_requests": target}}


def bind(options: ServerOptions, **overrides: Any) -> serve.Application:
    """Returns the Serve application for these options. `overrides` replace entries of `deployment_settings`."""
    deployment = serve.deployment(serve.ingress()(_Replica), **deployment_settings(options) | overrides)
    application: serve.Application = deployment.bind(options)
    return application


def build_app(args: dict[str, Any]) -> serve.Application:
    """Builds the application that a Serve or KubeRay config names as its `import_path`.

    `args` are the flags of `outrider serve`, except the host and the port.
    """
    return bind(ServerOptions(**{str(name).replace("-", "_"): value for name, value in args.items()}))
