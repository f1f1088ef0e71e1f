"""Sleep, pause and the prefix cache's reset, on the real scheduler and runners in one process."""

import asyncio
import weakref

import peft
import pytest
import torch

from outrider import AsyncLLM, EngineError, LoRARequest, RequestError, SamplingParams
from outrider.api.base import frontend_of
from outrider.api.engine.warm_up import make_draft_resident
from outrider.model.sleep import HostCopy
from support.fine_tunes import exact_draft
from support.local import drafted_by, greedy, inside, last, tokens
from support.speculators import save_eagle
from support.zoo import ATTENTION, load, prompt_ids

PROMPT = prompt_ids(40)
SEEDED = SamplingParams(seed=3, max_tokens=24, ignore_eos=True, logprobs=0, n=2)
slow = pytest.mark.slow


def text_of(output):
    return [(sample.token_ids, sample.cumulative_logprob, sample.finish_reason) for sample in output.outputs]


async def interrupted(llm, call, *arguments, **settings):
    """Starts a request, and makes the call during its third step. Returns the request's task once the call has."""
    workers = inside(llm)
    workers.steps.clear()
    calls = []

    async def interrupt(_):
        if len(workers.steps) == 2:
            workers.before_verify = None
            calls.append(asyncio.ensure_future(call()))
            await asyncio.sleep(0.02)

    workers.before_verify = interrupt
    request = asyncio.create_task(last(llm.generate(PROMPT, *arguments, **settings)))
    while not (calls and calls[0].done()):
        await asyncio.sleep(0.002)
    return request, calls[0].result()


@pytest.mark.parametrize(
    "setup",
    [
        "draft",
        *(
            pytest.param(name, marks=slow)
            for name in ("overlap", "run_ahead", "eagle3", "two_ranks", "quantized", "gemma3", "qwen3.5", "qwen3-moe")
        ),
    ],
)
def test_a_kept_request_and_later_ones_have_the_same_text_after_each_level(engine, zoo, tmp_path, monkeypatch, setup):
    model = zoo.model(setup) if setup in ("gemma3", "qwen3.5", "qwen3-moe") else zoo.model()
    options = {"enable_lora": True, "speculative_config": drafted_by(model, 2, overlap=setup == "overlap")}
    if setup == "eagle3":
        options["speculative_config"] = drafted_by(save_eagle(tmp_path, model), 2, method=setup)
    elif setup == "run_ahead":
        monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "1")
        options["speculative_config"] = {"method": "none"}
    options |= {"two_ranks": {"tensor_parallel_size": 2}, "quantized": {"quantization": "int4"}}.get(setup, {})
    llm = engine(model, AsyncLLM, enable_sleep_mode=True, **options)
    lora = LoRARequest("a", 1, zoo.adapter(model, modules=ATTENTION))

    async def main():
        expected = await last(llm.generate(PROMPT, SEEDED, lora_request=lora))
        for level in (0, 1, 2):
            request, _ = await interrupted(llm, lambda: llm.sleep(level, "keep"), SEEDED, lora_request=lora)  # noqa: B023
            assert await llm.is_sleeping() and not request.done()
            await llm.wake_up()
            assert text_of(await request) == text_of(expected)
        await llm.sleep()
        await llm.wake_up()
        output = await last(llm.generate(PROMPT, SEEDED, lora_request=lora))
        assert text_of(output) == text_of(expected) and output.num_cached_tokens == 0
        assert output.metrics.speculation.num_accepted_tokens == expected.metrics.speculation.num_accepted_tokens

    asyncio.run(main())


@pytest.mark.parametrize("has_shared", [pytest.param(True, marks=slow), False])
def test_own_drafts_are_dropped_and_come_back_when_they_are_needed(engine, zoo, target, has_shared):
    config = drafted_by(zoo.model(seed=7), 3, max_drafts=1) | ({} if has_shared else {"model": None})
    llm = engine(target, enable_lora=True, speculative_config=config)
    adapter = zoo.adapter(target)
    lora = LoRARequest("a", 1, adapter, draft_path=exact_draft(target, adapter))
    for _ in range(2):
        asyncio.run(make_draft_resident(frontend_of(llm), lora))
        [output] = llm.generate([PROMPT], greedy(13), lora_request=lora)
        assert output.metrics.speculation.acceptance_rate == 1
        [digest] = llm.stats().resident_drafts
        runner = weakref.ref(inside(llm).workers.drafts.runners[digest])
        llm.sleep()
        assert runner() is None and llm.stats().resident_drafts == ()
        llm.wake_up()


