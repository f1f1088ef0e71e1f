"""Follows one sample through its grammar, and looks ahead along guesses that may yet be rejected."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from llguidance import LLMatcher

from ..core.requests import Request

_MAX_REASON = 500


@dataclass(frozen=True, slots=True)
class Compiled:
    start: LLMatcher  # before any token; each sample takes a copy
    end_bits: int  # the tokens with which the matcher itself marks an end


def reason(error: str) -> str:
    """One line from a message of llguidance's, without the excerpt of the grammar that it may go on to show."""
    lines = takewhile(lambda line: not re.match(r"\s*\d+ \||<non-verbose/>", line), error.splitlines())
    text = " ".join(" ".join(lines).split())[:_MAX_REASON]
    return "no text can match it" if text == "NoExtensionBias" else text


def mask_of(token_ids: Iterable[int]) -> int:
    return sum(1 << token_id for token_id in token_ids)


def next_mask(matcher: LLMatcher) -> int:
    return int.from_bytes(matcher.compute_bitmask(), "little")


class GrammarMatcher:
    """A mask is an integer with a bit for each allowed token. It depends on the tokens before it and nothing else."""

    def __init__(self, compiled: Compiled, request: Request) -> None:
        assert request.grammar is not None
        self._compiled, self._size = compiled, request.grammar.vocab_size
        self._text_bits = ((1 << self._size) - 1) & ~compiled.end_bits & ~mask_of(request.stopping.end_token_ids)
        self._ending_ids = request.stopping.ending_ids
        self._ending_bits = mask_of(self._ending_ids)
        self._own: LLMatcher | None = None
        self._output: list[int] = []
        self._ahead: tuple[int, ...] = ()  # the guesses that the matcher has read after the output
        self._masks: dict[tuple[int, ...], int] = {}  # by guesses
        self.error: str | None = None

    def _move(self, guesses: tuple[int, ...]) -> LLMatcher:
        if self._own is None:
            self._own, self._ahead = self._compiled.start.deep_copy(), ()
            if self._output:
                self._own.consume_tokens(self._output)
        pairs = enumerate(zip(self._ahead, guesses, strict=False))
        kept = next((index for index, (read, guess) in pairs if read != guess), min(len(self._ahead), len(guesses)))
        if kept < len(self._ahead):
            self._own.rollback(len(self._ahead) - kept)
        if kept < len(guesses):
            self._own.consume_tokens(list(guesses[kept:]))
        self._ahead = guesses
        return self._own

    def _compute(self, guesses: tuple[int, ...]) -> int:
        for _ in range(2):  # an error is final for a matcher, and an earlier guess may have caused it
            matcher = self._move(guesses)
            mask = next_mask(matcher) & self._text_bits
            if not matcher.is_error():
                return mask | self._ending_bits if matcher.is_accepting() else mask
            self._own = None
        if not guesses:
            self.error = f"the grammar cannot be followed: {reason(matcher.get_error())}"
        return 0

    def mask(self, guesses: tuple[int, ...] = ()) -> int:
        """Each of the guesses must be allowed. Nothing is after one that ends the text."""
        if guesses not in self._masks:
            self._masks[guesses] = 0 if guesses and guesses[-1] in self._ending_ids else self._compute(guesses)
        return self._masks[guesses]

    def masks(self, proposal: tuple[int, ...]) -> tuple[bytes, ...]:
        length = -(-self._size // 8)
        return tuple(self.mask(proposal[:count]).to_bytes(length, "little") for count in range(len(proposal) + 1))

    def add(self, token_id: int) -> bool:
        """Takes a committed token, and returns whether nothing can follow it."""
        if token_id in self._ending_ids:
            return True
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if mask and path[:1] == (token_id,)}
        if self._own is None or self._ahead[:1] != (token_id,):
            self._move((token_id,))
        self._ahead = self._ahead[1:]
        self._output.append(token_id)
        return self.mask() == self._ending_bits and self._move(()).is_accepting()


def only_token(mask: int) -> int | None:
    return mask.bit_length() - 1 if mask.bit_count() == 1 else None
