"""The traits of the model on the draft actor."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """All that the scheduler and the target know of a drafter. They go by these traits, and never by its method."""

    method: str  # the name under which the counters credit its tokens
    max_model_len: int
    max_tokens: int  # the most that it guesses for a sequence in one call
    has_cache: bool = True  # True if it keeps a paged KV cache, and so has to read every token of a sequence
    reads_states: bool = False  # True if it guesses from the target's hidden states
    tapped_layers: tuple[int, ...] = ()  # it reads the inputs of these target layers, or with none, the head's input
    tokens_per_pass: int = 1  # how many tokens one pass over its weights guesses for each sequence
