import asyncio
import random

import pytest
from llguidance import LLMatcher

from outrider import StructuredOutputsParams
from outrider.api.inputs.structured import Reasoning, grammar_source
from outrider.core.messages import Sampling
from outrider.core.requests import Grammar, Request, Stopping
from outrider.scheduler.grammar_matcher import GrammarMatcher
from outrider.scheduler.grammars import Grammars
from support.letters import save_letters
from support.zoo import END, VOCAB

SCHEMA = {"type": "object", "properties": {"name": {"maxLength": 4}, "values": {"items": {"type": "number"}}}}


@pytest.mark.parametrize(
    "reasoning", [None, Reasoning("<think>", "</think>"), Reasoning("[", "[TOOL_CALLS]", is_open=True)]
)
@pytest.mark.parametrize("form", [{"json": SCHEMA}, {"regex": "(nam|nat)+ (out)?"}, {"choice": ["a", "aa b", "ab"]}])
def test_masks_after_rejected_guesses_equal_those_of_a_matcher_that_saw_no_guess(tmp_path, form, reasoning):
    special = {"[TOOL_CALLS]": VOCAB - 2}
    grammar = Grammar(grammar_source(StructuredOutputsParams(**form), reasoning, special), VOCAB, END)
    compiled = asyncio.run(Grammars((save_letters(tmp_path) / "tokenizer.json").read_text()).compile(grammar))
    request = Request(0, (1,), Sampling(), Stopping(99, end_token_ids=frozenset([END])), grammar=grammar)

    def allowed(mask):
        return [token for token in range(VOCAB) if mask >> token & 1]

    def expected(text):
        matcher: LLMatcher = compiled.start.deep_copy()
        assert all(map(matcher.consume_token, text))
        return allowed(int.from_bytes(matcher.compute_bitmask(), "little"))

    for rng in map(random.Random, range(8)):
        matcher = GrammarMatcher(compiled, request)
        text = []
        is_complete = False
        while len(text) < 60 and not is_complete:
            guesses = ()
            while len(guesses) < 4 and END not in guesses:
                choices = allowed(matcher.mask(guesses))
                assert choices == expected([*text, *guesses])
                guesses += (rng.choice(choices),)
            accepted = list(guesses[: rng.randrange(len(guesses))])
            for token in [*accepted, rng.choice(expected(text + accepted))]:
                text.append(token)
                is_complete = matcher.add(token)
                assert is_complete == (token == END or expected(text) == [END])
