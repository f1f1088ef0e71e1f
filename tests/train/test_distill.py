"""The command `outrider train --method draft_model`, on tiny models and the in-process engine."""

import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import ConfigError, LoRARequest
from outrider.cli.main import main
from outrider.core.train_options import TrainOptions
from outrider.train import answers
from outrider.train.distill import fit, job, student
from outrider.train.distill.examples import read_examples
from support import reference
from support.interruption import interrupted
from support.local import drafted_by, greedy, inside, tokens
from support.serving import eventually
from support.speculators import save_mlp
from support.zoo import edit_json, prompt_ids, save_tokenizer, words

pytestmark = pytest.mark.usefixtures("in_process")
VOCAB = 16
PROMPTS = [prompt_ids(5, seed, vocab=VOCAB) for seed in range(40)]
SHORT = ("--max-tokens", 4, "--epochs", 1)  # These flags are for runs that need not learn anything.


def chat(prompt):
    return [4, *prompt, 5]


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))


def stored_examples(output):
    return read_examples(sorted(output.glob("training/answers-*")))


def tokens_per_step(printed):
    return {label: float(value) for label, value in re.findall(r"^(.+): ([\d.]+) tokens a step", printed, re.M)}


@pytest.fixture(scope="module")
def model(zoo):
    """A target whose answers are regular enough to be learnt from a few dozen of them."""
    return zoo.model(vocab_size=VOCAB, initializer_range=0.06, eos_token_id=None)


@pytest.fixture(scope="module")
def draft(zoo):
    return zoo.small_draft(vocab_size=VOCAB, initializer_range=0.06)


@pytest.fixture
def command(zoo, model, draft, tmp_path):
    """Returns a function that builds the command's arguments from an output folder's name and more flags."""
    write_lines(tmp_path / "prompts", [{"prompt": words(prompt)} for prompt in PROMPTS])

    def make(output, *flags):
        models = f"--model {model} --lora {zoo.adapter(model)} --draft-model {draft}"
        files = f"--prompts {tmp_path}/prompts --output {tmp_path}/{output}"
        sizes = "--max-tokens 20 --max-num-seqs 8 --learning-rate 0.02"
        return ["train", "--method", "draft_model", *f"{models} {files} {sizes}".split(), *map(str, flags)]

    return make


def test_the_draft_learns_the_adapters_answers_as_reported(command, engine, zoo, model, draft, tmp_path, capsys):
    assert main(command("out", "--epochs", 8, "--held-out", 0.25, "--num-speculative-tokens", 3)) == 0
    printed = capsys.readouterr()
    assert "Answering" in printed.err and "Training" in printed.err
    reported = tokens_per_step(printed.out)

    adapter = zoo.adapter(model)
    example = stored_examples(tmp_path / "out")[1]
    assert example.prompt_ids == tuple(chat(PROMPTS[0]))
    logprobs = reference.logits(model, list(example.input_ids), adapter)[-20:].log_softmax(1)
    assert tuple(logprobs.argmax(1).tolist()) == example.answer_ids
    torch.testing.assert_close(example.top_logprobs, logprobs.gather(1, example.top_ids), atol=1e-4, rtol=0)

    unseen = [chat(prompt_ids(5, seed, vocab=VOCAB)) for seed in range(100, 120)]
    texts = []
    for label, folder in (("Before", draft), ("After", tmp_path / "out")):
        llm = engine(model, enable_lora=True, speculative_config=drafted_by(folder, 3))
        texts.append(tokens(llm.generate(unseen, greedy(20), lora_request=LoRARequest("a", 1, adapter))))
        speculation = llm.stats().speculation
        assert reported[label] == pytest.approx(speculation.num_emitted_tokens / speculation.num_drafts, rel=0.2)
    assert texts[0] == texts[1]
    assert reported["After"] > 1.5 * reported["Before"]

    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert inside(llm).draft.config.phrases == tuple(map(tuple, trained.config.outrider_phrases["phrases"])) != ()
    assert trained.dtype == AutoModelForCausalLM.from_pretrained(draft).dtype
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == AutoTokenizer.from_pretrained(draft).get_vocab()
    )
    assert not any((tmp_path / "out").glob("training/fit-*"))
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "prompts").stat().st_mode
    assert (tmp_path / "out/training").stat().st_mode & 0o077 == 0


