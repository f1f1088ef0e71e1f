"""Injects a fault into an engine on Ray while a request is at a chosen stage."""

import asyncio
from contextlib import suppress

import psutil

from outrider import LoRARequest, SamplingParams

from .local import greedy, last
from .processes import actors
from .zoo import prompt_ids

STAGES = ("reading", "loading", "prefill", "decoding")
# With these options the prompt's prefill takes a hundred steps, and each adapter evicts the one before it.
STAGED = {"enable_lora": True, "max_loras": 1, "max_num_batched_tokens": 8, "max_model_len": 4096}


async def harmed_at(stage, harm, llm, zoo, model):
    """Runs one request, calls `harm` when it is at `stage`, and returns its samples. With no stage there is no call."""
    # The adapter uses DoRA, so that reading it needs a call to rank 0.
    lora = LoRARequest("a", 1, zoo.adapter(model, modules=("q_proj", "lm_head"), use_dora=True, lora_alpha=1))
    prompt = {"prompt_token_ids": prompt_ids(800), "cache_salt": stage}
    if stage in ("reading", "loading"):
        for own in (lora, LoRARequest("b", 2, zoo.adapter(model))):
            await last(llm.generate([5], greedy(1), lora_request=own))
    if stage == "reading":
        await llm.remove_lora("a")
        harm()
    held = max(actors()["TargetActor"], key=lambda own: own.pid) if stage == "loading" else None
    if held:
        held.suspend()  # The load can then not finish before the fault.
    stream = llm.generate(prompt, SamplingParams(seed=1, max_tokens=600, ignore_eos=True), lora_request=lora)
    first = asyncio.ensure_future(anext(stream))
    while stage == "loading" and not (await llm.stats()).num_waiting:
        pass
    while stage == "prefill" and not (await llm.stats()).num_running:
        pass
    if stage == "decoding":
        assert not (await first).finished
    if stage in ("loading", "prefill", "decoding"):
        harm()
    if held:
        with suppress(psutil.NoSuchProcess):
            held.resume()
    await first
    return (await last(stream)).outputs
