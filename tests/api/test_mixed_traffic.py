"""Seeded traffic, in which siblings, shared prompts and unusual adapters meet, gets the results of plain decoding."""

import asyncio
import random
from unittest import mock

import pytest

from outrider import AsyncLLM, LoRARequest, SamplingParams
from outrider.scheduler.kv import BlockTable
from support.clock import Clock
from support.local import inside, last
from support.tuned import save_adapter
from support.zoo import VOCAB, prompt_ids

pytestmark = pytest.mark.slow
CALL = [251, 252, 253]
ACTIVATED = {"task_type": "CAUSAL_LM", "alora_invocation_tokens": CALL}
ADAPTERS = [
    {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": VOCAB + 4},
    {"target_modules": "all-linear", **ACTIVATED},
    {"target_modules": ["v_proj"], "modules_to_save": ["input_layernorm"], **ACTIVATED},
]
OPTIONAL = {"logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 0.4, "stop_token_ids": list(range(20))}
OPTIONS = {"enable_lora": True, "max_loras": 2, "return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
SMALL_POOL = {"block_size": 3, "num_gpu_blocks_override": 22, "max_model_len": 64, "max_num_batched_tokens": 19}


def random_request(rng, loras):
    token_ids = [*prompt_ids(24)[: rng.randint(1, 24)], *rng.choice([[], CALL]), *prompt_ids(rng.randint(0, 4), 1)]
    settings = {name: value for name, value in OPTIONAL.items() if rng.random() < 0.3}
    params = SamplingParams(
        n=rng.choice([1, 1, 3]), seed=rng.randrange(99), top_k=20, max_tokens=rng.choice([1, 2, 16, 24]), **settings
    )
    return {"prompt_token_ids": token_ids, "cache_salt": rng.choice([None, None, "salt"])}, params, rng.choice(loras)


def result(output):
    samples = [(s.token_ids, s.logprobs, s.sampling_mask, s.finish_reason, s.stop_reason) for s in output.outputs]
    return output.prompt_logprobs, samples


async def serve(llm, requests):
    """Runs the requests in groups of 1, 2 and 5. A sleep or a reset of the cache interrupts each large group."""
    outputs = []
    while requests:
        for size in (1, 2, 5):
            streams = [llm.generate(prompt, params, lora_request=lora) for prompt, params, lora in requests[:size]]
            requests = requests[size:]
            tasks = [asyncio.create_task(last(stream)) for stream in streams]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if size == 5 and len(requests) % 16:
                await llm.sleep(1, "keep")
                await llm.wake_up()
            elif size == 5:
                await llm.reset_prefix_cache(reset_running_requests=True)
            outputs += await asyncio.gather(*tasks)
    return outputs


def test_nothing_that_is_shared_guessed_or_recomputed_changes_a_result(engine, zoo, tmp_path):
    model = zoo.model("gemma3")
    folders = [save_adapter(model, tmp_path / str(seed), seed, **options) for seed, options in enumerate(ADAPTERS)]
    loras = [None, None, *(LoRARequest(folder.name, 1, folder) for folder in folders)]
    rng = random.Random(0)
    requests = [random_request(rng, loras) for _ in range(32)]
    prompts, params, adapters = map(list, zip(*requests, strict=True))
    plain = engine(model, speculative_config={"method": "none"}, **OPTIONS)
    with mock.patch.object(BlockTable, "_max_cached", return_value=0):
        expected = plain.generate(prompts, params, lora_request=adapters)

    speculation = {"model": str(zoo.blurred(model, 0.02)), "quantization": "none", "overlap": True}
    with mock.patch("support.local.Clock", lambda: Clock(row_s=0.002, draft_pass_s=0.001, draft_row_s=0.0001)):
        llm = engine(model, AsyncLLM, speculative_config=speculation, **OPTIONS, **SMALL_POOL)
    assert list(map(result, asyncio.run(serve(llm, requests)))) == list(map(result, expected))
    items = [item for step in inside(llm).steps for item, _ in step]
    assert any(item.chunk.copies for item in items) and any(item.num_unadapted for item in items)
    assert any(item.siblings for item in items) or llm.info.kernels == "reference"
