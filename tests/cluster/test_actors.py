"""Engines that each start Ray actors of their own: unusual layouts, and starts that fail."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from safetensors.torch import load_file, save_file

from outrider import LLM, AsyncLLM, EngineError, LoRARequest, ModelError
from outrider.cluster.engine_actors import EngineActors
from support import reference
from support.local import drafted_by, greedy, last, ngram, tokens
from support.processes import actors
from support.zoo import ALL_LINEAR, ATTENTION, prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("everything_is_released")]
PROMPT = prompt_ids(11)


def test_two_engines_at_once_with_ranks_a_draft_and_adapters(zoo, target):
    adapter = zoo.adapter(target, 2, r=16, modules=(*ALL_LINEAR, "lm_head"), use_dora=True)
    other = zoo.model("qwen3")
    config = drafted_by(zoo.blurred(target), 3, overlap=True)
    with (
        LLM(target, tensor_parallel_size=2, enable_lora=True, max_num_seqs=4, speculative_config=config) as first,
        AsyncLLM(other, max_num_seqs=4, speculative_config=ngram(3)) as second,
        ThreadPoolExecutor() as threads,
    ):
        counts = {name: len(processes) for name, processes in actors().items()}
        assert counts == {"SchedulerActor": 2, "TargetActor": 3, "DraftActor": 1}

        streamed = threads.submit(asyncio.run, last(second.generate(PROMPT, greedy(60))))
        outputs = first.generate([PROMPT] * 2, greedy(24), lora_request=[None, LoRARequest("a", 1, adapter)])
        assert tokens(outputs) == [reference.greedy(target, PROMPT, 24, a) for a in (None, adapter)]
        assert tokens([streamed.result()]) == [reference.greedy(other, PROMPT, 60)]
        assert 0 < first.stats().speculation.acceptance_rate < 1 and first.stats().decode_times.overlapped_s > 0

        first.close()
        assert tokens([asyncio.run(last(second.generate(PROMPT, greedy(4))))]) == [reference.greedy(other, PROMPT, 4)]


def test_where_no_channel_can_be_opened_ray_calls_are_used(target, monkeypatch, caplog):
    def refused(*_):
        raise OSError("refused")

    def refuse_channels(_):
        from outrider.actors import remote

        remote.connect = refused

    def spawn(*arguments):
        actor = original(*arguments)
        ray.get(actor.__ray_call__.remote(refuse_channels))
        return actor

    original = EngineActors._spawn
    monkeypatch.setattr(EngineActors, "_spawn", spawn)
    monkeypatch.setattr("outrider.cluster.scheduler_client.connect", refused)
    with LLM(target, max_num_seqs=1, speculative_config=drafted_by(target, 2)) as llm:
        assert tokens(llm.generate([PROMPT], greedy(9))) == [reference.greedy(target, PROMPT, 9)]
        assert llm.stats().speculation.acceptance_rate == 1
    assert caplog.text.count("slower Ray calls") == 3


def test_a_workers_own_error_ends_start_up_and_names_its_node(zoo, target):
    draft = zoo.copy(target)
    tensors = load_file(draft / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, draft / "model.safetensors")
    with pytest.raises(ModelError, match=r"the draft on node 127\.0\.0\.1: .*missing tensors: model\.norm\.weight"):
        LLM(target, max_num_seqs=1, speculative_config=drafted_by(draft, 2))


def test_a_rank_that_runs_out_of_memory_ends_start_up_while_the_other_waits_for_it(target, monkeypatch):
    def exhaust(_):
        from outrider.model import parallel

        def join(*_):
            raise MemoryError("out of memory: tried to allocate 2 GiB")

        parallel.Group.__init__ = join

    def spawn(self, kind):
        spawned = original(self, kind)
        if kind == "target":
            ray.get(spawned[1].__ray_call__.remote(exhaust))
        return spawned

    original = EngineActors.spawn_workers
    monkeypatch.setattr(EngineActors, "spawn_workers", spawn)
    with pytest.raises(EngineError, match=r"target rank 1 on .* failed to start: MemoryError: out of memory: tried"):
        LLM(target, tensor_parallel_size=2, max_num_seqs=1)


def test_mixtral_on_8_ranks_with_an_adapter_and_128_looked_up_tokens(zoo):
    model = zoo.model("mixtral", vocab_size=251, num_attention_heads=8, max_position_embeddings=512)
    adapter = zoo.adapter(model, r=2, modules=(*ATTENTION, "lm_head"))
    lora = LoRARequest("a", 1, adapter)
    cases = [(prompt, a) for a in (None, adapter) for prompt in (PROMPT, prompt_with_a_match(model, a))]
    lengths = [12, 132, 12, 132]
    expected = [reference.greedy(model, prompt, n, a) for (prompt, a), n in zip(cases, lengths, strict=True)]
    assert expected[0] != expected[2]

    options = {"enable_lora": True, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    with LLM(model, tensor_parallel_size=8, speculative_config=ngram(128, 8, 8), **options) as llm:
        llm.add_lora(lora)
        prompts = [prompt for prompt, _ in cases]
        loras = [a and lora for _, a in cases]
        outputs = llm.generate(prompts, [greedy(n) for n in lengths], lora_request=loras)
    assert tokens(outputs) == expected
    positions = [output.metrics.speculation.num_accepted_tokens_per_pos for output in outputs]
    assert [len(accepted) for accepted in positions] == [0, 128, 0, 128]
    assert positions[1][0] > 0 and positions[3][0] > 0


def prompt_with_a_match(model, adapter):
    """Returns a prompt whose first two output tokens already follow its last seven, earlier in the prompt."""
    for seed in range(200):
        ending = prompt_ids(7, seed)
        middle = prompt_ids(20, seed)
        guess = [5, 5]
        for _ in range(3):
            prompt = ending + guess + middle + ending
            previous = guess
            guess = reference.greedy(model, prompt, 2, adapter)
            if guess == previous:
                return prompt
    raise AssertionError("no such prompt was found")
