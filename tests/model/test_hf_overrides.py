"""`hf_overrides` gives the model that a config.json with those values would give."""

import json
from contextlib import nullcontext

import pytest

from outrider import ConfigError, ModelError
from outrider.api.engine.resolve import resolve
from outrider.cli.flags import add_option_flags, given_options
from outrider.cli.main import main
from outrider.cli.parser import Parser
from outrider.core.options import EngineOptions
from outrider.deploy.batch import job
from outrider.model.hf_config import spec_of_file
from outrider.model.hf_overrides import overridden
from support import batches, reference
from support.local import drafted_by
from support.logprobs import assert_matches_reference, generate
from support.loopback import loopback_server
from support.zoo import edit_json, prompt_ids

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
THETA = {"rope_theta": 500.0}  # The zoo's llama3-rope has it, and transformers' default differs.


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama3-rope")


@pytest.fixture(scope="module")
def with_yarn(zoo, model):
    edit_json((folder := zoo.copy(model)) / "config.json", rope_parameters=YARN | THETA)
    return folder


def spec(folder, overrides=None):
    return resolve(EngineOptions(model=folder, hf_overrides=overrides)).config.target.spec


def set_yarn(config):
    config.rope_parameters.update(YARN)
    return config


def test_the_target_runs_with_them_and_the_draft_without(engine, model, with_yarn):
    options = {"hf_overrides": {"rope_scaling": YARN}, "speculative_config": drafted_by(model, 2)}
    assert_matches_reference(*generate(engine(model, **options), [None]), with_yarn, None)
    config = resolve(EngineOptions(model=model, **options)).config
    assert config.target.max_model_len == 512 and config.draft.architecture == spec(model)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": YARN | THETA},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
        {"text_config": {"rope_parameters": YARN}},
        json.dumps({"rope_parameters": YARN}),
        set_yarn,
    ],
)
def test_each_spelling_rescales_an_old_or_a_new_file_and_keeps_its_theta(zoo, model, with_yarn, overrides):
    scaling = json.loads((model / "config.json").read_text())["rope_parameters"]
    theta = scaling.pop("rope_theta")
    edit_json((old := zoo.copy(model)) / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    assert spec(model, overrides) == spec(old, overrides) == spec(with_yarn) != spec(model)


@pytest.mark.parametrize(
    ("overrides", "in_file"),
    [
        ({"rope_scaling": None}, {"rope_parameters": THETA}),
        ({"rope_scaling": YARN, "rope_theta": 77.0}, {"rope_parameters": YARN | {"rope_theta": 77.0}}),
        ({"max_position_embeddings": 1000}, {"max_position_embeddings": 1000}),
        ({"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}),
    ],
)
def test_an_override_wins_over_the_files_spelling_of_it(zoo, model, overrides, in_file):
    edit_json((edited := zoo.copy(model)) / "config.json", **in_file)
    assert spec(model, overrides) == spec(edited) != spec(model)


def test_fewer_layers_keep_the_first_of_the_files_layer_types(zoo):
    assert spec(zoo.model("smollm3"), {"num_hidden_layers": 2}).layers == spec(zoo.model("smollm3")).layers[:2]


def test_a_multimodal_models_text_config_is_merged_into_and_gets_the_keys_at_the_top(zoo):
    wrapped = zoo.model("ministral3", wrapped=True)
    raw = json.loads((wrapped / "config.json").read_text())
    raw["text_config"]["rope_parameters"]["factor"] = 64.0
    raw["text_config"]["rms_norm_eps"] = 0.01

    def change(config):
        config.text_config.rope_parameters["factor"] = 64.0
        config.text_config.rms_norm_eps = 0.01

    nested = {"text_config": {"rope_parameters": {"factor": 64.0}}, "rms_norm_eps": 0.01}
    assert spec(wrapped, nested) == spec(wrapped, change) == spec_of_file(raw, "edited") != spec(wrapped)


def test_a_scaling_that_names_no_layer_type_applies_to_the_full_layers():
    raw = {"model_type": "gemma3_text", "rope_theta": 900.0, "rope_local_base_freq": 90.0}
    expected = {
        "full_attention": YARN | {"rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    }
    for overrides in ({"rope_scaling": YARN}, {"rope_parameters": {"full_attention": YARN}}):
        assert overridden(raw, overrides, "gemma")["rope_parameters"] == expected


def test_removing_the_scaling_keeps_what_belongs_to_the_model():
    def without_scaling(raw):
        return spec_of_file(overridden(raw, {"rope_scaling": None}, "model"), "model")

    gemma = {"model_type": "gemma4_text"}
    assert without_scaling(gemma) == spec_of_file(gemma, "model")
    ministral = {"model_type": "ministral3"}
    before, after = (read.layers[0].mixer for read in (spec_of_file(ministral, "model"), without_scaling(ministral)))
    assert (before.rope.factor, after.rope.factor) == (16, 1)
    assert after.query_scaling == before.query_scaling is not None


def test_those_without_an_effect_are_named_in_the_log(model, caplog):
    spec(model, {"rms_norm_eps": 0.5, "sliding_window": 4, "max_model_len": 9, "text_config": {"hidden_size": 64}})
    [record] = caplog.records
    assert record.getMessage().endswith("'max_model_len, sliding_window, text_config.hidden_size'")
    spec(model, lambda config: config)
    assert "no effect" in caplog.records[1].getMessage()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"max_position_embedding": 9}, "did you mean 'max_position_embeddings'"),
        ({"rope_scaling": YARN | {"original_max_position_embedding": 9}}, "did you mean 'original_max_position_"),
        ({"rope_scaling": {"factor": 2.0}}, "factor needs a rope_type"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be a dict"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "rope type 'spiral' is not supported"),
        ({"text_config": 3}, "text_config must be a dict"),
        ({"hidden_size": -1}, "hidden_size must be a positive integer"),
        ({"rms_norm_eps": {1}}, "cannot apply hf_overrides.*not JSON serializable"),
        ("[1]", "must be a dict, a JSON object or a function"),
        (lambda config: config.missing, "cannot apply hf_overrides.*missing"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, overrides, cause):
    with pytest.raises((ConfigError, ModelError), match=cause):
        spec(model, overrides)


def test_a_dotted_flag_sets_one_key_of_the_json_object():
    add_option_flags(parser := Parser())
    flags = "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.5 --language-model-only"
    given = given_options(parser.parse_args([*flags.split(), "--hf-overrides", '{"rope_theta": 7}']))
    overrides = {"rope_theta": 7, "rope_scaling": {"rope_type": "yarn", "factor": 4.5}}
    assert given == {"hf_overrides": overrides, "language_model_only": True}
    for flags, cause in (("--hf-overrides.a", "expected one argument"), ("--dtype.a 1", "unknown option")):
        with pytest.raises(ConfigError, match=cause):
            parser.parse_args(flags.split())


def test_a_server_takes_them_as_an_arg(model, with_yarn):
    prompt = prompt_ids(300)  # The model's own config ends at 256 positions.
    with loopback_server(model=str(model), hf_overrides={"rope_scaling": YARN}) as server:
        answer = server.post("/v1/completions", prompt=prompt, max_tokens=2, temperature=0, return_token_ids=True)
    assert answer.json()["choices"][0]["token_ids"] == reference.greedy(with_yarn, prompt, 2)


def test_a_batch_job_resumes_only_with_the_same_ones(model, in_process, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise ConfigError("stopped")

    monkeypatch.setattr(job, "connected", nullcontext)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text(batches.as_text([batches.completion(0)]))
    command = ["run-batch", "-i", "in", "-o", "out", "--model", str(model)]
    with monkeypatch.context() as patch:
        patch.setattr("outrider.deploy.batch.state.BatchOutput.finish", fail)
        assert main([*command, "--hf-overrides.rope_theta", "77"]) != 0
    for other in ([], ["--hf-overrides.rope_theta", "78"]):
        assert main([*command, *other]) != 0 and "hf_overrides" in capsys.readouterr().err
    assert main([*command, "--hf-overrides", '{"rope_theta": 77}']) == 0
