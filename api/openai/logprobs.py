"""Formats log-probabilities for the endpoints that generate."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..outputs import Logprob

LogprobTable = dict[int, Logprob]

_FLOOR = -9999.0  # This stands for minus infinity, which JSON cannot express.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR


def _best(table: LogprobTable, count: int) -> list[int]:
    """Returns the `count` likeliest token ids, or all of them if `count` is negative."""
    ranked = sorted(table, key=lambda token_id: table[token_id].rank)
    return ranked if count < 0 else ranked[:count]


def as_prompt_logprobs(tables: Sequence[LogprobTable | None]) -> list[dict[int, dict[str, Any]] | None]:
    def entry(value: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(value.logprob), "rank": value.rank, "decoded_token": value.decoded_token}

    return [None if table is None else {i: entry(value) for i, value in table.items()} for table in tables]


class LogprobWriter:
    def __init__(self, tokenizer: Any, count: int, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._count = count
        self._as_ids = as_ids

    def _text(self, token_id: int, table: LogprobTable | None) -> str:
        """Returns the token's text. The first token of an echoed prompt has no table, so it is decoded here."""
        return (table[token_id].decoded_token or "") if table else str(self._tokenizer.decode([token_id]))

    def _name(self, token_id: int, table: LogprobTable | None) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._text(token_id, table)

    def _bytes(self, token_id: int, table: LogprobTable) -> list[int]:
        text = self._text(token_id, table)
        if "\ufffd" in text:  # The token is part of a character, so only its vocabulary entry has its bytes.
            piece = self._tokenizer.convert_ids_to_tokens(token_id)
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return [int(byte[1], 16)]
            if all(character in _BYTE_OF for character in piece):
                return [_BYTE_OF[character] for character in piece]
        return list(text.encode())

    def for_completion(
        self, token_ids: Sequence[int], tables: Sequence[LogprobTable | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """Returns a completion's `logprobs` field, and the text offset after these tokens."""
        result: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, table in zip(token_ids, tables, strict=True):
            top = None
            if table is not None:
                # Two ids can have the same text. The list is reversed so that the likelier one keeps the key.
                listed = reversed(list(dict.fromkeys([*_best(table, self._count), token_id])))
                top = dict(reversed({self._name(i, table): _finite(table[i].logprob) for i in listed}.items()))
            result["tokens"].append(self._name(token_id, table))
            result["token_logprobs"].append(None if table is None else _finite(table[token_id].logprob))
            result["top_logprobs"].append(top)
            result["text_offset"].append(offset)
            offset += len(self._text(token_id, table))
        return result, offset

    def for_chat(self, token_ids: Sequence[int], tables: Sequence[LogprobTable]) -> dict[str, Any]:
        """Returns a chat choice's `logprobs` field."""

        def entry(token_id: int, table: LogprobTable) -> dict[str, Any]:
            logprob = _finite(table[token_id].logprob)
            return {"token": self._name(token_id, table), "logprob": logprob, "bytes": self._bytes(token_id, table)}

        content = [
            {**entry(token_id, table), "top_logprobs": [entry(i, table) for i in _best(table, self._count)]}
            for token_id, table in zip(token_ids, tables, strict=True)
        ]
        return {"content": content}

    def for_token_ids(self, token_ids: Sequence[int], tables: Sequence[LogprobTable]) -> dict[str, Any]:
        """Returns the `logprobs` field of /inference/v1/generate. Each top list starts with the sampled token."""

        def entry(token_id: int, table: LogprobTable) -> dict[str, Any]:
            value = table[token_id]
            # A client of a vLLM before 0.32 reads the id from `token`.
            names = {"token_id": token_id, "token": f"token_id:{token_id}"}
            return names | {"logprob": _finite(value.logprob), "rank": value.rank}

        content = []
        for token_id, table in zip(token_ids, tables, strict=True):
            listed = dict.fromkeys([token_id, *_best(table, self._count)])
            content.append({**entry(token_id, table), "top_logprobs": [entry(i, table) for i in listed]})
        return {"content": content}
