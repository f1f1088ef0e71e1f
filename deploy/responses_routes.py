"""The routes of OpenAI's Responses API."""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response

from ..api.notices import warn_once
from ..api.openai.errors import ApiError
from ..api.responses.background import BackgroundRuns
from ..api.responses.errors import RESPONSES_ROUTE, quoted, unsupported
from ..api.responses.items import Json, listed_item
from ..api.responses.protocol import ResponsesBody
from ..api.responses.store import ResponseStore, StoredResponse
from ..api.responses.writer import ResponseWriter
from ..core.errors import StorageError
from .events import EventStream
from .generation import REQUESTED_MODEL, Generation
from .replies import json_response, wire_format

_NEEDS_STORE = "needs a server with --enable-responses-api-store"
_NO_ROOM = "does not fit max_stored_responses and max_stored_response_bytes"


async def _save(store: ResponseStore, items: list[Json], response: Json) -> bool:
    """Stores a response. One that has ended is worth sending even if that fails, but one that is starting is not."""
    stored = StoredResponse(response, items, store.replica)
    try:
        is_kept = await store.put(stored)
    except StorageError:
        if stored.is_running:
            raise
        return False
    if not is_kept and stored.is_running:
        raise ApiError(400, f"the request {_NO_ROOM}", "background")
    if not is_kept and not response["background"]:
        warn_once(f"A response was not stored, since it {_NO_ROOM}")
    return is_kept


def add_responses_routes(app: FastAPI, generation: Generation, runs: BackgroundRuns | None) -> None:
    """Adds the routes. `runs` is None on a server that stores no responses."""
    store = None if runs is None else runs.store

    def required_store(field: str = "response_id") -> ResponseStore:
        if store is None:
            raise ApiError(404, f"no response is stored: {field} {_NEEDS_STORE}", field)
        return store

    async def history_of(response_id: str) -> list[Json]:
        previous = await required_store("previous_response_id").get(response_id, "previous_response_id")
        if (status := previous.response["status"]) not in ("completed", "incomplete"):
            raise ApiError(400, f"the previous response has the status {status}", "previous_response_id")
        return [*previous.items, *previous.response["output"]]

    @app.post(RESPONSES_ROUTE)
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        request.scope[REQUESTED_MODEL] = body.model
        history = await history_of(body.previous_response_id) if body.previous_response_id else []
        chat = await asyncio.to_thread(body.as_chat, history)
        save = None
        if store is not None and body.store:
            if body.request_id and await store.find(body.request_id):
                raise ApiError(400, f"a stored response already has the id {quoted(body.request_id)}", "request_id")
            save = partial(_save, store, [*history, *body.items()])
        writer = ResponseWriter(body, save)
        if not body.background:
            return await generation.answer(RESPONSES_ROUTE, chat, request, writer)
        if runs is None:
            raise ApiError(400, f"background {_NEEDS_STORE}", "background")
        if relayed := await generation.hand_over(request):
            return relayed
        events = runs.start(writer, generation.events(RESPONSES_ROUTE, chat, writer))
        if body.stream:
            return EventStream(await anext(events), events, wire_format(RESPONSES_ROUTE))
        async with aclosing(events):
            return json_response((await anext(events))["response"])

    @app.get(RESPONSES_ROUTE + "/{response_id}")
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        stored = await required_store().get(response_id)
        if stream:
            raise unsupported("stream=true on a stored response", "stream", "poll it instead")
        return json_response(stored.response)

    @app.delete(RESPONSES_ROUTE + "/{response_id}")
    async def delete_response(response_id: str) -> Response:
        await required_store().get(response_id)
        await required_store().delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @app.post(RESPONSES_ROUTE + "/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        if (stored := await required_store().get(response_id)).is_running:
            await required_store().put(stored.ended("cancelled"))
            stored = await required_store().get(response_id)  # It may have ended in the meantime.
        if (status := stored.response["status"]) != "cancelled":
            message = f"only a running background response can be cancelled, and this one has the status {status}"
            raise ApiError(400, message, "response_id")
        return json_response(stored.response)

    @app.get(RESPONSES_ROUTE + "/{response_id}/input_items")
    async def list_input_items(
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        stored = await required_store().get(response_id)
        items = [listed_item(item, index) for index, item in enumerate(stored.items)][:: 1 if order == "asc" else -1]
        if after is not None:
            # A client may send one id twice. The last of them is taken, so that paging always comes to an end.
            if not (places := [index for index, item in enumerate(items) if item["id"] == after]):
                raise ApiError(400, f"the response has no input item with the id {quoted(after)}", "after")
            items = items[places[-1] + 1 :]
        page = items[:limit]
        ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
        return json_response({"object": "list", "data": page, **ends, "has_more": len(items) > limit})
