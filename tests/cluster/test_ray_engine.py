"""Each path of the Ray engine once, on one engine: two ranks, an EAGLE-3 draft and an adapter slot.

Starting actors takes most of the time, so the tests that need an engine of their own are in test_actors.py and
test_faults.py, and are slow.
"""

import asyncio
import os

import psutil
import pytest
import torch
from ray.util.placement_group import placement_group_table

from outrider import LLM, AsyncLLM, ConfigError, LoRARequest, SamplingParams
from support import reference
from support.local import drafted_by, greedy, last, tokens
from support.processes import actors
from support.serving import eventually
from support.speculators import save_eagle
from support.zoo import ALL_LINEAR, prompt_ids

PROMPT = prompt_ids(11)


@pytest.fixture(scope="module")
def options(target, tmp_path_factory):
    return {
        "tensor_parallel_size": 2,
        "enable_lora": True,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 96,
        "speculative_config": drafted_by(save_eagle(tmp_path_factory.mktemp("eagle"), target), 3, method="eagle3"),
    }


@pytest.fixture(scope="module")
def llm(ray_cluster, wait_until_released, target, options):
    with AsyncLLM(target, **options) as started:
        yield started
    wait_until_released()


@pytest.fixture(scope="module")
def adapter(zoo, target):
    """The adapter uses DoRA, so that reading it needs the base weights from rank 0."""
    return zoo.adapter(target, 2, r=16, modules=(*ALL_LINEAR, "lm_head"), use_dora=True)


def test_each_rank_the_draft_and_the_scheduler_have_a_process(llm):
    counts = {name: len(processes) for name, processes in actors().items()}
    assert counts == {"SchedulerActor": 1, "TargetActor": 2, "DraftActor": 1}


def test_every_socket_of_ray_and_the_actors_is_on_loopback(llm):
    processes = [process for process in psutil.Process().children(recursive=True) if process.is_running()]
    addresses = {connection.laddr.ip for process in processes for connection in process.net_connections()}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_a_speculator_gets_the_states_from_rank_0_and_the_scheduler_no_tensors(llm, target, options, engine):
    """The prefill has so many states that they go as a Ray object. Those of the later steps go over the channels."""
    prompt = prompt_ids(90)
    params = greedy(24, allowed_token_ids=[10, 11, 12], logprobs=2)
    output = asyncio.run(last(llm.generate(prompt, params)))
    [in_process] = engine(target, **options).generate([prompt], params)
    assert output.outputs == in_process.outputs
    assert output.metrics.speculation == in_process.metrics.speculation
    assert 0 < output.metrics.speculation.acceptance_rate < 1
    [scheduler] = actors()["SchedulerActor"]
    assert not any("libtorch" in region.path for region in scheduler.memory_maps())


def test_an_adapter_reaches_every_rank(llm, target, adapter):
    async def main():
        loras = (None, LoRARequest("a", 1, adapter))
        return await asyncio.gather(*(last(llm.generate(PROMPT, greedy(12), lora_request=lora)) for lora in loras))

    expected = [reference.greedy(target, PROMPT, 12, path) for path in (None, adapter)]
    assert expected[0] != expected[1]
    assert tokens(asyncio.run(main())) == expected


def test_the_text_outlasts_a_rank_that_is_killed(llm, adapter, caplog):
    params = SamplingParams(seed=1, max_tokens=200, ignore_eos=True)
    lora = LoRARequest("a", 1, adapter)
    rank = actors()["TargetActor"][0]

    async def main():
        expected = await last(llm.generate(PROMPT, params, lora_request=lora))
        stream = llm.generate(PROMPT, params, lora_request=lora)
        await anext(stream)
        rank.kill()
        stats = await llm.stats()
        assert stats.num_running + stats.num_waiting == 1, "the request ended before the rank was killed"
        assert (await last(stream)).outputs == expected.outputs

    asyncio.run(main())
    eventually(lambda: "The target is back" in caplog.text)
    assert caplog.text.count("Restarting") == 1


def test_placement_says_what_is_missing_and_keeps_no_reservation(ray_cluster, target):
    before = placement_group_table().keys()
    with pytest.raises(ConfigError, match=r"cannot place the engine.*CPU missing"):
        LLM(target, cpus_per_rank=os.cpu_count() + 1)
    [group_id] = placement_group_table().keys() - before
    eventually(lambda: placement_group_table()[group_id]["state"] == "REMOVED")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_that_this_machine_cannot_use_names_the_cause(ray_cluster, target):
    with pytest.raises(ConfigError, match=r"cannot use a GPU: (it is a CPU build|NVIDIA's driver)"):
        LLM(target, device="cuda")
