"""Records a release's public surface, and the files that its users have stored, into a new folder.

Run it with that release's code, from `tests`: `python -m release.record release/COMMIT`.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import support.environment  # noqa: F401

# isort: split
from outrider import EngineError
from outrider.cli.main import main
from outrider.deploy.batch import job, state
from outrider.train import fit
from support import stored, surface
from support.batches import as_text, completion
from support.local import RecordingEngine
from support.zoo import Zoo, prompt_ids, words

VOCAB = 16
NUM_LINES = 6
NUM_SAVED_LINES = 3
NUM_SAVED_STEPS = 10


def record_inputs():
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(folder)
        sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
        model = zoo.model(**sizes, initializer_range=0.1, eos_token_id=None)
        shutil.copytree(model, "model")
        shutil.copytree(zoo.adapter(model, r=2), "adapter", ignore=shutil.ignore_patterns("README.md"))
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "base_model_name_or_path": "model"}, indent=1))
    prompts = [{"prompt": words(prompt_ids(5, seed, VOCAB))} for seed in range(20)]
    Path("prompts.jsonl").write_text(as_text(prompts))


def record_half_a_batch_job():
    lines = [
        completion(number, prompt=prompt_ids(5, number, VOCAB), model="tuned" if number % 2 else "model")
        for number in range(NUM_LINES)
    ]
    Path("batch").mkdir()
    Path("batch/in.jsonl").write_text(as_text(lines))
    append = state.BatchOutput.append

    def append_half(output, answers):
        if missing := NUM_SAVED_LINES - output.progress.num_lines:
            append(output, answers[:missing])
        if output.progress.num_lines == NUM_SAVED_LINES:
            raise EngineError("stopped half-way")

    with mock.patch.object(job, "connected", nullcontext), mock.patch.object(state.BatchOutput, "append", append_half):
        assert main(stored.BATCH.split()) == 1


def record_training():
    """Keeps a run that was stopped while it fitted, and the speculator that the same run ends with."""
    loss = fit._loss
    steps = iter(range(NUM_SAVED_STEPS))

    def stopping_loss(*arguments):
        if next(steps, None) is None:
            raise EngineError("stopped half-way")
        return loss(*arguments)

    with mock.patch.object(fit, "_loss", stopping_loss):
        assert main(stored.TRAIN.split()) == 1
    shutil.copytree("training-run", "speculator")
    assert main([*stored.TRAIN.split(), "--output", "speculator"]) == 0
    shutil.rmtree("speculator/training")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    Path("surface.txt").write_text("".join(f"{line}\n" for line in surface.describe()))
    record_inputs()
    with mock.patch("outrider.api.engine.launch.RayEngine", RecordingEngine):
        record_half_a_batch_job()
        record_training()
        assert main(stored.BENCH.split()) == 0
