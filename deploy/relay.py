"""Carries an HTTP request to another replica through a Serve handle, and its response back as ASGI messages."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import Context
from dataclasses import dataclass, replace
from typing import Any, Self

from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import ASGIApp, Message, Scope

from ..api.openai.errors import ApiError
from ..core.errors import first_line
from .middleware import NEEDS_NO_KEY
from .replies import Reply
from .router import Affinity

logger = logging.getLogger(__name__)

AFFINITY = "outrider.affinity"  # This key of the ASGI scope holds what the routers know of the request.
_CARRIED = (
    *("type", "http_version", "method", "scheme", "server", "client", "headers"),
    *("root_path", "path", "raw_path", "query_string", NEEDS_NO_KEY, AFFINITY),
)
_CHECK_SENDER_EVERY_S = 2.0

Batches = AsyncGenerator[list[Message], None]


@dataclass(frozen=True, slots=True)
class RelayedRequest:
    scope: dict[str, Any]
    body: bytes
    sender: Any = None  # This is the handle of the actor that waits for the response.

    @classmethod
    def of(cls, scope: Scope, body: bytes, sender: Any = None) -> Self:
        return cls({key: scope[key] for key in _CARRIED if key in scope}, body, sender)

    def marked(self, key: str, value: Any) -> Self:
        """Returns a copy with one more entry in its scope."""
        return replace(self, scope=self.scope | {key: value})

    @property
    def affinity(self) -> Affinity | None:
        return self.scope.get(AFFINITY)


class Senders:
    """Watches the actors that send requests. Ray lets a call run on when its caller has died."""

    def __init__(self) -> None:
        self._deaths: dict[Any, asyncio.Task[None]] = {}

    def death_of(self, actor: Any) -> asyncio.Task[None]:
        """Returns a task that ends when the actor has died. All of an actor's requests share it."""
        if actor not in self._deaths:
            # The empty context keeps Ray from cancelling the task's calls along with the request that started it.
            self._deaths[actor] = asyncio.create_task(self._watch(actor), context=Context())
        return self._deaths[actor]

    async def _watch(self, actor: Any) -> None:
        while True:
            await asyncio.sleep(_CHECK_SENDER_EVERY_S)
            with suppress(RayError):  # An actor that cannot be reached may come back.
                try:
                    await actor.__ray_ready__.remote()
                except ActorDiedError:
                    del self._deaths[actor]
                    return


async def answer(app: ASGIApp, request: RelayedRequest, abandoned: asyncio.Task[None] | None = None) -> Batches:
    """Runs a request through an application, and yields the response's messages. It stops if `abandoned` ends."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": request.body})
    sent: asyncio.Queue[Message | None] = asyncio.Queue()  # None follows the last message.
    handler = asyncio.ensure_future(app(dict(request.scope), received.get, sent.put))
    handler.add_done_callback(lambda _: sent.put_nowait(None))
    if abandoned is not None:
        abandoned.add_done_callback(handler.cancel)
    try:
        while True:
            batch = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
            if messages := [message for message in batch if message is not None]:
                yield messages
            if batch[-1] is None:
                return
    finally:
        if abandoned is not None:
            abandoned.remove_done_callback(handler.cancel)
        handler.cancel()


async def ask(handle: Any, request: RelayedRequest) -> Batches:
    """Yields a replica's response, which ends early if the replica is lost. Closing it aborts the request there.

    It raises ApiError if Serve's own queue for the deployment is full.
    """
    response = handle.remote(request)
    try:
        async for batch in response:
            yield batch
    except BackPressureError as error:
        raise ApiError(error.status_code, error.message) from None
    except (RayError, RayServeException) as error:
        logger.warning("A replica was lost with a request: %s", first_line(error))
    except BaseException:
        response.cancel()
        raise


async def pass_on(batches: Batches, reply: Reply) -> None:
    async with aclosing(batches):
        async for batch in batches:
            for message in batch:
                await reply.send(message)
