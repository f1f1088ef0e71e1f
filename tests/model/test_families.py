"""Every registered family matches the log-probabilities of transformers and peft.

Greedy tokens alone would not show a wrong scale on the logits.
"""

import pytest

from outrider import ModelError
from outrider.model.families import registry
from support.logprobs import assert_matches_reference, generate
from support.tuned import save_adapter
from support.zoo import ALL_LINEAR, ATTENTION, FAMILIES, edit_json


def test_every_registered_family_has_a_tiny_model():
    tested = {model_type for model_type, _ in FAMILIES.values()}
    assert registry.FAMILIES.keys() - tested == {"ministral"}  # transformers loads "mistral-mixed-layers" as that.


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_base_model_and_an_adapter_match_the_reference(engine, zoo, tmp_path, family, size):
    model = zoo.model(family)
    modules = ATTENTION if family == "mixtral" else ALL_LINEAR
    adapter = save_adapter(model, tmp_path, target_modules=[*modules, "embed_tokens", "lm_head"])
    base, adapted = generate(engine(model, tensor_parallel_size=size, enable_lora=True), [None, adapter])
    assert_matches_reference(base, model, None)
    assert_matches_reference(adapted, model, adapter)
    assert adapted.logprobs != base.logprobs


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers needs an entry for each of its 3 layers"),
    ],
)
def test_a_family_refuses_a_config_that_it_cannot_run(engine, zoo, family, changes, cause):
    folder = zoo.copy(zoo.model(family))
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        engine(folder)