def test_prompts_may_be_chats(command, engine, zoo, model, tmp_path):
    turns = [{"role": role, "content": text} for role, text in (("user", "w7"), ("assistant", "w8"), ("user", "w9"))]
    rows = [
        {"messages": [*turns, {"role": "assistant", "content": "w10"}]},
        {"prompt": turns[:1]},
        {"messages": turns},
        {"prompt": "w11", "id": 3},
    ]
    write_lines(tmp_path / "prompts", rows)
    assert main(command("out", *SHORT)) == 0
    chats = {1: turns, 2: turns[:1], 4: [{"role": "user", "content": "w11"}]}
    request = LoRARequest("a", 1, zoo.adapter(model))
    outputs = engine(model, enable_lora=True).chat(list(chats.values()), greedy(4), lora_request=request)
    expected = [(tuple(output.prompt_token_ids), tuple(output.outputs[0].token_ids)) for output in outputs]
    stored = stored_examples(tmp_path / "out")
    assert {n: (e.prompt_ids, e.answer_ids) for n, e in stored.items()} == dict(zip(chats, expected, strict=True))


def test_a_run_that_is_interrupted_twice_ends_with_the_same_weights(command, tmp_path, capsys):
    with mock.patch.object(fit, "_backward", wraps=fit._backward) as whole:
        assert main(command("whole", *SHORT)) == 0
    report = tokens_per_step(capsys.readouterr().out)
    again = command("parts", *SHORT, "--checkpoint-interval-s", 0)
    with mock.patch.object(answers, "_answer", interrupted(answers._answer, 20)):
        assert main(again) == 1
    num_saved = len(stored_examples(tmp_path / "parts"))
    with mock.patch.object(answers, "_answer", wraps=answers._answer) as answered:
        with mock.patch.object(fit, "_backward", interrupted(fit._backward, 2)):
            assert main(again) == 1
        with mock.patch.object(fit, "_backward", wraps=fit._backward) as stepped:
            assert main(again) == 0
            capsys.readouterr()
            assert main(again) == 0  # A finished run only repeats its report.
    assert 0 < num_saved == 40 - answered.call_count
    assert 0 < stepped.call_count == whole.call_count - 2
    assert tokens_per_step(capsys.readouterr().out) == report
    assert (tmp_path / "parts/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.starts_ray
def test_the_command_resumes_after_a_kill(command, tmp_path):
    argv = [sys.executable, "-m", "outrider", *command("out", "--epochs", 30, "--checkpoint-interval-s", 0)]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: process.poll() is not None or any((tmp_path / "out").glob("training/fit-*")), 300)
        process.kill()
    assert process.returncode == -9 and not (tmp_path / "out" / "config.json").exists()
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    reported = tokens_per_step(result.stdout)
    assert "Answering" not in result.stderr and reported["After"] > reported["Before"]


@pytest.mark.slow
def test_it_learns_with_bfloat16_matmuls_too(command, capsys):
    with mock.patch.object(student, "has_fast_bfloat16", return_value=True):
        assert main(command("out", "--epochs", 8, "--held-out", 0.25)) == 0
    reported = tokens_per_step(capsys.readouterr().out)
    assert reported["After"] > 1.5 * reported["Before"]


@pytest.mark.slow
def test_only_a_better_draft_is_installed(command, zoo, model, tmp_path, capsys):
    adapter = shutil.copytree(zoo.adapter(model), tmp_path / "adapter")

    def run(*flags):
        assert main(command("out", "--lora", adapter, "--install", "--held-out", 0.25, *flags)) == 0
        return capsys.readouterr().out

    assert "no better" in run("--epochs", 1, "--learning-rate", 1e-12) and not (adapter / "draft").exists()
    assert "is installed" in run("--epochs", 8)
    good = (adapter / "draft" / "model.safetensors").read_bytes()
    assert good == (tmp_path / "out" / "model.safetensors").read_bytes()
    assert not (adapter / "draft" / "training").exists()
    printed = run("--epochs", 1, "--learning-rate", 0.001)
    reported = tokens_per_step(printed)
    assert "no better" in printed and reported["After"] < reported["The adapter's draft"]
    assert (adapter / "draft" / "model.safetensors").read_bytes() == good
    (adapter / "draft" / "model.safetensors").write_bytes(good[:100])
    assert "is installed" in run("--epochs", 8)


