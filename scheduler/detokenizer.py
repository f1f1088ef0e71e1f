"""Turns a sample's tokens into text as they come."""

import codecs
import re
from collections.abc import Sequence
from copy import copy
from typing import Any

from tokenizers import Tokenizer

from ..core.requests import OwnTokens, TextOptions, Token

_CONTEXT_TOKENS = 6
_MAX_CHARACTER_BYTES = 4
_REPLACEMENT = "\ufffd"  # A decoder writes this for invalid bytes, and for a character that is not yet complete.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A tokenizer's spelling of each token id, with any changes that an adapter's tokenizer makes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._changed: dict[int, Token] = {}
        self._added = {token_id: token.special for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        self._decoder: Any = tokenizer.decoder
        # Both caches fill as tokens come, and so have at most an entry for each token of the vocabulary.
        self._tokens: dict[int, Token] = {}
        self._lone_texts: dict[str, str] = {}  # This has the text of a spelling that is decoded alone.

    def changed_by(self, own: OwnTokens) -> "Vocabulary":
        vocabulary = copy(self)
        vocabulary._changed = own.changed
        vocabulary._decoder = own.decoder
        vocabulary._lone_texts = {}
        return vocabulary

    def changes_to(self, other: "Vocabulary") -> OwnTokens:
        size = 1 + max(max(side.tokenizer.get_vocab().values()) for side in (self, other))
        return OwnTokens({i: token for i in range(size) if (token := other.token(i)) != self.token(i)}, other._decoder)

    def token(self, token_id: int) -> Token:
        if token_id in self._changed:
            return self._changed[token_id]
        if (token := self._tokens.get(token_id)) is None:
            spelling = self.tokenizer.id_to_token(token_id)
            token = self._tokens[token_id] = Token(spelling, token_id in self._added, self._added.get(token_id, False))
        return token

    def decode(self, spellings: list[str]) -> str:
        if len(spellings) != 1:
            return self._decode(spellings)
        if (text := self._lone_texts.get(spellings[0])) is None:
            text = self._lone_texts[spellings[0]] = self._decode(spellings)
        return text

    def _decode(self, spellings: list[str]) -> str:
        return str(self._decoder.decode(spellings)) if self._decoder else " ".join(spellings)


class _ByteFallback:
    """Gathers byte-fallback tokens, such as `<0xE4>`, into whole characters.

    The decoder must never get part of one, since it then replaces every byte of the run, valid or not.
    """

    def __init__(self) -> None:
        self.pending: list[str] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._is_invalid = False  # True from an invalid byte to the end of its run.

    def add(self, spelling: str) -> list[str]:
        """Takes a token's spelling, and returns the spellings that can now be decoded."""
        if (byte := _BYTE_TOKEN.fullmatch(spelling)) is None:
            self._utf8.reset()
            self._is_invalid = False
            return [_REPLACEMENT for _ in self._take()] + [spelling]
        self.pending.append(spelling)
        if not self._is_invalid:
            try:
                return self._take() if self._utf8.decode(bytes.fromhex(byte[1])) else []
            except UnicodeDecodeError:
                self._is_invalid = True
        return [_REPLACEMENT for _ in self._take()]

    def _take(self) -> list[str]:
        taken = self.pending
        self.pending = []
        return taken


class Detokenizer:
    """A token's text can depend on its neighbours, so each is decoded after the one before, and the difference kept.

    Only a few tokens are ever decoded at once, so the cost of a token does not grow with the text.
    """

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], options: TextOptions) -> None:
        self._vocabulary = vocabulary.changed_by(options.own_tokens) if options.own_tokens else vocabulary
        self._options = options
        self._bytes = _ByteFallback() if self._vocabulary.decode(["<0x41>"]) == "A" else None
        last = [self._vocabulary.token(token_id) for token_id in prompt_ids[-_CONTEXT_TOKENS:]]
        self._is_after_added = bool(last) and last[-1].is_added
        # Each entry of the window holds the spellings of one token, or those of one character's byte-fallback tokens.
        self._window = [[token.spelling] for token in last if token.spelling and not self._is_skipped(token)][-1:]
        if self._decode().endswith(_REPLACEMENT):  # The output does not complete half a character of the prompt.
            self._window = [[_REPLACEMENT]]
        self._num_shown = len(self._decode())  # This many characters of the window's text are final.
        self._held = ""

    def _is_skipped(self, token: Token) -> bool:
        return token.is_special and self._options.skip_special_tokens and token.spelling not in self._options.shown

    def _decode(self) -> str:
        return self._vocabulary.decode([spelling for entry in self._window for spelling in entry])

    def add(self, token_id: int) -> str:
        """Takes the next token, and returns the whole characters that it completes."""
        token = self._vocabulary.token(token_id)
        if not token.spelling or self._is_skipped(token):
            return ""
        is_between_added = token.is_added and self._is_after_added and not self.peek()
        self._is_after_added = token.is_added
        if not (spellings := self._bytes.add(token.spelling) if self._bytes else [token.spelling]):
            return ""
        self._window.append(spellings)
        text = self._decode()[self._num_shown :]
        if is_between_added and not self._options.spaces_between_special_tokens:
            text = token.spelling
        # A byte-level token may end inside a character. All that comes before that character is final.
        self._held = _REPLACEMENT if text.endswith(_REPLACEMENT) else ""
        del self._window[: -_MAX_CHARACTER_BYTES if self._held else -1]
        self._num_shown = len(self._decode()) - len(self._held)
        return text.removesuffix(self._held)

    def peek(self) -> str:
        """Returns the text that is held back, as it reads if no token follows."""
        return self._held + _REPLACEMENT * len(self._bytes.pending if self._bytes else ())
