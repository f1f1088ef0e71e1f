"""Adapters are read safely from folders and the hub, and any number of them share the bounded caches."""

import asyncio
import gc
import os
import shutil
import sys
import threading
import weakref

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from outrider import AdapterError, AsyncLLM, LoRARequest, RequestError
from outrider.api.adapters import source as adapter_source
from outrider.api.adapters import store as adapters
from outrider.api.base import frontend_of
from outrider.api.engine.resolve import resolve
from outrider.core.options import EngineOptions
from outrider.model.adapters.files import AdapterFiles
from outrider.model.adapters.reader import read_adapter
from support import reference
from support.local import greedy, inside, last, tokens
from support.tuned import WEIGHTS, save_adapter, save_added_tokenizer
from support.zoo import VOCAB, edit_json, prompt_ids, save_tokenizer

PROMPT = prompt_ids(11)


@pytest.mark.parametrize("count", [16, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_adapters_stay_within_the_caches(engine, zoo, target, tmp_path, count):
    sources = [zoo.adapter(target, seed) for seed in range(4)]
    loras = []
    for number in range(count):
        folder = shutil.copytree(sources[number % 4], tmp_path / str(number))
        tensors = load_file(folder / WEIGHTS)
        next(iter(tensors.values()))[0, 0] += 1e-7 * number  # The digest changes, but the text does not.
        save_file(tensors, folder / WEIGHTS)
        loras.append(LoRARequest(str(number), 1, folder))
    llm = engine(target, enable_lora=True, max_loras=2, max_cpu_loras=4)
    alive = weakref.WeakSet()
    counts = []

    class Shared:
        def __init__(self, adapter):
            self.adapter = adapter
            alive.add(self)

        def __getattr__(self, name):
            return getattr(self.adapter, name)

    async def count_alive(_):
        counts.append(len(alive))

    inside(llm).share = Shared
    inside(llm).before_verify = count_alive
    for lora in loras:
        llm.add_lora(lora)
    assert len(llm.list_loras()) == count and len(alive) == 4
    outputs = llm.generate([PROMPT] * count, greedy(3), lora_request=loras, use_tqdm=False)
    assert tokens(outputs) == [reference.greedy(target, PROMPT, 3, sources[number % 4]) for number in range(count)]
    assert len({digest for _, digest in inside(llm).adapter_loads}) == len(inside(llm).adapter_loads) == count
    assert max(counts) <= 4 + adapters._MAX_READING + 2  # A finished request may outlive its step.


@pytest.mark.slow
def test_reading_an_adapter_again_and_again_leaves_nothing_behind(zoo, target):
    folder = zoo.adapter(target)
    config = resolve(EngineOptions(model=target, enable_lora=True)).config.target

    def blocks_after(count):
        for _ in range(count):
            read_adapter(folder, config)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(20)
    assert blocks_after(100) - warm < 1000  # A leak of one block for each tensor would make 2,800.


def test_a_file_that_is_cut_short_while_it_is_read_is_refused(zoo, target):
    folder = zoo.copy(zoo.adapter(target))
    files = AdapterFiles(folder, resolve(EngineOptions(model=target, enable_lora=True)).config.target)
    os.truncate(folder / WEIGHTS, 100)
    with pytest.raises(AdapterError, match="cannot read the tensor base_model"):
        files.checkpoint.read(next(iter(files.checkpoint.shapes)))


def test_a_table_that_peft_saved_whole_is_kept_only_where_it_differs(engine, target, tmp_path):
    folder = save_adapter(target, tmp_path, 0, VOCAB + 4, target_modules=["embed_tokens", "lm_head"])
    llm = engine(target, enable_lora=True)
    llm.add_lora(LoRARequest("x", 1, folder))
    [cached] = frontend_of(llm).adapters.cache.adapters.values()
    assert [table.token_ids.tolist() for table in cached.ref.weights.tables.values()] == [
        [*range(VOCAB, VOCAB + 4)]
    ] * 2


def test_tokenizers_are_shared_and_leave_with_their_adapters(engine, zoo, target):
    llm = engine(target, enable_lora=True, max_cpu_loras=2)
    loras = []
    for seed in range(2):
        save_added_tokenizer(target, folder := zoo.copy(zoo.adapter(target, seed)))
        loras.append(LoRARequest(str(seed), 1, folder))
        llm.add_lora(loras[-1])
    tokenizers = frontend_of(llm).adapters.tokenizers
    assert len(tokenizers) == 2  # One of them is the model's.
    for seed in range(2):
        llm.add_lora(LoRARequest(f"plain{seed}", 1, zoo.adapter(target, seed)))
    gc.collect()
    assert len(tokenizers) == 1
    with pytest.raises(ValueError, match=f"holds {VOCAB}"):  # The tokenizer is read again, and knows "<a>".
        llm.generate("<a>", lora_request=loras[0])


@pytest.mark.parametrize("stage", ["reading", "loading"])
def test_other_requests_start_and_finish_while_an_adapter_is_read_or_loaded(engine, zoo, target, monkeypatch, stage):
    llm = engine(target, AsyncLLM, enable_lora=True, max_loras=2)
    ready, slow = (LoRARequest(name, 1, zoo.adapter(target, seed)) for seed, name in enumerate(["ready", "slow"]))
    is_stuck = threading.Event()
    may_go_on = threading.Event()
    read_adapter = adapters.read_adapter

    def stick():
        is_stuck.set()
        assert may_go_on.wait(60)

    async def main():
        await last(llm.generate(PROMPT, greedy(1), lora_request=ready))
        if stage == "reading":
            monkeypatch.setattr(adapters, "read_adapter", lambda *arguments: stick() or read_adapter(*arguments))
        else:
            inside(llm).before_load = lambda _: asyncio.to_thread(stick)
        waiting = asyncio.create_task(last(llm.generate(PROMPT, greedy(8), lora_request=slow)))
        await asyncio.to_thread(is_stuck.wait)
        others = [await last(llm.generate(PROMPT, greedy(8), lora_request=lora)) for lora in (None, ready)]
        assert not waiting.done()
        may_go_on.set()
        return [*others, await waiting]

    expected = [reference.greedy(target, PROMPT, 8, lora and lora.lora_path) for lora in (None, ready, slow)]
    assert tokens(asyncio.run(main())) == expected


def test_a_waiting_requests_adapter_is_loaded_before_its_turn(engine, zoo, target):
    llm = engine(target, enable_lora=True, max_loras=2, max_num_seqs=1, speculative_config={"method": "none"})
    loads = []

    async def note(batch):
        loads.append(len(inside(llm).adapter_loads))

    inside(llm).before_verify = note
    loras = [LoRARequest(str(seed), 1, zoo.adapter(target, seed)) for seed in range(3)]
    llm.generate([PROMPT] * 3, greedy(10), lora_request=loras)
    assert (loads[5], loads[15]) == (2, 3)


def test_a_load_that_fails_on_a_rank_ends_only_its_requests_and_frees_the_slot(engine, zoo, target):
    llm = engine(target, enable_lora=True)
    loras = [LoRARequest(str(n), 1, zoo.adapter(target, n)) for n in range(2)]

    async def fail_once(_):
        inside(llm).before_load = None
        raise AdapterError("out of memory")

    inside(llm).before_load = fail_once
    *failed, fine = llm.generate([PROMPT] * 3, greedy(8, n=2), lora_request=[loras[0], *loras])
    assert [output.error for output in failed] == ["out of memory"] * 2
    assert tokens([fine]) == [reference.greedy(target, PROMPT, 8, loras[1].lora_path)]


def test_a_hub_name_keeps_its_commit(engine, zoo, target, tmp_path, monkeypatch):
    """The hub's real client runs offline here, on a cache that the test lays out."""
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": True,
        "ENDPOINT": "http://127.0.0.1:9",
    }.items():
        monkeypatch.setattr(constants, name, value)
    repository = tmp_path / "models--someone--tuned"
    commits = ["a" * 40, "b" * 40]
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(commits):
        shutil.copytree(zoo.adapter(target, seed), repository / "snapshots" / commit)
    llm = engine(target, enable_lora=True, max_cpu_loras=1)

    def follows(seed, *request, **settings):
        outputs = llm.generate([PROMPT], greedy(8), lora_request=LoRARequest(*request, **settings))
        return tokens(outputs) == [reference.greedy(target, PROMPT, 8, zoo.adapter(target, seed))]

    (repository / "refs" / "main").write_text(commits[0])
    assert follows(0, "x", 1, "someone/tuned")
    (repository / "refs" / "main").write_text(commits[1])
    assert follows(1, "y", 1, f"someone/tuned@{commits[1]}")
    assert follows(0, "x", 1, "someone/tuned")  # It is read again, because the cache holds only one.
    assert follows(1, "x", 1, "someone/tuned", load_inplace=True)
    with pytest.raises(AdapterError, match="adapter 'someone/else' is not a folder, is not cached"):
        llm.add_lora(LoRARequest("z", 1, "someone/else"))


def test_the_digest_that_resume_states_hold_never_changes(target, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "target_modules": ["lm_head"]}')
    halves = {"A": torch.arange(128.0).view(2, 64), "B": torch.arange(512.0).view(256, 2)}
    tensors = {f"base_model.model.lm_head.lora_{half}.weight": tensor for half, tensor in halves.items()}
    save_file(tensors, tmp_path / WEIGHTS)
    config = resolve(EngineOptions(model=target, enable_lora=True)).config
    stored = "373efa8f2de74adfdadc734e26f9fb7e8bb27887fef372aeb3c1afe61d118923"
    plain = adapter_source.digest_at(str(tmp_path), config)

    table = {"base_model.model.lm_head.base_layer.weight": load_file(target / "model.safetensors")["lm_head.weight"]}
    save_file(tensors | table, tmp_path / WEIGHTS)
    with_table = adapter_source.digest_at(str(tmp_path), config)
    save_added_tokenizer(target, tmp_path)
    with_tokenizer = adapter_source.digest_at(str(tmp_path), config)
    assert all(adapter_source.is_same_digest(stored, own) for own in (plain, with_table, with_tokenizer))
    assert not any(adapter_source.is_same_digest(own, with_tokenizer) for own in (plain, with_table, "0" * 64))


def test_an_adapter_past_a_size_limit_is_refused_before_it_is_read(engine, zoo, target):
    folder = zoo.copy(zoo.adapter(target))
    with (folder / "tokenizer.json").open("wb") as file:
        file.truncate(2**27 + 1)
    with pytest.raises(AdapterError, match=r"its tokenizer\.json has 134217729 bytes; the limit is 134217728"):
        engine(target, enable_lora=True).add_lora(LoRARequest("a", 1, folder))
    with pytest.raises(AdapterError, match=r"its files hold \d+ bytes, more than max_adapter_bytes=1000"):
        engine(target, enable_lora=True, max_adapter_bytes=1000).add_lora(LoRARequest("a", 1, zoo.adapter(target)))


def test_no_file_of_a_model_or_an_adapter_runs_code(engine, zoo, target, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = zoo.copy(target)
    templated = zoo.copy(zoo.adapter(target))
    pickled = zoo.copy(zoo.adapter(target))
    save_tokenizer(templated, VOCAB)
    for folder in (model, templated):
        (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
        edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    edit_json(model / "config.json", auto_map={"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"})
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    (templated / "chat_template.jinja").write_text(escape)
    (pickled / "adapter_model.safetensors").unlink()
    torch.save({"weight": Payload()}, pickled / "adapter_model.bin")

    llm = engine(model, enable_lora=True, trust_remote_code=True)
    with pytest.raises(RequestError, match="unsafe"):
        llm.chat([{"role": "user", "content": "w5"}], lora_request=LoRARequest("a", 1, templated))
    with pytest.raises(AdapterError, match="objects other than weights"):
        llm.add_lora(LoRARequest("b", 2, pickled))
    assert not (tmp_path / "ran").exists()
