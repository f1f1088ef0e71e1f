"""Runs the Serve application in the foreground, as `outrider serve` does."""

import logging
import signal
import socket
import sys
import threading
import time
import uuid
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError

from ..api.engine.resolve import resolve
from ..cluster.connection import connected
from ..core.errors import ConfigError, EngineError, OutriderError, StorageError
from ..core.logs import phase, rays_logging_level
from ..core.service_options import ServeCommandOptions
from ..model.hub import fetch_weights
from . import proxy
from .logs import as_one_line, printing_request_log
from .replica_lines import ReplicaLines, printing_replica_lines
from .serve import bind, clear_shared_state, shared_state
from .supervision import ExitGuard, ServeWatch, watching_private_ray

logger = logging.getLogger(__name__)

_CLOSING_S = 30  # A replica has this long to close its engine, once its requests have drained.
_TEARDOWN_S = 30  # Ray has this long to shut down after that.
_CHECK_EVERY_S = 2
_DRAIN_POLL_S = 0.2
_PROXY_TIMEOUT_S = 10
_DID_NOT_STOP = "Ray did not shut down in time, so the server was ended by force"


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _start(options: ServeCommandOptions, app_name: str) -> None:
    logging.getLogger("ray.serve").setLevel(rays_logging_level())
    with phase("starting Ray Serve"):
        serve.start(
            http_options={"host": options.host, "port": options.port},
            logging_config={"log_level": rays_logging_level(quiet="CRITICAL")},
            controller_options={"runtime_env": {"env_vars": proxy.proxy_environment()}},  # The proxies inherit it.
        )
    logger.info("starting %s", "the replica" if options.num_replicas == 1 else f"{options.num_replicas} replicas")
    logging_config = {"log_level": rays_logging_level(), "enable_access_log": False}
    try:
        serve.run(bind(options, max_constructor_retry_count=1), name=app_name, logging_config=logging_config)
    except RuntimeError as error:
        for kind, error_type in {"error": ConfigError, "storage": StorageError}.items():
            if cause := shared_state(app_name, "start").pop(kind, None):
                raise error_type(cause) from None
        cause = str(error).strip().splitlines()[-1]
        raise EngineError(f"the server failed to start: {cause} (OUTRIDER_LOGGING_LEVEL=DEBUG shows more)") from error


def _drain(proxies: list[Any], timeout_s: float) -> str | None:
    """Has the proxies refuse new requests and deliver the open ones. It returns what went wrong, if anything did."""
    deadline = time.monotonic() + timeout_s
    unfinished = dict.fromkeys(proxies, 0)  # This holds each proxy's last count of its requests.
    failure = None
    while unfinished:
        is_out_of_time = time.monotonic() >= deadline
        for actor, call in [(actor, actor.__ray_call__.remote(proxy.drain, is_out_of_time)) for actor in unfinished]:
            try:
                unfinished[actor] = ray.get(call, timeout=_PROXY_TIMEOUT_S)
            except ActorDiedError:
                if unfinished.pop(actor):
                    failure = "a proxy of Serve's was lost during the drain, and its requests were cut off"
            except RayError:
                if is_out_of_time:
                    failure = "a proxy of Serve's did not answer during the drain, so requests may have been cut off"
            else:
                if not unfinished[actor]:
                    del unfinished[actor]
        if is_out_of_time:
            if count := sum(unfinished.values()):
                return f"the drain ran out of time (drain_timeout_s={timeout_s:g}); requests cut off: {count}"
            break
        time.sleep(_DRAIN_POLL_S)
    return failure


def _delete(app_name: str) -> None:
    deadline = time.monotonic() + _CLOSING_S
    with suppress(TimeoutError):  # Serve stops waiting after a minute, but the deletion goes on.
        serve.delete(app_name)
    while app_name in serve.status().applications and time.monotonic() < deadline:
        time.sleep(_DRAIN_POLL_S)
    clear_shared_state(app_name)  # The name is never used again.


def _serve_until_sigterm(options: ServeCommandOptions, is_private: bool, guard: ExitGuard, lines: ReplicaLines) -> None:
    name = f"outrider-{uuid.uuid4().hex[:8]}"
    _start(options, name)
    lines.wait_for_summaries(options.num_replicas)
    watch = ServeWatch(name)
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    host = f"[{options.host}]" if ":" in options.host else options.host
    where = "a private Ray" if is_private else "the Ray cluster"
    model = as_one_line(options.base_names[0])
    print(f"outrider: serving {model} at http://{host}:{options.port}/v1, on {where}", file=sys.stderr)
    while not stopping.wait(_CHECK_EVERY_S):
        watch.check()

    guard.end_within(options.drain_s + _PROXY_TIMEOUT_S + _CLOSING_S, _DID_NOT_STOP)
    watch.check()  # A proxy may have been replaced since the last check.
    for actor in watch.proxies:  # Once the line below is printed, no request gets in.
        ray.wait([actor.__ray_call__.remote(proxy.drain, False)], timeout=_PROXY_TIMEOUT_S)
    print(f"outrider: finishing open requests, for up to {options.drain_s:g} s", file=sys.stderr)
    if failure := _drain(watch.proxies, options.drain_s):
        guard.end_within(_CLOSING_S, failure)
    _delete(name)
    if failure:
        raise EngineError(failure)


def run_server(options: ServeCommandOptions) -> None:
    """Serves until SIGTERM, and returns once the open requests have drained. Ctrl-C does not wait for them.

    It raises EngineError if requests had to be cut off, or if a part of Ray is lost for good.
    """
    _check_port(options.host, options.port)
    # This finds most mistakes before Ray starts. The replica resolves the options again, and logs them.
    config = resolve(options, log_idle_options=False).config
    guard = ExitGuard()
    stdout = sys.stdout
    with ExitStack() as stack:
        stack.callback(guard.cancel)
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints to stdout, which is only for the request log.
        is_private = stack.enter_context(connected())
        lines = stack.enter_context(printing_replica_lines())
        if not is_private:
            if serve.status().proxies:
                raise ConfigError(
                    "Serve is already running on this cluster; "
                    "add outrider.deploy.serve:build_app to its config instead"
                )
            stack.callback(serve.shutdown)
        if not options.disable_log_requests:
            stack.enter_context(printing_request_log(stdout.fileno()))
        try:
            with watching_private_ray(guard, _TEARDOWN_S) if is_private else nullcontext():
                if is_private:  # The weights are downloaded in this process, where the user sees the progress bars.
                    fetch_weights(config.target.source)
                    if config.draft is not None:
                        fetch_weights(config.draft.source)
                _serve_until_sigterm(options, is_private, guard, lines)
        except OutriderError as error:
            guard.end_within(_TEARDOWN_S, str(error))
            raise
        finally:
            guard.end_within(2 * _TEARDOWN_S, _DID_NOT_STOP)
