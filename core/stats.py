"""The counters that an engine reports."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest

# These name the two sources of guesses that no method names.
PREDICTION = "prediction"
GRAMMAR = "grammar"

OTHER_ADAPTERS = "(other)"  # Where counts by adapter are bounded, this name takes the adapters beyond the bound.


@dataclass(frozen=True, slots=True)
class SourceStats:
    """The proposed tokens that are credited to one source."""

    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # This leaves out tokens that a stop cut off.

    def __add__(self, other: "SourceStats") -> "SourceStats":
        return SourceStats(
            self.num_draft_tokens + other.num_draft_tokens, self.num_accepted_tokens + other.num_accepted_tokens
        )

    @property
    def acceptance_rate(self) -> float | None:
        return self.num_accepted_tokens / self.num_draft_tokens if self.num_draft_tokens else None


@dataclass(frozen=True, slots=True)
class SpeculationStats:
    """The proposals of one request, one adapter or the whole engine. The names follow vLLM's metrics."""

    num_drafts: int = 0  # This counts verified proposals, at most one for each sequence and step.
    num_draft_tokens: int = 0
    num_emitted_tokens: int = 0  # These are the accepted, recovered and bonus tokens, less any that a stop cut off.
    num_accepted_tokens_per_pos: tuple[int, ...] = ()
    by_source: dict[str, SourceStats] = field(default_factory=dict, compare=False)
    # These are the tokens that fine-tunes' own drafts proposed. `by_source` counts them too, under their method.
    own_draft: SourceStats = field(default=SourceStats(), compare=False)
    own_draft_digest: str | None = field(default=None, compare=False)  # This own draft was the last to propose.

    @staticmethod
    def of_proposal(sources: tuple[str, ...], num_accepted: int, num_emitted: int) -> "SpeculationStats":
        """Returns the counts of one proposal. `sources` names the source of each of its tokens."""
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
            self.own_draft + other.own_draft,
            other.own_draft_digest or self.own_draft_digest,
        )

    def of_source(self, source: str) -> SourceStats:
        return self.by_source.get(source) or SourceStats()

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_tokens_per_pos)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of proposed tokens that were accepted, or None before the first proposal."""
        return self.num_accepted_tokens / self.num_draft_tokens if self.num_drafts else None

    @property
    def system_efficiency(self) -> float | None:
        """The emitted tokens, as a share of the most that the steps with a proposal could have emitted."""
        return self.num_emitted_tokens / (self.num_draft_tokens + self.num_drafts) if self.num_drafts else None


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Where the time of some steps went, in seconds."""

    num_steps: int = 0
    num_sequences: int = 0  # This is summed over the steps, like num_tokens.
    num_tokens: int = 0
    draft_s: float = 0.0
    target_s: float = 0.0
    scheduler_s: float = 0.0
    messages_s: float = 0.0  # This is the wait for a worker, less the time that it computed.
    overlapped_s: float = 0.0  # The draft or the scheduler worked beside the target, so this is counted twice.
    # The next two are parts of the times above, and say what speculation cost.
    drafting_s: float = 0.0  # This is the calls to the draft, with their messages.
    rejected_s: float = 0.0  # This is the part of the calls to the target that the cost model puts on rejected rows.
    num_rejected_tokens: int = 0

    def __add__(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def __sub__(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(*(getattr(self, name) - getattr(other, name) for name in self.__slots__))

    @property
    def total_s(self) -> float:
        return self.draft_s + self.target_s + self.scheduler_s + self.messages_s - self.overlapped_s


@dataclass(slots=True)
class EngineStats:
    """The totals since the engine started, followed by its state at this moment."""

    steps_by_size: Counter[int] = field(default_factory=Counter)  # The key is a step's number of tokens.
    num_prompt_tokens: int = 0  # A prompt counts once, however many samples it has.
    num_generation_tokens: int = 0
    num_preemptions: int = 0
    prefix_cache_queries: int = 0  # Both count prompt tokens.
    prefix_cache_hits: int = 0
    num_computed_prompt_tokens: int = 0  # The target ran this many, for all samples and after preemptions too.
    lora_cache_queries: int = 0  # Both count requests with an adapter. A hit found it in a slot on arrival.
    lora_cache_hits: int = 0
    lora_loads_by_adapter: Counter[str] = field(default_factory=Counter)  # Both are about the slots on the device.
    lora_evictions_by_adapter: Counter[str] = field(default_factory=Counter)
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    decode_times: StepTimes = field(default_factory=StepTimes)  # This covers the steps that read no prompt.
    prefill_times: StepTimes = field(default_factory=StepTimes)  # This covers all other steps.

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # Sequences hold this share of the target's fullest pool.
    num_kv_blocks: int = 0  # Each pool for full attention has this many, of `block_size` tokens.
    block_size: int = 0
    speculation_by_adapter: dict[str, SpeculationStats] = field(default_factory=dict)  # "" names the base model.

    # The rest is about fine-tunes' own drafts.
    num_draft_loads: int = 0
    num_draft_evictions: int = 0
    num_draft_failures: int = 0  # A failure is a load that the draft actor refused, or a draft that kept crashing it.
    resident_drafts: tuple[str, ...] = ()  # These are digests, with the least recently used one first.
    loading_drafts: tuple[str, ...] = ()
    draft_errors: dict[str, str] = field(default_factory=dict)  # Each draft that is given up has its cause here.
