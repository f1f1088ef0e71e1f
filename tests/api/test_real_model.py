"""The real 1.7B model, with its draft and a real adapter. One model is loaded at a time, which takes up to 10 GB."""

import json
import math
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import jsonschema
import peft
import pytest
import torch

from outrider import LLM, LoRARequest, RequestOutput, SamplingParams
from outrider.bench.workload import read_cases
from outrider.cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from outrider.core.stats import SpeculationStats
from support.local import tokens
from support.schemas import SCHEMAS, TOPICS
from support.zoo import load

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

WITH_DRAFT = {"model": DEFAULT_DRAFT, "adaptive": False, "num_speculative_tokens": 2}
TASKS = ["chat", "translation", "qa", "math_reasoning"]
JSON_CASES = [(request.format(topic), schema) for (request, schema), topic in product(SCHEMAS.items(), TOPICS)]


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def speculation_of(outputs):
    return sum((output.metrics.speculation for output in outputs), SpeculationStats())


@dataclass
class Run:
    """The outputs of one bf16 engine. `together` and `alone` answer each task greedily, and then each with a seed."""

    together: list[RequestOutput]
    alone: list[RequestOutput]
    structured: list[RequestOutput]
    article: RequestOutput | None = None  # This has the log-probabilities of the start of a news article.


def run_requests(llm, shared):
    cases = read_cases(shared / "prompts" / "spec-bench.jsonl", 1, TASKS)
    greedy = SamplingParams(max_tokens=16, temperature=0)
    seeded = SamplingParams(max_tokens=16, temperature=0.9, top_p=0.95, seed=7)
    params = [greedy] * len(cases) + [seeded] * len(cases)
    together = llm.chat([case.messages for case in cases] * 2, params, use_tqdm=False)
    # The salt keeps these from reusing the blocks that were computed in the batch.
    prompts = [{"prompt_token_ids": output.prompt_token_ids, "cache_salt": "alone"} for output in together]
    alone = [llm.generate([prompt], own, use_tqdm=False)[0] for prompt, own in zip(prompts, params, strict=True)]

    # Each schema gets one greedy and one seeded request.
    json_params = [
        SamplingParams(temperature=0.7 * (number % 2), seed=number, max_tokens=80, structured_outputs={"json": schema})
        for number, (_, schema) in enumerate(JSON_CASES)
    ]
    json_chats = [chat(f"{request} Answer in JSON.") for request, _ in JSON_CASES]
    return Run(together, alone, llm.chat(json_chats, json_params, use_tqdm=False))


@pytest.fixture(scope="module")
def drafted(ray_cluster, shared):
    with LLM(DEFAULT_TARGET, dtype="bfloat16", max_model_len=512, speculative_config=WITH_DRAFT) as llm:
        return run_requests(llm, shared)


@pytest.fixture(scope="module")
def plain(ray_cluster, shared):
    [article] = read_cases(shared / "prompts" / "spec-bench.jsonl", 1, ["summarization"])
    with LLM(DEFAULT_TARGET, dtype="bfloat16", max_model_len=512, speculative_config={"method": "none"}) as llm:
        token_ids = llm.get_tokenizer().encode(article.prompt)[:256]
        [scored] = llm.generate([token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        return replace(run_requests(llm, shared), article=scored)


def test_bf16_text_is_the_same_with_and_without_the_draft_alone_and_8_at_once(plain, drafted):
    texts = tokens(plain.alone)
    assert len(texts) == 8 and texts[:4] != texts[4:]
    assert tokens(plain.together) == tokens(drafted.alone) == tokens(drafted.together) == texts
    assert speculation_of(plain.alone + plain.together).num_drafts == 0
    for outputs in (drafted.alone[:4], drafted.alone[4:], drafted.together[:4], drafted.together[4:]):
        assert speculation_of(outputs).num_accepted_tokens > sum(map(len, tokens(outputs))) / 4


def test_structured_answers_end_validate_and_equal_those_without_speculation(plain, drafted):
    samples = [output.outputs[0] for output in drafted.structured]
    assert samples == [output.outputs[0] for output in plain.structured]
    ended = [
        (sample.text, schema)
        for sample, (_, schema) in zip(samples, JSON_CASES, strict=True)
        if sample.finish_reason == "stop"
    ]
    sources = speculation_of(drafted.structured).by_source
    print(f"{len(ended)} of {len(samples)} ended; lengths {[len(sample.token_ids) for sample in samples]}; {sources}")
    for text, schema in ended:
        jsonschema.validate(json.loads(text), schema)
    assert sources["draft_model"].acceptance_rate > 0.3
    assert sources["grammar"].acceptance_rate > 0.5
    assert len(ended) >= 0.9 * len(samples)


def test_bf16_perplexity_is_within_1_percent_of_transformers_in_float32(plain):
    article = plain.article
    scored = zip(article.prompt_token_ids[1:], article.prompt_logprobs[1:], strict=True)
    ours = math.exp(-fmean(logprobs[token_id].logprob for token_id, logprobs in scored))

    text = torch.tensor([article.prompt_token_ids])
    with torch.inference_mode():
        theirs = math.exp(load(DEFAULT_TARGET)(text, labels=text).loss)
    print(f"perplexity {ours:.4f}; transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_the_sql_adapter_gives_pefts_answers(ray_cluster, shared):
    cases = read_cases(shared / "prompts" / "sql.jsonl", 5)[2:]  # These three are about different databases.
    adapter = shared / "adapters" / "sql"
    options = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": len(cases), "enable_lora": True}
    with LLM(DEFAULT_TARGET, speculative_config=WITH_DRAFT, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=128)
        outputs = llm.chat([case.messages for case in cases], params, lora_request=LoRARequest("sql", 1, adapter))

    # This is peft's greedy answer exactly if, after each prefix of it, peft's best token is the next one.
    model = peft.PeftModel.from_pretrained(load(DEFAULT_TARGET), adapter).eval()
    for output in outputs:
        [sample] = output.outputs
        with torch.inference_mode():
            text = torch.tensor([output.prompt_token_ids + sample.token_ids[:-1]])
            logits = model(text, logits_to_keep=len(sample.token_ids)).logits[0]
        assert logits.argmax(-1).tolist() == sample.token_ids
        assert sample.text.startswith("SELECT") and sample.finish_reason == "stop"
    assert speculation_of(outputs).acceptance_rate > 0.3
