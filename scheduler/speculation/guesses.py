"""The proposer's working state for one sequence, from when a step is planned until it is committed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.messages import DraftOutput, EarlyExit, Sibling
from ..sequence import Sequence
from .candidate import Lookup
from .merge import ChainToken
from .sources import SequenceSources


class DraftRequest(NamedTuple):
    """What the draft is asked to guess for one sequence."""

    num_tokens: int = 0
    early_exit: EarlyExit | None = None
    is_probe: bool = False  # True if the guess is made only to measure the draft's acceptance.


class SiblingGuess(NamedTuple):
    sibling: Sibling
    source: str
    survival: float  # This is the probability that the chain is accepted up to the sibling, and then the sibling.


@dataclass(eq=False, slots=True)
class Guesses:
    sequence: Sequence
    sources: SequenceSources
    limit: int  # The proposal may have this many tokens.
    # The chain ends with the first token that is not worth verifying. That one is still scored after the step.
    chain: list[ChainToken] = field(default_factory=list)
    num_worth_verifying: int = 0
    request: DraftRequest | None = None
    async_draft: Lookup | None = None  # The draft guessed these for the next step, while this one was verified.
    drafted: DraftOutput = field(default_factory=DraftOutput)  # The draft guessed these for this step.
    siblings: list[SiblingGuess] = field(default_factory=list)  # The policy keeps only those that are proposed.

    @property
    def is_drafted(self) -> bool:
        """True if the draft is asked to guess for this step's proposal. A probe does not count."""
        return self.request is not None and not self.request.is_probe

    @property
    def worth_verifying(self) -> list[ChainToken]:
        return self.chain[: min(self.limit, self.num_worth_verifying)]
