"""The traits of the model on the draft actor."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """All that the scheduler and the target know of a drafter. They go by these traits, and never by its method.

    scheduler/draft_cache.py explains what follows from `has_cache` and `reads_states`.
    """

    method: str  # The counters credit its tokens to this name.
    max_model_len: int  # It guesses nothing beyond this many tokens of text.
    max_tokens: int  # It guesses at most this many tokens for a sequence in one call.
    has_cache: bool = True  # True if it keeps a paged KV cache, and so has to read every token of a sequence.
    reads_states: bool = False  # True if it guesses from the target's hidden states.
    # It reads the inputs of these target layers, or with none, the head's input. For a target with n layers, n stands
    # for the last layer's output, and n + 1 for that output after the final norm.
    tapped_layers: tuple[int, ...] = ()
    tokens_per_pass: int = 1  # One pass over its weights guesses this many tokens for each sequence.
    # To guess at all, it fills this many cache positions after the newest token, however few guesses are wanted.
    num_lookahead: int = 0
