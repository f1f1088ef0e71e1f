"""Guesses from earlier answers: what most often followed the text's endings there, above all the long ones."""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from math import log

from .opinion import Opinion

MAX_ENTRIES = 2**22  # 20 bytes each; a token takes one for each length of ending
_ENDINGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_VOTERS = 64  # the latest occurrences of an ending
_MAX_HOPS = 128
_NEGLIGIBLE = 0.05
_DOUBT = 0.7  # in log-odds: a new answer differs from the old ones more than they do from each other


class SuffixMemory:
    """A ring of (hash of an owner and an ending, the token that followed), in which each entry links to the last one
    of its bucket. Entries are numbered as they come, and those below a floor are forgotten.
    """

    def __init__(self, longest: int, max_answers: int, max_entries: int = MAX_ENTRIES) -> None:
        self._endings = [length for length in _ENDINGS if length < longest] + [longest]
        self._max_answers, self._max_entries = max_answers, max_entries
        self._keys, self._followers, self._links = array("q"), array("I"), array("q")
        self._latest = array("q", [-1]) * max(1, max_entries // 4)  # by bucket
        self._answers: deque[int] = deque()  # the number of each one's first entry
        self._count = self._floor = 0

    def add(self, owner: Hashable, text: str, num_output: int) -> None:
        """Only the answer's tokens can ever be guessed. The prompt's end is only the context of the first few."""
        self._answers.append(self._count)
        for at in range(len(text) - num_output, len(text)):
            for length in self._endings:
                if length <= at:
                    self._store(hash((owner, text[at - length : at])), ord(text[at]))
        while self._answers and (len(self._answers) > self._max_answers or self._answers[0] < self._oldest_kept):
            self._answers.popleft()
        self._floor = self._answers[0] if self._answers else self._count

    @property
    def _oldest_kept(self) -> int:
        return self._count - self._max_entries

    def _store(self, key: int, follower: int) -> None:
        bucket, slot = key % len(self._latest), self._count % self._max_entries
        if slot == len(self._keys):
            for column in (self._keys, self._followers, self._links):
                column.append(0)
        self._keys[slot], self._followers[slot], self._links[slot] = key, follower, self._latest[bucket]
        self._latest[bucket] = self._count
        self._count += 1

    def _followers_of(self, key: int) -> list[int]:
        """The latest first."""
        followers: list[int] = []
        number = self._latest[key % len(self._latest)]
        for _ in range(_MAX_HOPS):
            if number < self._floor or len(followers) == _VOTERS:
                break
            slot = number % self._max_entries
            if self._keys[slot] == key:
                followers.append(self._followers[slot])
            number = self._links[slot]
        return followers

    def look_up(self, owner: Hashable, text: str) -> Iterator[Opinion]:
        while (opinion := self._guess(owner, text)) is not None:
            yield opinion
            text = text[-self._endings[-1] :] + chr(opinion.token_id)

    def _guess(self, owner: Hashable, text: str) -> Opinion | None:
        """An ending keeps a share of the vote that grows with its occurrences. Shorter ones get the rest."""
        shares: defaultdict[int, float] = defaultdict(float)
        left, num_closest = 1.0, 0
        for length in reversed(self._endings):
            if length <= len(text) and (followers := self._followers_of(hash((owner, text[-length:])))):
                votes, num_closest = Counter(followers), num_closest or len(followers)
                for token_id, count in votes.items():
                    shares[token_id] += left * count / (len(followers) + len(votes))
                if (left := left * len(votes) / (len(followers) + len(votes))) < _NEGLIGIBLE:
                    break
        if not shares:
            return None
        token_id = max(shares, key=shares.__getitem__)
        share, support = shares[token_id], min(4, num_closest.bit_length())
        return Opinion("suffix", token_id, log(share / (1 - share)) - _DOUBT, (int(4 * share), support))