@pytest.mark.slow
def test_nothing_is_installed_over_a_speculator_or_in_an_adapter_that_has_changed(
    command, zoo, model, tmp_path, capsys
):
    adapter = shutil.copytree(zoo.adapter(model), tmp_path / "adapter")
    argv = command("out", "--lora", adapter, "--install", "--held-out", 0.25, "--epochs", 8)
    save_mlp(adapter / "draft", model)
    assert main(argv) == 2
    assert "cannot tell whether" in capsys.readouterr().err and not (tmp_path / "out").exists()

    shutil.rmtree(adapter / "draft")
    save = student.Student.save

    def replace_the_adapter_and_save(*arguments):
        shutil.copytree(zoo.adapter(model, seed=1), adapter, dirs_exist_ok=True)
        save(*arguments)

    with mock.patch.object(student.Student, "save", replace_the_adapter_and_save):
        assert main(argv) == 2
    assert "has changed during the run" in capsys.readouterr().err and not (adapter / "draft").exists()


def test_recorded_answers_are_not_learnt_on_the_cpu_if_a_gpu_was_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    options = TrainOptions(method="draft_model", model="m", draft_model="d", answers="a", output="o", device="cuda")
    with pytest.raises(ConfigError, match="finds no GPU"):
        job._device(options)


def test_bad_input_is_refused_and_nothing_is_lost(command, zoo, model, draft, tmp_path, capsys):
    def refusal(output, *flags, without=None):
        argv = command(output, *SHORT, *flags)
        if without is not None:
            del argv[argv.index(without) : argv.index(without) + 2]
        assert main(argv) == 2
        return capsys.readouterr().err

    assert main(command("out", *SHORT)) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert "another value of: lora;" in refusal("out", "--lora", zoo.adapter(model, seed=1))
    assert "for another method" in refusal("out", "--method", "mlp_speculator", without="--draft-model")
    assert "would overwrite the draft" in refusal("out", "--draft-model", tmp_path / "out")
    assert "draft_model applies only with method=draft_model" in refusal("new", without="--method")
    assert "num_stages applies only with method=mlp_speculator" in refusal("new", "--num-stages", 3)
    assert "draft_model is required" in refusal("new", without="--draft-model")
    assert "prompts is required, or else answers" in refusal("new", without="--prompts")
    assert "not both" in refusal("new", "--answers", tmp_path)
    assert "install needs lora" in refusal("new", "--install", without="--lora")
    assert "server_url needs install" in refusal("new", "--server-url", "http://127.0.0.1:9")
    adapter = shutil.copytree(zoo.adapter(model), tmp_path / "adapter")
    assert "must be somewhere else" in refusal("adapter/draft", "--lora", adapter, "--install")

    assert "is a LoRA adapter" in refusal("new", "--draft-model", adapter)
    other = zoo.copy(draft)
    edit_json(other / "config.json", vocab_size=12)
    assert "vocabulary size of 12, but the target has 16" in refusal("new", "--draft-model", other)
    other = zoo.copy(draft)
    save_tokenizer(other, VOCAB, swap=(8, 9))
    assert "another tokenizer" in refusal("new", "--draft-model", other)
    other = zoo.copy(draft)
    edit_json(other / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert "is quantized" in refusal("new", "--draft-model", other)
    assert not (tmp_path / "new").exists()
    other = zoo.copy(draft)
    weights = load_file(other / "model.safetensors")
    save_file({name: t for name, t in weights.items() if name != "model.norm.weight"}, other / "model.safetensors")
    assert "model.norm.weight" in refusal("out", "--draft-model", other)

    for row, message in [
        ({"messages": "w6"}, "line 2: needs an object"),
        ({"messages": [{"role": "user", "content": "w6"}], "tools": {}}, 'line 2: "tools" must be a JSON array'),
        ({"messages": [{"content": "w6"}]}, "line 2: "),
    ]:
        write_lines(tmp_path / "prompts", [{"prompt": "w5"}, row])
        assert message in refusal("new")
    assert before == {path: path.read_bytes() for path in before}
