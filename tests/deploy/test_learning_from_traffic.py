"""The whole loop: a server records an adapter's answers, a draft is trained on them, and it is swapped in."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

from outrider import EngineError
from outrider.cli.main import main
from outrider.train.distill import fit
from support.local import drafted_by
from support.loopback import loopback_server
from support.serving import KEY, deployed, eventually
from support.zoo import prompt_ids

VOCAB = 16
TRAFFIC = [prompt_ids(5, seed, vocab=VOCAB) for seed in range(40)]
UNSEEN = [prompt_ids(5, seed, vocab=VOCAB) for seed in range(100, 108)]


def answer_all(server, prompts):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda prompt: server.complete(prompt, 16, model="tuned"), prompts))


def total(server, name):
    return sum(sample.value for sample in server.samples() if sample.name == f"vllm:spec_decode_{name}_tokens_total")


def measure(server):
    """Returns the answers to the unseen prompts, and the share of their proposed tokens that were accepted."""
    accepted = total(server, "num_accepted")
    proposed = total(server, "num_draft")
    texts = answer_all(server, UNSEEN)
    return texts, (total(server, "num_accepted") - accepted) / (total(server, "num_draft") - proposed)


@pytest.mark.slow
@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.starts_ray)])
def test_serve_record_train_and_swap(on_ray, request, zoo, tmp_path, monkeypatch, capsys):
    model = zoo.model(vocab_size=VOCAB, initializer_range=0.06, eos_token_id=None)
    shared = zoo.small_draft(vocab_size=VOCAB, initializer_range=0.06)
    adapter = shutil.copytree(zoo.adapter(model), tmp_path / "root" / "tuned")
    start = partial(deployed, request.getfixturevalue("proxy"), "loop") if on_ray else loopback_server
    monkeypatch.setenv("OUTRIDER_API_KEY", KEY)
    monkeypatch.setattr("outrider.api.recording.recorder.WRITE_EVERY_S", 0.05)
    with start(
        model=str(model),
        speculative_config=drafted_by(str(shared), 3),
        lora_root=str(tmp_path / "root"),
        allow_runtime_lora_updating=True,
        record_answers=str(tmp_path / "answers"),
        api_key=[KEY],
    ) as server:

        def train(*flags):
            models = f"--model {model} --draft-model {shared} --lora {adapter} --answers {tmp_path / 'answers'}"
            rest = f"--output {tmp_path / 'new'} --install --server-url {server.url} --held-out 0.2"
            with mock.patch("outrider.api.engine.launch.RayEngine", side_effect=AssertionError("nothing is generated")):
                return main(["train", "--method", "draft_model", *f"{models} {rest}".split(), *map(str, flags)])

        answer_all(server, TRAFFIC)
        eventually(lambda: server.metric("recorded_answers_total") == len(TRAFFIC))
        flags = ("--epochs", 6, "--learning-rate", 0.02)
        with mock.patch.object(fit, "_backward", wraps=fit._backward) as stepped:
            stepped.side_effect = [mock.DEFAULT, EngineError("interrupted")]
            assert train(*flags, "--checkpoint-interval-s", 0) == 1

        # The server records these answers too, but the resumed run keeps to those that it began with.
        texts, shared_acceptance = measure(server)
        eventually(lambda: server.metric("recorded_answers_total") == len(TRAFFIC) + len(UNSEEN))
        snapshot = (tmp_path / "new/training/answers-000000.safetensors").read_bytes()
        assert train(*flags) == 0
        assert (tmp_path / "new/training/answers-000000.safetensors").read_bytes() == snapshot
        assert "has loaded the adapter's draft for 'tuned'" in capsys.readouterr().out

        eventually(lambda: answer_all(server, TRAFFIC[:1]) and total(server, "own_draft"))
        new_texts, own_acceptance = measure(server)
        assert new_texts == texts
        assert own_acceptance > shared_acceptance + 0.2

        installed = (adapter / "draft" / "model.safetensors").read_bytes()
        assert train("--epochs", 1, "--learning-rate", 1e-6) == 0
        assert "no better" in capsys.readouterr().out
        assert (adapter / "draft" / "model.safetensors").read_bytes() == installed
        assert (tmp_path / "new/training/answers-000000.safetensors").read_bytes() != snapshot
