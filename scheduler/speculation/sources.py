"""Gives each sequence its lookups and its adapter's statistics, and keeps what outlives a request."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ...core.messages import SHARED_DRAFT
from ...core.options import SpeculativeConfig
from ...core.requests import PastAnswer
from ..sequence import Sequence
from .acceptance import FIRST_ACCEPTANCE, AcceptanceModel, MovingAverage
from .candidate import Lookup, as_text
from .lookup import ngram
from .lookup.prediction import Prediction
from .lookup.suffix import SuffixMemory

_MAX_ADAPTERS = 2048  # Beyond this many, the statistics of the least recently used adapter are dropped.
_VERSION_SUFFIX = re.compile(r"(?<=.)-v[0-9]+$")  # TRL loads each version of a policy under such a name.


@dataclass(slots=True)
class AdapterStats:
    """What speculation has learnt from the requests of one adapter, or of the base model, with one draft."""

    acceptance: AcceptanceModel
    last_probe: int = 0  # Probes are numbered from 1, across all adapters.


@dataclass(slots=True)
class SequenceSources:
    """The state that speculation keeps for one sequence from step to step."""

    text: str  # These are the committed tokens, from `as_text`.
    lookups: list[Lookup]
    prediction: Prediction | None
    adapter: AdapterStats
    draft_id: str | None  # `adapter` and `async_draft` belong to this draft.
    async_draft: Lookup | None = None  # The draft guessed these during the last verification, and they still apply.


class Sources:
    """The sources of all sequences, with the suffix memory and each adapter's statistics."""

    def __init__(self, config: SpeculativeConfig, draft_source: str | None) -> None:
        self._config = config
        self._draft_source = draft_source
        self._memory: SuffixMemory | None = None
        self.reset_memory(())
        self._draft_hits = MovingAverage(0.99, 16)
        # The key is the adapter's name and the draft's id.
        self._by_adapter: OrderedDict[tuple[str, str], AdapterStats] = OrderedDict()
        self._by_sequence: WeakKeyDictionary[Sequence, SequenceSources] = WeakKeyDictionary()

    @property
    def draft_acceptance(self) -> float:
        """The share of the shared draft's recent guesses that were right, under all adapters."""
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
        sources = self._by_sequence.get(sequence) or self._by_sequence.setdefault(sequence, self._start(sequence))
        if sources.draft_id != sequence.draft_id:
            sources.draft_id = sequence.draft_id
            sources.adapter = self.stats(sequence, sequence.draft_id or SHARED_DRAFT)
            sources.async_draft = None
        return sources

    def stats(self, sequence: Sequence, draft_id: str) -> AdapterStats:
        """Returns what has been learnt under the sequence's adapter with this draft.

        An adapter's versions share this, since in RL each is much like the last and serves only a few requests.
        """
        key = (_VERSION_SUFFIX.sub("", sequence.request.adapter_name), draft_id)
        if key not in self._by_adapter:
            overall = self._draft_hits if draft_id == SHARED_DRAFT else None
            self._by_adapter[key] = AdapterStats(AcceptanceModel(self._draft_source, overall))
        self._by_adapter.move_to_end(key)
        if len(self._by_adapter) > _MAX_ADAPTERS:
            self._by_adapter.popitem(last=False)
        return self._by_adapter[key]

    def set_draft_source(self, draft_source: str) -> None:
        """Names the source of the drafts' guesses. What was learnt of own drafts under another name is dropped."""
        if draft_source != self._draft_source:
            self._draft_source = draft_source
            self._by_adapter = OrderedDict(item for item in self._by_adapter.items() if item[0][1] == SHARED_DRAFT)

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

        if sequence.own_draft is not None and not sequence.prefers_own_draft:
            self.stats(sequence, sequence.own_draft.digest).acceptance.fade()
        stats = self.stats(sequence, sequence.draft_id or SHARED_DRAFT)
        return SequenceSources(as_text(sequence.token_ids), lookups, prediction, stats, sequence.draft_id)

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
