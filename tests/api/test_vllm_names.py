"""A program that was written for vLLM's Python names runs with the package's name changed."""

import asyncio
import dataclasses
import subprocess
import sys

import pytest

import outrider
from outrider.engine.arg_utils import AsyncEngineArgs, EngineArgs
from outrider.engine.async_llm_engine import AsyncLLMEngine
from outrider.inputs import TokensPrompt
from outrider.lora.request import LoRARequest
from outrider.sampling_params import RequestOutputKind
from outrider.v1.engine.async_llm import AsyncLLM
from support import reference
from support.local import greedy, tokens
from support.zoo import prompt_ids

PROMPT = prompt_ids(7)


def test_the_paths_give_the_roots_classes_and_import_nothing_heavy():
    assert LoRARequest is outrider.LoRARequest and AsyncLLMEngine is AsyncLLM is outrider.AsyncLLM
    with pytest.raises(ImportError, match="BeamSearchParams"):
        from outrider.sampling_params import BeamSearchParams  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import outrider.lora.resolver as _  # noqa: F401
    program = "import sys, outrider.lora.request as r; r.LoRARequest; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_llm_takes_the_fields_of_engine_args(target, in_process, caplog):
    args = EngineArgs(model=target, max_model_len="0.1k", enable_chunked_prefill=True, quantization=None)
    args.max_num_seqs = 2
    with outrider.LLM(**dataclasses.asdict(args)) as llm:
        outputs = llm.generate(TokensPrompt(prompt_token_ids=PROMPT), greedy(4))
        assert llm.info.max_model_len == 100
    assert tokens(outputs) == [reference.greedy(target, PROMPT, 4)]
    assert "These options have no effect in Outrider: enable_chunked_prefill" in caplog.messages


def test_deltas_add_up_to_the_final_output(target, in_process):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=target, max_num_seqs=2, disable_log_requests=True))

    async def read(kind):
        params = greedy(12, n=2, temperature=1, seed=3, logprobs=1, prompt_logprobs=1, output_kind=kind)
        return [output async for output in llm.generate(prompt=PROMPT, sampling_params=params, request_id="a")]

    try:
        [final] = asyncio.run(read(RequestOutputKind.FINAL_ONLY))
        deltas = asyncio.run(read(RequestOutputKind.DELTA))
    finally:
        llm.shutdown()
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [delta.prompt_logprobs for delta in deltas] == [final.prompt_logprobs] + [None] * (len(deltas) - 1)
    for sample in final.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == sample.index]
        assert "".join(part.text for part in parts) == sample.text
        assert [token for part in parts for token in part.token_ids] == sample.token_ids
        assert [table for part in parts for table in part.logprobs] == sample.logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
