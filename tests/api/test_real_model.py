"""The real 1.7B model, its draft and a real adapter. It takes 10 GB and several minutes."""

import json

import peft
import pytest
import torch

from outrider import LLM, LoRARequest, SamplingParams
from outrider.cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from support.zoo import load


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_sql_adapter_gives_pefts_answers(shared):
    lines = (shared / "prompts" / "sql.jsonl").read_text().splitlines()[:10]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    adapter = shared / "adapters" / "sql"
    options = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 10, "enable_lora": True}
    with LLM(DEFAULT_TARGET, speculative_config={"model": DEFAULT_DRAFT}, **options) as llm:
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
