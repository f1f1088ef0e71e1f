"""Opens locations, which are either local paths or URLs such as s3://bucket/key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from ..core.errors import ConfigError, OutriderError, first_line


def is_url(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    return location.rstrip("/") if is_url(location) else str(Path(os.path.expanduser(location)).absolute())


def open_store(location: str) -> tuple[Any, str]:
    """Returns an fsspec file system, and the location's path in it."""
    if not is_url(location):
        return fsspec.filesystem("file", auto_mkdir=True), absolute(location)
    protocol, _, path = location.partition("://")
    if protocol != "s3":
        raise ConfigError(f"{location} is neither a local path nor an s3:// URL")
    try:
        return fsspec.filesystem("s3", use_listings_cache=False), path
    except ImportError:
        raise ConfigError(f"{location} needs the s3fs package, which Outrider's s3 extra installs") from None


@contextmanager
def explaining(action: str, error_type: type[OutriderError]) -> Iterator[None]:
    """Turns any failure of the storage into an `error_type` that reads "cannot ACTION: reason"."""
    try:
        yield
    except OutriderError:
        raise
    except Exception as error:  # botocore's errors share no base class with the file system's.
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else first_line(error)
        raise error_type(f"cannot {action}: {reason}") from error
