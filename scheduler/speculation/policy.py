"""The decisions that a proposer leaves to its policy, and the policy that always says yes."""

from ...core.messages import DraftItem, EarlyExit
from ..sequence import Sequence
from .draft_items import DraftItemBuilder
from .guesses import DraftRequest, Guesses
from .merge import ChainToken
from .sources import SequenceSources
from .step_costs import StepCosts


class FixedPolicy:
    """The policy of `"adaptive": false`. The draft always runs, and every guess is proposed.

    `AdaptivePolicy` overrides each of these methods.
    """

    def speedup(self, num_sequences: int) -> float:
        """Returns how many times faster speculation has lately made decoding, in a batch of about this size."""
        return 1.0

    def wants_draft_prefill(
        self, builder: DraftItemBuilder, sequence: Sequence, sources: SequenceSources, costs: StepCosts, num_users: int
    ) -> bool:
        """True if the draft should read the prompt of a sequence that is being admitted, one of `num_users`."""
        return True

    def wants_lookups(self, costs: StepCosts) -> bool:
        """False if no guess could be worth verifying in this step, so that the lookups need not run."""
        return True

    def is_worth_verifying(self, sequence: Sequence, token: ChainToken, index: int, costs: StepCosts) -> bool:
        """True if the token at this index of a sequence's chain may be proposed."""
        return True

    def draft_requests(
        self, builder: DraftItemBuilder, batch: list[Guesses], costs: StepCosts
    ) -> dict[Guesses, DraftRequest]:
        """Chooses for which of these sequences the draft guesses, and how far."""
        counts = {guesses: min(guesses.limit, builder.max_guesses(guesses.sequence)) for guesses in batch}
        return {guesses: DraftRequest(count) for guesses, count in counts.items() if count > 0}

    def probe(self, builder: DraftItemBuilder, undrafted: list[Guesses], costs: StepCosts) -> Guesses | None:
        """Chooses at most one of the other sequences, for which the draft guesses a token to show how well it does."""
        return None

    def early_exit(self, guesses: Guesses, count: int, costs: StepCosts, num_drafted: int) -> EarlyExit | None:
        """Returns the rule by which the draft stops for one of the `num_drafted` sequences of a call."""
        return None

    def call_limits(self, items: dict[Guesses, DraftItem], costs: StepCosts, exposure: float) -> tuple[float, int]:
        """Returns `min_margin` and `planned_tokens` for a draft that guesses for these items."""
        return 0.0, 0

    def proposal_lengths(self, batch: list[Guesses], costs: StepCosts) -> dict[Guesses, int]:
        """Chooses how many tokens of each chain the target verifies, and which of the siblings."""
        return {guesses: len(guesses.worth_verifying) for guesses in batch}

    def record_step(self, lengths: dict[Guesses, int], num_sequences: int, costs: StepCosts, draft_s: float) -> None:
        """Notes what a step of decoding sequences has proposed, and what drafting for it should have cost."""
