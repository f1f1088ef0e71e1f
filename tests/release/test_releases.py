"""Programs that were written against a release keep working, and the files that it stored still open."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from outrider import LoRARequest
from outrider.cli.main import main
from outrider.deploy.batch import job
from outrider.train import answers, fit
from support import batches, reference, stored, surface
from support.local import drafted_by, greedy, tokens

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of a release's folder, which is also the working directory."""
    monkeypatch.chdir(copy := shutil.copytree(request.param, tmp_path / "release"))
    return copy


def test_the_first_release_is_recorded():
    assert "3bd1ac4" in [folder.name for folder in RELEASES]


def test_its_names_arguments_flags_routes_and_metrics_are_all_there(release):
    assert set((release / "surface.txt").read_text().splitlines()) - set(surface.describe()) == set()


def test_its_half_finished_batch_job_resumes(release, monkeypatch):
    monkeypatch.setattr(job, "connected", nullcontext)
    saved = "".join(part.read_text() for part in sorted(release.glob("batch/out.jsonl.state/part-*")))
    assert main(stored.BATCH.split()) == 0
    output = (release / "batch/out.jsonl").read_text()
    assert saved and output.startswith(saved)  # Ids are random, so the saved lines were not answered again.
    expected = {}
    for line in batches.answers((release / "batch/in.jsonl").read_text()):
        body = line["body"]
        adapter = release / "adapter" if body["model"] == "tuned" else None
        expected[line["custom_id"]] = reference.greedy(release / "model", body["prompt"], body["max_tokens"], adapter)
    assert batches.token_ids(output) == expected


def test_its_stopped_training_run_resumes_and_ends_with_its_speculator(release):
    [checkpoint] = release.glob("training-run/training/fit-*")
    steps_before = int(load_file(checkpoint)["num_steps"])
    with mock.patch.object(answers, "_answer") as answered, mock.patch.object(fit, "_loss", wraps=fit._loss) as stepped:
        assert main(stored.TRAIN.split()) == 0
    assert not answered.called and steps_before > 0
    assert stepped.call_count == int(load_file(checkpoint)["num_steps"]) - steps_before > 0
    trained, recorded = (load_file(release / name / "model.safetensors") for name in ("training-run", "speculator"))
    torch.testing.assert_close(trained, recorded, atol=0.02, rtol=0)  # Another processor rounds differently.


def test_its_speculator_still_drafts_the_adapters_answers(release, engine):
    speculation = drafted_by(release / "speculator", 2, method="mlp_speculator")
    llm = engine(release / "model", enable_lora=True, speculative_config=speculation)
    rows = batches.answers((release / "training-run/training/answers.jsonl").read_text())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    outputs = llm.chat(chats, greedy(16, ignore_eos=False), lora_request=LoRARequest("tuned", 1, release / "adapter"))
    assert tokens(outputs) == [row["answer_ids"] for row in rows]
    assert llm.stats().speculation.acceptance_rate > 0.4  # Chance would give less than 0.1.


def key_paths(value, path=()):
    if isinstance(value, list):
        return {own for item in value for own in key_paths(item, path)}
    if isinstance(value, dict):
        return {path, *(own for key, item in value.items() for own in key_paths(item, (*path, key)))}
    return {path}


def test_a_program_that_reads_its_benchmark_file_can_read_a_new_one(release):
    recorded = json.loads((release / "bench.json").read_text())
    assert main(stored.BENCH.split()) == 0
    written = json.loads((release / "bench.json").read_text())
    assert written["version"] == recorded["version"] and key_paths(recorded) - key_paths(written) == set()
