"""Fine-tunes' own drafts on the draft actor, with the real scheduler and runners in one process."""

import asyncio
import gc
import weakref
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from outrider import ConfigError, EngineError, LoRARequest
from outrider.api.base import frontend_of
from outrider.api.engine.resolve import resolve
from outrider.api.engine.warm_up import make_draft_resident
from outrider.core.cache_layout import CacheLayout, PoolSizes
from outrider.core.draft_pool import DraftRoom
from outrider.core.errors import ModelError
from outrider.core.options import EngineOptions
from outrider.core.requests import DraftRef
from outrider.model.drafts.own import read_draft
from support import block_drafters
from support.local import drafted_by, greedy, inside, tokens
from support.serving import eventually
from support.speculators import save_eagle, save_mlp
from support.zoo import edit_json, load, prompt_ids

PROMPT = prompt_ids(37, vocab=60)  # All requests have it, so that a block of another draft would be a prefix hit.
LORA = {"enable_lora": True, "max_loras": 2}
K = 3
slow = pytest.mark.slow


def perturbed_block_drafter(method, folder, seed):
    name = f"speculators-{method}"
    weight = load_file(block_drafters.FOLDER / name / "model.safetensors")["fc.weight"]
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    return block_drafters.edited(name, folder, {"fc.weight": weight + (weight.std() * noise).to(weight.dtype)})


class Drafts:
    """A shared draft and two own ones of one method, with the fine-tunes that have the latter."""

    def __init__(self, zoo, target, folder, method="draft_model"):
        self.method = method
        if save := {"eagle3": save_eagle, "mlp_speculator": save_mlp}.get(method):
            self.folders = [save(folder / str(seed), target, seed=seed) for seed in range(3)]
        elif method in ("dflash", "dspark"):
            self.folders = [perturbed_block_drafter(method, folder / str(seed), seed) for seed in range(3)]
        else:
            self.folders = [zoo.blurred(target, amount) for amount in (0.012, 0.01, 0.02)]
        self.plain = [None, *(LoRARequest(f"plain{n}", n, zoo.adapter(target, n)) for n in (1, 2))]
        own = [LoRARequest(f"own{n}", 2 + n, zoo.adapter(target, n), draft_path=self.folders[n]) for n in (1, 2)]
        self.loras = [None, *own]

    def config(self, number=0, **settings):
        return drafted_by(self.folders[number], K, method=self.method, **settings)

    def config_without_shared(self, max_drafts):
        return self.config(max_drafts=max_drafts) | {"model": None}


def params(number):
    return greedy(12, seed=number)


def proposals(llm, loras):
    """Runs one batch. Returns its text, and what the draft actor guessed for each request, by output position."""
    inside(llm).drafts.clear()
    outputs = llm.generate([PROMPT] * len(loras), [*map(params, range(len(loras)))], lora_request=loras)
    guessed = defaultdict(dict)
    for item, token_ids in (pair for call in inside(llm).drafts for pair in call if pair[1]):
        guessed[item.metadata.sampling.seed][item.metadata.output_position] = token_ids
    return [(text, guessed[number]) for number, text in enumerate(tokens(outputs))]


def alone(engine, target, drafts, **options):
    """Returns the `proposals` of each request in an engine that has only its draft, as the shared one."""
    engines = [engine(target, speculative_config=drafts.config(n), **LORA, **options) for n in range(3)]
    return [proposals(llm, [lora])[0] for llm, lora in zip(engines, drafts.plain, strict=True)]


def finish_loads_in_each_step(llm):
    async def wait(_):
        await asyncio.gather(*inside(llm).engine._background.running)

    inside(llm).before_verify = wait


def warm(llm, loras):
    """Runs each fine-tune until the frontend has read its draft and that has proposed."""
    finish_loads_in_each_step(llm)
    for lora in filter(None, loras):
        eventually(lambda lora=lora: own_draft_of(llm, lora), seconds=20)


