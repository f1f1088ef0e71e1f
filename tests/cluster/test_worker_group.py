"""The start-up of a worker group, with simulated actors and GPUs."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from outrider import ConfigError, EngineError
from outrider.actors.target import TargetActor
from outrider.actors.worker import KernelReport, KernelRequest, Location
from outrider.api.engine.resolve import resolve
from outrider.cluster import worker_group
from outrider.core.options import EngineOptions
from outrider.model.host import DeviceFacts

MIB = 2**20


@dataclass
class Card:
    gpu_id: str | None
    free: int
    capability: tuple | None = (8, 0)


class Actor:
    """A stand-in for a worker, whose methods return at once. Loading takes 10 MiB of its card, and a step needs 5."""

    def __init__(self, card):
        self.card = card
        self.calls = {}

    def __getattr__(self, name):
        def remote(*arguments):
            self.calls[name] = arguments
            self.card.free -= 10 * MIB * (name == "load")
            results = {"location": Location("node", "10.0.0.1", self.card.gpu_id), "profile": 5 * MIB}
            results["device_facts"] = DeviceFacts("Card", 2, self.card.free, self.card.capability)
            return results.get(name, KernelReport("triton", ()))

        return SimpleNamespace(remote=remote)


@pytest.fixture
def start(target, monkeypatch):
    monkeypatch.setattr(worker_group, "_gather", lambda workers, calls, timeout_s=None: calls)
    monkeypatch.setattr(worker_group, "node_resources", lambda: {"node": {"CPU": 2}})

    def run(*cards, device="cuda", **options):
        """Starts a rank on each card but the last, and the draft on that one."""
        options = {"tensor_parallel_size": len(cards) - 1, "speculative_model": target, "dtype": "float16", **options}
        config = resolve(EngineOptions(**{"model": target, **options})).config
        *ranks, draft = map(Actor, cards)
        scheduler_config, _ = worker_group.WorkerGroup(config, device, ranks, draft).start(
            "avx512", False, cards[0] is not cards[-1]
        )
        allocating = (*ranks, draft) if config.draft else ranks
        assert {actor.calls["allocate_cache"][0] for actor in allocating} == {scheduler_config.pool_sizes}
        layouts = (scheduler_config.layout, scheduler_config.draft_layout)
        blocks = [layout.full_bytes * scheduler_config.block_size for layout in layouts]
        run.ranks = ranks
        return scheduler_config, blocks, draft

    return run


def test_the_fullest_gpu_sets_the_size_of_the_pools(start):
    scheduler_config, (rank_block, _), _ = start(Card("0", 100 * MIB), Card("1", 40 * MIB), Card("2", 100 * MIB))
    assert scheduler_config.num_blocks == 25 * MIB // rank_block and scheduler_config.draft_has_device
    scheduler_config, (_, draft_block), _ = start(Card("0", 100 * MIB), Card("1", 20 * MIB))
    assert scheduler_config.num_blocks == 5 * MIB // draft_block


def test_a_draft_on_rank_0s_gpu_shares_its_memory(start):
    scheduler_config, blocks, _ = start(shared := Card("0", 100 * MIB), Card("1", 100 * MIB), shared)
    assert scheduler_config.num_blocks == 70 * MIB // sum(blocks) and not scheduler_config.draft_has_device


def test_a_gpus_pools_leave_room_for_own_drafts_only_if_max_drafts_is_set(start):
    def run(**options):
        scheduler_config, blocks, draft = start(shared := Card("0", 100 * MIB), shared, **options)
        return scheduler_config.num_blocks * sum(blocks), draft

    default, draft = run()
    assert default == run(max_drafts=0)[0] and draft.calls["open_for_own_drafts"][0].working_bytes == 10 * MIB
    assert default - run(max_drafts=20)[0] == pytest.approx(20 * draft.calls["load"][0].model_bytes(1), rel=0.01)

    target_bytes, draft = run(speculative_model=None, max_drafts=1)
    assert "load" not in draft.calls
    assert target_bytes + draft.calls["open_for_own_drafts"][0].pool_bytes == pytest.approx(80 * MIB, rel=0.01)


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (0.1, {}, r"the Card of target rank 0 on node 10\.0\.0\.1: .* GiB is available, but the weights need"),
        (14, {}, r"gpu_memory_utilization=0\.9 leaves 0\.00391 GiB .* the graphs need 0\.00488 GiB"),
        (100, {"kv_cache_memory_bytes": 2**30}, r"and the KV pools 0\.5 GiB"),
    ],
)
def test_too_little_memory_on_a_gpu_is_refused_with_the_numbers(start, free, options, message):
    with pytest.raises(ConfigError, match=message):
        start(Card("0", int(free * MIB)), Card("1", 2**31), **options)


def test_too_little_memory_on_a_node_is_refused_with_the_numbers(start):
    node = Card(None, 2**30, None)
    with pytest.raises(ConfigError, match=r"too little memory on node 10\.0\.0\.1: 1 GiB is available.*KV pools"):
        start(node, node, device="cpu", kv_cache_memory_bytes=2**45)


def test_a_card_without_bfloat16_is_refused_for_the_target_and_used_in_float16_for_the_draft(start, caplog):
    with pytest.raises(ConfigError, match=r"rank 0 .* capability 7\.5; bfloat16 needs 8\.0\. Set dtype='float16'"):
        start(Card("0", 100 * MIB, (7, 5)), Card("1", 100 * MIB), dtype="bfloat16")
    *_, draft = start(Card("0", 100 * MIB), Card("1", 100 * MIB, (7, 5)), dtype="bfloat16")
    assert draft.calls["load"][0].dtype == "float16" and "It runs in float16" in caplog.text


def test_without_bfloat16_a_model_that_overflows_float16_needs_float32(start, zoo):
    gemma = zoo.model("gemma3")
    with pytest.raises(ConfigError, match="Set dtype='float32'"):
        start(Card("0", 100 * MIB, (7, 5)), Card("1", 100 * MIB), model=gemma, dtype="bfloat16")
    *_, draft = start(Card("0", 100 * MIB), Card("1", 100 * MIB, (7, 5)), speculative_model=gemma, dtype="bfloat16")
    assert draft.calls["load"][0].dtype == "float32"


def test_one_old_card_makes_every_rank_give_up_batch_invariance(start):
    """Otherwise the ranks would call different collectives."""
    start(Card("0", 100 * MIB), Card("1", 100 * MIB, (7, 5)), Card("2", 100 * MIB))
    assert [rank.calls["choose_kernels"][1].batch_invariant for rank in start.ranks] == [False, False]
    start(Card("0", 100 * MIB), Card("1", 100 * MIB), Card("2", 100 * MIB, (7, 5)))
    assert [rank.calls["choose_kernels"][1].batch_invariant for rank in start.ranks] == [True, True]


@pytest.mark.parametrize(("batch_invariant", "setting"), [(True, "0"), (False, None)])
def test_nvls_is_turned_off_only_for_batch_invariance(target, monkeypatch, batch_invariant, setting):
    monkeypatch.setattr(os, "environ", {})
    config = resolve(EngineOptions(model=target)).config.target
    TargetActor("cpu").choose_kernels(config, KernelRequest(1, "reference", batch_invariant))
    assert os.environ.get("NCCL_NVLS_ENABLE") == setting


def test_a_group_that_does_not_form_names_the_ranks_and_the_setting(start, monkeypatch):
    def results(workers, calls, timeout_s=None):
        if timeout_s:
            raise TimeoutError(workers[1].label)
        return calls

    monkeypatch.setattr(worker_group, "_gather", results)
    with pytest.raises(EngineError, match=r"within 300 s \(target rank 1 on .*NCCL_SOCKET_IFNAME"):
        start(*(Card(str(number), 100 * MIB) for number in range(3)))
