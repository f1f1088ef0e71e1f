"""Joins a running Ray cluster, or starts a private one that stays on loopback."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from ..core.errors import ConfigError, first_line
from ..core.logs import phase, rays_logging_level
from . import ray_internals
from .forks import refuse_in_forked_child

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # A head sends a report even with statistics off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address 127.0.0.1.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Serve warns about its own calls.
    "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore::DeprecationWarning"),
}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the context."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _triton_cache(user_home: Path) -> dict[str, str]:
    """Returns the setting that keeps Triton's cache in the user's home.

    Triton would otherwise make its cache in the temporary home, and compile every kernel again at each start.
    """
    is_chosen = "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ
    if is_chosen or not os.access(user_home, os.W_OK):
        return {}
    return {"TRITON_CACHE_DIR": str(user_home / ".triton" / "cache")}


@contextmanager
def _temporary_home() -> Iterator[str]:
    """Yields a new folder. It is also removed if the process exits while a daemon thread is inside the context."""
    name = tempfile.mkdtemp(prefix="outrider-home-")
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # A forked child runs its parent's exit handlers too.
            shutil.rmtree(name, ignore_errors=True)

    atexit.register(remove)
    try:
        yield name
    finally:
        remove()
        atexit.unregister(remove)


@contextmanager
def private_ray_settings() -> Iterator[dict[str, str]]:
    """Yields the environment to start a local Ray in. It names a temporary home, which lasts as long as the context."""
    with _temporary_home() as name:
        home = Path(name)
        user_home = Path.home()
        # Without this file, Ray's head asks the clouds' metadata addresses where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        (home / ".ray").mkdir(mode=0o700)
        (home / ".ray" / "auth_token").touch(mode=0o600)
        (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))
        # Links keep the user's caches, credentials and packages where the workers look for them.
        for entry in user_home.glob(".*"):
            if entry.name != ".ray":
                (home / entry.name).symlink_to(entry)

        ray_internals.forget_auth_token()
        try:
            with ray_internals.loopback_node_address():
                yield {**_LOCAL_ENVIRONMENT, **_triton_cache(user_home), "HOME": name}
        finally:
            ray_internals.forget_auth_token()


def _exit_on_signal(number: int, _: object) -> None:
    """Unwinds the main thread, so that each engine is closed."""
    sys.exit(128 + number)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Takes SIGTERM back from `ray.init`, whose handler would kill a local Ray while engines still use it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or _exit_on_signal)  # SIG_DFL is 0.


class _Connection:
    """This process's connection to Ray, which its engines share. A connection that the user made is left open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._num_users = 0
        self._teardown = ExitStack()
        self._is_private = False

    @contextmanager
    def use(self) -> Iterator[bool]:
        refuse_in_forked_child()
        with self._lock:
            if not ray.is_initialized():
                self._connect()
            self._num_users += 1
        try:
            yield self._is_private
        finally:
            with self._lock:
                self._num_users -= 1
                if not self._num_users:
                    self._is_private = False
                    self._teardown.close()

    def _connect(self) -> None:
        address = os.environ.get("RAY_ADDRESS") or ray_internals.started_cluster_address()
        self._is_private = address in (None, "local")
        level = logging.getLevelNamesMapping()[rays_logging_level()]
        activity = "starting a private Ray" if self._is_private else f"joining the Ray cluster at {address}"
        with phase(activity), ExitStack() as stack:
            environment = stack.enter_context(private_ray_settings()) if self._is_private else {}
            stack.callback(ray.shutdown, wait_for_processes=True)
            try:
                with _environment(environment), _keeping_sigterm():
                    if self._is_private:
                        ray.init("local", include_dashboard=False, logging_level=level)
                    else:
                        ray.init(address, logging_level=level)
            except Exception as error:
                goal = "start a local Ray" if self._is_private else f"join the Ray cluster at {address}"
                raise ConfigError(f"cannot {goal}: {first_line(error)}") from error
            self._teardown.push(stack.pop_all())
        atexit.register(ray_internals.disable_auto_init)  # A daemon thread may call Ray after its exit handler has run.


connected = _Connection().use
"""A context in which Ray is connected. It yields True if that Ray is a private one, which Outrider started."""
