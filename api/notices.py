"""Logs each warning about requests only once, because every request might otherwise repeat it."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


@lru_cache(256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
