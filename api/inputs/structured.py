"""Translates structured output settings into a Lark grammar for llguidance, which the scheduler compiles."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ...core.errors import RequestError, first_line
from ...core.structured_outputs import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**18
ANY_TEXT = "/(?s:.*)/"
SOME_SPACE = r"/[ \n]{1,4}/?"
# This allows deep indentation. Without a bound, a model that wants to stop writing JSON writes spaces for ever.
_WHITESPACE = r"[ \t]{1,4}|(\r?\n){1,2}[ \t]{0,40}"
_BLANK_LINES = re.compile(r"\n\s{64,}")  # llguidance's converter takes quadratic time over such runs.
_FIELD = "structured_outputs"


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The markers around a model's reasoning. The reasoning comes before the answer, and no grammar constrains it."""

    opener: str
    closer: str
    is_open: bool = False  # True if the prompt already ends with the opener.


def _check_size(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        limit = f"the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise RequestError(f"the schema or grammar has {len(text)} characters; {limit}", _FIELD)
    return text


def literal(text: str) -> str:
    """Returns the text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: str | Mapping[str, Any], spacing: StructuredOutputsParams | None = None) -> str:
    """Returns the right side of a Lark rule that matches JSON of this schema."""
    options: dict[str, Any] = {"whitespace_pattern": (spacing and spacing.whitespace_pattern) or _WHITESPACE}
    if spacing and spacing.disable_any_whitespace:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        parsed = json.loads(_check_size(schema)) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise ValueError("it is not an object")
        return "%json " + json.dumps({**parsed, "x-guidance": options}, ensure_ascii=False, allow_nan=False)
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the schema is not valid JSON: {first_line(error)}", _FIELD) from None


def answer_rule(params: StructuredOutputsParams) -> str | None:
    """Returns the right side of a Lark rule for the answer, or None for a grammar, which has rules of its own."""
    if params.is_json:
        return json_rule({"type": "object"} if params.json is None else params.json, params)
    if params.regex is not None:
        return f"/{regex_to_lark(_encodable(_check_size(params.regex)))}/" if params.regex else '""'
    return " | ".join(map(literal, params.choice)) if params.choice else None


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the schema or grammar is not valid Unicode: {error.reason}", _FIELD) from None
    return text


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(_BLANK_LINES.sub("\n", grammar))
    except Exception as error:  # The converter raises plain Exceptions.
        raise RequestError(f"the grammar is neither Lark nor GBNF: {first_line(error)}", _FIELD) from None


def marker_rule(marker: str, special_ids: Mapping[str, int]) -> str:
    """Returns the Lark expression for a marker such as `<think>`.

    A special token is given by its id, because no text matches one. Other markers are given as text, because llguidance
    cannot roll back an ordinary token that was given by id.
    """
    return f"<[{special_ids[marker]}]>" if marker in special_ids else literal(marker)


def through_marker(name: str, marker: str, special_ids: Mapping[str, int]) -> str:
    """Returns two rules: `name` is any text up to and including the marker, and `NAME` is any text without it."""
    free = name.upper()
    without = f"{free}: {ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})\n"
    if marker in special_ids:
        return f"{name}: {free} <[{special_ids[marker]}]>\n{without}"
    return f"{name}[lazy]: {ANY_TEXT} {literal(marker)}\n{without}"


def grammar_source(params: StructuredOutputsParams, reasoning: Reasoning | None, special_ids: Mapping[str, int]) -> str:
    """Returns the grammar in llguidance's JSON form. With `reasoning`, free text may come before the answer."""
    rule = answer_rule(params)
    lark = _as_lark(_check_size(params.grammar or "")) if rule is None else _check_size(f"start: {rule}")
    grammars = [{"name": "answer", "lark_grammar": _encodable(lark)}]
    if reasoning is not None:
        thought = f"thought {SOME_SPACE}"
        if not reasoning.is_open:
            thought = f"({marker_rule(reasoning.opener, special_ids)} {thought})?"
        outer = f"start: {thought} @answer\n{through_marker('thought', reasoning.closer, special_ids)}"
        grammars.insert(0, {"name": "reasoned", "lark_grammar": outer})
    return json.dumps({"grammars": grammars})
