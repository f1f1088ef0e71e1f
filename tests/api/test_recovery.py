"""Lost workers, on the real scheduler and runners in one process. A worker comes back with nothing in its memory."""

import asyncio
import itertools
import random
from contextlib import contextmanager

import pytest

from outrider import EngineError, LoRARequest, SamplingParams
from outrider.api.engine.stream import RequestHandle
from support.local import drafted_by, greedy, inside, ngram, spoil, tokens
from support.speculators import save_eagle, save_mlp
from support.zoo import prompt_ids


class Fresh:
    """A new handle on the same runners. The engine tells one target from the next by its handle."""

    def __init__(self, workers):
        self.load_adapter = workers.load_adapter
        self.load_draft = workers.load_draft
        self.verify = workers.verify
        self.propose = workers.propose


@contextmanager
def repairing(llm, delay_steps=3):
    """Stands in for the watchdog. Yields the list of what it has replaced."""
    workers, replaced = inside(llm), []

    async def repair():
        while True:
            for worker in await workers.engine.recovery.losses(60, ()):
                replaced.append(worker)
                if worker == "target":
                    for decoder in workers.ranks.decoders:
                        spoil(decoder)
                    workers.adapter_loads.append("new target")
                    workers.engine.recovery.replace_target(Fresh(workers))
                else:
                    for _ in range(delay_steps):
                        await asyncio.sleep(0.002)
                    spoil(getattr(workers.draft.model, "decoder", workers.draft.model))
                    workers.engine.recovery.replace_draft(Fresh(workers))

    repairs = llm._frontend.call(repair())
    yield replaced
    assert repairs.cancel()


@pytest.mark.parametrize("method", ["draft_model", "overlapped", "eagle3", "mlp_speculator"])
def test_random_faults_change_no_text(engine, zoo, target, tmp_path, method):
    save = {"eagle3": save_eagle, "mlp_speculator": save_mlp}.get(method)
    config = drafted_by(save(tmp_path, target), 3, method=method) if save else drafted_by(zoo.blurred(target), 3)
    options = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 24}
    llm = engine(target, speculative_config=config | {"overlap": method == "overlapped"}, **options)
    prompts = [prompt_ids(5 + 9 * number) for number in range(8)]
    params = [SamplingParams(seed=n, max_tokens=40, ignore_eos=True, n=1 + n % 2, logprobs=0) for n in range(8)]
    loras = [LoRARequest(str(n % 3), 1, zoo.adapter(target, n % 3)) if n % 4 else None for n in range(8)]
    expected = [output.outputs for output in llm.generate(prompts, params, lora_request=loras)]

    rng, calm_steps = random.Random(method), [0]

    def failing(chance):
        async def maybe(_):
            calm_steps[0] -= 1
            if calm_steps[0] < 0 and rng.random() < chance:
                calm_steps[0] = 25  # Three faults at one place would be blamed on the request.
                raise EngineError("lost")

        return maybe

    workers = inside(llm)
    workers.before_verify, workers.after_propose, workers.before_load = failing(0.1), failing(0.2), failing(0.5)
    with repairing(llm) as replaced:
        while replaced.count("target") < 3 or replaced.count("draft") < 3:
            assert [output.outputs for output in llm.generate(prompts, params, lora_request=loras)] == expected


def test_drafting_stops_with_a_lost_draft_and_is_as_good_as_before_with_the_next(engine, target):
    llm, prompt = engine(target, speculative_config=drafted_by(target, 3)), prompt_ids(40)
    workers, [expected] = inside(llm), tokens(llm.generate([prompt], greedy(60)))

    async def fail_once(_):
        workers.after_propose = None
        raise EngineError("lost")

    async def bring_back(_):
        if len(workers.steps) == 10:
            spoil(workers.draft.model.decoder)
            workers.engine.recovery.replace_draft(Fresh(workers))

    workers.steps.clear()
    workers.after_propose, workers.before_verify = fail_once, bring_back
    [output] = llm.generate([prompt], greedy(60))
    assert tokens([output]) == [expected]
    assert [item.num_proposed for [(item, _)] in workers.steps[:13]] == [0] * 11 + [3, 3]
    assert output.metrics.speculation.acceptance_rate == 1


