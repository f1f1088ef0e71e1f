"""Chooses which of a batch's guesses get a row in the target's step."""

from collections import Counter

from ...core.siblings import MAX_SIBLINGS
from .guesses import Guesses, SiblingGuess
from .step_costs import StepCosts

# The cost model is smooth, but a CPU's step takes about this share longer as soon as it needs a second tile of rows.
_SECOND_TILE = 0.1

Row = tuple[float, Guesses, SiblingGuess | None]  # It has the guess's survival, and None for a chain's next token.


def choose_rows(batch: list[Guesses], costs: StepCosts, tile_rows: int) -> list[Row]:
    """Returns the rows that pay. Siblings are taken only if the whole step then fits in `tile_rows`.

    Rows cost more as the step grows, so the likeliest guesses of the whole batch go first.
    """
    tokens: list[Row] = [(token.survival, guesses, None) for guesses in batch for token in guesses.worth_verifying]
    chains = _paying(tokens, costs)
    if (room := tile_rows - costs.num_rows) <= 0:
        return chains
    siblings: list[Row] = [(sibling.survival, guesses, sibling) for guesses in batch for sibling in guesses.siblings]
    siblings = _paying(siblings, costs)[:MAX_SIBLINGS]
    counts: Counter[Guesses] = Counter()
    tile: list[Row] = []
    for row in _paying(tokens + siblings, costs):
        counts[guesses := row[1]] += 1
        if counts[guesses] <= guesses.limit and len(tile) < room:
            tile.append(row)
    gained = sum(row[0] for row in chains) - sum(row[0] for row in tile)
    return chains if gained * costs.token_value > _SECOND_TILE * costs.plain_step else tile


def _paying(rows: list[Row], costs: StepCosts) -> list[Row]:
    rows = sorted(rows, key=lambda row: -row[0])
    return rows[: next((index for index, row in enumerate(rows) if not costs.pays(row[0], index)), None)]
