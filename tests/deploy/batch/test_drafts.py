"""A batch job uses its adapters' drafts, which are no part of its resume state."""

import json
import shutil
from pathlib import Path

import pytest

from support import reference
from support.batches import as_text, completion, token_ids
from support.fine_tunes import exact_draft, put, with_a_poor_shared_draft
from support.zoo import prompt_ids


@pytest.mark.slow
def test_a_job_resumes_with_a_draft_that_its_adapter_has_gained(run, run_partly, engines, zoo, target, tmp_path):
    adapter = zoo.adapter(target)
    folder = put(tmp_path / "a", adapter)
    Path("in").write_text(as_text([completion(number, 9, model="a") for number in range(16)]))
    speculation = json.dumps(with_a_poor_shared_draft(zoo)["speculative_config"])
    flags = ["--lora-modules", f"a={folder}", "--speculative-config", speculation]
    run_partly(2, *flags)
    shutil.copytree(exact_draft(target, adapter), folder / "draft")
    assert run(*flags) == 0

    expected = [reference.greedy(target, prompt_ids(5, number), 9, adapter) for number in range(16)]
    assert list(token_ids(Path("out").read_text()).values()) == expected
    stats = engines[-1].core.stats()
    assert stats.speculation.own_draft.acceptance_rate > 0.9 and stats.num_prompt_tokens < 16 * 5
