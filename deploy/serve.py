"""The Ray Serve application. Each replica owns one engine, whose placement group holds all the CPUs and GPUs."""

import asyncio
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from starlette.types import Message

from ..api.openai.errors import RETRY_AFTER_S
from ..core.errors import OutriderError, StorageError
from ..core.service_options import ServerOptions
from .logs import RequestLog, configure_replica_logs
from .peers import HandedRequest, Peers, Room, answer
from .rollout import has_room_to_surge
from .router import LeastLoadedRouter
from .shared_state import SharedState

DEPLOYMENT_NAME = "Outrider"
# Serve admits this many requests beyond the engine's limit, so that /health and /metrics never wait for generations.
_HEADROOM = 64
_MIN_PROXY_QUEUE = 4096
_HEALTH_TIMEOUT_S = 120


def shared_state(app_name: str, topic: str) -> SharedState:
    """Returns the mapping that all replicas of this application share for one topic."""
    return SharedState(f"{hashlib.sha256(app_name.encode()).hexdigest()[:16]}/{topic}")


class _Replica:
    """One Serve replica. It ties the life of the application in `app.py` to Serve's hooks."""

    async def __init__(self, options: ServerOptions, build_id: str) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        # This import is local so that building the application on a small head node does not load torch.
        from .app import running_app

        configure_replica_logs()
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        log = await asyncio.to_thread(RequestLog.to_collector)
        self._stack.push_async_callback(log.flush)
        # Serve chooses the replica with the fewest requests, so when one holds this many for others, they are full too.
        peers = await asyncio.to_thread(Peers, options.max_num_seqs + options.queue_limit)
        # Running a built application again changes only its code version, and building it again may change only its id.
        deployment = f"-{build_id}-{context.code_version}"
        starting = running_app(options, self._id, partial(shared_state, context.app_name), deployment, log, peers)
        try:
            self._app, self._admission = await self._stack.enter_async_context(starting)
        except OutriderError as error:
            # Serve passes on only a traceback, so `outrider serve` reads the message from here.
            kind = "storage" if isinstance(error, StorageError) else "error"
            await asyncio.to_thread(shared_state(context.app_name, "start").__setitem__, kind, str(error))
            raise

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def room(self) -> Room:
        return Room(self._id, self._admission.room)

    async def answer_for_peer(self, request: HandedRequest) -> AsyncGenerator[list[Message], None]:
        async with aclosing(answer(self._app, request)) as batches:
            async for batch in batches:
                yield batch

    async def control(self, command: Any) -> Any:
        """Runs a `Command` of control.py on this replica's engine."""
        return await self._app.state.control(command)

    async def check_health(self) -> None:
        await self._admission.check_health()

    async def __del__(self) -> None:
        """Closes the engine. Serve awaits this once the replica has drained."""
        await self._stack.aclose()


def deployment_settings(options: ServerOptions) -> dict[str, Any]:
    """Returns Serve settings that follow the engine's limits. Serve's defaults suit a few short requests at a time."""
    # A request that one replica relays from another is open at both.
    most_open = 2 * (options.max_num_seqs + options.queue_limit) + _HEADROOM
    # A burst waits briefly at the proxy even if the engines have room, so the proxy's queue holds all that they can.
    most_queued = max(_MIN_PROXY_QUEUE, (options.max_replicas or options.num_replicas) * most_open)
    settings: dict[str, Any] = {
        "name": DEPLOYMENT_NAME,
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": most_open,
        "max_queued_requests": most_queued,
        "backpressure_config": {"status_code": 429, "retry_after_s": RETRY_AFTER_S},
        # The timeout is long because heavy load delays the check. A stopped engine fails the check at once, and the
        # engine's own watchdog finds a frozen one.
        "health_check_timeout_s": _HEALTH_TIMEOUT_S,
        "graceful_shutdown_timeout_s": options.drain_s,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") != "1":  # HAProxy does its own routing, and Serve refuses a router.
        settings["request_router_config"] = {"request_router_class": LeastLoadedRouter}
    if options.max_replicas is None:
        return settings | {"num_replicas": options.num_replicas}
    # Scaling up begins before the batch is full, because another engine takes a while to start.
    target = max(1, options.max_num_seqs * 3 // 4)
    bounds = {"min_replicas": options.num_replicas, "max_replicas": options.max_replicas}
    return settings | {"autoscaling_config": {**bounds, "target_ongoing_requests": target}}


def bind(options: ServerOptions, **overrides: Any) -> serve.Application:
    """Returns the Serve application for these options. `overrides` replace entries of `deployment_settings`."""
    deployment = serve.deployment(serve.ingress()(_Replica), **deployment_settings(options) | overrides)
    application: serve.Application = deployment.bind(options, uuid.uuid4().hex)
    return application


def build_app(args: dict[str, Any]) -> serve.Application:
    """Builds the application that a Serve or KubeRay config names as its `import_path`.

    `args` are the flags of `outrider serve`, except the host and the port.
    """
    options = ServerOptions(**{str(name).replace("-", "_"): value for name, value in args.items()})
    # Serve rounds this percentage up to one replica.
    return bind(options, max_surge_percent=1) if has_room_to_surge(options) else bind(options)
