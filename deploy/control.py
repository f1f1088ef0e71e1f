"""The routes with which a trainer pauses the server's engines and puts them to sleep. They are vLLM's "dev" routes."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Body, FastAPI, Query, Response

from ..actors.remote import root_cause
from ..api.engine.control import Control
from ..api.engine.frontend import Frontend
from ..api.openai.choices import ChatWriter, CompletionWriter
from ..api.openai.errors import ApiError
from ..api.openai.generate import GenerateWriter
from ..core.errors import first_line
from ..core.service_options import ServerOptions
from ..core.sleep import PauseMode, check_level, read_tags
from .peers import Peers
from .replies import json_response
from .server_info import vllm_config

T = TypeVar("T")
Command = Callable[[Control], Coroutine[Any, Any, T]]  # A command is pickled, and run on each replica's engine.

# A request is named by its response's id, or by its body's `request_id`, which is that id without the prefix.
_ID_PREFIXES = ("", *(f"{writer.id_prefix}-" for writer in (CompletionWriter, ChatWriter, GenerateWriter)))
_WEIGHT_TRANSFER_ROUTES = (
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/collective_rpc",
)


async def _is_paused(control: Control) -> bool:
    return control.is_paused


async def _is_sleeping(control: Control) -> bool:
    return control.is_sleeping


async def _refuse_weight_transfer() -> Response:
    raise ApiError(
        400,
        "Outrider never changes its base model's weights, and runs no calls on its workers. Train a LoRA adapter, and "
        "send it with /v1/load_lora_adapter, which needs --lora-root and --allow-runtime-lora-updating",
    )


def add_control_routes(app: FastAPI, frontend: Frontend, options: ServerOptions, peers: Peers | None) -> None:
    """Adds the routes. Whichever replica gets a call passes it to all, through their `control` in `serve.py`."""

    async def on_this_engine(command: Command[T]) -> T:
        return await frontend.ask(command(frontend.control))

    app.state.control = on_this_engine

    async def on_every_engine(command: Command[T]) -> list[T]:
        if peers is None:
            return [await on_this_engine(command)]
        results = await peers.ask_all("control", command)
        if errors := [result for result in results if isinstance(result, BaseException)]:
            cause = first_line(root_cause(errors[0]))
            raise ApiError(503, f"the call failed on {len(errors)} of {len(results)} replicas: {cause}")
        return results

    @app.post("/pause")
    async def pause(
        mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> Response:
        mode = "wait" if wait_for_inflight_requests else mode
        await on_every_engine(lambda control: control.pause(mode, clear_cache))
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await on_every_engine(Control.resume)
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": any(await on_every_engine(_is_paused))})

    @app.post("/sleep")
    async def sleep(level: int = 1, mode: PauseMode = "abort") -> Response:
        check_level(level)
        await on_every_engine(lambda control: control.sleep(level, mode))
        return Response()

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        read_tags(tags)
        await on_every_engine(lambda control: control.wake_up(tags))
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": any(await on_every_engine(_is_sleeping))})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(reset_running_requests: bool = False) -> Response:
        are_reset = await on_every_engine(lambda control: control.reset_prefix_cache(reset_running_requests))
        return json_response({"success": all(are_reset)})

    @app.post("/abort_requests")
    async def abort_requests(request_ids: Annotated[list[str] | None, Body(embed=True)] = None) -> Response:
        meant = {prefix + request_id for request_id in request_ids or () for prefix in _ID_PREFIXES}
        counts = await on_every_engine(lambda control: control.abort(lambda name: not meant or name in meant))
        return json_response({"status": "aborted", "aborted": sum(counts)})

    @app.get("/server_info")
    async def server_info(config_format: Literal["text", "json"] = "text") -> Response:
        config = vllm_config(frontend, options)
        return json_response({"vllm_config": config if config_format == "json" else str(config)})

    @app.get("/get_world_size")
    async def get_world_size() -> Response:
        return json_response({"world_size": options.tensor_parallel_size})

    for route in _WEIGHT_TRANSFER_ROUTES:
        app.post(route, include_in_schema=False)(_refuse_weight_transfer)
