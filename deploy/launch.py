"""Runs the Serve application in the foreground, as `outrider serve` does."""

import logging
import signal
import socket
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress

from ray import serve

from ..api.engine.resolve import resolve
from ..cluster.connection import connected
from ..core.errors import ConfigError, EngineError
from ..core.service_options import ServeCommandOptions
from ..model.hub import fetch_weights
from .serve import bind, shared_state

_CLOSING_S = 30  # A replica has this long to close its engine, once its requests have drained.
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _drain_and_delete(app_name: str, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    with suppress(TimeoutError):  # Serve stops waiting after a minute, but the deletion goes on.
        serve.delete(app_name)
    while app_name in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.2)


def run_server(options: ServeCommandOptions) -> None:
    """Serves until SIGTERM, and returns once the open requests have drained. Ctrl-C does not wait for them."""
    _check_port(options.host, options.port)
    # This finds most mistakes before Ray starts. The replica resolves the options again, and logs them.
    config = resolve(options, log_idle_options=False).config
    name = f"outrider-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        if is_private := stack.enter_context(connected()):
            # The weights are downloaded in this process, where the user sees the progress bars.
            fetch_weights(config.target.source)
            if config.draft is not None:
                fetch_weights(config.draft.source)
        elif serve.status().proxies:
            raise ConfigError(
                "Serve is already running on this cluster; add outrider.deploy.serve:build_app to its config instead"
            )
        else:
            stack.callback(serve.shutdown)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(http_options={"host": options.host, "port": options.port}, logging_config={"log_level": "CRITICAL"})
        try:
            serve.run(bind(options, max_constructor_retry_count=1), name=name, logging_config=_QUIET)
        except RuntimeError as error:
            if cause := shared_state(name, "start").pop("error", None):
                raise ConfigError(cause) from None
            raise EngineError(f"the server failed to start: {str(error).strip().splitlines()[-1]}") from error

        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        host = f"[{options.host}]" if ":" in options.host else options.host
        where = "a private Ray" if is_private else "the Ray cluster"
        print(
            f"outrider: serving {options.base_names[0]} at http://{host}:{options.port}/v1, on {where}", file=sys.stderr
        )
        stopping.wait()
        print(f"outrider: finishing open requests, for up to {options.drain_s:g} s", file=sys.stderr)
        _drain_and_delete(name, options.drain_s + _CLOSING_S)
