"""Each of vLLM's options is served, accepted with a log line, or refused together with the other refused ones."""

import shlex

import pytest

from outrider import ConfigError
from outrider.cli.main import main
from outrider.cli.parser import flag_of
from outrider.core import vllm_options
from outrider.core.options import EngineOptions
from outrider.core.service_options import BatchOptions, ServeCommandOptions
from outrider.deploy.serve import build_app


@pytest.fixture
def serve(monkeypatch, capsys):
    """Returns the options that `outrider serve m` would start with, or else its one line of error."""
    parsed = []
    monkeypatch.setattr("outrider.deploy.launch.run_server", parsed.append)

    def parse(flags):
        if main(["serve", "m", *shlex.split(flags)]) == 0:
            return parsed.pop()
        [line] = capsys.readouterr().err.splitlines()
        return line

    return parse


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--max-model-len 32k --kv-cache-memory-bytes 4G", {"max_model_len": 32000, "kv_cache_memory_bytes": 2**32}),
        ("--max-model-len=25.6k --max_num_batched_tokens 8K", {"max_model_len": 25600, "max_num_batched_tokens": 8192}),
        ("--max-model-len auto --seed None", {"max_model_len": None, "seed": None}),
        ("--max-model-len -1 --load-format safetensors", {"max_model_len": None, "load_format": "auto"}),
        ("-dp 3 --tensor-parallel 2", {"num_replicas": 3, "tensor_parallel_size": 2}),
        ("--max-num-queued-reqs 7 --shutdown-timeout 9", {"queue_limit": 7, "drain_s": 9}),
        ("--structured-outputs-config.reasoning_parser deepseek_r1", {"reasoning_parser": "qwen3"}),
        ("""--rope-scaling '{"factor": 2}'""", {"hf_overrides": {"rope_scaling": {"factor": 2}}}),
        ("--hf-overrides.a+ 1,2 --hf-overrides.a+ 3", {"hf_overrides": {"a": [1, 2, 3]}}),
        ("--default-chat-template-kwargs.a false", {"default_chat_template_kwargs": {"a": False}}),
        ("""--allowed-origins '["a", "b"]' c""", {"allowed_origins": ["a", "b", "c"]}),
    ],
)
def test_vllms_spellings_are_served(serve, flags, fields):
    options = serve(flags)
    assert {name: getattr(options, name) for name in fields} == fields


def test_the_short_speculative_flags_fill_the_config(serve):
    speculation = serve("--spec-method draft_model --spec-model d --spec-tokens 3 -sc.adaptive false").speculation
    assert speculation.model_dump(exclude_unset=True) == {
        "method": "draft_model",
        "model": "d",
        "num_speculative_tokens": 3,
        "adaptive": False,
    }


def test_flags_without_effect_change_no_option_and_are_logged_in_one_line(serve, caplog):
    options = serve(
        "-O3 -cc.mode=3 --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4 --no-enable-log-requests -pp 1 "
        "--enable-expert-parallel --no-enable-prompt-embeds --download-dir /models"
    )
    assert options.model_dump() == serve("").model_dump()
    options.log_idle_options()
    [line] = caplog.messages
    for shown in ("--optimization-level", "--compilation-config", "--limit-mm-per-prompt", "--no-enable-log-requests"):
        assert shown in line
    assert "--pipeline-parallel-size 1" in line and "HF_HOME" in line


def test_speculative_keys_that_change_only_how_vllm_computes_are_logged(serve, caplog):
    options = serve("""-sc '{"method": "ngram", "disable_padded_drafter_batch": true}' -sc.moe_backend triton""")
    assert options.speculation.model_dump(exclude_unset=True) == {"method": "ngram"}
    options.log_idle_options()
    assert "--speculative-config.disable_padded_drafter_batch, --speculative-config.moe_backend" in caplog.text


def test_every_option_of_vllm_is_in_one_class_on_the_command_line(serve, caplog):
    def flags(names):
        return " ".join(flag_of(name) + ("" if name in vllm_options.SWITCHES else " 2") for name in names)

    served = {*ServeCommandOptions.model_fields, *vllm_options.RENAMED, *vllm_options.NESTED}
    idle = vllm_options.WITHOUT_EFFECT - served
    refused = vllm_options.NAMES - served - idle
    serve(flags(idle)).log_idle_options()
    logged = set(caplog.text.replace(",", " ").split())
    named = set(serve(flags(idle | refused)).replace(",", " ").split())
    assert {flag_of(name) for name in idle} <= logged - named
    assert {flag_of(name) for name in refused} <= named - logged


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        (
            """-pp 2 --kv-cache-dtype fp8_e5m2 --tool-call-parser jamba --hf-token sesame -sc '{"method": "eagle"}'""",
            ["--pipeline-parallel-size 2", "fp8_e5m2", "jamba", "HF_TOKEN", "'eagle'"],
        ),
        ("--frob 1 --runner pooling --data-paralel-size 2", ["'--frob'", "--runner pooling", "'--data-parallel-size'"]),
        ("-dp 2 --num-replicas 3", ["data_parallel_size contradicts num_replicas"]),
        ("--max-model-len 32kb --load-format gguf", ["'32kb'", "'gguf'"]),
        ("--structured-outputs-config.disable_any_whitespace true", ["--structured-outputs-config"]),
        ("--attention-backend --enforce-eager", ["--attention-backend: expected one argument"]),
        ("--guided-decoding-backend xgrammar:disable-any-whitespace", ["does not support", "any-whitespace"]),
        ("--max-seq-len 4096 --num-gpu 2", ["unknown option '--max-seq-len'", "unknown option '--num-gpu'"]),
        ("--allowed-origins [a", ["is not a list for CORS"]),
    ],
)
def test_one_error_names_all_that_is_refused(serve, flags, causes):
    error = serve(flags)
    assert [cause for cause in causes if cause not in error] == [] and "sesame" not in error


@pytest.mark.parametrize("flag", ["--log-format", "--expert-parallel-size", "--min-num-seqs", "--disable-lora"])
def test_no_hint_points_to_a_flag_of_another_meaning(serve, flag):
    assert "did you mean" not in serve(flag)


def test_a_config_file_takes_negations_and_dotted_keys_and_flags_win(serve, tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "no-enable-prefix-caching: true\nspeculative-config.method: ngram\nmax-model-len: 4K\ndata-parallel-size: 2\n"
    )
    options = serve(f"--config {path}")
    assert (options.enable_prefix_caching, options.speculation.method, options.max_model_len) == (False, "ngram", 4096)
    options = serve(f"--config {path} --enable-prefix-caching -dp 4")
    assert (options.enable_prefix_caching, options.num_replicas) == (True, 4)


def test_data_parallel_size_means_replicas_where_there_are_any():
    application = build_app({"model": "m", "data-parallel-size": "3", "async-scheduling": "true"})
    _, engines = application._bound_deployment.init_args
    assert engines._bound_deployment.num_replicas == 3
    assert BatchOptions(model="m", input_file="i", output_file="o", data_parallel_size=2).replicas == 2
    with pytest.raises(ConfigError, match=r"data_parallel_size=2 \(serve and run-batch.*enable_prompt_embeds"):
        EngineOptions(model="m", data_parallel_size=2, enable_prompt_embeds=True)


def test_the_callers_objects_are_not_changed():
    speculation = {"num_speculative_tokens": 2}
    assert EngineOptions(model="m", speculative_config=speculation, spec_method="ngram").speculation.method == "ngram"
    assert speculation == {"num_speculative_tokens": 2}
