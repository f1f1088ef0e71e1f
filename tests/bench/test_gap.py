"""The gap suite, at a small size. Its times are not checked."""

import json

import pytest

from outrider.bench import gap
from outrider.cli.main import main


def test_the_gap_suite_refuses_a_model(capsys):
    assert main(["bench", "--suite", "gap", "--model", "some/model"]) != 0
    assert "--suite gap does not use --model" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.starts_ray
def test_the_gap_suite_decodes_the_whole_batch_with_and_without_a_draft(monkeypatch, tmp_path):
    monkeypatch.setattr(gap, "LOADS", {"small": gap.Load(4, 64, 0.001)})
    monkeypatch.setattr(gap, "MODES", {name: gap.MODES[name] for name in ("plain", "draft, always")})
    assert main(["bench", "--suite", "gap", "--output", str(tmp_path / "out.json")]) == 0
    plain, drafted = json.loads((tmp_path / "out.json").read_text())["summary"].values()
    assert plain["steps"] > 100 and plain["tokens_per_sequence"] == 1
    assert drafted["steps"] < 100 and drafted["tokens_per_sequence"] > 2
