"""Every private name of Ray's that Outrider uses, each behind a function of our own.

Ray has no public call for any of these, and may move them in any release. So pyproject.toml allows only the releases
that have been run, and tests/cluster/test_ray_internals.py says which name has moved when that bound is raised.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants, ray_logging, worker
from ray._private.utils import read_ray_address
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.experimental import internal_kv

_KV_NAMESPACE = b"outrider"
KV_TIMEOUT_S = 10


def started_cluster_address() -> str | None:
    """Returns the address that `ray start` left on this machine, which a bare `ray.init()` would join."""
    return read_ray_address()


@contextmanager
def loopback_node_address() -> Iterator[None]:
    """Makes 127.0.0.1 the address of a node that this process starts.

    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does the same, but Ray reads that variable only when it is imported.
    """
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


@contextmanager
def taking_worker_lines(prefix: str, take: Callable[[str], None]) -> Iterator[None]:
    """Passes `take` the workers' stderr lines that begin with `prefix`. Ray goes on printing all their other lines."""
    dispatcher = ray_logging.global_worker_stdstream_dispatcher
    rays_handlers = dispatcher.handlers

    def handle(batch: dict[str, Any]) -> None:
        for is_taken, lines in groupby(batch["lines"], lambda line: batch["is_err"] and line.startswith(prefix)):
            if is_taken:
                for line in lines:
                    take(line)
            else:
                rest = batch | {"lines": list(lines)}
                for _, handler in rays_handlers:
                    handler(rest)

    dispatcher.handlers = [("outrider", handle)]
    try:
        yield
    finally:
        dispatcher.handlers = rays_handlers


def remove_exit_hooks() -> None:
    """Keeps Ray from calling its head when this process exits, or dies of an exception."""
    atexit.unregister(worker.shutdown)
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook


def disable_auto_init() -> None:
    """Makes a Ray call without a connection fail. It would otherwise start a new Ray, with Ray's default settings."""
    auto_init_hook.enable_auto_connect = False


def is_worker() -> bool:
    """True in the process of an actor or a task, and False in a driver."""
    return bool(worker.global_worker.mode == ray.WORKER_MODE)


def forget_auth_token() -> None:
    """Makes Ray read its authentication token again. It otherwise keeps the first one that this process found."""
    AuthenticationTokenLoader.instance().reset_cache()


def _gcs_client() -> Any:
    """Returns the client for Ray's head. Its methods take a time limit, which the functions of `internal_kv` lack."""
    return internal_kv.internal_kv_get_gcs_client()


def _node() -> Any:
    return worker._global_node


def ended_node_processes() -> dict[str, int]:
    """Returns the exit status of the GCS and of the raylet that this process started, for each that has ended."""
    statuses = {name: process.returncode for name, process in _node().dead_processes()}
    return {name: statuses[name] for name in ("gcs_server", "raylet") if name in statuses}


def live_node_pids() -> list[int]:
    """Returns the ids of the processes that this process started for its node, and that still run."""
    return [process.pid for _, process in _node().live_processes()]


def logs_folder() -> str:
    """Returns the folder of Ray's logs on this node."""
    return str(_node().get_logs_dir_path())


def serve_controller() -> Any:
    return ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")


def ask_serve_details(controller: Any) -> Any:
    """Returns a reference to Serve's `ServeInstanceDetails` as a dict. `serve.status` would wait without a limit."""
    return controller.get_serve_instance_details.remote()


def ask_serve_proxies(controller: Any) -> Any:
    """Returns a reference to the proxies' actor handles, by node id."""
    return controller.get_proxies.remote()


def kv_get(key: bytes) -> bytes | None:
    """Reads from the key-value store of Ray's head, which outlasts every actor."""
    value: bytes | None = _gcs_client().internal_kv_get(key, _KV_NAMESPACE, timeout=KV_TIMEOUT_S)
    return value


def kv_get_many(keys: list[bytes]) -> dict[bytes, bytes]:
    return dict(_gcs_client().internal_kv_multi_get(keys, _KV_NAMESPACE, timeout=KV_TIMEOUT_S))


def kv_put(key: bytes, value: bytes, overwrite: bool = True) -> None:
    _gcs_client().internal_kv_put(key, value, overwrite, _KV_NAMESPACE, timeout=KV_TIMEOUT_S)


def kv_delete(key: bytes) -> None:
    _gcs_client().internal_kv_del(key, False, _KV_NAMESPACE, timeout=KV_TIMEOUT_S)


def kv_keys(prefix: bytes) -> list[bytes]:
    return list(_gcs_client().internal_kv_keys(prefix, _KV_NAMESPACE, timeout=KV_TIMEOUT_S))
