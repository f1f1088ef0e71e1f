"""Real models give the same results when each step is planned while the one before it runs."""

import pytest

from outrider import LLM, ConfigError, SamplingParams, StructuredOutputsParams
from support.letters import save_letters
from support.local import greedy, inside
from support.zoo import prompt_ids, words

PLAIN = {"method": "none"}


def results(llm, prompts, params, **settings):
    outputs = llm.generate(prompts, params, **settings)
    samples = [(output, sample) for output in outputs for sample in output.outputs]
    return [(o.error, o.prompt_logprobs, s.token_ids, s.text, s.finish_reason, s.logprobs) for o, s in samples]


def num_following(llm):
    return sum(item.follows for step in inside(llm).steps for item, _ in step)


def mixed_requests(serial):
    prompts = [prompt_ids(length, seed) for seed, length in enumerate((5, 40, 9, 17, 3, 11))]
    [output] = serial.generate(prompts[:1], greedy(12))
    params = [
        greedy(12, stop=[words(output.outputs[0].token_ids[5:7])]),
        greedy(9, logprobs=2, prompt_logprobs=1),
        SamplingParams(seed=1, n=2, top_p=0.9, max_tokens=14, min_tokens=6, logprobs=1),
        greedy(20, repetition_penalty=1.5, frequency_penalty=1.0),
        SamplingParams(seed=2, max_tokens=16, presence_penalty=2.0, allowed_token_ids=[5, 6, 7, 8]),
        greedy(1),
    ]
    return prompts, params


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        pytest.param("llama", {"block_size": 8, "num_gpu_blocks_override": 9}, marks=pytest.mark.slow),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
        pytest.param("qwen3.5", {}, marks=pytest.mark.slow),
    ],
)
def test_stops_penalties_and_log_probabilities_are_as_in_the_serial_order(engine, zoo, monkeypatch, family, options):
    options = {"speculative_config": PLAIN, "max_num_batched_tokens": 16, **options}
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "0")
    serial = engine(zoo.model(family), **options)
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "1")
    ahead = engine(zoo.model(family), **options)
    requests = mixed_requests(serial)
    assert results(ahead, *requests) == results(serial, *requests)
    assert num_following(ahead) > 20 and num_following(serial) == 0


def test_a_grammar_holds_the_steps_back_only_while_its_request_runs(engine, zoo, target, monkeypatch):
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "1")
    llm = engine(save_letters(zoo.copy(target)), speculative_config=PLAIN)
    choice = "yes, please"
    structured = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=[choice]))
    constrained, _ = llm.generate([prompt_ids(5), prompt_ids(6)], [structured, greedy(60)])
    assert constrained.outputs[0].text == choice and num_following(llm) > 0
    items = [item for step in inside(llm).steps for item, _ in step if item.metadata]
    constrained_ids = {item.chunk.sequence_id for item in items if item.masks}
    assert constrained_ids and all(item.masks for item in items if item.chunk.sequence_id in constrained_ids)


def test_a_cpu_keeps_the_serial_order_and_an_unknown_setting_is_refused(engine, target, monkeypatch):
    monkeypatch.delenv("OUTRIDER_RUN_AHEAD", raising=False)
    llm = engine(target, speculative_config=PLAIN)
    llm.generate([prompt_ids(5)], greedy(5))
    assert num_following(llm) == 0
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "yes")
    with pytest.raises(ConfigError, match="OUTRIDER_RUN_AHEAD='yes' is not 0 or 1"):
        engine(target)


@pytest.mark.slow
@pytest.mark.starts_ray
def test_two_ranks_on_ray_give_the_serial_orders_results(engine, target, monkeypatch):
    options = {"speculative_config": PLAIN, "tensor_parallel_size": 2, "dtype": "float32"}
    serial = engine(target, **options)
    requests = mixed_requests(serial)
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", "1")
    with LLM(target, **options) as ahead:
        assert results(ahead, *requests) == results(serial, *requests)
