"""Real actors that are killed or frozen."""

import asyncio
import shutil

import psutil
import pytest

from outrider import LLM, AsyncLLM, EngineError, LoRARequest, SamplingParams
from support.local import drafted_by, greedy, last
from support.processes import actors
from support.serving import eventually
from support.zoo import prompt_ids

pytestmark = pytest.mark.usefixtures("everything_is_given_back")
PROMPT = prompt_ids(11)
OPTIONS = {"max_num_seqs": 4, "max_model_len": 4096, "worker_timeout_s": 5}
KILL, FREEZE = psutil.Process.kill, psutil.Process.suspend


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model(max_position_embeddings=4096)


@pytest.mark.parametrize(
    ("victim", "harm", "stages", "size"),
    [
        ("TargetActor", KILL, ["decoding"], 1),
        *(slow("TargetActor", harm, ["idle", "loading", "prefill", "decoding"], 2) for harm in (KILL, FREEZE)),
        *(slow("DraftActor", harm, ["idle", "loading", "prefill", "decoding"], 1) for harm in (KILL, FREEZE)),
    ],
)
def test_f21_the_text_outlasts_a_worker(zoo, model, caplog, victim, harm, stages, size):
    # The slow cases' budget makes the prompt take a hundred steps.
    options = {"speculative_config": drafted_by(model, 2), "max_num_batched_tokens": 8} if len(stages) > 1 else {}
    prompt, params = prompt_ids(800), SamplingParams(seed=1, max_tokens=600, ignore_eos=True)
    lora = LoRARequest("a", 1, zoo.adapter(model, modules=("q_proj", "lm_head"), use_dora=True, lora_alpha=1))

    async def run(stage=None):
        if stage == "loading":  # so that it has to be read and loaded again
            await llm.remove_lora("a")
            await last(llm.generate(PROMPT, greedy(1), lora_request=LoRARequest("b", 2, zoo.adapter(model))))
        process, num_back = min(actors()[victim], key=lambda own: own.pid), caplog.text.count("is back")
        if stage in ("idle", "loading"):
            harm(process)
        if stage == "idle":
            await asyncio.to_thread(eventually, lambda: caplog.text.count("is back") > num_back)
        stream = llm.generate({"prompt_token_ids": prompt, "cache_salt": stage}, params, lora_request=lora)
        first = asyncio.ensure_future(anext(stream))
        while stage == "prefill" and not (await llm.stats()).num_running:
            pass
        if stage == "decoding":
            assert not (await first).finished
        if stage in ("prefill", "decoding"):
            harm(process)
        await first
        output = await last(stream)
        if stage:
            await asyncio.to_thread(eventually, lambda: caplog.text.count("is back") > num_back)
            await asyncio.to_thread(eventually, lambda: process not in actors().get(victim, ()))
        return output.outputs

    async def main():
        expected = await run()
        for stage in stages:
            assert await run(stage) == expected, stage
        if options:
            assert (await last(llm.generate(prompt[:50], greedy(30)))).metrics.speculation.acceptance_rate == 1

    with AsyncLLM(model, tensor_parallel_size=size, enable_lora=True, **OPTIONS, **options) as llm:
        asyncio.run(main())
    assert caplog.text.count("is back") == len(stages)


@pytest.mark.slow
@pytest.mark.parametrize("harm", [KILL, FREEZE])
def test_a_lost_scheduler_ends_open_requests_and_health_and_leaves_no_worker(model, harm):
    async def main():
        stream = llm.generate(PROMPT, greedy(4000))
        await anext(stream)
        harm(*actors()["SchedulerActor"])
        for call in (last(stream), llm.stats()):
            with pytest.raises(EngineError, match="the engine has stopped: the scheduler"):
                await call

    with AsyncLLM(model, **OPTIONS) as llm:
        asyncio.run(main())
        eventually(lambda: not actors())


@pytest.mark.slow
def test_restarts_are_bounded(zoo, model, caplog):
    target, draft = zoo.copy(model), zoo.copy(model)
    with LLM(target, speculative_config=drafted_by(draft, 2), max_restarts=1, **OPTIONS) as llm:
        shutil.rmtree(draft)
        KILL(*actors()["DraftActor"])
        eventually(lambda: "goes on without its draft" in caplog.text)
        [output] = llm.generate([PROMPT], greedy(8))
        assert len(output.outputs[0].token_ids) == 8 and output.metrics.speculation.num_drafts == 0

        shutil.rmtree(target)
        KILL(*actors()["TargetActor"])
        for call in (lambda: llm.generate([PROMPT], greedy(8)), llm.stats):
            with pytest.raises(EngineError, match=r"does not exist here.*max_restarts=1 is used up"):
                call()


@pytest.mark.slow
def test_an_engine_closes_in_the_middle_of_a_restart(model, caplog):
    with LLM(model, **OPTIONS):
        KILL(*actors()["TargetActor"])
        eventually(lambda: "Restarting the target" in caplog.text)
    assert "is back" not in caplog.text
