"""Fuzzes every route from the server's own OpenAPI schema. The server runs on loopback, over an in-process engine."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.letters import save_letters
from support.loopback import loopback_server
from support.serving import KEY

pytestmark = pytest.mark.slow


@pytest.fixture
def server(zoo, tmp_path_factory):
    # The tokenizer is byte-level, so that the model can satisfy the grammars in fuzzed requests.
    model = save_letters(zoo.copy(zoo.model(max_position_embeddings=4096)))
    adapters = {"lora_root": str(tmp_path_factory.mktemp("adapters")), "allow_runtime_lora_updating": True}
    tools = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    limits = {"max_num_seqs": 8, "max_queued_requests": 32}
    with loopback_server(model=str(model), served_model_name="base", api_key=KEY, **adapters, **tools, **limits) as own:
        yield own


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", "300", "--request-timeout", "240"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--max-redirects", "0", "--suppress-health-check", "all"]
    environment = {"SCHEMATHESIS_HOOKS": "support.fuzzing", "PYTHONPATH": str(Path(__file__).parents[1])}
    before = server.metric("generation_tokens_total")
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert server.metric("generation_tokens_total") > before + 1000
