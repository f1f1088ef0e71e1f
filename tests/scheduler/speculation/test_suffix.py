import random
from itertools import islice

from outrider.scheduler.speculation.lookup.suffix import SuffixMemory


def guess(memory, text, count=4, owner="me"):
    return "".join(chr(candidate.token_id) for candidate in islice(memory.look_up(owner, text), count))


def filled(*answers, prompt="?", **limits):
    memory = SuffixMemory(**{"longest": 24, "max_answers": 100, "max_entries": 4096, **limits})
    for answer in answers:
        memory.add("me", prompt + answer, len(answer))
    return memory


def test_the_commonest_follower_beats_the_latest_and_a_long_match_beats_both():
    memory = filled("wxyzabQ", "1abP", "2abP", "3abR")
    assert (guess(memory, "..ab"), guess(memory, "wxyzab")) == ("P", "Q")
    assert guess(filled("wxyzabQ", "1abP", "2abP", longest=2), "wxyzab") == "P"


def test_a_prompt_is_never_guessed_and_owners_are_kept_apart():
    memory = filled("answer", prompt="SECRET")
    assert (guess(memory, "SE"), guess(memory, "SECRET"), guess(memory, "SECRET", owner="you")) == ("", "answ", "")


def test_the_oldest_answers_are_forgotten_first():
    memory = filled("ab", "cd", "ef", max_answers=2)
    assert [guess(memory, start) for start in "ace"] == ["", "d", "f"]
    assert guess(filled("ab", max_answers=0), "a") == ""


def test_a_full_ring_stays_its_size_and_keeps_whole_answers_or_nothing():
    rng = random.Random(0)
    answers = ["".join(chr(100 * n + i) for i in range(rng.randint(2, 30))) for n in range(1, 200)]
    memory = filled(*answers, max_answers=1000, max_entries=1000)
    kept = [guess(memory, answer[0], 100) for answer in answers]
    count = sum(map(bool, kept))
    assert 3 < count < 40 and kept[-count:] == [answer[1:] for answer in answers[-count:]]
    assert len(memory._keys) == 1000
