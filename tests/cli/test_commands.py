"""Tests `outrider generate`, and what all commands share: error messages, `--version` and the default models."""

import re
import subprocess
import sys

import pytest

from outrider.cli.flags import DEFAULT_DRAFT, with_default_models
from outrider.cli.main import main
from support import reference
from support.zoo import words


@pytest.fixture
def in_this_process(in_process, capsys):
    """Runs a command over the in-process engine, and returns its stdout and stderr."""

    def run(arguments):
        capsys.readouterr()
        assert main(arguments) == 0
        return capsys.readouterr()

    return run


@pytest.fixture
def as_a_program(tmp_path):
    """Runs a command as a user would, on its own private Ray, and returns its stdout and stderr."""

    def run(arguments):
        command = [sys.executable, "-m", "outrider", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout, result.stderr

    return run


@pytest.mark.parametrize(
    "runner", ["in_this_process", pytest.param("as_a_program", marks=[pytest.mark.slow, pytest.mark.starts_ray])]
)
def test_generate_prints_the_answer_and_then_its_speed(request, zoo, target, runner):
    adapter = zoo.adapter(target)
    flags = ["--model", target, "--speculative_model", zoo.blurred(target), "--lora", adapter, "--max-tokens=12"]
    flags += ["--speculative-config", '{"adaptive": false}']
    stdout, stderr = request.getfixturevalue(runner)(["generate", "w10 w11", *map(str, flags)])
    assert stdout == f" {words(reference.greedy(target, [4, 10, 11, 5], 12, adapter))}\n"
    assert "12 tokens" in stderr and "tokens/s; acceptance" in stderr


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
        ("bench --prompts /no/such/file", "cannot read /no/such/file"),
        ("bench --tasks poetry", "no task 'poetry'"),
        ("bench --output /no/such/file", "cannot write"),
        ("bench --plot speeds.txt", "must end in one of .png"),
        ("bench --engine {}", "is not NAME=JSON"),
        ("bench --engine plain={}", "two contenders are named 'plain'"),
        ('bench --engine a={"block_sise":8}', "did you mean 'block_size'"),
        ("bench --only plane", "did you mean 'plain'"),
        ("bench --concurrency 16", "needs 16 prompts, but there are 4"),
        ("bench --suite scaling --rounds 2", "--suite scaling does not use --rounds"),
        ("bench --suite families --dtype float32", "--suite families does not use --dtype"),
        ("bench --families phi3", "--suite speed does not use --families"),
        ("bench --with-base", "needs --lora"),
        ("bench --suite start --url peer=unused", "--suite start does not use --url"),
        ("bench --url peer=localhost:8000", "'localhost:8000' is not an address"),
        ("bench --goodput ttft:100", "--suite speed does not use --goodput"),
        ("bench --decode-only --no-enable-prefix-caching", "--decode-only needs a prefix cache"),
        ("bench --lora-modules a", "--lora-modules needs --url"),
        ("bench --request-rate 1", "--suite serve needs --url"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("outrider: error: ") and cause in line


def test_the_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0 and re.fullmatch(r"outrider \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_a_checkout_that_was_never_installed_runs_its_commands(monkeypatch, capsys):
    """`make test-gpu` runs Outrider from such a checkout."""
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, "outrider not installed\n")


def test_only_the_default_model_gets_the_default_draft():
    assert with_default_models({})["speculative_config"] == {"model": DEFAULT_DRAFT}
    assert with_default_models({"speculative_config": {"method": "none"}})["speculative_config"] == {"method": "none"}
    assert with_default_models({"model": "other"}) == {"model": "other"}
