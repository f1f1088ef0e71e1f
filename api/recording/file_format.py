"""The content of a file of recorded answers, which is one JSON object."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import msgspec
from tokenizers import Tokenizer

from ...core.errors import ConfigError
from ..engine.identity import digest

FORMAT_VERSION = 1

_TokenIds = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]


class Answer(msgspec.Struct, frozen=True):
    """One sample that a server has generated. The prompt's ids include the chat template."""

    prompt_ids: _TokenIds
    answer_ids: _TokenIds
    temperature: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


class Origin(msgspec.Struct, frozen=True):
    """What generated the answers of one file. The names only serve messages."""

    model: str
    tokenizer_digest: str  # This is the model's tokenizer, even if the adapter adds tokens to it.
    vocab_size: int  # This counts an adapter's added tokens.
    adapter_name: str | None
    adapter_digest: str | None


class AnswerFile(msgspec.Struct, frozen=True):
    origin: Origin
    answers: list[Answer]


def tokenizer_digest(tokenizer_json: str) -> str:
    """Returns a digest of what each id means. The rest of the JSON may differ between releases of transformers."""
    return digest(json.dumps(sorted(Tokenizer.from_str(tokenizer_json).get_vocab().items())))


def encode_file(origin: Origin, answers: Sequence[bytes]) -> bytes:
    """Returns a file's content, given each answer as JSON."""
    # Unlike msgspec, json can escape the lone surrogates that a name may hold.
    header = msgspec.Raw(json.dumps(msgspec.structs.asdict(origin)))
    return msgspec.json.encode({"version": FORMAT_VERSION, "origin": header, "answers": [*map(msgspec.Raw, answers)]})


def decode_file(content: bytes, name: str) -> AnswerFile:
    """Parses a file. It raises ConfigError if a newer release wrote it, and another ValueError if it is damaged."""
    fields = json.loads(content)
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(f"{name} has format version {version}; this release reads {FORMAT_VERSION}")
    if version != FORMAT_VERSION:
        raise ValueError("it has no valid format version")
    try:
        file = msgspec.convert(fields, AnswerFile)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    if any(max(answer.prompt_ids + answer.answer_ids) >= file.origin.vocab_size for answer in file.answers):
        raise ValueError("it has a token id outside the vocabulary")
    return file
