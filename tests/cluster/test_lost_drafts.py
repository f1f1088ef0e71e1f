"""Fine-tunes' own drafts reach a real draft actor through the object store, and reach its replacement again."""

import pytest

from outrider import LLM, LoRARequest
from support.local import drafted_by, greedy
from support.processes import actors
from support.serving import eventually
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("everything_is_released")]
PROMPT = prompt_ids(20)
OPTIONS = {"enable_lora": True, "max_loras": 2, "max_num_seqs": 4, "dtype": "float32"}


@pytest.mark.parametrize("has_shared", [True, False])
def test_own_drafts_propose_as_they_do_alone_after_a_killed_worker(engine, zoo, target, caplog, has_shared):
    drafts = [zoo.blurred(target, amount) for amount in (0.012, 0.01, 0.02)]
    adapters = [None, zoo.adapter(target, 1), zoo.adapter(target, 2)]

    def run(llm, loras):
        outputs = llm.generate([PROMPT] * len(loras), greedy(40), lora_request=loras)
        return [(output.outputs[0].token_ids, output.metrics.speculation) for output in outputs]

    expected = []
    for draft, adapter in zip(drafts, adapters, strict=True):
        alone = engine(target, speculative_config=drafted_by(draft, 3), **OPTIONS)
        expected += run(alone, [adapter and LoRARequest("alone", 1, adapter)])
    loras = [None, *(LoRARequest(str(n), n, adapters[n], draft_path=drafts[n]) for n in (1, 2))]

    def check(llm, num_loads):
        """The text must be right before the drafts are there, too."""

        def are_loaded():
            assert [text for text, _ in run(llm, loras)] == [text for text, _ in expected]
            return llm.stats().num_draft_loads == num_loads

        eventually(are_loaded)
        base, *fine_tunes = run(llm, loras)
        assert fine_tunes == expected[1:]
        assert base == expected[0] if has_shared else base[1].num_drafts == 0
        assert {stats.own_draft_digest for _, stats in fine_tunes} == set(llm.stats().resident_drafts)
        assert all(stats.own_draft.num_draft_tokens == stats.num_draft_tokens for _, stats in fine_tunes)

    config = drafted_by(drafts[0], 3) | ({} if has_shared else {"model": None, "max_drafts": 2})
    with LLM(target, speculative_config=config, **OPTIONS) as llm:
        check(llm, num_loads=2)
        for count, victim in enumerate(["DraftActor"] if has_shared else ["DraftActor", "TargetActor"], 1):
            actors()[victim][0].kill()
            eventually(lambda count=count: caplog.text.count("is back") == count)
            check(llm, num_loads=4)
        assert llm.stats().num_draft_failures == 0
