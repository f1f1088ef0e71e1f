"""TRL's asynchronous GRPO client and rollout loop, as installed, against two replicas on Ray Serve."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import peft
import pytest
import torch
import transformers

from support.serving import deployed, eventually
from support.zoo import END, load, prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]
PROMPT = prompt_ids(9)
TEMPERATURE = 0.7
SERVER = {
    "num_replicas": 2,
    "max_loras": 6,
    "server_dev_mode": True,
    "allow_runtime_lora_updating": True,
    "logprobs_mode": "processed_logprobs",
    "return_sampling_mask": True,
    "enable_scale_out": True,
}


@pytest.fixture(scope="module")
def output_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def server(proxy, target, output_dir):
    with deployed(proxy, "trl", model=str(target), lora_root=str(output_dir), **SERVER) as server:
        eventually(lambda: len(server.engines()) == 2)
        yield server


@pytest.fixture(autouse=True)
def resumed_afterwards(server):
    """Keeps a test that fails during a pause from holding up the next."""
    yield
    server.request("POST", "/resume")


def rollout(target, config, version):
    """Runs the checks with which TRL's rollout loop starts, and returns one of its turns."""
    from datasets import Dataset
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    dataset = Dataset.from_dict({"prompt": ["w3"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    shared = dict.fromkeys(("token_allowance", "heartbeat_value", "failed_event", "exception_info_queue"))
    shared |= {
        "rollout_buffer": None,
        "metrics_queue": None,
        "model_version_value": multiprocessing.Value("i", version),
    }
    loop = AsyncRolloutLoop(config, str(target), dataset, [len], tokenizer, [END], lora_name="policy", **shared)

    async def run():
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            return await loop.generate_one_turn(PROMPT)

    return loop._loop.run_until_complete(run())


def trainers_logprobs(policy, turn):
    with torch.no_grad():
        logits = policy(torch.tensor([PROMPT + turn.output_ids])).logits[0, len(PROMPT) - 1 : -1] / TEMPERATURE
    masks = turn.output_sampling_mask or [slice(None)] * len(logits)
    rows = zip(logits, turn.output_ids, masks, strict=True)
    return [float(row[token_id] - row[mask].logsumexp(0)) for row, token_id, mask in rows]


def test_trl_completes_its_checks_adapter_syncs_and_rollouts(server, zoo, target, output_dir):
    from accelerate import Accelerator
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.trainer.async_grpo_config import AsyncGRPOConfig
    from trl.trainer.async_grpo_trainer import save_lora_adapter, select_adapter_sync

    settings = {"use_cpu": True, "report_to": "none", "temperature": TEMPERATURE, "max_completion_length": 8}
    config = AsyncGRPOConfig(str(output_dir), vllm_server_base_url=server.url, **settings)
    accelerator = Accelerator(cpu=True)  # Making a config resets any earlier one.
    policy = peft.PeftModel.from_pretrained(load(target), zoo.adapter(target))
    client = AsyncVLLMClient(server.url, timeout=120)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype(), client.get_world_size()) == (256, "torch.float32", 1)
    assert select_adapter_sync(client.get_server_info(), policy, config)

    for version, top_k in ((1, 0), (2, 5)):
        config.top_k = top_k
        folder = str(output_dir / ".vllm_lora" / f"policy-v{version}")
        client.pause()
        save_lora_adapter(policy, accelerator, "default", folder)
        client.load_lora_adapter(f"policy-v{version}", folder)
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(rollout, target, config, version)
            eventually(lambda: waiting.done() or server.metric("num_requests_waiting") == 1)  # noqa: B023
            was_held = not waiting.done()
            client.resume()
        turn = waiting.result()
        assert was_held and bool(turn.output_sampling_mask) == bool(top_k)
        assert turn.output_log_probs == pytest.approx(trainers_logprobs(policy, turn), abs=1e-3)
        for name, parameter in policy.named_parameters():
            if "lora_B" in name:
                parameter.data *= -1
    client.unload_lora_adapter("policy-v1")
    assert server.models()[1:] == ["policy-v2"]


def test_sleep_and_wake_up_reach_every_replica(server):
    def statuses():
        with ThreadPoolExecutor(8) as threads:
            responses = threads.map(lambda _: server.post("/v1/completions", prompt=PROMPT), range(24))
            return {response.status_code for response in responses}

    assert server.request("POST", "/sleep?level=2").ok
    assert statuses() == {503} and server.request("GET", "/is_sleeping").json() == {"is_sleeping": True}
    assert server.request("POST", "/wake_up").ok
    assert statuses() == {200} and server.request("GET", "/is_sleeping").json() == {"is_sleeping": False}
