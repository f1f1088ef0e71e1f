"""Packs examples into one row of tokens, in which a prefix that several of them share appears only once.

Prompts for one fine-tune mostly begin with the same instructions or documents, so this spares much of the arithmetic.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .examples import Example

# Attention's cost grows with the square of a pack's length, so a step's examples are split at about this many tokens.
PACK_TOKENS = 1024
_ROOT = -1


@dataclass(slots=True)
class Pack:
    """The prefix tree of some examples. Each node is a token, and comes after its parent in the lists."""

    examples: list[Example] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    answer_nodes: list[int] = field(default_factory=list)  # These nodes predict the examples' answer tokens, in order.
    _nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # The key is a node's parent and its token.

    def _shared_path(self, example: Example) -> list[int]:
        """Returns the nodes of the longest prefix of the example that the pack already holds."""
        path = [_ROOT]
        for token_id in example.input_ids:
            if (node := self._nodes.get((path[-1], token_id))) is None:
                break
            path.append(node)
        return path[1:]

    def has_room_for(self, example: Example) -> bool:
        """True if the pack stays short, or if the example is long and shares most of its tokens with the pack."""
        length = len(example.input_ids)
        return len(self.token_ids) + length - len(self._shared_path(example)) <= max(PACK_TOKENS, length * 3 // 2)

    def add(self, example: Example) -> None:
        path = self._shared_path(example)
        for token_id in example.input_ids[len(path) :]:
            node = self._nodes[path[-1] if path else _ROOT, token_id] = len(self.token_ids)
            self.token_ids.append(token_id)
            self.positions.append(len(path))
            path.append(node)
        self.examples.append(example)
        self.answer_nodes += path[len(example.prompt_ids) - 1 :]

    def attention_mask(self) -> Tensor:
        """Returns [num_nodes, num_nodes], which is True where the column is the row's node or one of its ancestors."""
        mask = torch.eye(len(self.token_ids), dtype=torch.bool)
        for (parent, _), node in self._nodes.items():
            if parent != _ROOT:
                mask[node] |= mask[parent]
        return mask


def packs(examples: Iterable[Example], shares_prefixes: bool) -> Iterator[Pack]:
    """Yields packs that hold the examples in their order. Without `shares_prefixes`, each holds a single one."""
    pack = Pack()
    for example in examples:
        if pack.examples and not (shares_prefixes and pack.has_room_for(example)):
            yield pack
            pack = Pack()
        pack.add(example)
    if pack.examples:
        yield pack
