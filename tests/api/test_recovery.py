"""Lost workers, on the real scheduler and runners in one process. A worker comes back with nothing in its memory."""

import asyncio
import random
from contextlib import contextmanager

import pytest

from outrider import EngineError, LoRARequest, SamplingParams
from support.local import drafted_by, greedy, inside, spoil, tokens
from support.speculators import save_eagle, save_mlp
from support.zoo import prompt_ids


class Fresh:
    """Another handle on the same runners, as the engine tells one target from the next."""

    def __init__(self, workers):
        self.load_adapter, self.verify, self.propose = workers.load_adapter, workers.verify, workers.propose


@contextmanager
def repairing(llm, delay_steps=3):
    """Stands in for the watchdog. Yields the list of what it has replaced."""
    workers, replaced = inside(llm), []

    async def repair():
        while True:
            for part in await workers.engine.losses(60, ()):
                replaced.append(part)
                if part == "target":
                    for decoder in workers.ranks.decoders:
                        spoil(decoder)
                    workers.adapter_loads.append("new target")
                    workers.engine.replace_target(Fresh(workers))
                else:
                    for _ in range(delay_steps):
                        await asyncio.sleep(0.002)
                    spoil(getattr(workers.draft.model, "_decoder", workers.draft.model))
                    workers.engine.replace_draft(Fresh(workers))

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
                calm_steps[0] = 25  # three faults at one place would be taken for the request's doing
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
            spoil(workers.draft.model._decoder)
            workers.engine.replace_draft(Fresh(workers))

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
            if item.draw and item.draw.sampling.seed == 2 and item.draw.output_position + item.num_proposed >= position:
                raise EngineError("an illegal memory access")

    inside(llm).before_verify = poison
    with repairing(llm) as replaced:
        outputs = llm.generate(prompts, params)
    assert "lost 3 times while it ran this request: an illegal memory access" in outputs.pop(2).error
    assert tokens(outputs) == expected[:2] + expected[3:] and replaced == ["target"] * 3
