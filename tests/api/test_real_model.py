"""The real 1.7B model, its draft and a real adapter. They take 10 GB, and minutes each."""

import json
import math
from itertools import product
from statistics import fmean

import jsonschema
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, LoRARequest, SamplingParams
from outrider.bench.workload import read_cases
from outrider.cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from outrider.core.stats import SpeculationStats
from support.local import tokens
from support.schemas import SCHEMAS, TOPICS
from support.zoo import load

DRAFTED = {"model": DEFAULT_DRAFT, "adaptive": False, "num_speculative_tokens": 2}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_sql_adapter_gives_pefts_answers(shared):
    lines = (shared / "prompts" / "sql.jsonl").read_text().splitlines()[:10]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    adapter = shared / "adapters" / "sql"
    options = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 10, "enable_lora": True}
    with LLM(DEFAULT_TARGET, speculative_config=DRAFTED, **options) as llm:
        outputs = llm.chat(
            chats, SamplingParams(temperature=0, max_tokens=128), lora_request=LoRARequest("sql", 1, adapter)
        )
        assert llm.stats().speculation.acceptance_rate > 0.3

    # peft's greedy answer is this one exactly if, given each prefix of it, peft's best token is the next one.
    model = peft.PeftModel.from_pretrained(load(DEFAULT_TARGET), adapter).eval()
    for output in outputs:
        [sample] = output.outputs
        with torch.inference_mode():
            text = torch.tensor([output.prompt_token_ids + sample.token_ids[:-1]])
            logits = model(text, logits_to_keep=len(sample.token_ids)).logits[0]
        assert logits.argmax(-1).tolist() == sample.token_ids
        assert sample.text.startswith("SELECT") and sample.finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_bf16_text_is_the_same_with_and_without_the_draft_alone_and_8_at_once(shared):
    tasks = ["chat", "translation", "qa", "math_reasoning"]
    chats = [case.messages for case in read_cases(shared / "prompts" / "spec-bench.jsonl", 6, tasks)]
    assert len(chats) == 24
    ways = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.9, "top_p": 0.95, "seed": 7}}
    texts = {way: [] for way in ways}
    for speculation, at_once in product([{"method": "none"}, DRAFTED], [1, 8]):
        with LLM(DEFAULT_TARGET, dtype="bfloat16", max_num_seqs=at_once, speculative_config=speculation) as llm:
            for way, settings in ways.items():
                outputs = llm.chat(chats, SamplingParams(max_tokens=24, **settings), use_tqdm=False)
                texts[way].append(tokens(outputs))
                drafted = sum((output.metrics.speculation for output in outputs), SpeculationStats())
                assert (drafted.num_accepted_tokens > 150) == ("model" in speculation)
    assert texts["greedy"][0] != texts["seeded"][0]
    for first, *others in texts.values():
        assert others == [first] * 3


@pytest.mark.slow
def test_bf16_perplexity_is_within_1_percent_of_transformers(shared):
    [article] = read_cases(shared / "prompts" / "spec-bench.jsonl", 1, ["summarization"])
    with LLM(DEFAULT_TARGET, dtype="bfloat16", max_model_len=1024) as llm:
        token_ids = llm.get_tokenizer().encode(article.prompt)[:384]
        [output] = llm.generate([token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ours = math.exp(-fmean(logprobs[token_id].logprob for token_id, logprobs in scored))

    model, text = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype=torch.bfloat16), torch.tensor([token_ids])
    with torch.inference_mode():
        theirs = math.exp(model(text, labels=text).loss)
    print(f"perplexity {ours:.4f}; transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_structured_answers_end_validate_and_equal_those_without_speculation():
    cases = [(ask.format(topic), schema) for ask, schema in SCHEMAS.items() for topic in TOPICS]
    assert (len(SCHEMAS), len(cases)) == (10, 50)
    chats = [[{"role": "user", "content": f"{ask} Answer in JSON."}] for ask, _ in cases]
    params = [
        SamplingParams(temperature=0.7 * (n % 2), seed=n, max_tokens=160, structured_outputs={"json": schema})
        for n, (_, schema) in enumerate(cases)
    ]
    runs = []
    for speculation in (DRAFTED, {"method": "none"}):
        with LLM(DEFAULT_TARGET, max_model_len=512, speculative_config=speculation) as llm:
            runs.append([output.outputs[0] for output in llm.chat(chats, params, use_tqdm=False)])
            if speculation is DRAFTED:
                sources = llm.stats().speculation.by_source
    assert runs[0] == runs[1]
    ended = [(s.text, schema) for s, (_, schema) in zip(runs[0], cases, strict=True) if s.finish_reason == "stop"]
    print(f"{len(ended)} of 50 ended, in {sum(len(sample.token_ids) for sample in runs[0])} tokens; {sources}")
    for text, schema in ended:
        jsonschema.validate(json.loads(text), schema)
    assert (
        len(ended) >= 45 and sources["draft_model"].acceptance_rate > 0.3 and sources["grammar"].acceptance_rate > 0.5
    )
