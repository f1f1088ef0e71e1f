"""The routes of Anthropic's Messages API."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response

from ..api.anthropic.answer import MessageWriter
from ..api.anthropic.protocol import CountTokensBody, MessagesBody
from ..api.openai.service import Service
from .generation import REQUESTED_MODEL, Generation
from .replies import MESSAGES_ROUTE, json_response

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "A refusal, in the shape of Anthropic's errors"}
}


def add_anthropic_routes(app: FastAPI, service: Service, generation: Generation) -> None:
    @app.post(MESSAGES_ROUTE, responses=_ERROR_RESPONSES)
    async def messages(body: MessagesBody, request: Request) -> Response:
        request.scope[REQUESTED_MODEL] = body.model
        chat = await asyncio.to_thread(body.as_chat)  # A body may have a million blocks.
        return await generation.answer(MESSAGES_ROUTE, chat, request, MessageWriter(body))

    @app.post(f"{MESSAGES_ROUTE}/count_tokens", responses=_ERROR_RESPONSES)
    async def count_tokens(body: CountTokensBody) -> Response:
        counted = await service.tokenize(await asyncio.to_thread(body.as_tokenize))
        return json_response({"input_tokens": counted["count"]})
