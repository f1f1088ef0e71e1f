"""A trainer updates an adapter from tensors, on an engine of two ranks on Ray."""

import asyncio

import psutil
import pytest
import ray

from outrider import AsyncLLM, LoRARequest
from support.local import greedy, last
from support.logprobs import PROMPT
from support.policies import Policy
from support.processes import actors
from support.serving import eventually

pytestmark = pytest.mark.slow
RANK = 512  # The adapter then has a few megabytes, so that a leak of each version would stand out.


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model(max_position_embeddings=1024)


@pytest.fixture(scope="module")
def llm(ray_cluster, wait_until_released, model):
    options = {"enable_lora": True, "max_lora_rank": RANK, "max_cpu_loras": 2, "max_num_seqs": 4}
    # The KV pool is small, so that its pages are all in use before memory is first measured.
    with AsyncLLM(model, tensor_parallel_size=2, dtype="float32", kv_cache_memory_bytes=2**21, **options) as started:
        yield started
    wait_until_released()


def run(llm, request, count=3):
    return asyncio.run(last(llm.generate(PROMPT, greedy(count, logprobs=0), lora_request=request)))


def test_over_200_updates_each_version_matches_peft_and_memory_stays_flat(llm, model):
    policy = Policy(model, r=RANK, lora_alpha=40)
    # A process's resident memory includes the pages of the object store that it has touched.
    processes = [psutil.Process(), *(process for own in actors().values() for process in own)]
    outputs = []
    for number in range(200):
        if number == 50:
            before = [process.memory_info().rss for process in processes]
        outputs.append(run(llm, policy.step()))
        policy.assert_wrote(outputs[-1].outputs[0])
    version_bytes = sum(tensor.nbytes for tensor in policy.tensors().values())
    growth = [process.memory_info().rss - rss for process, rss in zip(processes, before, strict=True)]
    assert max(growth) < 40 * version_bytes  # A leak would keep 150. Ray frees objects only about once a second.
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) > 20


def test_a_request_may_be_made_in_another_process(llm, model):
    policy = Policy(model)
    policy.step()

    @ray.remote(num_cpus=0)
    def hand_over(config, tensors):
        return LoRARequest("remote", 1, peft_config=config, tensors=tensors)

    sent = hand_over.remote({"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}, policy.tensors())
    policy.assert_wrote(run(llm, ray.get(sent)).outputs[0])


def test_versions_outlast_a_lost_rank(llm, model, caplog):
    policy = Policy(model, use_dora=True)
    first = policy.step("killed")
    expected = run(llm, first, 200).outputs

    async def update_and_kill():
        running = llm.generate(PROMPT, greedy(200, logprobs=0), lora_request=first)
        assert not (await anext(running)).finished
        victim = actors()["TargetActor"][0]
        victim.kill()
        await llm.add_lora(policy.step("killed"))
        return (await last(running)).outputs

    assert asyncio.run(update_and_kill()) == expected
    eventually(lambda: "is back" in caplog.text)
    policy.assert_wrote(run(llm, LoRARequest("killed", 2)).outputs[0])
    assert run(llm, first).outputs[0].token_ids == expected[0].token_ids[:3]
