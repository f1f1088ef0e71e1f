"""The prefix cache's keys. Two sequences get the same key for a position only if they compute the same up to it."""

import hashlib
from array import array
from typing import NamedTuple

from ..core.requests import Request

NEVER = 2**31  # An activated LoRA starts at this position if the prompt does not invoke it.


def adapter_start(request: Request) -> int:
    """Returns the first position to which the request's LoRA applies.

    As in PEFT, an activated LoRA starts at the first token of the last invocation in the prompt.
    """
    if request.adapter is None or not (invocation := request.adapter.invocation_ids):
        return 0
    prompt = request.prompt_ids
    starts = reversed(range(len(prompt) - len(invocation) + 1))
    return next((start for start in starts if prompt[start : start + len(invocation)] == invocation), NEVER)


class CacheScope(NamedTuple):
    """All that decides, besides the tokens, with whom a sequence shares the cached blocks of one model."""

    namespace: tuple[object, ...] = ()
    adapter: str | None = None  # This is the adapter's digest.
    adapter_start: int = 0  # The blocks before this position are the base model's, unless the next field is True.
    changes_prefix: bool = False
    # A request's samples share the tokens before this position, which is that of the prompt's last. It is 0 for n=1.
    fork_at: int = 0
    lookahead: int = 0  # A position's content also depends on this many tokens after it.

    @staticmethod
    def of_target(request: Request, arrival: int, prefix_caching: bool) -> "CacheScope":
        """Without prefix caching, a request's samples still share its prompt, in a namespace of their own."""
        namespace = (request.cache_salt, None if prefix_caching else arrival)
        fork_at = len(request.prompt_ids) - 1 if request.n > 1 else 0
        if (adapter := request.adapter) is None:
            return CacheScope(namespace, fork_at=fork_at)
        return CacheScope(namespace, adapter.digest, adapter_start(request), adapter.changes_prefix, fork_at)

    def of_draft(self, draft_id: str, reads_states: bool) -> "CacheScope":
        """A draft's scope includes the adapter only if the target's states go into its cache."""
        namespace = (draft_id, *self.namespace)
        if reads_states:
            return self._replace(namespace=namespace, lookahead=1)
        return CacheScope(namespace, fork_at=self.fork_at)


def _chained(key: bytes, more: bytes) -> bytes:
    return hashlib.sha256(key + more).digest()


class PrefixKeys:
    """The keys of one sequence in one model. Each covers all the text before some position."""

    def __init__(self, token_ids: list[int], block_size: int, scope: CacheScope) -> None:
        self._token_ids = token_ids
        self._block_size = block_size
        self._scope = scope
        root = (scope.namespace, scope.adapter if scope.changes_prefix else None)
        self._keys = [_chained(b"", repr(root).encode())]  # Key i covers the first i blocks.

    def of_block(self, index: int) -> bytes:
        while (known := len(self._keys) - 1) <= index:
            self._keys.append(self._extended(known, (known + 1) * self._block_size))
        return self._keys[index + 1]

    def before(self, position: int) -> bytes:
        """Returns the key of the tokens before a position, which may lie within a block."""
        index, num_tokens = divmod(position, self._block_size)
        key = self.of_block(index - 1)
        return self._extended(index, position) if num_tokens else key

    def _extended(self, index: int, end: int) -> bytes:
        """Returns the key that adds this block's tokens, up to position `end`, to the blocks before it."""
        scope = self._scope
        key = self._keys[index]
        if scope.adapter is not None and index == scope.adapter_start // self._block_size:
            key = _chained(key, repr((scope.adapter, scope.adapter_start)).encode())
        return _chained(key, array("I", self._token_ids[index * self._block_size : end + scope.lookahead]).tobytes())
