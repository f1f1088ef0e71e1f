"""A request looks its adapter up once, in the one registry, and gets a lease that outlasts the name."""

import asyncio
import shutil
from collections import Counter

import pytest

from outrider import AdapterError, AsyncLLM, LoRARequest
from outrider.api.adapters import store
from outrider.api.base import frontend_of
from outrider.api.openai.errors import ApiError
from outrider.api.openai.protocol import CompletionBody
from outrider.api.openai.service import Service
from outrider.core.service_options import ServiceOptions
from support import reference
from support.local import greedy, last, tokens
from support.tuned import save_added_tokenizer
from support.zoo import prompt_ids

PROMPT = prompt_ids(11)


@pytest.fixture
def reads(monkeypatch):
    """Lists the folder of every adapter that is read."""
    folders = []
    read_adapter = store.read_adapter

    def read(folder, *arguments):
        folders.append(folder)
        return read_adapter(folder, *arguments)

    monkeypatch.setattr(store, "read_adapter", read)
    return folders


def count_calls(monkeypatch, owner, name, counts):
    method = getattr(owner, name)

    def counted(*arguments):
        counts[name] += 1
        return method(*arguments)

    monkeypatch.setattr(owner, name, counted)


async def serve(llm, changes, **options):
    service = Service(frontend_of(llm), ServiceOptions(model="base", **options), changes)
    await service.served_models.load_initial()
    return service


async def complete(service, model, max_tokens=8):
    settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    response = await service.prepare(CompletionBody(model=model, prompt=PROMPT, max_tokens=max_tokens, **settings))
    return (await response.whole())["choices"][0]["token_ids"]


async def run_prepared(llm, builder):
    _, output = await last(frontend_of(llm).outputs([builder.prepare(PROMPT, greedy(8))]))
    return tokens([output])[0]


@pytest.mark.parametrize("interface", ["AsyncLLM", "OpenAI"])
def test_a_request_on_a_loaded_adapter_crosses_event_loops_once(engine, zoo, target, monkeypatch, reads, interface):
    llm = engine(target, AsyncLLM, enable_lora=True)
    folder = zoo.adapter(target)
    counts = Counter()
    count_calls(monkeypatch, frontend_of(llm), "call", counts)
    count_calls(monkeypatch, frontend_of(llm).adapters.registry, "add", counts)

    async def main():
        service = await serve(llm, {}, lora_modules=[f"x={folder}"])
        assert counts == {"call": 1, "add": 1}
        counts.clear()
        if interface == "OpenAI":
            return await complete(service, "x", max_tokens=1)
        return tokens([await last(llm.generate(PROMPT, greedy(1), lora_request=LoRARequest("x", 1, folder)))])[0]

    assert asyncio.run(main()) == reference.greedy(target, PROMPT, 1, folder)
    assert counts == {"call": 1}
    assert reads == [folder]


def test_requests_that_arrive_together_read_a_new_adapter_once(engine, zoo, target, tmp_path, reads):
    llm = engine(target, AsyncLLM, enable_lora=True)
    folder = shutil.copytree(zoo.adapter(target), tmp_path / "x")

    async def main():
        service = await serve(llm, {}, lora_root=str(tmp_path))
        return await asyncio.gather(*(complete(service, "x") for _ in range(4)))

    assert asyncio.run(main()) == [reference.greedy(target, PROMPT, 8, zoo.adapter(target))] * 4
    assert reads == [folder]


def test_a_lease_outlasts_its_name_and_does_not_bring_the_name_back(engine, zoo, target):
    llm = engine(target, AsyncLLM, enable_lora=True)

    async def main():
        builder = await frontend_of(llm).builder_for(LoRARequest("x", 1, zoo.adapter(target)))
        await llm.remove_lora("x")
        assert not frontend_of(llm).adapters.cache.adapters
        return await run_prepared(llm, builder), await llm.list_loras()

    assert asyncio.run(main()) == (reference.greedy(target, PROMPT, 8, zoo.adapter(target)), {})


def test_a_lease_follows_files_that_are_replaced_in_place_unless_their_tokens_differ(engine, zoo, target):
    llm = engine(target, AsyncLLM, enable_lora=True)
    folder = zoo.copy(zoo.adapter(target, 0))
    in_place = LoRARequest("x", 1, folder, load_inplace=True)

    async def main():
        builder = await frontend_of(llm).builder_for(in_place)
        shutil.copytree(zoo.adapter(target, 1), folder, dirs_exist_ok=True)
        await llm.add_lora(in_place)
        assert await run_prepared(llm, builder) == reference.greedy(target, PROMPT, 8, zoo.adapter(target, 1))

        save_added_tokenizer(target, folder)
        await llm.add_lora(in_place)
        with pytest.raises(AdapterError, match="replaced by one with other tokens"):
            await run_prepared(llm, builder)

    asyncio.run(main())


def test_engines_that_share_their_changes_have_the_same_adapters(engine, zoo, target, tmp_path):
    llms = [engine(target, AsyncLLM, enable_lora=True) for _ in range(2)]
    folder = shutil.copytree(zoo.adapter(target, 1), tmp_path / "files")
    options = {"lora_root": str(tmp_path), "lora_modules": [f"initial={zoo.adapter(target)}"]}

    async def main():
        changes = {}
        first, second = [await serve(llm, changes, **options) for llm in llms]
        await first.served_models.load("x", "files", in_place=False)
        await first.served_models.unload("initial")
        assert [await llm.list_loras() for llm in llms] == [{"x": str(folder)}] * 2
        assert await complete(second, "x") == reference.greedy(target, PROMPT, 8, zoo.adapter(target, 1))
        with pytest.raises(ApiError, match="'initial' does not exist"):
            await complete(second, "initial")

    asyncio.run(main())
