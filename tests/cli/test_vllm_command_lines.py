"""Command lines from vLLM's docs and recipes start and answer, with a tiny model of the same family put in."""

import shlex
import tomllib
from functools import cache
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from outrider.cli.main import main
from support import reference
from support.loopback import loopback_server
from support.mtp import Head
from support.serving import serve_command
from support.zoo import CHAT_TEMPLATE, VOCAB, prompt_ids

PAGES = tomllib.loads(Path(__file__).with_name("vllm_command_lines.toml").read_text())
LINES = {
    f"{Path(name).stem}-{index + 1}": (
        line,
        page["family"] if isinstance(page["family"], str) else page["family"][index],
    )
    for name, page in PAGES.items()
    for index, line in enumerate(page["lines"])
}
# The tiny models have enough heads and positions for their lines, so no size in a line needs to change.
_LONG = {"max_position_embeddings": 262144}
_EIGHT_HEADS = {"num_attention_heads": 8, "linear_num_key_heads": 8, **_LONG}
MODELS = {
    "gemma4": ("gemma4", _LONG),
    "gpt_oss": ("gpt-oss", {}),
    "llama": ("llama", {"max_position_embeddings": 16384}),
    "ministral3": ("ministral3", {}),
    "phi3": ("phi3", {"max_position_embeddings": 4096}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"max_position_embeddings": 32768}),
    "qwen3_moe": ("qwen3-moe", {"num_attention_heads": 8, **_LONG}),
    "qwen3_next": ("qwen3-next", {}),
    "qwen3_5_moe": ("qwen3.5-moe", _EIGHT_HEADS),
}
PROMPT = prompt_ids(9)
MESSAGES = [{"role": "user", "content": "w10 w11"}]

pytestmark = pytest.mark.slow


def with_byte_tokenizer(zoo, folder):
    """Returns a copy whose tokens are bytes. transformers reads some Qwens' vocabulary so, and the zoo's has words."""
    tokens = ["<unk>", "<s>", "<|endoftext|>", *sorted(ByteLevel.alphabet())][:VOCAB]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE).save_pretrained(copy := zoo.copy(folder))
    return copy


@cache
def tiny_model(zoo, family):
    name, changes = MODELS[family]
    folder = zoo.model(name, **changes)
    if family in ("qwen2", "qwen3_5_moe"):
        folder = with_byte_tokenizer(zoo, folder)
    return Head(folder).save_with_target(zoo) if family in ("qwen3_next", "qwen3_5_moe") else folder


@pytest.fixture
def arguments_of(zoo, tmp_path, monkeypatch):
    """Returns a line's arguments with tiny stand-ins for what it downloads. It sets up its variables and its files."""
    monkeypatch.chdir(tmp_path)
    for page in PAGES.values():
        for name, text in page.get("files", {}).items():
            Path(name).write_text(text)
    Path("examples").mkdir()
    Path("examples/tool_chat_template_llama3.1_json.jinja").write_text(CHAT_TEMPLATE)

    def replace(line, family):
        variables, _, rest = line.partition("vllm serve ")
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        model = tiny_model(zoo, family)
        rest = rest.partition(" ")[2].replace("0.0.0.0", "127.0.0.1")
        if (draft := "Qwen/Qwen3-0.6B") in rest:
            rest = rest.replace(draft, str(zoo.blurred(model)))
        if (adapter := "jeeejeee/llama32-3b-text2sql-spider") in rest:
            rest = rest.replace(adapter, str(zoo.adapter(model)))
        return [str(model), *shlex.split(rest)]

    return replace


@pytest.mark.parametrize("name", LINES)
def test_a_line_starts_and_answers(name, arguments_of, monkeypatch):
    parsed = []
    monkeypatch.setattr("outrider.deploy.launch.run_server", parsed.append)
    monkeypatch.setattr("support.local.spoil", lambda model: None)  # It would write to every page of a 4 GiB pool.
    assert main(["serve", *arguments_of(*LINES[name])]) == 0
    [options] = parsed
    with loopback_server(options=options) as server:
        served = server.models()[-1]
        chat = server.client.chat.completions.create(model=served, messages=MESSAGES, max_tokens=3, temperature=0)
        answer = server.complete(PROMPT, 4, model=served)
    assert chat.usage.completion_tokens > 0 and len(answer) == 4
    if options.kv_cache_dtype == "auto" and not options.hf_overrides:
        adapter = Path(options.lora_modules[0].path) if options.lora_modules else None
        assert answer == reference.greedy(Path(options.model), PROMPT, 4, adapter)


@pytest.mark.starts_ray
def test_a_line_runs_on_ray_and_logs_its_flags_without_effect(arguments_of, tmp_path):
    arguments = arguments_of(*LINES["Llama3.3-70B-1"])
    with serve_command(arguments, log := tmp_path / "log") as server:
        assert len(server.complete(PROMPT, 4)) == 4
    assert "no effect in Outrider: --compilation-config, --async-scheduling" in log.read_text()
