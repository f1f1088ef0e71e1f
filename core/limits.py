"""The size limits of one request. Each lies above real use, and docs/limits.md lists them."""

from collections.abc import Sized
from typing import Annotated, TypeVar

from pydantic import Field

from .errors import RequestError

MAX_BODY_BYTES = 2**24
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**21  # This leaves room for two prompts of a million token ids.
MAX_PROMPTS = 2048
MAX_N = 128
MAX_CHOICES = 8192
MAX_PROMPT_TOKENS = 2**24  # This is the sum over all choices, because each holds a copy of its prompt.
MAX_SALT_CHARACTERS = 1024
MAX_MESSAGES = 2**14
MAX_PAST_CALLS = 2**14
MAX_SANITIZED_TOKENS = 2**14  # Each takes several calls of the tokenizer.

_MAX_ENTRIES = {
    "stop": 256,
    "stop_token_ids": 1024,
    "bad_words": 1024,
    "logit_bias": 2**15,
    "logprob_token_ids": 128,
    "messages": MAX_MESSAGES,
}
_MAX_ENTRY_CHARACTERS = {"stop": 4096, "bad_words": 256}

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first bad item, because errors for a million items would take a gigabyte."""


def check_count(field: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{field} has {count} {what}; the limit is {limit}", field)


def prompt_too_long(max_model_len: int, detail: str, field: str = "prompt") -> RequestError:
    """Returns the error for a prompt that does not fit the context.

    Clients recognise this error by its words, and then shorten the prompt or choose another model. LiteLLM looks for
    the opening words, and LangChain for "prompt is too long" or OpenAI's code.
    """
    return RequestError(
        f"This model's maximum context length is {max_model_len} tokens, and the prompt is too long: {detail} "
        f"(context_length_exceeded, max_model_len={max_model_len})",
        field,
    )


def check_sizes(fields: dict[str, object]) -> None:
    """Checks the lengths of the fields that have limits. It runs before validation, so it ignores wrong types."""
    for field, limit in _MAX_ENTRIES.items():
        given = fields.get(field)
        entries = [given] if isinstance(given, str) else given
        if isinstance(entries, Sized):
            check_count(field, len(entries), "entries", limit)
        if field in _MAX_ENTRY_CHARACTERS and isinstance(entries, list | tuple):
            longest = max((len(entry) for entry in entries if isinstance(entry, str)), default=0)
            check_count(field, longest, "characters in one entry", _MAX_ENTRY_CHARACTERS[field])


def max_text_characters(max_model_len: int) -> int:
    """Returns the length of the longest text that will be tokenized.

    No real text has 16 characters a token. Tokenizing takes about a second and 100 MB for each million characters.
    """
    return max(2**21, 16 * max_model_len)
