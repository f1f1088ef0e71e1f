"""Reads the text files that commands are given."""

import json
from pathlib import Path
from typing import Any

from .errors import ConfigError


def read_text(path: Path) -> str:
    """Allows for a byte-order mark, and for the UTF-16 that some Windows tools write."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text") from None


def read_prompts(path: Path) -> dict[int, dict[str, Any]]:
    """JSON Lines of objects with a "prompt" string, by their line numbers."""
    rows = {}
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = rows[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {number}: not valid JSON: {error}") from None
        if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
            raise ConfigError(f'{path}, line {number}: needs an object with a "prompt" string')
    if not rows:
        raise ConfigError(f"{path} holds no prompts")
    return rows