def own_draft_of(llm, lora):
    [output] = llm.generate([prompt_ids(5, seed=1, vocab=60)], greedy(4), lora_request=lora)
    return output.metrics.speculation.own_draft_digest


def read(llm, folder, **options):
    config = resolve(EngineOptions(model=frontend_of(llm).target.source.name, dtype="float32", **options)).config
    draft = read_draft(folder, "the draft", config)
    return DraftRef(draft.digest, draft)


@pytest.mark.parametrize(
    ("method", "family", "size"),
    [
        ("draft_model", "llama", 1),
        pytest.param("eagle3", "llama", 1, marks=slow),
        pytest.param("mlp_speculator", "llama", 1, marks=slow),
        pytest.param("draft_model", "qwen3.5", 2, marks=slow),
        pytest.param("dspark", None, 1, marks=slow),
    ],
)
def test_each_request_of_a_batch_gets_the_proposals_of_its_draft_alone(engine, zoo, tmp_path, method, family, size):
    target = zoo.model(family) if family else block_drafters.TARGET
    drafts = Drafts(zoo, target, tmp_path, method)
    expected = alone(engine, target, drafts, tensor_parallel_size=size)
    llm = engine(target, speculative_config=drafts.config(), tensor_parallel_size=size, **LORA)
    assert proposals(llm, drafts.plain[1:2]) != expected[1:2], "the shared draft must guess otherwise"
    warm(llm, drafts.loras)
    for _ in range(2):  # The second batch finds its prompts in the prefix caches.
        assert proposals(llm, drafts.loras) == expected
    assert max(len({item.draft_id for item, _ in call}) for call in inside(llm).drafts) == 3
    stats = llm.stats()
    assert (stats.num_draft_loads, stats.num_draft_evictions, len(stats.resident_drafts)) == (2, 0, 2)
    by_adapter = stats.speculation_by_adapter
    assert by_adapter["own1"].own_draft_digest in stats.resident_drafts and by_adapter[""].own_draft_digest is None


@pytest.mark.parametrize(
    ("method", "has_shared"), [("draft_model", False), *(pytest.param("eagle3", b, marks=slow) for b in (True, False))]
)
def test_drafts_take_turns_in_one_slot_and_an_evicted_one_is_freed(engine, zoo, target, tmp_path, method, has_shared):
    drafts = Drafts(zoo, target, tmp_path, method)
    expected = alone(engine, target, drafts)
    config = drafts.config(max_drafts=1) if has_shared else drafts.config_without_shared(1)
    llm = engine(target, speculative_config=config, **LORA)
    warm(llm, drafts.loras)
    for number in (1, 2, 1):
        [digest] = llm.stats().resident_drafts
        evicted = inside(llm).workers.drafts.runners[digest]
        parts = [weakref.ref(part) for part in (evicted.model, evicted._kernels)]
        del evicted
        gc.disable()  # Its memory must not wait for the collector.
        try:
            assert proposals(llm, drafts.loras[number : number + 1]) == [expected[number]]
            assert [part() for part in parts] == [None, None]
        finally:
            gc.enable()
    [digest] = llm.stats().resident_drafts
    outputs = llm.generate([PROMPT] * 3, [greedy(8), greedy(50), greedy(8)], lora_request=drafts.loras)
    base, resident, other = (output.metrics.speculation for output in outputs)
    assert (resident.own_draft_digest, other.own_draft_digest) == (digest, None)
    assert bool(base.num_drafts) == bool(other.num_drafts) == has_shared
    assert llm.stats().num_draft_evictions == 4, "a draft that a running request uses must stay"


