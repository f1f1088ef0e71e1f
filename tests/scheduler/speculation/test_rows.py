"""The choice between filling one tile of rows with siblings and taking a second tile for a long chain."""

import pytest

from outrider.core.messages import Sibling
from outrider.scheduler.speculation.guesses import Guesses, SiblingGuess
from outrider.scheduler.speculation.merge import ChainToken
from outrider.scheduler.speculation.rows import choose_rows

TILE_ROWS = 6


class Costs:
    """One sequence decodes, at a speed-up of 2. A row costs a hundredth of a step."""

    num_rows = 1
    plain_step = 1.0
    token_value = 0.5

    def pays(self, survival, index):
        return survival * self.token_value > 0.01


def chosen(chain, siblings):
    """Returns how many tokens of the chain get a row, and the survivals of the siblings that do."""
    guesses = Guesses(None, None, 11, [ChainToken(None, survival) for survival in chain], len(chain))
    guesses.siblings = [SiblingGuess(Sibling(0, token), "draft_model", own) for token, own in enumerate(siblings)]
    rows = choose_rows([guesses], Costs(), TILE_ROWS)
    return sum(sibling is None for _, _, sibling in rows), [sibling.survival for _, _, sibling in rows if sibling]


def test_the_likeliest_siblings_fill_the_tile_and_never_open_a_second():
    assert chosen([0.5, 0.4, 0.3], [0.05, 0.2, 0.1, 0.15]) == (3, [0.2, 0.15])


def test_a_sibling_that_does_not_pay_leaves_its_row_empty():
    assert chosen([0.9], [0.01]) == (1, [])


@pytest.mark.parametrize(("last", "expected"), [(0.15, 5), (0.25, 6)])
def test_a_chain_takes_a_second_tile_only_if_its_further_tokens_save_more_than_the_tile_costs(last, expected):
    assert chosen([0.9] * 5 + [last], []) == (expected, [])