def test_a_sleeping_engine_refuses_requests_until_every_tag_is_awake_and_takes_adapters(engine, zoo, target):
    llm = engine(target, enable_lora=True)
    expected = tokens(llm.generate([PROMPT], greedy(8), lora_request=LoRARequest("a", 1, zoo.adapter(target))))
    policy = peft.PeftModel.from_pretrained(load(target), zoo.adapter(target))
    tensors = peft.get_peft_model_state_dict(policy)
    llm.wake_up()
    for first, second in (("weights", "kv_cache"), ("kv_cache", "weights")):
        llm.sleep(2)
        llm.sleep(1)
        with pytest.raises(EngineError, match="the engine is asleep; call wake_up"):
            llm.generate([PROMPT], greedy(8))
        llm.add_lora(lora := LoRARequest(first, 2, peft_config=policy.peft_config["default"], tensors=tensors))
        llm.wake_up([first])
        llm.wake_up([first])
        with pytest.raises(EngineError, match=f"'{second}' tag is still asleep"):
            llm.generate([PROMPT], greedy(8))
        assert llm.is_sleeping() and llm.reset_prefix_cache()
        llm.wake_up([second])
        assert not llm.is_sleeping() and tokens(llm.generate([PROMPT], greedy(8), lora_request=lora)) == expected

    for call, arguments in ((llm.sleep, [3]), (llm.sleep, ["1"]), (llm.sleep, [1, "drop"]), (llm.wake_up, [["kv"]])):
        with pytest.raises(RequestError, match="must be"):
            call(*arguments)
    assert not llm.is_sleeping()


def test_an_engine_stays_asleep_while_its_checkpoint_holds_other_weights(engine, zoo, target):
    model = zoo.copy(target)
    llm = engine(model)
    expected = tokens(llm.generate([PROMPT], greedy(8)))
    llm.sleep(2)
    (model / "model.safetensors").write_bytes((zoo.model(seed=7) / "model.safetensors").read_bytes())
    with pytest.raises(EngineError, match=r"could not wake up.*differ in model.safetensors"):
        llm.wake_up()
    assert llm.is_sleeping()
    (model / "model.safetensors").write_bytes((target / "model.safetensors").read_bytes())
    llm.wake_up()
    assert tokens(llm.generate([PROMPT], greedy(8))) == expected


@pytest.mark.parametrize(
    "family", ["llama", pytest.param("qwen3-moe", marks=slow), pytest.param("qwen3.5", marks=slow)]
)
def test_weights_that_went_to_the_host_as_on_a_gpu_give_the_same_text(engine, zoo, monkeypatch, family):
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")  # As on a GPU, torch allocates these kernels' weights.
    model = zoo.model(family)
    llm = engine(model, enable_lora=True, speculative_config=drafted_by(model, 2))
    lora = LoRARequest("a", 1, zoo.adapter(model, modules=ATTENTION))
    expected = tokens(llm.generate([PROMPT], greedy(4), lora_request=lora))
    workers = inside(llm)
    workers.target.offloads = workers.draft.offloads = True
    for levels in ([1], [1, 2]):
        llm.sleep(1)
        assert workers.target.decoder.embedding.weight.data.untyped_storage().nbytes() == 0
        llm.sleep(levels[-1])
        llm.wake_up()
        assert tokens(llm.generate([PROMPT], greedy(4), lora_request=lora)) == expected


def test_a_host_copy_keeps_views_tied_and_ends_with_its_tensor():
    weight = torch.arange(6.0)
    model = {"layers": [weight, weight[2:]], "dropped": torch.ones(3)}
    copy = HostCopy()
    copy.offload(model, weight.device)
    dropped = weakref.ref(model.pop("dropped").untyped_storage())
    assert weight.untyped_storage().nbytes() == 0 and dropped() is None
    copy.restore()
    weight += 1
    assert model["layers"][1].tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_pause_treats_open_requests_by_its_mode_and_holds_new_ones(engine, target, mode):
    llm = engine(target, AsyncLLM, speculative_config={"method": "none"})

    async def main():
        [expected] = tokens([await last(llm.generate(PROMPT, greedy(30)))])
        running, _ = await interrupted(llm, lambda: llm.pause_generation(mode=mode, clear_cache=False), greedy(30))
        num_steps = len(inside(llm).steps)
        held = asyncio.create_task(last(llm.generate(PROMPT, greedy(30))))
        cancelled = asyncio.create_task(last(llm.generate(PROMPT, greedy(30), "cancelled")))
        while (await llm.stats()).num_waiting < 2:
            await asyncio.sleep(0.002)
        await llm.abort("cancelled")
        assert (await cancelled).outputs[0].finish_reason == "abort"
        await llm.pause_generation(mode="wait", clear_cache=False)
        assert await llm.is_paused() and (await llm.stats()).num_running == (mode == "keep")
        assert len(inside(llm).steps) == num_steps
        await llm.resume_generation()
        await llm.resume_generation()
        first, second = await running, await held
        assert tokens([second]) == [expected] and second.num_cached_tokens == 32 and not await llm.is_paused()
        assert first.outputs[0].finish_reason == ("abort" if mode == "abort" else "length")
        assert tokens([first]) == [expected[: len(first.outputs[0].token_ids)]]

    asyncio.run(main())


def test_the_prefix_cache_is_reset_under_running_requests_only_if_they_may_be_recomputed(engine, target):
    llm = engine(target, AsyncLLM, speculative_config=drafted_by(target, 2))

    async def main():
        expected = await last(llm.generate(PROMPT, SEEDED))
        for preempts in (False, True):
            request, is_reset = await interrupted(llm, lambda: llm.reset_prefix_cache(preempts), SEEDED)  # noqa: B023
            assert text_of(await request) == text_of(expected)
            assert is_reset == preempts == ((await llm.stats()).num_preemptions > 0)
        assert (await last(llm.generate(PROMPT, greedy(1)))).num_cached_tokens == 32
        assert await llm.reset_prefix_cache()
        assert (await last(llm.generate(PROMPT, greedy(1)))).num_cached_tokens == 0

    asyncio.run(main())
