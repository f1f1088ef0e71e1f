"""Gives each sequence its lookups and its adapter's statistics, and keeps what outlives a request."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ...core.options import SpeculativeConfig
from ...core.requests import PastAnswer
from ..sequence import Sequence
from .acceptance import FIRST_ACCEPTANCE, AcceptanceModel, MovingAverage
from .candidate import Lookup, as_text
from .lookup import ngram
from .lookup.prediction import Prediction
from .lookup.suffix import SuffixMemory

_MAX_ADAPTERS = 2048  # Beyond this many, the statistics of the least recently used adapter are dropped.


@dataclass(slots=True)
class AdapterStats:
    """What speculation has learnt from the requests of one adapter, or of the base model."""

    acceptance: AcceptanceModel
    last_probe: int = 0  # Probes are numbered from 1, across all adapters.


@dataclass(slots=True)
class SequenceSources:
    """The state that speculation keeps for one sequence from step to step."""

    text: str  # These are the committed tokens, from `as_text`.
    lookups: list[Lookup]
    prediction: Prediction | None
    adapter: AdapterStats
    async_draft: Lookup | None = None  # The draft guessed these during the last verification, and they still apply.


class Sources:
    """The sources of all sequences, with the suffix memory and each adapter's statistics."""

    def __init__(self, config: SpeculativeConfig, draft_source: str | None) -> None:
        self._config = config
        self._draft_source = draft_source
        self._memory: SuffixMemory | None = None
        self.reset_memory(())
        self._draft_hits = MovingAverage(0.99, 16)
        self._by_adapter: OrderedDict[str | None, AdapterStats] = OrderedDict()  # The key is the adapter's digest.
        self._by_sequence: WeakKeyDictionary[Sequence, SequenceSources] = WeakKeyDictionary()

    @property
    def draft_acceptance(self) -> float:
        """The share of the draft's recent guesses that were right, under all adapters."""
        return self._draft_hits.given(FIRST_ACCEPTANCE)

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
        stats = self._by_adapter.setdefault(digest, AdapterStats(AcceptanceModel(self._draft_source, self._draft_hits)))
        self._by_adapter.move_to_end(digest)
        if len(self._by_adapter) > _MAX_ADAPTERS:
            self._by_adapter.popitem(last=False)
        return SequenceSources(as_text(sequence.token_ids), lookups, prediction, stats)

    def advance(self, sequence: Sequence, async_draft: Lookup | None) -> None:
        """Takes in the tokens that a step has added to the sequence."""
        sources = self.of(sequence)
        sources.text += as_text(sequence.token_ids[len(sources.text) :])
        sources.async_draft = async_draft if async_draft and any(async_draft(sources.text)) else None
        if sources.prediction is not None:
            sources.prediction.follow(sources.text)
        finish = sequence.stop_checker.finish
        if self._memory is not None and finish is not None and finish.reason in ("stop", "length"):
            self._memory.add(sequence.request.owner, sources.text, sequence.num_output)
