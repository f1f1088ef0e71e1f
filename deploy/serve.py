"""The Ray Serve application. Each replica owns one engine, whose placement group holds all the CPUs and GPUs.

With several engines, an ingress deployment stands in front of them.
"""

import asyncio
import hashlib
import logging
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
from ..core.logs import rays_logging_level
from ..core.service_options import ServerOptions
from .autoscaling import NUM_SEQUENCES, follow_engine_queue
from .endpoint import Endpoint
from .ingress import Ingress
from .logs import RequestLog, configure_replica_logs
from .peers import Peers, Room
from .relay import Batches, RelayedRequest, Senders, answer
from .rollout import has_room_to_surge
from .router import AffinityRouter, LeastLoadedRouter
from .shared_state import SharedState

logger = logging.getLogger(__name__)

DEPLOYMENT_NAME = "Outrider"
INGRESS_NAME = "OutriderIngress"
# Serve admits this many requests beyond the engine's limit, so that /health and /metrics never wait for generations.
_HEADROOM = 64
_MIN_PROXY_QUEUE = 4096
_HEALTH_TIMEOUT_S = 120
_ROUTING_STATS_EVERY_S = 0.25


def _state_prefix(app_name: str) -> str:
    return hashlib.sha256(app_name.encode()).hexdigest()[:16]


def shared_state(app_name: str, topic: str) -> SharedState:
    """Returns the mapping that all replicas of this application share for one topic."""
    return SharedState(f"{_state_prefix(app_name)}/{topic}")


def clear_shared_state(app_name: str) -> None:
    """Removes all that a deleted application has left on the head, such as the text of stored responses."""
    SharedState(_state_prefix(app_name)).clear()


class _Replica(Endpoint):
    """One engine's Serve replica. It ties the life of the application in `app.py` to Serve's hooks."""

    _app: FastAPI

    async def __init__(self, options: ServerOptions, build_id: str) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        # This import is local so that building the application on a small head node does not load torch.
        from .app import running_app

        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        configure_replica_logs(self._id if (options.max_replicas or context.world_size) > 1 else None)
        self._senders = Senders()
        if context.world_size > 1 and options.num_ingress_replicas is None and not options.num_ingresses:
            logger.warning("HTTP requests are not routed by adapter or prompt; add num_ingress_replicas: 2 to the args")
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

    def _answer(self, request: RelayedRequest) -> Batches:
        if request.affinity is not None:
            self._admission.holdings.add_prefixes(request.affinity.prefixes)
        return answer(self._app, request, None if request.sender is None else self._senders.death_of(request.sender))

    async def room(self) -> Room:
        return Room(self._id, self._admission.room)

    async def answer_relayed(self, request: RelayedRequest) -> AsyncGenerator[list[Message], None]:
        """Answers a request that the ingress or a peer has passed on."""
        async with aclosing(self._answer(request)) as batches:
            async for batch in batches:
                yield batch

    async def control(self, command: Any) -> Any:
        """Runs a `Command` of control.py on this replica's engine."""
        return await self._app.state.control(command)

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._admission.routing_stats()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {NUM_SEQUENCES: self._admission.num_sequences}

    async def check_health(self) -> None:
        await self._admission.check_health()

    async def __del__(self) -> None:
        """Closes the engine. Serve awaits this once the replica has drained."""
        await self._stack.aclose()


def _router_settings(router: type, is_in_front: bool) -> dict[str, Any]:
    # HAProxy does its own routing, and Serve then refuses a router on the deployment that takes the HTTP requests.
    if is_in_front and os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1":
        return {}
    config = {"request_router_class": router, "request_routing_stats_period_s": _ROUTING_STATS_EVERY_S}
    return {"request_router_config": config}


def _common_settings(options: ServerOptions) -> dict[str, Any]:
    """Returns Serve settings that follow the engine's limits. Serve's defaults suit a few short requests at a time."""
    # A request that one replica relays from another is open at both.
    most_open = 2 * (options.max_num_seqs + options.queue_limit) + _HEADROOM
    # A burst waits briefly at the proxy even if the engines have room, so the proxy's queue holds all that they can.
    most_queued = max(_MIN_PROXY_QUEUE, (options.max_replicas or options.num_replicas) * most_open)
    return {
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": most_open,
        "max_queued_requests": most_queued,
        "backpressure_config": {"status_code": 429, "retry_after_s": RETRY_AFTER_S},
        # The timeout is long because heavy load delays the check. A stopped engine fails the check at once, and the
        # engine's own watchdog finds a frozen one.
        "health_check_timeout_s": _HEALTH_TIMEOUT_S,
        "graceful_shutdown_timeout_s": options.drain_s,
        "logging_config": {"enable_access_log": False, "log_level": rays_logging_level()},
    }


def deployment_settings(options: ServerOptions) -> dict[str, Any]:
    """Returns the settings of the engines' deployment."""
    router = _router_settings(AffinityRouter, is_in_front=not options.num_ingresses)
    settings = _common_settings(options) | router | {"name": DEPLOYMENT_NAME}
    if options.max_replicas is None:
        return settings | {"num_replicas": options.num_replicas}
    # Scaling up begins before the batch is full, because another engine takes a while to start.
    target = max(1, options.max_num_seqs * 3 // 4)
    bounds = {"min_replicas": options.num_replicas, "max_replicas": options.max_replicas}
    policy = {"policy_function": follow_engine_queue}
    return settings | {"autoscaling_config": {**bounds, "target_ongoing_requests": target, "policy": policy}}


def _ingress_settings(options: ServerOptions) -> dict[str, Any]:
    settings = _common_settings(options) | _router_settings(LeastLoadedRouter, is_in_front=True)
    return settings | {
        "name": INGRESS_NAME,
        "num_replicas": options.num_ingresses,
        # One replica alone can hold all that the engines take and all that may wait for them, so their limits decide.
        "max_ongoing_requests": 2 * settings["max_queued_requests"] + _HEADROOM,
        "max_surge_percent": 100,  # It reserves nothing, so a rollout can always start the new replicas first.
    }


def bind(options: ServerOptions, **overrides: Any) -> serve.Application:
    """Returns the Serve application for these options. `overrides` replace entries of `deployment_settings`."""
    engines = serve.deployment(_Replica, **deployment_settings(options) | overrides)
    application: serve.Application = engines.bind(options, uuid.uuid4().hex)
    if options.num_ingresses:
        application = serve.deployment(Ingress, **_ingress_settings(options)).bind(options, application)
    return application


def build_app(args: dict[str, Any]) -> serve.Application:
    """Builds the application that a Serve or KubeRay config names as its `import_path`.

    `args` are the flags of `outrider serve`, except the host and the port.
    """
    options = ServerOptions(**{str(name).replace("-", "_"): value for name, value in args.items()})
    # Serve rounds this percentage up to one replica.
    return bind(options, max_surge_percent=1) if has_room_to_surge(options) else bind(options)
