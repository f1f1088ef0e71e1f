"""Turns a sample's tokens into text as they come."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from tokenizers import Tokenizer

from ..core.requests import OwnTokens, TextOptions, Token

_CONTEXT_TOKENS = 6
_INCOMPLETE = "\ufffd"


class Vocabulary:
    """A tokenizer's spelling of each token id, with any changes that an adapter's tokenizer makes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._changed: dict[int, Token] = {}
        self._added = {token_id: token.special for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        self._decoder: Any = tokenizer.decoder

    def changed_by(self, own: OwnTokens) -> "Vocabulary":
        vocabulary = copy(self)
        vocabulary._changed = own.changed
        vocabulary._decoder = own.decoder
        return vocabulary

    def changes_to(self, other: "Vocabulary") -> OwnTokens:
        size = 1 + max(max(side.tokenizer.get_vocab().values()) for side in (self, other))
        return OwnTokens({i: token for i in range(size) if (token := other.token(i)) != self.token(i)}, other._decoder)

    def token(self, token_id: int) -> Token:
        if token_id in self._changed:
            return self._changed[token_id]
        return Token(self.tokenizer.id_to_token(token_id), token_id in self._added, self._added.get(token_id, False))

    def decode(self, spellings: list[str]) -> str:
        return str(self._decoder.decode(spellings)) if self._decoder else " ".join(spellings)


class Detokenizer:
    """A token's text can depend on its neighbours, so each is decoded after the one before, and the difference kept."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], options: TextOptions) -> None:
        self._vocabulary = vocabulary.changed_by(options.own_tokens) if options.own_tokens else vocabulary
        self._options = options
        # The first context is the prompt's last whole characters. Half of one at its end is not output.
        last = [self._vocabulary.token(token_id) for token_id in prompt_ids[-_CONTEXT_TOKENS:]]
        tails = (last[start:] for start in range(len(last)))
        self._context = next((tail for tail in tails if not self._decode(tail).endswith(_INCOMPLETE)), [])
        self._pending: list[Token] = []  # These tokens so far end in half a character.

    def _is_skipped(self, token: Token) -> bool:
        return token.is_special and self._options.skip_special_tokens and token.spelling not in self._options.shown

    def _decode(self, tokens: list[Token]) -> str:
        return self._vocabulary.decode([t.spelling for t in tokens if t.spelling and not self._is_skipped(t)])

    def add(self, token_id: int) -> str:
        """Takes the next token, and returns the whole characters that it completes."""
        if self._is_skipped(token := self._vocabulary.token(token_id)):
            return ""
        after_added = not self._pending and bool(self._context) and self._context[-1].is_added
        if token.is_added and after_added and not self._options.spaces_between_special_tokens:
            self._context = [token]
            return token.spelling or ""
        self._pending.append(token)
        text = self.peek()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def peek(self) -> str:
        """Returns the text of the pending tokens as it stands."""
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # Byte-fallback decoders spoil a whole run of bytes when its last character is incomplete.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)
