"""Does harm to a real engine while a request is at a chosen stage."""

import asyncio
from contextlib import suppress

import psutil

from outrider import LoRARequest, SamplingParams

from .local import greedy, last
from .processes import actors
from .zoo import prompt_ids

STAGES = ("reading", "loading", "prefill", "decoding")
# The prompt takes a hundred steps, and an adapter loses its slot to the next.
STAGED = {"enable_lora": True, "max_loras": 1, "max_num_batched_tokens": 8, "max_model_len": 4096}


async def harmed_at(stage, harm, llm, zoo, model):
    """Returns the request's samples. With no stage, nothing is harmed."""
    # DoRA, so that reading the adapter needs rank 0.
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
        held.suspend()  # so that the load cannot end before the harm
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
