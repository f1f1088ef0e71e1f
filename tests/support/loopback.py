"""Runs the server's real HTTP application on a loopback port, with uvicorn and an in-process engine instead of Ray."""

import asyncio
import socket
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from unittest import mock

import uvicorn

from outrider.core.service_options import ServerOptions
from outrider.deploy.app import running_app

from .local import RecordingEngine
from .serving import Server


def _cancelled_on_disconnect(app):
    """Wraps an ASGI application so that a handler is cancelled when its client disconnects, as it is under Serve."""

    async def wrapped(scope, receive, send):
        messages = asyncio.Queue()
        handler = asyncio.create_task(app(scope, messages.get, send))

        async def watch_client():
            while (message := await receive())["type"] != "http.disconnect":
                messages.put_nowait(message)
            handler.cancel()

        watcher = asyncio.create_task(watch_client())
        await asyncio.wait([handler])
        watcher.cancel()
        if not handler.cancelled():
            handler.result()

    return wrapped


@contextmanager
def loopback_server(shared_state=lambda _: {}, deployment="", options=None, **args):
    """Yields a `Server` for the application that `build_app(args)` would deploy, or for ready-made `options`.

    Servers with one `shared_state` and one `deployment` are replicas of each other.
    """
    options = options or ServerOptions(**{"dtype": "float32", **args})
    started = Future()

    async def serve():
        async with running_app(options, "loopback", shared_state, deployment=deployment) as (app, _):
            settings = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_graceful_shutdown": 5}
            http_server = uvicorn.Server(uvicorn.Config(_cancelled_on_disconnect(app), **settings))
            started.set_result(http_server)
            await http_server.serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        # asyncio sets this only on sockets that name their protocol. Without it each response waits for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with mock.patch("outrider.api.engine.launch.RayEngine", RecordingEngine):
            running = thread.submit(asyncio.run, serve())
            wait([started, running], return_when=FIRST_COMPLETED)
        if running.done():
            running.result()  # This raises the error that stopped the start.
        try:
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            started.result().should_exit = True
    running.result()