@pytest.mark.parametrize("max_drafts", [1, pytest.param(2, marks=slow)])
def test_a_running_request_goes_from_the_shared_draft_to_its_own_and_to_a_new_one(
    engine, zoo, target, tmp_path, max_drafts
):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(max_drafts=max_drafts))
    [text] = tokens(llm.generate([PROMPT], greedy(60)))
    refs = [read(llm, folder, speculative_config=drafts.config()) for folder in drafts.folders[1:]]
    core = inside(llm).engine
    inside(llm).drafts.clear()

    async def swap(_):
        await asyncio.gather(*core._background.running)
        if ref := {3: refs[0], 8: refs[1]}.get(len(inside(llm).drafts)):
            core.set_draft(list(core.scheduler._samples), ref)

    inside(llm).before_verify = swap
    assert tokens(llm.generate([PROMPT], greedy(60))) == [text]

    models = dict(zip(["", *(ref.digest for ref in refs)], map(load, drafts.folders), strict=True))
    guessed = [(item, token_ids) for [(item, token_ids)] in inside(llm).drafts if token_ids]
    assert list(dict.fromkeys(item.draft_id for item, _ in guessed)) == list(models)
    assert guessed[-1][0].draft_id == refs[1].digest
    for item, token_ids in guessed:
        known = [*PROMPT, *text[: item.metadata.output_position], *token_ids[:-1]]
        logits = models[item.draft_id](torch.tensor([known])).logits[0, -len(token_ids) :]
        assert tuple(logits.argmax(1).tolist()) == token_ids


def make_resident(llm, *loras):
    for lora in loras:
        asyncio.run(asyncio.wait_for(make_draft_resident(frontend_of(llm), lora), 20))
    return llm.stats().resident_drafts


@slow
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_swapped_draft_takes_the_slot_of_the_one_that_it_replaces(engine, zoo, target, tmp_path, adaptive):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(max_drafts=2, adaptive=adaptive), **LORA)
    other, old = make_resident(llm, *drafts.loras[1:])
    assert not any(item.max_tokens for call in inside(llm).drafts for item, _ in call if item.metadata.output_position)
    swapped = LoRARequest("own2", 4, drafts.loras[2].lora_path, draft_path=zoo.blurred(target, 0.03))
    resident = make_resident(llm, swapped)
    assert len(resident) == 2 and other in resident and old not in resident


@slow
def test_a_request_that_waits_for_an_adapters_slot_keeps_no_drafts_slot(engine, zoo, target, tmp_path):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(max_drafts=1), enable_lora=True, max_loras=1)
    digests = [make_resident(llm, lora)[0] for lora in drafts.loras[1:]]
    # After this call, the adapter's slot has the first fine-tune's weights, and the draft's slot the second's.
    llm.generate([PROMPT], greedy(1), lora_request=drafts.plain[1])
    finish_loads_in_each_step(llm)
    outputs = llm.generate([PROMPT] * 2, greedy(20), lora_request=drafts.loras[1:])
    assert [output.metrics.speculation.own_draft_digest for output in outputs] == digests


@slow
def test_the_warm_up_does_not_wait_for_a_load_that_the_policy_declines(engine, zoo, target, tmp_path, caplog):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(max_drafts=1, adaptive=True), **LORA)
    [first] = make_resident(llm, drafts.loras[1])
    assert make_resident(llm, drafts.loras[2]) == (first,)
    assert "'own2' was not loaded in the warm-up" in caplog.text


def replace_lost_drafts(llm):
    """Stands in for the watchdog. Returns its task, and for each loss whether an own draft was blamed."""
    workers = inside(llm)
    recovery = workers.engine.recovery
    blamed = []

    async def repair():
        while True:
            if await recovery.losses(60, ()):
                blamed.append(recovery.take_own_drafts_fault())
                workers.workers.open_for_own_drafts(DraftRoom(workers.workers.pool_sizes))
                recovery.replace_draft(workers)

    return frontend_of(llm).call(repair()), blamed


