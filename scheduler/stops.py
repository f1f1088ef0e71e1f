"""Decides, token by token, where a sample ends and how much of its text may be shown."""

from collections import deque

from ..core.repetition import RepetitionDetectionParams
from ..core.requests import Finish, Stopping
from .detokenizer import Detokenizer


class _RepetitionDetector:
    """Follows an output, and tells when its end is several copies of one pattern."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._min_size = max(1, params.min_pattern_size)
        self._num_repeats = params.min_count - 1
        self._recent: deque[int] = deque(maxlen=params.max_pattern_size)  # The newest token comes first.
        # For each size, this many of the newest tokens in a row equal the token that far before them.
        self._matches: dict[int, int] = {}

    def add(self, token_id: int) -> bool:
        sizes = (size for size, earlier in enumerate(self._recent, 1) if earlier == token_id and size >= self._min_size)
        self._matches = {size: self._matches.get(size, 0) + 1 for size in sizes}
        self._recent.appendleft(token_id)
        return any(count >= size * self._num_repeats for size, count in self._matches.items())


class StopChecker:
    """It applies one sample's stop rules. `finish` is set once the sample has ended."""

    def __init__(self, stopping: Stopping, detokenizer: Detokenizer | None) -> None:
        self._stopping = stopping
        self._detokenizer = detokenizer
        self._num_tokens = 0
        self._repetition = _RepetitionDetector(stopping.repetition) if stopping.repetition else None
        # The last characters could begin a stop string, so they are shown only once they turn out not to.
        self._num_held_back = max(map(len, stopping.stop_strings), default=1) - 1
        self._unshown = ""
        self.finish: Finish | None = None

    def add(self, token_id: int, completes_grammar: bool = False) -> None:
        rules = self._stopping
        self._num_tokens += 1
        if token_id in rules.end_token_ids:
            self.finish = Finish("stop")
        elif token_id in rules.stop_token_ids:
            self.finish = Finish("stop", token_id)
        hide_token = self.finish is not None and not rules.include_stop
        if self.finish is None and completes_grammar:
            self.finish = Finish("stop")
        if self.finish is None and self._num_tokens >= rules.max_tokens:
            self.finish = Finish("length")
        is_looping = self._repetition is not None and self._repetition.add(token_id)
        if self.finish is None and is_looping and self._num_tokens >= rules.min_tokens:
            self.finish = Finish("repetition", "repetition_detected")
        if self._detokenizer is None:
            return

        checked = len(self._unshown)
        if not hide_token:
            self._unshown += self._detokenizer.add(token_id)
        if self.finish is not None:
            self._unshown += self._detokenizer.peek()
        if rules.stop_strings and self._num_tokens >= rules.min_tokens:
            self._cut_at_stop_string(checked)

    def _cut_at_stop_string(self, checked: int) -> None:
        """Ends the sample at a stop string, if one reaches past the `checked` characters of the unshown text."""
        found = [
            (start + len(stop), start, stop)
            for stop in self._stopping.stop_strings
            if (start := self._unshown.find(stop, max(0, checked - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)  # The stop string that is complete first wins.
            self._unshown = self._unshown[: end if self._stopping.include_stop else start]
            self.finish = Finish("stop", stop)

    def take_text(self) -> str:
        """Returns the new text that no later token can take back."""
        cut = len(self._unshown) if self.finish else max(0, len(self._unshown) - self._num_held_back)
        text, self._unshown = self._unshown[:cut], self._unshown[cut:]
        return text
