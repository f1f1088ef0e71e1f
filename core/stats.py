"""Counters."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest

PREDICTION, GRAMMAR = "prediction", "grammar"  # the sources' names


@dataclass(frozen=True, slots=True)
class SourceStats:
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # without what a stop cut off

    def __add__(self, other: "SourceStats") -> "SourceStats":
        return SourceStats(
            self.num_draft_tokens + other.num_draft_tokens, self.num_accepted_tokens + other.num_accepted_tokens
        )

    @property
    def acceptance_rate(self) -> float | None:
        return self.num_accepted_tokens / self.num_draft_tokens if self.num_draft_tokens else None


@dataclass(frozen=True, slots=True)
class SpeculationStats:
    num_drafts: int = 0  # proposals verified: at most one for each sequence and step
    num_draft_tokens: int = 0
    num_emitted_tokens: int = 0  # by those steps, with recovered and bonus tokens, and without what a stop cut off
    num_accepted_tokens_per_pos: tuple[int, ...] = ()
    by_source: dict[str, SourceStats] = field(default_factory=dict, compare=False)

    @staticmethod
    def of_proposal(sources: tuple[str, ...], num_accepted: int, num_emitted: int) -> "SpeculationStats":
        """`sources` names one for each proposed token."""
        kept = sources[: min(num_accepted, num_emitted)]
        by_source = {source: SourceStats(sources.count(source), kept.count(source)) for source in set(sources)}
        by_position = (1,) * num_accepted + (0,) * (len(sources) - num_accepted)
        return SpeculationStats(1, len(sources), num_emitted, by_position, by_source)

    def __add__(self, other: "SpeculationStats") -> "SpeculationStats":
        by_position = zip_longest(self.num_accepted_tokens_per_pos, other.num_accepted_tokens_per_pos, fillvalue=0)
        return SpeculationStats(
            self.num_drafts + other.num_drafts,
            self.num_draft_tokens + other.num_draft_tokens,
            self.num_emitted_tokens + other.num_emitted_tokens,
            tuple(map(sum, by_position)),
            self.by_source | {name: own + self.of_source(name) for name, own in other.by_source.items()},
        )

    def of_source(self, source: str) -> SourceStats:
        return self.by_source.get(source) or SourceStats()

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_tokens_per_pos)

    @property
    def acceptance_rate(self) -> float | None:
        """Accepted over draft tokens; None until something has been drafted."""
        return self.num_accepted_tokens / self.num_draft_tokens if self.num_drafts else None

    @property
    def system_efficiency(self) -> float | None:
        """Tokens emitted over the most that those steps could have emitted."""
        return self.num_emitted_tokens / (self.num_draft_tokens + self.num_drafts) if self.num_drafts else None


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Where the time of some steps went, in seconds."""

    num_steps: int = 0
    num_sequences: int = 0  # added up over the steps, like the tokens that they gained
    num_tokens: int = 0
    draft_s: float = 0.0
    target_s: float = 0.0
    scheduler_s: float = 0.0
    messages_s: float = 0.0  # waiting for a worker, less the time that it computed
    overlapped_s: float = 0.0  # waiting for both workers, which the others therefore count twice

    def __add__(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def __sub__(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(*(getattr(self, name) - getattr(other, name) for name in self.__slots__))

    @property
    def total_s(self) -> float:
        return self.draft_s + self.target_s + self.scheduler_s + self.messages_s - self.overlapped_s


@dataclass(slots=True)
class EngineStats:
    """Totals since the engine started, then its state at this moment."""

    steps_by_size: Counter[int] = field(default_factory=Counter)  # how many steps ran that many tokens
    num_prompt_tokens: int = 0
    num_generation_tokens: int = 0
    num_preemptions: int = 0
    prefix_cache_queries: int = 0  # prompt tokens looked up
    prefix_cache_hits: int = 0
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    decode_times: StepTimes = field(default_factory=StepTimes)  # of the steps that read no prompt

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # the share of the target's blocks that sequences hold
    speculation_by_adapter: dict[str, SpeculationStats] = field(default_factory=dict)  # "" is the base model