@slow
@pytest.mark.parametrize("stage", ["step", "load"])
def test_a_draft_that_keeps_crashing_the_actor_is_given_up_alone(engine, zoo, target, tmp_path, caplog, stage):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(), **LORA)
    warm(llm, drafts.loras)
    bad, good = (own_draft_of(llm, lora) for lora in drafts.loras[1:])
    expected = tokens(llm.generate([PROMPT] * 3, greedy(40), lora_request=drafts.loras))

    async def crash_in_step(batch):
        if any(item.draft_id == bad and item.chunk.start > len(PROMPT) + 20 for item in batch.items):
            raise EngineError("it crashed")

    async def crash_in_load(draft):
        if draft.digest == bad:
            raise EngineError("it crashed")

    inside(llm).after_propose = crash_in_step
    inside(llm).before_draft_load = crash_in_load if stage == "load" else None
    repairs, blamed = replace_lost_drafts(llm)

    def is_given_up():
        assert tokens(llm.generate([PROMPT] * 3, greedy(40), lora_request=drafts.loras)) == expected
        return llm.stats().draft_errors

    assert list(eventually(is_given_up, seconds=20)) == [bad] and blamed == [True] * 3
    own1, own2 = llm.generate([PROMPT] * 2, greedy(8), lora_request=drafts.loras[1:])
    assert own1.metrics.speculation.num_drafts and own1.metrics.speculation.own_draft_digest is None
    assert own2.metrics.speculation.own_draft_digest == good
    assert llm.stats().num_draft_failures == 1 and "lost 3 times" in caplog.text
    repairs.cancel()


def test_a_draft_that_does_not_fit_the_memory_is_a_counted_failure(engine, zoo, target, tmp_path, monkeypatch, caplog):
    drafts = Drafts(zoo, target, tmp_path)
    llm = engine(target, speculative_config=drafts.config(), **LORA)
    monkeypatch.setattr("outrider.model.host.unused_bytes", lambda device: 1000)
    eventually(lambda: own_draft_of(llm, drafts.loras[1]) or "too little memory" in caplog.text, seconds=20)
    [output] = llm.generate([PROMPT], greedy(8), lora_request=drafts.loras[1])
    assert output.metrics.speculation.num_drafts and output.metrics.speculation.own_draft_digest is None
    assert (llm.stats().num_draft_failures, llm.stats().num_draft_loads) == (1, 0)


@slow
def test_without_a_shared_draft_the_first_decides_the_kind_until_the_actor_is_lost(engine, zoo, target, tmp_path):
    models = Drafts(zoo, target, tmp_path)
    eagles = Drafts(zoo, target, tmp_path, "eagle3")
    expected = alone(engine, target, eagles)
    config = {"max_drafts": 2, "adaptive": False, "num_speculative_tokens": K, "prompt_lookup_min": 30}
    llm = engine(target, speculative_config=config, tensor_parallel_size=2, **LORA)
    warm(llm, models.loras[:2])
    eventually(lambda: own_draft_of(llm, eagles.loras[2]) or llm.stats().draft_errors, seconds=20)
    [error] = llm.stats().draft_errors.values()
    assert "in its method: eagle3 against draft_model" in error

    async def lose():
        inside(llm).engine.recovery.lose("draft", "it was killed")

    repairs, blamed = replace_lost_drafts(llm)
    frontend_of(llm).call(lose()).result()
    assert eventually(lambda: blamed) == [False]
    eagle = LoRARequest("eagle", 9, eagles.loras[1].lora_path, draft_path=eagles.folders[1])
    warm(llm, [eagle])
    assert proposals(llm, [eagle]) == expected[1:2]
    repairs.cancel()


@slow
@pytest.mark.parametrize(("method", "has_shared"), [("draft_model", True), ("eagle3", False)])
def test_own_drafts_propose_the_same_from_graphs(engine, zoo, target, tmp_path, monkeypatch, method, has_shared):
    pytest.importorskip("triton")
    from support.capturable_kernels import CapturableKernels
    from support.strict_graphs import StrictRecorder

    drafts = Drafts(zoo, target, tmp_path, method)
    expected = alone(engine, target, drafts)
    monkeypatch.setattr("outrider.cluster.in_process.cpu_kernels", lambda _: CapturableKernels(torch.device("cpu"), 1))
    monkeypatch.setattr("outrider.model.graphs.new_recorder", lambda _: StrictRecorder())
    llm = engine(target, speculative_config=drafts.config() if has_shared else drafts.config_without_shared(2), **LORA)
    warm(llm, drafts.loras)
    assert proposals(llm, drafts.loras[1:]) == expected[1:]
    runners = inside(llm).workers.drafts.runners
    assert all(runners[digest].graphs.num_captures for digest in llm.stats().resident_drafts)


