"""Tests `outrider serve` with the command lines and config files that vLLM's users have, and its Serve settings."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from outrider import ConfigError
from outrider.api.openai.served_models import under_root
from outrider.cli.main import main
from outrider.core.errors import AdapterError
from outrider.core.service_options import ServerOptions
from outrider.deploy.serve import build_app, deployment_settings
from support import reference
from support.serving import KEY, eventually, free_port, serve_command
from support.zoo import ATTENTION, prompt_ids

# The draft length is fixed because, on a real clock, the policy may rightly find that drafting slows a tiny model.
FIXED = '--speculative-config {"adaptive":false}'


@pytest.mark.starts_ray
def test_an_older_vllm_command_line_serves_with_a_draft_and_an_adapter(zoo, target, tmp_path):
    adapter = zoo.adapter(target)
    log = tmp_path / "log"
    arguments = f"""--model {target} --disable-custom-all-reduce --swap-space 0 --gpu-memory-utilization 0.9
        --enable-lora --lora-modules sql-lora={adapter} --speculative_model {zoo.blurred(target)}
        --num_speculative_tokens 3 {FIXED}"""
    body = {"prompt": "San Francisco is a", "max_tokens": 32, "top_k": 1, "top_p": 1.0, "temperature": 1.0}
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    with serve_command(arguments.split(), log) as server:
        for name, weights in ((str(target), None), ("sql-lora", adapter)):
            expected = reference.greedy(target, tokenizer.encode(body["prompt"]), 32, weights)
            expected = expected[: [*expected, tokenizer.eos_token_id].index(tokenizer.eos_token_id)]
            text = server.post("/v1/completions", model=name, **body).json()["choices"][0]["text"]
            assert text == tokenizer.decode(expected, skip_special_tokens=True)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        assert server.post("/v1/load_lora_adapter", lora_name="x", lora_path=str(adapter)).status_code == 404
        eventually(lambda: log.read_text().count('"route"') == 2)

        # Serve must cancel the handler of a client that disconnects. The loopback server only imitates that.
        abandoned = server.send_without_reading(prompt=["w5"] * 8, max_tokens=250, ignore_eos=True, n=128)
        eventually(lambda: server.metric("num_requests_running"))
        abandoned.close()
        eventually(lambda: server.metric("request_success_total", finished_reason="abort"))

        # Leaving the block sends SIGTERM while this stream is open.
        stream = server.events(prompt="w5", max_tokens=250, ignore_eos=True, n=32)
        next(stream)
        reading = ThreadPoolExecutor().submit(list, stream)
    assert sum(event["choices"][0]["finish_reason"] == "length" for event in reading.result()) == 32

    lines = log.read_text().splitlines()
    logged = [json.loads(line[line.index("{") :]) for line in lines if '"route"' in line][1]
    assert (logged["model"], logged["status"], logged["prompt_tokens"]) == ("sql-lora", 200, 4)
    assert not [line for line in lines if "Francisco" in line or "Traceback" in line]
    [notice] = [line for line in lines if "no effect" in line]
    assert "swap_space, disable_custom_all_reduce" in notice


@pytest.mark.slow
@pytest.mark.starts_ray
def test_an_older_vllm_command_line_serves_mixtral_on_8_ranks(zoo, tmp_path):
    model = zoo.model("mixtral", vocab_size=251, num_attention_heads=8, max_position_embeddings=32768)
    adapter = zoo.adapter(model, r=2, modules=ATTENTION)
    log = tmp_path / "log"
    arguments = f"""--host 127.0.0.1 --model {model} --api-key {KEY} --tensor-parallel-size 8 --served-model-name base
        --tokenizer {zoo.copy(model)} --max-model-len 32000 --max-num-batched-tokens 32000 --enforce-eager --enable-lora
        --max-loras 4 --lora-modules summary={adapter} --disable-log-requests --speculative-model [ngram]
        --num-speculative-tokens 128 --ngram-prompt-lookup-max 8 --ngram-prompt-lookup-min 8 --use-v2-block-manager
        {FIXED}"""
    prompt = prompt_ids(11)
    with serve_command(arguments.split(), log) as server, ThreadPoolExecutor() as threads:
        answers = threads.map(lambda name: server.complete(prompt, 24, model=name), ["base", "summary"])
        eventually(lambda: server.metric("num_requests_running") == 2)
        assert list(answers) == [reference.greedy(model, prompt, 24, weights) for weights in (None, adapter)]
        assert server.complete(prompt, 40, allowed_token_ids=[7]) == [7] * 40
        assert server.metric("spec_decode_num_accepted_tokens_total") > 8
    assert '"route"' not in log.read_text() and KEY not in log.read_text()


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_replica_that_cannot_start_gives_its_cause(target, capfd):
    assert main(["serve", str(target), "--port", str(free_port()), "--lora-modules", "a=/no/such/folder"]) == 2
    errors = capfd.readouterr().err
    assert errors.endswith("outrider: error: adapter 'a': there is no folder at /no/such/folder\n")
    assert "Traceback" not in errors


@pytest.fixture
def options_of(monkeypatch, tmp_path):
    """Returns the options that `outrider serve` would start with for a config file and flags, or None on an error."""

    def parse(content, *flags):
        served = []
        monkeypatch.setattr("outrider.deploy.launch.run_server", served.append)
        (tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        main(["serve", "--config", str(tmp_path / "config.yaml"), *flags])
        return served[0] if served else None

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_and_flags_win(options_of, encoding):
    text = "model: m\r\nport: 1\r\nmax-num-seqs: 3\r\nlora_modules:\r\n- a=b\r\nspeculative-config: {method: ngram}\r\n"
    options = options_of(text.encode(encoding), "--port", "2", "--served-model-name", "x", "y")
    assert (options.model, options.port, options.host, options.max_num_seqs) == ("m", 2, "127.0.0.1", 3)
    assert (options.base_names, options.lora_modules[0].path, options.speculation.method) == (["x", "y"], "b", "ngram")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: m\nmax-num-seq: 3", "unknown option 'max_num_seq'; did you mean 'max_num_seqs'"),
        ("model: m\nport: 1\nport: 2", "sets port more than once"),
        ("model: m\napi-key: [sesame", "not valid YAML"),
        ("model: m\napi-key: 123", "put it in quotes"),
        ("- model", "must hold a mapping"),
        ("", "model is required"),
        ("model: m\nlora-modules: [path]", "must be NAME=PATH"),
        ("model: m\nlora-modules: [a=b, a=c]", "'a' is given to more than one"),
        ("model: m\nallow-runtime-lora-updating: true", "needs lora_root"),
    ],
)
def test_a_bad_config_file_is_one_line(options_of, capsys, content, cause):
    assert options_of(content) is None
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and KEY not in line


def test_a_port_in_use_is_refused(target, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(target), "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_the_builder_takes_strings_as_serve_run_passes_them():
    strings = {"max-num-seqs": "3", "lora_modules": "a=b c=d", "speculative_config": '{"method": "ngram"}'}
    options, _ = build_app({"model": "m", **strings})._bound_deployment.init_args
    assert (options.max_num_seqs, len(options.lora_modules), options.speculation.method) == (3, 2, "ngram")
    with pytest.raises(ConfigError, match="did you mean 'num_replicas'"):
        build_app({"model": "m", "num_replica": 2})


def test_serves_limits_follow_the_engines():
    settings = deployment_settings(ServerOptions(model="m", max_num_seqs=512, max_model_len=4000, max_replicas=3))
    assert settings["max_queued_requests"] / 3 >= settings["max_ongoing_requests"] > 512 + 2048
    scaling = {"min_replicas": 1, "max_replicas": 3, "target_ongoing_requests": 384}
    assert scaling.items() <= settings["autoscaling_config"].items()
    assert settings["graceful_shutdown_timeout_s"] == 400


@pytest.mark.parametrize("path", ["../other/a", "a/../../b", "s3://data/rootless/a", "s3://other/root/a", "/a", "a\0"])
def test_no_path_leaves_an_s3_root(path):
    assert under_root("s3://data/root/", "a") == under_root("s3://data/root", "s3://data/root/a/") == "s3://data/root/a"
    with pytest.raises(AdapterError, match="outside lora_root"):
        under_root("s3://data/root", path)
