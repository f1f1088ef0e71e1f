"""Warnings about requests, which would flood the log if each request repeated them."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


@lru_cache(256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