def test_adapters_are_loaded_again_on_a_new_target(engine, zoo, target):
    llm, lora = engine(target, enable_lora=True), LoRARequest("a", 1, zoo.adapter(target))
    workers = inside(llm)

    async def fail_once(_):
        workers.before_verify = None
        raise EngineError("lost")

    workers.before_verify = fail_once
    with repairing(llm):
        llm.generate([prompt_ids(5)], greedy(4), lora_request=lora)
    before, _, after = workers.adapter_loads
    assert before == after


@pytest.mark.parametrize("position", [0, 9])
def test_a_request_that_keeps_killing_the_target_fails_alone(engine, target, position):
    llm, prompts = engine(target), [prompt_ids(6, seed) for seed in range(5)]
    params = [greedy(30, seed=seed) for seed in range(5)]
    expected = tokens(llm.generate(prompts, params))

    async def poison(batch):
        for item in batch.items:
            if (
                item.metadata
                and item.metadata.sampling.seed == 2
                and item.metadata.output_position + item.num_proposed >= position
            ):
                raise EngineError("an illegal memory access")

    inside(llm).before_verify = poison
    with repairing(llm) as replaced:
        outputs = llm.generate(prompts, params)
    assert "lost 3 times while it ran this request: an illegal memory access" in outputs.pop(2).error
    assert tokens(outputs) == expected[:2] + expected[3:] and replaced == ["target"] * 3


def test_a_request_that_keeps_hanging_the_target_fails_alone(engine, target, monkeypatch):
    llm, prompts = engine(target), [prompt_ids(6, seed) for seed in range(3)]
    params = [greedy(30, seed=seed) for seed in range(3)]
    expected, workers = tokens(llm.generate(prompts, params)), inside(llm)

    async def hang(batch):
        if any(item.metadata.sampling.seed == 1 for item in batch.items):
            with monkeypatch.context() as patch:  # The step's time is up when the watchdog next asks.
                patch.setattr("outrider.scheduler.recovery.STEP_TIMEOUT_S", 0)
                await workers.engine.recovery.losses(0, ())
            raise EngineError("the connection was closed")

    workers.before_verify = hang
    with repairing(llm):
        outputs = llm.generate(prompts, params)
    assert "lost 3 times while it ran this request: the target did not finish a step" in outputs.pop(1).error
    assert tokens(outputs) == expected[::2]


def test_an_adapter_that_keeps_killing_the_target_fails_alone(engine, zoo, target):
    llm, prompts = engine(target, enable_lora=True), [prompt_ids(6)] * 2
    [expected] = tokens(llm.generate(prompts[:1], greedy(200)))

    async def kill(_):
        raise EngineError("out of memory")

    inside(llm).before_load = kill
    with repairing(llm) as replaced:
        base, tuned = llm.generate(prompts, greedy(200), lora_request=[None, LoRARequest("a", 1, zoo.adapter(target))])
    assert tuned.error == "the target was lost 3 times while it loaded this adapter: out of memory"
    assert tokens([base]) == [expected] and replaced == ["target"] * 3


@pytest.mark.parametrize("length", [12, 13, 14, 15])
def test_a_quarantined_request_may_have_to_give_its_blocks_to_a_more_urgent_request(engine, target, length):
    llm = engine(target, speculative_config=ngram(3), num_gpu_blocks_override=3)
    workers, params, steps = inside(llm), greedy(16, allowed_token_ids=[7]), itertools.count(1)
    urgent, handle = llm._frontend.builder.prepare([9] * 20, greedy(8), priority=-1), RequestHandle()

    async def fail_twice(_):
        if (step := next(steps)) == 4:
            llm._frontend.open({0: urgent}, handle)
            while not workers.engine.stats().num_waiting:
                await asyncio.sleep(0)
        if step in (2, 4):
            raise EngineError("lost")

    workers.before_verify = fail_twice
    with repairing(llm):
        assert tokens(llm.generate([[7] * length], params)) == [[7] * 16]
    assert handle.streams[0].output.outputs[0].finish_reason == "length"
