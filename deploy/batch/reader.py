"""Reads a batch file line by line, in memory that does not grow with the file."""

import codecs
import hashlib
import io
import json
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

from ...api import storage
from ...api.openai.errors import ApiError
from ...api.openai.json_size import json_excess
from ...core.errors import ConfigError
from .formats import CustomId, LineBody, read_id, read_request
from .locations import open_to_read

MAX_LINE_CHARACTERS = 2**24

# Bytes that cannot be decoded become a lone surrogate, which fails only the line that holds it.
_MARK_UNDECODABLE = "outrider-mark-undecodable"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True, slots=True)
class Line:
    """One input line: either its parsed JSON in `fields`, or in `error` the reason why it cannot be used."""

    number: int  # The file's lines are numbered from 1, and blank lines count.
    custom_id: CustomId | None = None
    fields: dict[str, Any] | None = None
    error: str | None = None

    def body(self) -> LineBody:
        """Returns the line's request, or raises the error that goes into its output line."""
        if self.fields is None or self.error is not None:
            raise ApiError(400, str(self.error))
        return read_request(self.fields)


def _texts(location: str) -> Iterator[tuple[int, str | None]]:
    """Yields the number and text of each line that is not blank. The text of a line that is too long is None."""
    with storage.explaining(f"read {location}", ConfigError), open_to_read(location) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors=_MARK_UNDECODABLE)
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                while (rest := text.readline(MAX_LINE_CHARACTERS)) and not rest.endswith("\n"):
                    pass
                yield number, None
            elif line := line.strip().lstrip("\ufeff"):  # Concatenated files have a byte order mark at each join.
                yield number, line


def input_digests(location: str) -> Iterator[str]:
    """Yields a digest of the texts and numbers of the file's first lines: of none, of one, and so on."""
    digest = hashlib.sha256()
    yield digest.hexdigest()
    for numbered in _texts(location):
        digest.update(ascii(numbered).encode())
        yield digest.hexdigest()


def input_digest(location: str) -> str:
    return deque(input_digests(location), maxlen=1).pop()


def _parse(number: int, text: str | None) -> Line:
    if text is None:
        return Line(number, error=f"the line is longer than {MAX_LINE_CHARACTERS} characters")
    if text in ("[", "{"):
        return Line(number, error="the line begins indented JSON, but each request must be one whole line (JSON Lines)")
    if excess := json_excess(text):
        return Line(number, error=f"the line {excess}")
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeEncodeError:
        return Line(number, error="the line is not valid text in the file's encoding (UTF-8, -16 or -32)")
    except ValueError as error:
        return Line(number, error=f"the line is not valid JSON: {getattr(error, 'msg', 'a number is too long')}")
    if not isinstance(fields, dict) or (custom_id := read_id(fields)) is None:
        return Line(number, error="the line must be a JSON object with a custom_id, which is a string or a number")
    return Line(number, custom_id, fields)


def read_lines(location: str) -> Iterator[Line]:
    """Yields each line that is not blank. A line that repeats an earlier custom_id is yielded as an error."""
    # SQLite keeps an unnamed database in a temporary file, so the ids seen so far take no memory.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER)")
        for number, text in _texts(location):
            line = _parse(number, text)
            if line.custom_id is not None:
                key = ascii(line.custom_id)
                if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
                    [first] = seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
                    line = Line(number, line.custom_id, error=f"the custom_id was already used on line {first}")
            yield line
