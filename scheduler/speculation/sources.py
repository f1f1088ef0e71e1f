"""Gives each sequence its lookups and its acceptance model, and keeps what outlives a request."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ...core.options import SpeculativeConfig
from ...core.requests import PastAnswer
from ..sequence import Sequence
from .acceptance import AcceptanceModel, AcceptanceStats
from .candidate import Lookup, as_text
from .lookup import ngram
from .lookup.prediction import Prediction
from .lookup.suffix import SuffixMemory

_MAX_ADAPTERS = 2048  # Beyond this many, the statistics of the least recently used adapter are dropped.


@dataclass(slots=True)
class SequenceSources:
    """The state that speculation keeps for one sequence from step to step."""

    text: str  # These are the committed tokens, from `as_text`.
    lookups: list[Lookup]
    prediction: Prediction | None
    acceptance: AcceptanceModel
    async_draft: Lookup | None = None  # The draft guessed these during the last verification, and they still apply.


class Sources:
    """The sources of all sequences, with the suffix memory and each adapter's statistics."""

    def __init__(self, config: SpeculativeConfig, draft_source: str | None) -> None:
        self._config = config
        self._draft_source = draft_source
        self._memory: SuffixMemory | None = None
        self.reset_memory(())
        self.overall = AcceptanceStats()
        self._by_adapter: OrderedDict[str | None, AcceptanceStats] = OrderedDict()  # The key is the adapter's digest.
        self._by_sequence: WeakKeyDictionary[Sequence, SequenceSources] = WeakKeyDictionary()

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        config = self._config
        if config.remembers:
            self._memory = SuffixMemory(
                config.suffix_decoding_max_tree_depth, config.suffix_decoding_max_cached_requests
            )
            for request, output_ids in answers:
                self._memory.add(request.owner, as_text(request.prompt_ids + output_ids), len(output_ids))

    def of(self, sequence: Sequence) -> SequenceSources:
        return self._by_sequence.get(sequence) or self._by_sequence.setdefault(sequence, self._start(sequence))

    def _start(self, sequence: Sequence) -> SequenceSources:
        request = sequence.request
        # The order matters, since a token that several sources guess is credited to the first.
        lookups: list[Lookup] = []
        prediction = None
        if request.prediction_ids:
            prediction = Prediction(as_text(request.prompt_ids), as_text(request.prediction_ids))
            lookups.append(prediction.look_up)
        if self._memory is not None:
            lookups.append(partial(self._memory.look_up, request.owner))
        if (lengths := self._config.lookup_lengths) is not None:
            lookups.append(partial(ngram.look_up, shortest=lengths[0], longest=lengths[1]))

        digest = request.adapter.digest if request.adapter else None
        stats = self._by_adapter.setdefault(digest, AcceptanceStats(self.overall))
        self._by_adapter.move_to_end(digest)
        if len(self._by_adapter) > _MAX_ADAPTERS:
            self._by_adapter.popitem(last=False)
        acceptance = AcceptanceModel(stats, self._draft_source)
        return SequenceSources(as_text(sequence.token_ids), lookups, prediction, acceptance)

    def advance(self, sequence: Sequence, async_draft: Lookup | None) -> None:
        """Takes in the tokens that a step has added to the sequence."""
        sources = self.of(sequence)
        sources.text += as_text(sequence.token_ids[len(sources.text) :])
        sources.async_draft = async_draft if async_draft and any(async_draft(sources.text)) else None
        if sources.prediction is not None:
            sources.prediction.follow(sources.text)
        if sequence.stop_checker.finish:
            sources.acceptance.adapter.answer_length.add(sequence.num_output)
            if self._memory is not None:
                self._memory.add(sequence.request.owner, sources.text, sequence.num_output)
