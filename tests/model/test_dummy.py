"""With load_format="dummy", a model runs on random weights and needs only its config."""

import pytest
import torch

from outrider import LLM, ConfigError, LoRARequest, ModelError
from outrider.api.engine.identity import identify_model
from outrider.api.engine.resolve import resolve
from outrider.core.options import EngineOptions
from outrider.model.dummy import DummyTensor
from support.local import drafted_by, greedy, inside, tokens
from support.speculators import save_eagle, save_mlp
from support.zoo import prompt_ids

PROMPT = [prompt_ids(9)]


def without_weights(zoo, folder):
    (copy := zoo.copy(folder)).joinpath("model.safetensors").unlink()
    return copy


def test_any_slice_is_part_of_one_well_spread_matrix():
    tensor = DummyTensor("a.weight", (300, 200), torch.device("cpu"))
    whole = tensor[:]
    assert torch.equal(tensor[100:150, 7:20], whole[100:150, 7:20]) and torch.equal(tensor[5:6], whole[5:6])
    assert float(whole.std()) == pytest.approx(200**-0.5, rel=0.02) and torch.linalg.matrix_rank(whole) == 200
    assert not torch.equal(whole, DummyTensor("b.weight", (300, 200), torch.device("cpu"))[:])


@pytest.mark.parametrize("family", ["llama-tied-biased", "qwen3", "mixtral"])
def test_a_config_alone_gives_one_model_at_any_size_and_as_the_draft(engine, zoo, caplog, family):
    model = without_weights(zoo, zoo.model(family))
    with pytest.raises(ModelError, match="has no weights"):
        engine(model)
    [plain] = engine(model, load_format="dummy").generate(PROMPT, greedy(12, logprobs=0))
    assert "the text is meaningless" in caplog.text
    llm = engine(model, load_format="dummy", tensor_parallel_size=2, speculative_config=drafted_by(model, 3))
    [drafted] = llm.generate(PROMPT, greedy(12, logprobs=0))
    assert tokens([drafted]) == tokens([plain])
    assert drafted.outputs[0].cumulative_logprob == pytest.approx(plain.outputs[0].cumulative_logprob, abs=1e-3)
    assert inside(llm).proposal_lengths()[:2] == [3, 3] and llm.stats().speculation.acceptance_rate == 1


@pytest.mark.parametrize(("method", "save"), [("mlp_speculator", save_mlp), ("eagle3", save_eagle)])
def test_a_speculator_needs_no_weights_either(engine, zoo, tmp_path, method, save):
    model = zoo.model(num_hidden_layers=4)
    speculation = drafted_by(without_weights(zoo, save(tmp_path, model)), 2, method=method)
    llm = engine(without_weights(zoo, model), load_format="dummy", speculative_config=speculation)
    assert tokens(llm.generate(PROMPT, greedy(8))) == tokens(
        engine(model, load_format="dummy").generate(PROMPT, greedy(8))
    )
    assert inside(llm).proposal_lengths()[0] == 2


def test_an_adapter_that_reads_the_base_weights_applies(engine, zoo, target):
    llm = engine(without_weights(zoo, target), load_format="dummy", enable_lora=True)
    adapter = LoRARequest("dora", 1, zoo.adapter(target, use_dora=True))
    base, adapted = tokens(llm.generate(PROMPT * 2, greedy(8), lora_request=[None, adapter]))
    assert base != adapted


def test_a_job_cannot_resume_with_the_other_kind_of_weights(target):
    real, dummy = (identify_model(resolve(EngineOptions(model=target, load_format=name))) for name in ("auto", "dummy"))
    assert real["model weights"] != dummy["model weights"]


def test_another_format_is_refused_by_name(target):
    with pytest.raises(ConfigError, match=r"load_format.*gguf"):
        LLM(target, load_format="gguf")
