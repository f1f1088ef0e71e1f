"""An engine on Ray gives its workers' memory back, and outlasts a worker that is killed while it sleeps."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from outrider import LLM, LoRARequest, StorageError
from outrider.cluster.worker_group import WorkerGroup
from support.local import drafted_by, greedy, tokens
from support.processes import actors
from support.serving import eventually
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("everything_is_released")]
MIB = 2**20
# A token takes 32 KiB of each pool, and the weights of each model take about 50 MiB.
WIDE = {"hidden_size": 192, "head_dim": 1024, "num_attention_heads": 2, "intermediate_size": 8192}
PROMPTS = [prompt_ids(200, seed) for seed in range(8)]
POOL_BYTES = 32 * 1024 * 200 * len(PROMPTS)


def resident_bytes():
    """Returns the private memory of the target's ranks together, and that of the draft."""
    found = actors()
    sizes = ([process.memory_info() for process in found[name]] for name in ("TargetActor", "DraftActor"))
    return [sum(size.rss - size.shared for size in group) for group in sizes]


def hold_replacements(monkeypatch):
    """Returns the event that lets a replacement's load go on, and the one that says that the load has begun."""
    may_load = threading.Event()
    is_loading = threading.Event()
    restart = WorkerGroup.restart

    def held(group, kind):
        is_loading.set()
        may_load.wait(90)
        restart(group, kind)

    monkeypatch.setattr(WorkerGroup, "restart", held)
    return may_load, is_loading


def test_sleep_frees_the_memory_of_workers_and_of_their_replacements(zoo, caplog, monkeypatch):
    model = zoo.build(**WIDE)
    weight_bytes = (model / "model.safetensors").stat().st_size
    lora = LoRARequest("a", 1, zoo.adapter(model))
    options = {"tensor_parallel_size": 2, "enable_lora": True, "max_restarts": 1, "dtype": "float32"}
    with LLM(model, speculative_config=drafted_by(model, 2), **options) as llm:

        def text():
            return tokens(llm.generate(PROMPTS, greedy(4), lora_request=[lora, None] * 4))

        expected = text()
        processes = actors()
        awake = resident_bytes()
        llm.sleep(1)
        without_pools = resident_bytes()
        llm.sleep(2)
        without_weights = resident_bytes()
        for most, less, least in zip(awake, without_pools, without_weights, strict=True):
            assert most - less > POOL_BYTES and less - least > 0.9 * weight_bytes
        moved = model.rename(model.with_name("moved"))
        with pytest.raises(StorageError, match=r"could not wake up.*cannot be read again"):
            llm.wake_up()
        moved.rename(model)
        llm.wake_up()
        assert text() == expected
        llm.sleep(2)
        assert all(now < before + 16 * MIB for now, before in zip(resident_bytes(), without_weights, strict=True))
        assert actors() == processes and "Restarting" not in caplog.text

        processes["TargetActor"][1].kill()
        eventually(lambda: "Restarting the target" in caplog.text)
        llm.add_lora(LoRARequest("dora", 2, zoo.adapter(model, use_dora=True)))  # The new rank 0 reads the weights.
        assert "is back" not in caplog.text
        processes["DraftActor"][0].kill()  # The watchdog may not notice this before the call does.
        llm.wake_up()
        assert caplog.text.count("is back") == 2 and text() == expected
        assert llm.generate(PROMPTS[:1], greedy(7))[0].metrics.speculation.acceptance_rate == 1

        may_load, is_loading = hold_replacements(monkeypatch)
        actors()["DraftActor"][0].kill()
        assert is_loading.wait(90)
        with ThreadPoolExecutor() as pool:
            sleeping = pool.submit(llm.sleep, 2)
            has_waited = not wait([sleeping], 1).done
            may_load.set()
            sleeping.result()
        assert has_waited and caplog.text.count("is back") == 3
        assert resident_bytes()[1] < without_weights[1] + weight_bytes / 2
        llm.wake_up()
        assert text() == expected
        assert llm.generate(PROMPTS[:1], greedy(7))[0].metrics.speculation.acceptance_rate == 1
