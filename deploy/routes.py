"""The server's HTTP routes. Serve cancels a handler when its client disconnects, which aborts the generation."""

import re
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Scope

from ..api.openai import protocol
from ..api.openai.errors import ApiError, invalid_body, to_api_error
from ..api.openai.generate import GENERATE_ROUTE, GenerateBody, reported_version
from ..api.openai.service import Service
from ..api.responses.background import BackgroundRuns
from ..core.errors import OutriderError
from ..core.service_options import ServerOptions
from ..core.versions import installed_version
from .admission import Admission
from .anthropic_routes import add_anthropic_routes
from .control import add_control_routes
from .cors import with_cors
from .generation import HAS_REACHED_ROUTE, REQUESTED_MODEL, Generation
from .middleware import RequestMiddleware
from .peers import Peers
from .replies import GENERATION_ROUTES, error_response, json_response
from .responses_routes import add_responses_routes

# In the OpenAPI schema this replaces FastAPI's 422, which the server never sends.
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "A refusal, in the shape of OpenAI's errors"}
}


def _api_error(error: Exception) -> ApiError:
    """Gives any error, FastAPI's own included, its status and message."""
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):  # FastAPI parses only a body labelled as JSON, which keeps web forms out.
            error = ApiError(400, "the body must be sent with Content-Type: application/json")
        else:
            error = invalid_body([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()])
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return to_api_error(error)


def build_routes(
    service: Service,
    admission: Admission,
    options: ServerOptions,
    peers: Peers | None = None,
    background_runs: BackgroundRuns | None = None,
) -> FastAPI:
    def refuse(scope: Scope, error: Exception) -> Response:
        """Answers a request that failed, and logs a generation request that did not get as far as its route."""
        response = error_response(scope["path"], _api_error(error))
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        if route in GENERATION_ROUTES and HAS_REACHED_ROUTE not in scope:
            body = error.body if isinstance(error, RequestValidationError) else None
            model = body.get("model") if isinstance(body, dict) else scope.get(REQUESTED_MODEL)
            admission.record_refusal(route, response.status_code, model if isinstance(model, str) else None)
        return response

    async def handle_error(request: Request, error: Exception) -> Response:
        """This handler is async because a plain one runs in anyio's threads, where each call walks the loop's tasks."""
        return refuse(request.scope, error)

    app = FastAPI(
        title="Outrider",
        version=installed_version("outrider"),
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        redoc_url=None,
        responses=_ERROR_RESPONSES,
    )
    keys = [key.get_secret_value().encode() for key in options.api_keys()]
    app.add_middleware(RequestMiddleware, keys=keys, refuse=refuse)
    app.add_middleware(with_cors, options=options)
    for error_type in (OutriderError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, handle_error)

    generation = Generation(admission, peers)

    @app.post("/v1/completions")
    async def completions(body: protocol.CompletionBody, request: Request) -> Response:
        return await generation.answer("/v1/completions", body, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: protocol.ChatBody, request: Request) -> Response:
        return await generation.answer("/v1/chat/completions", body, request)

    add_anthropic_routes(app, service, generation)
    add_responses_routes(app, generation, background_runs)

    if options.enable_scale_out:

        @app.post(GENERATE_ROUTE)
        async def generate_tokens(body: GenerateBody, request: Request) -> Response:
            return await generation.answer(GENERATE_ROUTE, body.as_completion(), request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(await service.models())

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for card in (await service.models())["data"]:
            if card["id"] == name:
                return json_response(card)
        raise ApiError(404, f"the model {name!r} does not exist", "model")

    # Starlette's pattern for a path stops at a line break, which a name may hold.
    model_route = cast(Route, app.routes[-1])
    model_route.path_regex = re.compile(model_route.path_regex.pattern, re.DOTALL)

    @app.post("/tokenize")
    async def tokenize(body: protocol.TokenizeBody) -> Response:
        return json_response(await service.tokenize(body))

    @app.post("/detokenize")
    async def detokenize(body: protocol.DetokenizeBody) -> Response:
        return json_response(await service.detokenize(body))

    @app.get("/health")
    async def health() -> Response:
        await admission.check_health()
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": reported_version(app.version, options.return_sampling_mask)})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await admission.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    if options.allow_runtime_lora_updating:

        @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
        async def load_lora_adapter(body: protocol.LoadAdapterBody) -> str:
            await service.served_models.load(body.lora_name, body.lora_path, body.load_inplace, body.draft_path)
            return f"Success: the adapter {body.lora_name!r} is loaded."

        @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
        async def unload_lora_adapter(body: protocol.UnloadAdapterBody) -> str:
            await service.served_models.unload(body.lora_name)
            return f"Success: the adapter {body.lora_name!r} is unloaded."

    if options.server_dev_mode:
        add_control_routes(app, service.frontend, options, peers)
    return app
