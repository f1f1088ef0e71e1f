"""Turns a sample's tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from ..core.requests import TextOptions

_CONTEXT_TOKENS = 6
_INCOMPLETE = "\ufffd"


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.added = self.tokenizer.get_added_tokens_decoder()


class Detokenizer:
    """A token's text can depend on its neighbours, so each is decoded after the one before, and the difference kept."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], options: TextOptions) -> None:
        self._vocabulary, self._options = vocabulary, options
        # The prompt's last whole characters. Half of one at its very end is not part of the output.
        tails = (list(prompt_ids[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._context = next((tail for tail in tails if not self._decode(tail).endswith(_INCOMPLETE)), [])
        self._pending: list[int] = []  # tokens that so far end in half a character

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._vocabulary.tokenizer.decode(token_ids, skip_special_tokens=self._options.skip_special_tokens)
        return text

    def add(self, token_id: int) -> str:
        added = self._vocabulary.added
        if (token := added.get(token_id)) is not None:
            if token.special and self._options.skip_special_tokens:
                return ""
            after_added = not self._pending and bool(self._context) and self._context[-1] in added
            if after_added and not self._options.spaces_between_special_tokens:
                self._context = [token_id]
                return str(token.content)
        self._pending.append(token_id)
        text = self.peek()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def peek(self) -> str:
        """The text of the pending tokens as it stands."""
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # Byte-fallback decoders spoil a whole run of bytes when its last character is incomplete.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)
