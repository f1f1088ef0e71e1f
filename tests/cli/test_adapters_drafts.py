"""The commands that take an adapter use its `draft/` too."""

import json
import re

import pytest

from outrider.cli.main import main
from support.fine_tunes import exact_draft, put, with_a_poor_shared_draft
from support.zoo import words

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def tuned(zoo, target, tmp_path):
    adapter = zoo.adapter(target)
    return put(tmp_path / "a", adapter, exact_draft(target, adapter))


def test_generate_drafts_with_the_adapters_draft_although_there_is_no_shared_one(target, tuned, capsys):
    speculation = json.dumps(
        {"adaptive": False, "quantization": "none", "prompt_lookup_max": 64, "prompt_lookup_min": 64}
    )
    flags = ["--model", target, "--lora", tuned, "--dtype", "float32", "--speculative-config", speculation]
    assert main(["generate", "w7 w8", "--max-tokens", "100", *map(str, flags)]) == 0
    assert re.search(r"acceptance 100%", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize("adaptive", [False, True])
def test_bench_compares_own_drafts_with_the_shared_one_from_the_first_round(zoo, target, tuned, tmp_path, adaptive):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"task": "t", "prompt": words(range(10, 20))}))
    speculation = json.dumps(
        with_a_poor_shared_draft(zoo)["speculative_config"] | {"max_drafts": 2, "adaptive": adaptive}
    )
    flags = ["--model", target, "--lora", tuned, "--speculative-config", speculation, "--prompts", prompts]
    flags += ["--engine", 'shared={"max_drafts": 0}', "--only", "speculative", "shared", "--dtype", "float32"]
    flags += ["--rounds", 1, "--max-tokens", 9, "--ignore-eos", "--output", tmp_path / "out.json"]
    assert main(["bench", *map(str, flags)]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    speeds = result["summary"]["speeds"]
    assert adaptive or (speeds["speculative"]["acceptance_rate"], speeds["shared"]["acceptance_rate"]) == (1, 0)
    assert adaptive or (speeds["speculative"]["own_draft_share"], speeds["shared"]["own_draft_share"]) == (1, 0)
    assert "1 of 1 own drafts resident" in result["settings"]["contenders"]["speculative"]
