"""Reads the text files that commands are given, and the JSON files of models and adapters."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .errors import ConfigError, ModelError, OutriderError
from .storage_faults import explain


def find_files(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the relative names of the files that match glob patterns, in the order of the patterns."""
    names = (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder)))
    return [name for name in names if os.path.isfile(folder / name)]


def read_text(path: Path) -> str:
    """Reads a text file. It handles a byte-order mark, and the UTF-16 that some Windows tools write."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text") from None


def read_json(path: Path, error_type: type[OutriderError] = ModelError) -> dict[str, Any]:
    """Reads a file that holds a JSON object, and raises `error_type` if it cannot."""
    try:
        content = json.loads(path.read_bytes())  # Given bytes, json handles a byte-order mark and UTF-16.
    except OSError as error:
        raise explain(f"read {path}", error, error_type) from None
    except (ValueError, RecursionError) as error:
        raise error_type(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise error_type(f"{path} must hold a JSON object")
    return content


def read_json_lines(path: Path) -> dict[int, Any]:
    """Reads a JSON Lines file of prompts, and returns its values by line number."""
    rows = {}
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {number}: not valid JSON: {error}") from None
    if not rows:
        raise ConfigError(f"{path} holds no prompts")
    return rows


def read_prompts(path: Path) -> dict[int, dict[str, Any]]:
    """Reads a JSON Lines file of objects with a "prompt" string, and returns them by line number."""
    rows = read_json_lines(path)
    for number, row in rows.items():
        if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
            raise ConfigError(f'{path}, line {number}: needs an object with a "prompt" string')
    return rows
