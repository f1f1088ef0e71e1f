"""Sets how much Outrider logs and where to, and reports the progress of slow phases."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import ConfigError

logger = logging.getLogger(__name__)

LINE_PREFIX = "outrider: "

_LEVEL_VARIABLES = ("OUTRIDER_LOGGING_LEVEL", "VLLM_LOGGING_LEVEL")
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_REMIND_EVERY_S = 15.0


def logging_level() -> str:
    """Returns the name of the level that the environment asks for."""
    for variable in _LEVEL_VARIABLES:
        if value := os.environ.get(variable, "").strip():
            if value.upper() not in _LEVELS:
                raise ConfigError(f"{variable}={value!r} is not one of {', '.join(_LEVELS)}")
            return value.upper()
    return "INFO"


def rays_logging_level(quiet: str = "WARNING") -> str:
    """Returns the level for Ray's and Serve's own logs. It is `quiet` unless Outrider's is DEBUG."""
    return "INFO" if logging_level() == "DEBUG" else quiet


def configure_logging() -> None:
    """Makes the logger `outrider` write to stderr. A level or a handler that the program has set takes precedence."""
    package = logging.getLogger("outrider")
    if package.level == logging.NOTSET:
        package.setLevel(logging_level())
    if not package.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{LINE_PREFIX}%(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)  # The program may configure its logging later.
        package.addHandler(handler)


@contextmanager
def phase(activity: str) -> Iterator[None]:
    """Logs an activity, such as "loading the weights", as it begins and then at intervals until it ends."""
    started = time.monotonic()
    ended = threading.Event()

    def remind() -> None:
        while not ended.wait(_REMIND_EVERY_S):
            logger.info("still %s, after %.0f s", activity, time.monotonic() - started)

    logger.info("%s", activity)
    threading.Thread(target=remind, name="outrider-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
