"""These tests run whole engines on GPUs, with NCCL where there are enough of them."""

import pytest
import torch

from support import reference
from support.environment import DEVICE
from support.zoo import prompt_ids

pytest.importorskip("ray")


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU: run `make test-gpu`")
@pytest.mark.parametrize(
    ("size", "placement", "options"),
    [
        (1, "shared", {}),
        (1, "separate", {}),
        (2, "shared", {}),
        (2, "shared", {"batch_invariant": False}),
        (4, "auto", {}),
    ],
)
def test_an_engine_gives_the_reference_text(zoo, size, placement, options):
    from outrider import LLM, LoRARequest
    from support.local import drafted_by, greedy, tokens

    if torch.cuda.device_count() < (needed := size + (placement == "separate")):
        pytest.skip(f"needs {needed} GPUs")
    model = zoo.model()
    prompt = prompt_ids(11)
    adapter = zoo.adapter(model)
    speculation = drafted_by(zoo.blurred(model), 3, overlap=placement == "separate")
    options = {"tensor_parallel_size": size, "draft_placement": placement, "gpu_memory_utilization": 0.5, **options}
    with LLM(model, enable_lora=True, speculative_config=speculation, **options) as llm:
        assert (llm.info.device, llm.info.kernels) == ("cuda", "triton")
        outputs = llm.generate([prompt] * 2, greedy(24), lora_request=[None, LoRARequest("a", 1, adapter)])
        assert tokens(outputs) == [reference.greedy(model, prompt, 24, folder) for folder in (None, adapter)]
        assert 0 < llm.stats().speculation.acceptance_rate < 1
