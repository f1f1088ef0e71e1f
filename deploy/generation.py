"""What every generation route does with a checked body: it finds a replica with room, and answers or streams."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response

from ..api.openai.blocks import Translation
from ..api.openai.protocol import ChatBody, CompletionBody
from ..api.openai.response import Observer, ResponseBuilder
from .admission import Admission
from .events import Event, EventStream
from .peers import FROM_PEER, NO_ROOM, Peers
from .replies import json_response, wire_format

HAS_REACHED_ROUTE = "outrider.has_reached_route"  # This key of the ASGI scope marks a request that `Admission` logs.
REQUESTED_MODEL = "outrider.requested_model"  # A route that may refuse a body before that puts its `model` here.


class _Untranslated:
    """The translation of the routes whose form `ResponseBuilder` writes itself."""

    async def whole(self, response: ResponseBuilder, observe: Observer | None) -> Event:
        return await response.whole(observe)

    def chunks(self, response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[Event, None]:
        return response.chunks(observe)


_UNTRANSLATED = _Untranslated()


class Generation:
    def __init__(self, admission: Admission, peers: Peers | None) -> None:
        self._admission = admission
        self._peers = peers

    async def hand_over(self, request: Request) -> Response | None:
        """Returns a peer's response if this replica is full and the peer is not. Otherwise, admission decides."""
        request.scope[HAS_REACHED_ROUTE] = True
        if self._admission.room > 0:
            return None
        if FROM_PEER in request.scope:
            return Response(status_code=NO_ROOM)
        return None if self._peers is None else await self._peers.hand_over(request)

    async def events(
        self, route: str, body: CompletionBody | ChatBody, translation: Translation
    ) -> AsyncGenerator[Event, None]:
        """Admits a request, and yields the events of its stream. Closing it aborts the request."""
        async with (
            self._admission.admit(route, body) as response,
            aclosing(translation.chunks(response, self._admission.observe)) as source,
        ):
            async for event in source:
                yield event

    async def answer(
        self, route: str, body: CompletionBody | ChatBody, request: Request, translation: Translation = _UNTRANSLATED
    ) -> Response:
        if relayed := await self.hand_over(request):
            return relayed
        if not body.stream:
            async with self._admission.admit(route, body) as response:
                return json_response(await translation.whole(response, self._admission.observe))
        # The status line is sent only with the first token, so that any failure before it is an ordinary HTTP error.
        stream = self.events(route, body, translation)
        return EventStream(await anext(stream), stream, wire_format(route))
