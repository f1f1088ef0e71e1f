"""Hands a request that a full replica cannot take to another replica that has room.

A router counts a new request with a thousand prompts as it counts one with a single prompt, and knows of the other
routers' requests only with a delay. A replica can therefore be full while another is not. The full one relays the
other's response.
"""

import asyncio
import logging
from contextlib import aclosing
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.types import Message, Receive, Scope, Send

from ..core.errors import first_line
from .relay import Batches, RelayedRequest, ask, pass_on
from .replies import REPLICA_LOST, Reply
from .router import RELAY_METHOD

logger = logging.getLogger(__name__)

FROM_PEER = "outrider.from_peer"  # This key of the ASGI scope marks a request that is not to be handed on again.
NO_ROOM = 421  # A full replica gives a peer this status, which no client sees.
_ASK_TIMEOUT_S = 10


@dataclass(frozen=True, slots=True)
class Room:
    replica_id: str
    num_prompts: int  # The replica is full after this many more.


class _Relay(Response):
    """A response whose messages come from a peer."""

    def __init__(self, first: list[Message], rest: Batches) -> None:
        super().__init__()
        self._first = first
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, scope["path"])
        async with aclosing(self._rest):
            for message in self._first:
                await reply.send(message)
            await pass_on(self._rest, reply)
        await reply.fail_unless_ended(REPLICA_LOST)


class Peers:
    """The other replicas of this replica's deployment. Their `room` and `answer_relayed` are in `serve.py`.

    At most `max_requests` wait for a peer or are relayed at once. Each holds one of Serve's `max_ongoing_requests`, and
    the question about room needs one too, so without a limit a burst would block the question that it waits for.
    """

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._num_requests = 0
        context = serve.get_replica_context()
        self._own_id = context.replica_id.unique_id
        # Both calls may wait for Ray's head, so they are made at the start and not while requests are open.
        self._handle = serve.get_deployment_handle(context.deployment, context.app_name)
        self._handle = self._handle.options(method_name=RELAY_METHOD, stream=True)
        self._asking: asyncio.Task[list[Room]] | None = None

    async def _ask_for_room(self) -> list[Room]:
        """Returns the peers that have room, with the emptiest first."""
        try:
            asked = self._handle.broadcast("room")
            answers = await asked.results_async(timeout_s=_ASK_TIMEOUT_S, return_exceptions=True)
        except (TimeoutError, RayServeException) as error:
            logger.warning("The other replicas did not say whether they have room: %s", first_line(error))
            return []
        rooms = [room for room in answers if isinstance(room, Room) and room.replica_id != self._own_id]
        return sorted((room for room in rooms if room.num_prompts > 0), key=lambda room: -room.num_prompts)

    async def ask_all(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of every running replica, this one too. Returns each one's result or exception."""
        asked = self._handle.broadcast(method, *arguments)
        return list(await asked.results_async(return_exceptions=True))

    async def _from_any_peer(self, request: RelayedRequest) -> Batches:
        """Yields the response of the first peer that takes the request, or nothing if none does."""
        if self._num_requests >= self._max_requests:
            return
        self._num_requests += 1
        try:
            if self._asking is None or self._asking.done():
                # A burst's requests share one question. Its empty context keeps Serve from cancelling it with one.
                self._asking = asyncio.create_task(self._ask_for_room(), context=Context())
            for room in await asyncio.shield(self._asking):
                async with aclosing(ask(self._handle.options(session_id=room.replica_id), request)) as batches:
                    first = await anext(batches, None)
                    if first is not None and first[0]["status"] != NO_ROOM:
                        yield first
                        async for batch in batches:
                            yield batch
                        return
        finally:
            self._num_requests -= 1

    async def hand_over(self, request: Request) -> Response | None:
        """Returns the response of a peer that took the request, or None if none has room."""
        batches = self._from_any_peer(RelayedRequest.of(request.scope, await request.body()).marked(FROM_PEER, True))
        first = await anext(batches, None)
        return None if first is None else _Relay(first, batches)
