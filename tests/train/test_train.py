"""The command `outrider train`, on a tiny target and the in-process engine."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from outrider import LoRARequest
from outrider.cli.main import main
from outrider.train import answers, fit
from outrider.train.workspace import Workspace, open_workspace
from support import reference
from support.interruption import interrupted
from support.local import drafted_by, greedy, tokens
from support.serving import eventually
from support.zoo import edit_json, prompt_ids, words

pytestmark = pytest.mark.usefixtures("in_process")
PROMPTS = [prompt_ids(5, seed, vocab=16) for seed in range(40)]
SHORT = ("--max-tokens", 6)  # These flags are for runs that need not learn anything.


def chat(prompt):
    return [4, *prompt, 5]


@pytest.fixture(scope="module")
def model(zoo):
    """A target whose answers are regular enough to be learnt from a few dozen of them."""
    return zoo.model(vocab_size=16, initializer_range=0.06, eos_token_id=None)


@pytest.fixture
def command(zoo, model, tmp_path):
    """Returns a function that builds the command's arguments from an output folder's name and more flags."""
    (tmp_path / "prompts").write_text("\n".join(json.dumps({"prompt": words(prompt)}) for prompt in PROMPTS))

    def make(output, *flags):
        files = f"--model {model} --lora {zoo.adapter(model)} --prompts {tmp_path}/prompts --output {tmp_path}/{output}"
        sizes = "--max-tokens 20 --inner-size 32 --num-stages 3 --epochs 2 --max-num-seqs 8 --learning-rate 0.01"
        return ["train", *files.split(), *sizes.split(), *map(str, flags)]

    return make


def test_it_learns_the_adapters_answers_and_the_engine_runs_the_result(command, engine, zoo, model, tmp_path, capsys):
    assert main(command("out", "--epochs", 30, "--held-out", 0.2)) == 0
    adapter = zoo.adapter(model)
    written = Workspace(tmp_path / "out" / "training", {}).read_answers()
    head = load_file(model / "model.safetensors")["lm_head.weight"]
    text = written[1].token_ids.tolist()
    logits = reference.logits(model, chat(PROMPTS[0]) + text[:-1], adapter)[-len(text) :]
    assert logits.argmax(1).tolist() == text
    torch.testing.assert_close(written[1].states.float() @ head.T, logits, atol=0.02, rtol=0)

    printed = capsys.readouterr()
    assert "Answering" in printed.err and "Training" in printed.err and "Held-out prompts: 8." in printed.out
    reported = float(printed.out.split("That is ")[1].split()[0])
    llm = engine(model, enable_lora=True, speculative_config=drafted_by(tmp_path / "out", 3, method="mlp_speculator"))
    unseen = [chat(prompt_ids(5, seed, vocab=16)) for seed in range(100, 130)]
    tokens(llm.generate(unseen, greedy(20, ignore_eos=False), lora_request=LoRARequest("a", 1, adapter)))
    speculation = llm.stats().speculation
    assert 1.5 < reported == pytest.approx(speculation.num_emitted_tokens / speculation.num_drafts, rel=0.2)


def test_a_quantized_target_writes_the_answers(command, engine, zoo, model, tmp_path):
    assert main(command("out", *SHORT, "-q", "int4")) == 0
    written = Workspace(tmp_path / "out" / "training", {}).read_answers()
    speculation = drafted_by(tmp_path / "out", 3, method="mlp_speculator")
    llm = engine(model, quantization="int4", enable_lora=True, speculative_config=speculation)
    outputs = llm.generate(list(map(chat, PROMPTS)), greedy(6), lora_request=LoRARequest("a", 1, zoo.adapter(model)))
    assert tokens(outputs) == [written[number].token_ids.tolist() for number in sorted(written)]


def test_the_saved_layout_computes_what_was_trained(command, tmp_path):
    with mock.patch("outrider.train.job.fit", wraps=fit.fit) as spy:
        assert main(command("out", *SHORT)) == 0
    network, corpus, *_ = spy.call_args.args
    saved = {name.removeprefix("speculator."): t for name, t in load_file(tmp_path / "out/model.safetensors").items()}
    states = corpus.states[:5].float()
    read = corpus.token_ids[:15].view(5, 3)

    def rms(x):
        return x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()

    state = rms(states) / 2**0.5
    kept = 0.5 ** (0.5 / 3)
    for stage, logits in enumerate(network.stage_logits(states, read, torch.arange(16))):
        mixed = kept * state @ saved[f"proj.{min(stage, 1)}.weight"].T
        mixed += ((1 - kept**2) * 32 / 2) ** 0.5 * saved["emb.0.weight"][read[:, stage]]
        state = torch.nn.functional.gelu(saved["ln.0.weight"] * rms(mixed) + saved["ln.0.bias"])
        torch.testing.assert_close(state @ saved["head.0.weight"].T, logits, atol=1e-4, rtol=0)


def test_a_run_that_is_interrupted_twice_ends_with_the_same_weights(command, tmp_path):
    assert main(command("whole", *SHORT)) == 0
    again = command("parts", *SHORT, "--checkpoint-interval-s", 0)
    with mock.patch.object(answers, "_answer", interrupted(answers._answer, 20)):
        assert main(again) == 1
    num_saved = len(Workspace(tmp_path / "parts" / "training", {}).read_answers())
    with mock.patch.object(answers, "_answer", wraps=answers._answer) as answered:
        with mock.patch.object(fit, "_loss", interrupted(fit._loss, 3)):
            assert main(again) == 1
        with mock.patch.object(fit, "_loss", wraps=fit._loss) as stepped:
            assert main(again) == 0
    assert 0 < num_saved == 40 - answered.call_count
    [checkpoint] = (tmp_path / "parts" / "training").glob("fit-*")
    assert stepped.call_count == int(load_file(checkpoint)["num_steps"]) - 3
    assert (tmp_path / "parts/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(command, tmp_path):
    argv = [sys.executable, "-m", "outrider", *command("out", "--epochs", 100, "--checkpoint-interval-s", 0)]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: process.poll() is not None or any((tmp_path / "out").glob("training/fit-*")), 300)
        process.kill()
    assert process.returncode == -9 and not (tmp_path / "out" / "model.safetensors").exists()
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "Answering" not in result.stderr and "Acceptance by stage" in result.stdout


def test_bad_input_is_refused_and_nothing_is_lost(command, zoo, model, tmp_path, capsys):
    def refusal(output, *flags):
        assert main(command(output, *SHORT, *flags)) == 2
        return capsys.readouterr().err

    assert main(command("out", *SHORT)) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert "another value of: lora;" in refusal("out", "--lora", zoo.adapter(model, seed=1))
    assert "another value of: max_tokens;" in refusal("out", "--max-tokens", 21)
    assert "another value of: quantization, kv_cache_dtype;" in refusal("out", "-q", "fp8", "--kv-cache-dtype", "fp8")
    with open_workspace(tmp_path / "busy", {}):
        assert "another run is training" in refusal("busy")
    assert "holds other files" in refusal(".")
    assert "cannot write to" in refusal("prompts")
    assert "num_stages" in refusal("new", "--num-stages", 1)
    edit_json(shutil.copytree(tmp_path / "out", tmp_path / "later") / "training" / "state.json", version=2)
    assert "format version 2" in refusal("later")

    for lines, message in [
        ([{"prompt": "w5"}] * 2, "at least two different prompts"),
        ([{"prompt": "w5"}, {"text": "w6"}], "line 2: needs an object"),
        ([{"prompt": "w5"}, {"prompt": "w6 " * 300}], "line 2: This model's maximum context length"),
    ]:
        (tmp_path / "prompts").write_text("\n".join(map(json.dumps, lines)))
        assert message in refusal("new")
    assert before == {path: path.read_bytes() for path in before}