@slow
def test_under_the_policy_a_first_block_drafter_is_timed_and_then_proposes(engine):
    llm = engine(block_drafters.TARGET, max_drafts=1, **LORA)
    lora = LoRARequest("own", 1, block_drafters.ADAPTER, draft_path=block_drafters.FOLDER / "zlab-dflash")
    finish_loads_in_each_step(llm)

    def accepted():
        [output] = llm.generate([block_drafters.PROMPTS["adapted"]], greedy(12), lora_request=lora)
        return output.metrics.speculation.own_draft.num_accepted_tokens

    assert eventually(accepted, seconds=20) > 0
    assert llm.stats().speculation.of_source("dflash") == llm.stats().speculation.own_draft


def test_a_copy_in_another_dtype_passes_and_another_shape_is_refused_with_the_cause(zoo, target, tmp_path):
    config = resolve(EngineOptions(model=target, speculative_model=target)).config
    load(target).to(torch.bfloat16).save_pretrained(tmp_path / "copy")
    edit_json(tmp_path / "copy" / "config.json", transformers_version="4.40.0", max_position_embeddings=64)
    copy = read_draft(tmp_path / "copy", "copy", config)
    assert (copy.config.dtype, copy.config.spec) == (config.draft.dtype, config.draft.spec)
    assert copy.digest == read_draft(zoo.copy(tmp_path / "copy"), "other", config).digest
    assert copy.digest != read_draft(target, "copy", config).digest

    broken = load(target)
    broken.model.norm.weight.data[3] = torch.nan
    broken.save_pretrained(tmp_path / "broken")
    eagle = resolve(EngineOptions(model=target, speculative_model=save_eagle(tmp_path / "eagle", target))).config
    for folder, engine_config, cause in [
        (zoo.small_draft(), config, r"width \(hidden size\): 32 against 64"),
        (zoo.small_draft(vocab_size=300), config, "vocabulary size of 300"),
        (tmp_path / "eagle", config, "method: eagle3 against draft_model"),
        (save_eagle(tmp_path / "taps", target, layer_ids=[1, 1, 0]), eagle, r"tapped layers: \(1, 1, 0\) against"),
        (tmp_path / "broken", config, "model.norm.weight of own holds a NaN"),
        (zoo.adapter(target), config, "never a LoRA adapter"),
    ]:
        with pytest.raises(ModelError, match=cause):
            read_draft(folder, "own", engine_config)


def test_max_drafts_defaults_to_four_beside_a_shared_draft_and_needs_a_draft_method():
    def max_drafts(**options):
        return EngineOptions(model="m", **options).speculation.num_own_drafts

    assert [max_drafts(), max_drafts(speculative_model="d"), max_drafts(max_drafts=2)] == [0, 4, 2]
    assert max_drafts(speculative_model="d", max_drafts=0) == 0
    assert max_drafts(speculative_config={"method": "none"}, max_drafts=2) == 0
    with pytest.raises(ConfigError, match="ngram method runs no draft, but max_drafts is 2"):
        max_drafts(speculative_config={"method": "ngram"}, max_drafts=2)


def test_the_first_drafts_pool_stays_within_the_memory_that_is_set_aside():
    room = DraftRoom(PoolSizes.uniform(100), pool_bytes=16 * 100 * 10)
    assert room.sizes_for(CacheLayout(full_bytes=10), 16).num_blocks == 100
    assert room.sizes_for(CacheLayout(full_bytes=40), 16).num_blocks == 25
