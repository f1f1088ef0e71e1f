"""Gives each sequence its lookups and its judge, and keeps what outlives a request."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ...core.options import SpeculativeConfig
from ...core.requests import PastAnswer
from ..sequence import Sequence
from . import ngram
from .judge import Judge, Record
from .opinion import Lookup, spell
from .prediction import Prediction
from .suffix import SuffixMemory

_MAX_RECORDS = 2048
_FIRST_LENGTH = 128  # of an answer, until some have finished


@dataclass(slots=True)
class Guesser:
    """What the policy keeps for one sequence."""

    text: str  # its tokens, spelled
    lookups: list[Lookup]
    prediction: Prediction | None
    judge: Judge
    ahead: Lookup | None = None  # the draft's guesses, if it went ahead during the last step and was right to

    def expected_tokens(self, sequence: Sequence) -> float:
        """How many more it will write. One that has outrun its adapter's usual answers should go on for a while."""
        done, usual = sequence.num_output, self.judge.adapter.lengths.given(_FIRST_LENGTH)
        return min(sequence.request.stopping.max_tokens - done, max(usual - done, done / 2))


class Sources:
    def __init__(self, config: SpeculativeConfig, draft_source: str | None) -> None:
        self._config, self._draft_source = config, draft_source
        self._memory: SuffixMemory | None = None
        self.reset_memory(())
        self.everyone = Record()
        self._records: OrderedDict[str | None, Record] = OrderedDict()  # by digest, least recently used first
        self._guessers: WeakKeyDictionary[Sequence, Guesser] = WeakKeyDictionary()

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        if (config := self._config).remembers:
            depth, count = config.suffix_decoding_max_tree_depth, config.suffix_decoding_max_cached_requests
            self._memory = SuffixMemory(depth, count)
            for request, output_ids in answers:
                self._memory.add(request.owner, spell(request.prompt_ids + output_ids), len(output_ids))

    def of(self, sequence: Sequence) -> Guesser:
        return self._guessers.get(sequence) or self._guessers.setdefault(sequence, self._start(sequence))

    def _start(self, sequence: Sequence) -> Guesser:
        request = sequence.request
        lookups: list[Lookup] = []
        prediction = None
        if request.prediction_ids:  # first, since a token that several sources guess is credited to the first
            prediction = Prediction(spell(request.prompt_ids), spell(request.prediction_ids))
            lookups.append(prediction.look_up)
        if self._memory is not None:
            lookups.append(partial(self._memory.look_up, request.owner))
        if (lengths := self._config.lookup_lengths) is not None:
            lookups.append(partial(ngram.look_up, shortest=lengths[0], longest=lengths[1]))

        digest = request.adapter.digest if request.adapter else None
        record = self._records.setdefault(digest, Record(self.everyone))
        self._records.move_to_end(digest)
        if len(self._records) > _MAX_RECORDS:
            self._records.popitem(last=False)
        return Guesser(spell(sequence.token_ids), lookups, prediction, Judge(record, self._draft_source))

    def follow(self, sequence: Sequence, ahead: Lookup | None) -> None:
        """Takes in the sequence's new tokens."""
        guesser = self.of(sequence)
        guesser.text += spell(sequence.token_ids[len(guesser.text) :])
        guesser.ahead = ahead if ahead and any(ahead(guesser.text)) else None
        if guesser.prediction is not None:
            guesser.prediction.follow(guesser.text)
        if sequence.ending.finish:
            guesser.judge.adapter.lengths.add(sequence.num_output)
            if self._memory is not None:
                self._memory.add(sequence.request.owner, guesser.text, sequence.num_output)
