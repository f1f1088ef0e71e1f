"""Reads a batch file line by line, in memory that does not grow with the file."""

import codecs
import hashlib
import io
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

from ...api import storage
from ...api.openai.errors import ApiError
from ...api.openai.json_size import json_excess
from ...api.openai.protocol import ChatBody, CompletionBody
from ...core.errors import ConfigError

MAX_LINE_CHARACTERS = 2**24
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}

# Bytes that cannot be decoded become a lone surrogate, which fails only the line that holds it.
_MARK_DAMAGE = "outrider-mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # in the file, from 1, with blank lines counted
    custom_id: str | None = None
    fields: dict[str, Any] | None = None
    fault: str | None = None

    def body(self) -> ChatBody | CompletionBody:
        if self.fields is None or self.fault is not None:
            raise ApiError(400, str(self.fault))
        if self.fields.get("method", "POST") != "POST":
            raise ApiError(400, "method must be POST", "method")
        if (body_type := _BODIES.get(str(self.fields.get("url")))) is None:
            raise ApiError(400, f"url must be {' or '.join(_BODIES)}", "url")
        body = body_type.model_validate(self.fields.get("body"))
        if body.stream:
            raise ApiError(400, "a batch cannot be streamed", "stream")
        return body


def _texts(location: str) -> Iterator[tuple[int, str | None]]:
    """The lines that are not blank. One that is too long is None."""
    store, path = storage.open_store(location)
    with storage.explaining(f"read {location}", ConfigError), store.open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors=_MARK_DAMAGE)
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                while (rest := text.readline(MAX_LINE_CHARACTERS)) and not rest.endswith("\n"):
                    pass
                yield number, None
            elif line := line.strip().lstrip("\ufeff"):  # files that were joined have a mark at each seam
                yield number, line


def survey(location: str) -> tuple[int, str]:
    """How many requests there are, and a digest of them and their line numbers."""
    digest, count = hashlib.sha256(), 0
    for numbered in _texts(location):
        digest.update(ascii(numbered).encode())
        count += 1
    return count, digest.hexdigest()


def _parse(number: int, text: str | None) -> Line:
    if text is None:
        return Line(number, fault=f"the line is longer than {MAX_LINE_CHARACTERS} characters")
    if excess := json_excess(text):
        return Line(number, fault=f"the line {excess}")
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeEncodeError:
        return Line(number, fault="the line is not valid text in the file's encoding (UTF-8, -16 or -32)")
    except ValueError as error:
        return Line(number, fault=f"the line is not valid JSON: {getattr(error, 'msg', 'a number is too long')}")
    if not isinstance(fields, dict) or not isinstance(fields.get("custom_id"), str) or not fields["custom_id"]:
        return Line(number, fault="the line must be a JSON object with a custom_id string")
    return Line(number, fields["custom_id"], fields)


def read_lines(location: str) -> Iterator[Line]:
    # A database without a name is a temporary file, so the ids seen so far take no memory.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER)")
        for number, text in _texts(location):
            line = _parse(number, text)
            if line.custom_id is not None:
                key = ascii(line.custom_id)
                if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
                    [first] = seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
                    line = Line(number, line.custom_id, fault=f"the custom_id was already used on line {first}")
            yield line
