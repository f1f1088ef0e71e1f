"""Guesses from earlier answers: what most often followed the text's suffixes there, above all the long ones."""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from math import log

from ..candidate import Candidate

MAX_ENTRIES = 2**22  # An entry has 20 bytes, and a token takes one for each length of suffix.
_SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_VOTERS = 64  # Only this many of the latest occurrences of a suffix vote.
_MAX_HOPS = 128  # A search follows at most this many links.
_NEGLIGIBLE = 0.05  # Shorter suffixes are not searched for less than this share of the vote.
# This is taken off the log-odds, since a new answer differs from the old ones more than they do from each other.
_DOUBT = 0.7


class SuffixMemory:
    """A hash table in a ring buffer, from an owner and a suffix to the token that followed.

    Each entry links to the previous one of its bucket.
    Entries are numbered as they come, and those below a floor are forgotten.
    """

    def __init__(self, longest: int, max_answers: int, max_entries: int = MAX_ENTRIES) -> None:
        self._suffix_lengths = [length for length in _SUFFIX_LENGTHS if length < longest] + [longest]
        self._max_answers = max_answers
        self._max_entries = max_entries
        self._keys, self._followers, self._links = array("q"), array("I"), array("q")
        self._latest = array("q", [-1]) * max(1, max_entries // 4)  # This holds each bucket's latest entry.
        self._answers: deque[int] = deque()  # This holds the number of each answer's first entry.
        self._count = self._floor = 0

    def add(self, owner: Hashable, text: str, num_output: int) -> None:
        """Stores an answer. Its prompt is only the context of its first tokens, and can never be guessed."""
        self._answers.append(self._count)
        for at in range(len(text) - num_output, len(text)):
            for length in self._suffix_lengths:
                if length <= at:
                    self._store(hash((owner, text[at - length : at])), ord(text[at]))
        while self._answers and (len(self._answers) > self._max_answers or self._answers[0] < self._oldest_kept):
            self._answers.popleft()
        self._floor = self._answers[0] if self._answers else self._count

    @property
    def _oldest_kept(self) -> int:
        return self._count - self._max_entries

    def _store(self, key: int, follower: int) -> None:
        bucket, index = key % len(self._latest), self._count % self._max_entries
        if index == len(self._keys):
            for column in (self._keys, self._followers, self._links):
                column.append(0)
        self._keys[index], self._followers[index], self._links[index] = key, follower, self._latest[bucket]
        self._latest[bucket] = self._count
        self._count += 1

    def _followers_of(self, key: int) -> list[int]:
        """Returns the tokens that followed a suffix, the latest first."""
        followers: list[int] = []
        number = self._latest[key % len(self._latest)]
        for _ in range(_MAX_HOPS):
            if number < self._floor or len(followers) == _VOTERS:
                break
            index = number % self._max_entries
            if self._keys[index] == key:
                followers.append(self._followers[index])
            number = self._links[index]
        return followers

    def look_up(self, owner: Hashable, text: str) -> Iterator[Candidate]:
        while (candidate := self._guess(owner, text)) is not None:
            yield candidate
            text = text[-self._suffix_lengths[-1] :] + chr(candidate.token_id)

    def _guess(self, owner: Hashable, text: str) -> Candidate | None:
        """Votes on the next token. A suffix's share grows with its occurrences, and shorter ones get the rest."""
        shares: defaultdict[int, float] = defaultdict(float)
        left = 1.0
        num_closest = 0
        for length in reversed(self._suffix_lengths):
            if length <= len(text) and (followers := self._followers_of(hash((owner, text[-length:])))):
                votes = Counter(followers)
                num_closest = num_closest or len(followers)
                for token_id, count in votes.items():
                    shares[token_id] += left * count / (len(followers) + len(votes))
                if (left := left * len(votes) / (len(followers) + len(votes))) < _NEGLIGIBLE:
                    break
        if not shares:
            return None
        token_id = max(shares, key=shares.__getitem__)
        share = shares[token_id]
        support = min(4, num_closest.bit_length())
        return Candidate("suffix", token_id, log(share / (1 - share)) - _DOUBT, (int(4 * share), support))
