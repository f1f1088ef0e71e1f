"""The deployment in front of several engines. It reads the body, which a router in Serve's proxy cannot see."""

import asyncio
import json
import time
from typing import Any

import ray
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.openai.errors import ApiError
from ..core.service_options import ServerOptions
from .cors import with_cors
from .endpoint import Endpoint
from .logs import RequestLog, configure_replica_logs
from .middleware import SMALL_BODY_BYTES, RequestMiddleware, route_of
from .relay import AFFINITY, RelayedRequest, ask, pass_on
from .replies import GENERATION_ROUTES, REPLICA_LOST, Reply, error_response
from .router import RELAY_METHOD, Affinity, affinity_of


def _read_affinity(scope: Scope, body: bytes) -> Affinity | None:
    try:
        fields = json.loads(body)
    except ValueError:  # The engine's replica words the refusal.
        return None
    return affinity_of(fields, Headers(scope=scope).get("x-session-id", ""))


class Ingress(Endpoint):
    """Passes every request, on any route, to one of the engines. It holds nothing that a replacement would need."""

    def __init__(self, options: ServerOptions, engines: Any) -> None:
        configure_replica_logs()
        self._engines = engines.options(method_name=RELAY_METHOD, stream=True)
        self._actor = ray.get_runtime_context().current_actor
        self._log = None if options.disable_log_requests else RequestLog.to_collector()
        keys = [key.get_secret_value().encode() for key in options.api_keys()]
        self._app = with_cors(RequestMiddleware(self._relay, keys, self._refuse), options)

    def _log_failure(self, scope: Scope, error: ApiError, seconds: float) -> None:
        """Logs a generation request that no engine's replica has logged."""
        if self._log is not None and route_of(scope) in GENERATION_ROUTES:
            self._log.write(route_of(scope), error.status, seconds)

    def _refuse(self, scope: Scope, error: ApiError) -> ASGIApp:
        self._log_failure(scope, error, 0)
        return error_response(scope["path"], error)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        body = (await receive())["body"]  # The middleware has gathered it into one message.
        if AFFINITY not in scope and route_of(scope) in GENERATION_ROUTES:
            if len(body) <= SMALL_BODY_BYTES:
                scope[AFFINITY] = _read_affinity(scope, body)
            else:
                scope[AFFINITY] = await asyncio.to_thread(_read_affinity, scope, body)
        reply = Reply(send, scope["path"])
        failure = REPLICA_LOST
        try:
            await pass_on(ask(self._engines, RelayedRequest.of(scope, body, self._actor)), reply)
        except ApiError as error:
            failure = error
        if not reply.has_ended:
            self._log_failure(scope, failure, time.monotonic() - started)
            await reply.fail_unless_ended(failure)

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained."""
        if self._log is not None:
            await self._log.flush()
