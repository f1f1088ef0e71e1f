"""Structured output. A random model obeys no grammar by itself, so each valid answer is the masks' doing."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest

from outrider import AsyncLLM, LoRARequest, RequestError, SamplingParams, StructuredOutputsParams
from outrider.scheduler.grammars import Grammars
from support import reference
from support.letters import save_letters
from support.local import drafted_by, greedy, inside, last, ngram, tokens

WORD = {"type": "string", "maxLength": 6}
PERSON = {
    "type": "object",
    "properties": {
        "name": WORD,
        "favourite_colour": {"enum": ["ultramarine", "vermilion"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/word"}, "maxItems": 3},
    },
    "required": ["name", "favourite_colour", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"word": WORD},
}
PLAIN = {"method": "none"}
FORMS = [
    ({"json": PERSON}, lambda text: jsonschema.validate(json.loads(text), PERSON) is None),
    ({"json": json.dumps(WORD)}, lambda text: len(json.loads(text)) <= 6),
    ({"json": PERSON, "disable_any_whitespace": True}, lambda text: text.startswith('{"name": "')),
    ({"regex": r"\d{3}/[a-f]{2,9}"}, re.compile(r"\d{3}/[a-f]{2,9}").fullmatch),
    ({"regex": "<think>[a-c]{3}</think>"}, re.compile("<think>[a-c]{3}</think>").fullmatch),  # added tokens
    ({"choice": ["yes", "yes, please", 'a "no"']}, {"yes", "yes, please", 'a "no"'}.__contains__),
    ({"grammar": 'root ::= "(" [ab]{1,5} ")" ("+" root)?'}, re.compile(r"\([ab]+\)(\+\([ab]+\))*").fullmatch),
    ({"grammar": 'start: "x=" N ("," N)~0..2\nN: /[1-9]/'}, re.compile(r"x=\d(,\d){0,2}").fullmatch),
]


@pytest.fixture(scope="module")
def model(zoo):
    return save_letters(zoo.copy(zoo.model(max_position_embeddings=512)))


def held(form, **settings):
    return SamplingParams(**{"max_tokens": 220, "temperature": 0, "structured_outputs": form, **settings})


def test_every_form_is_valid_and_the_same_text_under_every_proposer(engine, zoo, model):
    sampled = {"temperature": 1.0, "seed": 3, "top_k": 20, "frequency_penalty": 0.3, "n": 2}
    cases = [(check, held(form, **settings)) for form, check in FORMS for settings in ({}, sampled)]
    prompts, params = [f"Answer {number}:" for number in range(len(cases))], [own for _, own in cases]

    def run(config, **options):
        llm = engine(model, speculative_config=config, **options)
        outputs = llm.generate([*prompts, "Free:"], [*params, greedy(20)], use_tqdm=False)
        assert [output.error for output in outputs] == [None] * len(outputs)
        return [output.outputs for output in outputs], llm.stats()

    expected, _ = run(PLAIN)
    for (check, _), samples in zip(cases, expected, strict=False):
        assert all(check(sample.text) and sample.finish_reason == "stop" for sample in samples), samples

    blurred = save_letters(zoo.copy(zoo.blurred(zoo.model(max_position_embeddings=512))))
    samples, stats = run(drafted_by(blurred, 4), tensor_parallel_size=2)
    assert samples == expected
    assert 0.3 < stats.speculation.of_source("draft_model").acceptance_rate < 1
    samples, stats = run(ngram(5), num_gpu_blocks_override=60, block_size=4, max_model_len=240)
    assert samples == expected and stats.num_preemptions > 0
    assert run({"model": str(blurred), "overlap": True})[0] == expected


def test_a_token_is_the_best_that_the_grammar_allows_and_its_logprob_is_raw(engine, model):
    llm = engine(model, speculative_config=drafted_by(model, 3))
    digits = llm.get_tokenizer().convert_tokens_to_ids(list("0123456789"))
    [output] = llm.generate("Number:", held({"regex": "[0-9]{12}"}, logprobs=0))
    prompt, sample = output.prompt_token_ids, output.outputs[0]
    rows = reference.logits(model, prompt + sample.token_ids).log_softmax(-1)[len(prompt) - 1 : -1]
    assert sample.token_ids == [digits[best] for best in rows[:, digits].argmax(1)] and len(sample.token_ids) == 12
    assert sample.cumulative_logprob == pytest.approx(float(rows[:, digits].amax(1).sum()), abs=1e-3)


def test_forced_tokens_are_proposed_without_a_draft_and_all_accepted(engine, model):
    llm, text = engine(model), "Nothing about this sentence is left open."
    [output] = llm.generate("Say:", held(StructuredOutputsParams(choice=[text])))
    forced, count = output.metrics.speculation.of_source("grammar"), len(output.outputs[0].token_ids)
    assert output.outputs[0].text == text
    assert forced.num_accepted_tokens >= max(count * 3 // 4, forced.num_draft_tokens - 1)
    assert len(inside(llm).steps) < count / 4


def test_json_object_stops_and_limits(engine, model):
    llm = engine(model)
    closing = {llm.get_tokenizer().convert_tokens_to_ids(token): 6 for token in '"}'}
    anything, cut, stopped = llm.generate(
        ["Go:"] * 3,
        [
            held({"json_object": True}, logit_bias=closing),
            held({"json": PERSON}, max_tokens=4),
            held({"json": PERSON}, stop="colour"),
        ],
    )
    assert isinstance(json.loads(anything.outputs[0].text), dict)
    assert (cut.outputs[0].finish_reason, len(cut.outputs[0].token_ids)) == ("length", 4)
    assert stopped.outputs[0].text.endswith('"favourite_')


def test_an_adapters_own_tokenizer_decides_its_masks(engine, zoo, target):
    lora = LoRARequest("letters", 1, save_letters(zoo.copy(zoo.adapter(target))))
    own, base = engine(target, enable_lora=True).generate(["w9"] * 2, held({"json": WORD}), lora_request=[lora, None])
    assert isinstance(json.loads(own.outputs[0].text), str)
    assert "this tokenizer cannot be used for structured output" in base.error


def chain(length):
    rules = "".join(f'r{number}: "a" r{number + 1}\n' for number in range(length))
    return f'start: r0\n{rules}r{length}: "b"'


def test_a_bad_grammar_is_refused_by_its_cause_and_fails_alone(engine, model):
    causes = {
        "Invalid type: nope": {"json": {"type": "nope"}},
        "uniqueItems": {"json": {"type": "array", "uniqueItems": True}},
        "does not exist": {"json": {"$ref": "#/nowhere"}},
        "no text can match it": {"json": {"$ref": "#"}},
        "not valid JSON": {"json": "{"},
        "it is not an object": {"json": "[]"},
        "the limit is 262144": {"json": {"description": "x" * 2**18}},
        "unclosed group": {"regex": "(a"},
        "not valid Unicode": {"choice": ["\ud800"]},
        "too deeply nested": {"grammar": "start: " + "(" * 99 + '"a"' + ")" * 99},
        "not supported with max_tokens=... or stop=": {"grammar": 'start: a\na[stop="!"]: /.*/'},
        "neither Lark nor GBNF": {"grammar": "root ::= ("},
    }
    llm = engine(model)
    params = [*map(held, causes.values()), held({"grammar": chain(12000)}, max_tokens=2), greedy(12)]
    *refused, deep, fine = llm.generate([[5, 6]] * len(params), params, use_tqdm=False)
    assert [
        (cause, output.error) for cause, output in zip(causes, refused, strict=True) if cause not in output.error
    ] == []
    assert deep.error or set(deep.outputs[0].text) == {"a"}
    assert tokens([fine]) == [reference.greedy(model, [5, 6], 12)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"structured_outputs": {}}, "exactly one of .* it has none"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "it has regex, choice"),
        ({"structured_outputs": {"choice": []}}, "must not be empty"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": StructuredOutputsParams(regex=5)}, "valid string"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, cause):
    with pytest.raises(RequestError, match=cause):
        SamplingParams(**settings)


def test_other_requests_run_while_a_grammar_compiles_and_it_can_be_aborted_then(engine, model, monkeypatch):
    started, may_end, compile_grammar = threading.Semaphore(0), threading.Event(), Grammars._compile

    def slowly(self, grammar):
        started.release()
        assert may_end.wait(60)
        return compile_grammar(self, grammar)

    monkeypatch.setattr(Grammars, "_compile", slowly)
    monkeypatch.setattr("outrider.scheduler.grammars._MAX_COMPILING", 2)
    llm = engine(model, AsyncLLM)

    async def main():
        may_end.set()
        await last(llm.generate([5], held({"choice": ["known"]})))
        started.acquire()
        may_end.clear()
        kept, aborted = (
            asyncio.create_task(last(llm.generate([5], held({"choice": [n]}), n))) for n in ("kept", "gone")
        )
        for _ in range(2):
            await asyncio.to_thread(started.acquire)
        assert tokens([await last(llm.generate([5, 6], greedy(12)))]) == [reference.greedy(model, [5, 6], 12)]
        assert (await last(llm.generate([5], held({"choice": ["known"]})))).outputs[0].text == "known"
        await llm.abort("gone")
        assert (await aborted).outputs[0].finish_reason == "abort"
        may_end.set()
        assert (await kept).outputs[0].text == "kept"

    asyncio.run(main())
