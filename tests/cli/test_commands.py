import json
import subprocess
import sys
from unittest import mock

import pytest

from outrider.cli.flags import DEFAULT_DRAFT, with_default_models
from outrider.cli.main import main
from support import reference
from support.local import LocalSupervisor, drafted_by
from support.zoo import words


@pytest.fixture
def in_process():
    with mock.patch("outrider.api.frontend.Supervisor", LocalSupervisor):
        yield


def test_generate_as_a_user_runs_it(zoo, target, tmp_path):
    adapter = zoo.adapter(target)
    flags = ["--model", target, "--speculative_model", zoo.blurred(target), "--lora", adapter, "--max-tokens=12"]
    command = [sys.executable, "-m", "outrider", "generate", "w10 w11", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert result.stdout == f" {words(reference.greedy(target, [4, 10, 11, 5], 12, adapter))}\n"
    assert "12 tokens" in result.stderr and "tokens/s; acceptance" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate hi --tensor-paralel-size 2", "did you mean '--tensor-parallel-size'"),
        ("generate hi --tensor_parallel_size two", "tensor_parallel_size='two'"),
        ("generate hi --speculative-config {", "not valid JSON"),
        ("generate hi --temperature -1", "temperature='-1'"),
        ("generate hi --model /no/such/folder", "neither a folder nor"),
        ("generate", "required: PROMPT"),
        ("genrate", "invalid choice"),
        ("bench --rounds 0", "not a positive integer"),
        ("bench --prompts /no/such/file", "cannot read the prompts"),
        ("bench --tasks poetry", "no task 'poetry'"),
        ("bench --output /no/such/file", "cannot write"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("outrider: error: ") and cause in line


def test_only_the_default_model_gets_the_default_draft():
    assert with_default_models({})["speculative_config"] == {"model": DEFAULT_DRAFT}
    assert with_default_models({"speculative_config": {"method": "none"}})["speculative_config"] == {"method": "none"}
    assert with_default_models({"model": "other"}) == {"model": "other"}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("concurrency", ["1", "2"])
def test_bench_compares_like_with_like(target, tmp_path, capsys, concurrency):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "result.json"
    rows = [{"task": task, "prompt": words([10 + i] * 20)} for i, task in enumerate("aabb")]
    prompts.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-16")
    arguments = ["bench", "--model", str(target), "--speculative-config", json.dumps(drafted_by(target, 3))]
    arguments += ["--prompts", str(prompts), "--rounds", "2", "--max-tokens", "9", "--concurrency", concurrency]
    assert main([*arguments, "--transformers", "--output", str(output)]) == 0

    result = json.loads(output.read_text())
    assert result["version"] == 1 and result["cases"] == [rows[0], rows[2]]
    counts = {
        name: [a["num_tokens"] for r in rounds for a in r["answers"]] for name, rounds in result["rounds"].items()
    }
    assert counts == {name: [9] * 4 for name in ("plain", "speculative", "transformers")}
    summary = result["summary"]
    assert (summary["plain"]["acceptance_rate"], summary["speculative"]["acceptance_rate"]) == (None, 1)
    assert summary["speculative"]["against"]["same_text"] == 1
    assert "speculative / plain" in capsys.readouterr().out
