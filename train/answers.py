"""Has the target answer the prompts, and saves the answers as they come, so that a killed run loses few of them."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from ..api.adapters.source import digest_at, locate
from ..api.engine.frontend import Frontend
from ..api.engine.identity import digest, identify_model
from ..api.engine.launch import launch
from ..api.engine.resolve import Resolved
from ..api.engine.stream import RequestHandle, Stream
from ..api.inputs.prompts import Prepared, RequestBuilder
from ..core.errors import ConfigError, RequestError
from ..core.lora_request import LoRARequest
from ..core.sampling_params import SamplingParams
from ..core.train_options import TrainOptions
from .prompts import TrainingPrompt, render_prompt

_NUM_TOP = 20  # A draft model learns the probabilities of this many of the target's likeliest tokens.

SaveAnswers = Callable[[dict[int, Stream]], None]
"""Stores some finished answers, which are keyed by the line number of their prompt."""


def adapter_digest(options: TrainOptions, resolved: Resolved) -> str | None:
    return None if options.lora is None else digest_at(locate(options.lora), resolved.config)


def identify_answers(options: TrainOptions, resolved: Resolved, prompts: dict[int, TrainingPrompt]) -> dict[str, Any]:
    """Returns all that decides the answers, so that a resumed run can tell whether the stored ones still hold."""
    lengths = options.model_dump(include={"max_tokens", "max_model_len"})
    adapter = adapter_digest(options, resolved)
    return {"prompts": digest(json.dumps(prompts)), **identify_model(resolved), "lora": adapter, **lengths}


def write_answers(
    options: TrainOptions,
    resolved: Resolved,
    prompts: dict[int, TrainingPrompt],
    answered: Collection[int],
    save: SaveAnswers,
) -> None:
    """Answers the prompts whose line numbers are not yet `answered`, if there are any."""
    if not (missing := sorted(prompts.keys() - answered)):
        return
    with closing(launch(resolved)) as frontend:
        builder = frontend.call(
            frontend.builder_for(LoRARequest("train", 1, options.lora) if options.lora else None)
        ).result()
        adds_tokens = builder.tokenizer_info.vocab_size > frontend.builder.tokenizer_info.vocab_size
        if adds_tokens and options.method == "mlp_speculator":
            raise ConfigError(f"{options.lora} adds tokens, which a speculator for the model's vocabulary cannot learn")
        prepared = {number: _prepare(builder, options, number, prompts[number]) for number in missing}
        # This order puts prompts with a common start together, so they hit the prefix cache.
        prepared = dict(sorted(prepared.items(), key=lambda item: item[1].request.prompt_ids))
        with tqdm(desc="Answering", unit="prompt", total=len(prompts), initial=len(prompts) - len(missing)) as bar:
            asyncio.run(_answer_all(frontend, options, prepared, save, bar))


def _prepare(builder: RequestBuilder, options: TrainOptions, number: int, prompt: TrainingPrompt) -> Prepared:
    """Returns a greedy request. A speculator learns from its hidden states, and a draft from its top tokens."""
    returns_states = options.method == "mlp_speculator"
    num_top = None if returns_states else min(_NUM_TOP, builder.tokenizer_info.vocab_size)
    params = SamplingParams(temperature=0, max_tokens=options.max_tokens, detokenize=False, logprobs=num_top)
    try:
        prepared = builder.prepare(render_prompt(builder, prompt), params)
    except RequestError as error:
        raise ConfigError(f"{options.prompts}, line {number}: {error}") from None
    return replace(prepared, request=replace(prepared.request, returns_states=returns_states))


async def _answer(frontend: Frontend, prepared: Prepared) -> Stream:
    handle = RequestHandle()
    async with aclosing(frontend.outputs([prepared], handle)) as outputs:
        async for _ in outputs:
            pass
    return handle.streams[0]


async def _answer_all(
    frontend: Frontend, options: TrainOptions, prepared: dict[int, Prepared], save: SaveAnswers, bar: "tqdm[Any]"
) -> None:
    """Keeps max_num_seqs requests running, and saves the finished answers at each interval and on the way out."""
    unsaved: dict[int, Stream] = {}
    saved_at = time.monotonic()

    def save_finished() -> None:
        nonlocal saved_at
        if unsaved:
            save(unsaved)
        unsaved.clear()
        saved_at = time.monotonic()

    async def answer_in_turn(numbers: Iterator[int]) -> None:
        for number in numbers:
            unsaved[number] = await _answer(frontend, prepared[number])
            bar.update()
            if time.monotonic() - saved_at >= options.checkpoint_interval_s:
                save_finished()

    numbers = iter(prepared)
    try:
        await asyncio.gather(*(answer_in_turn(numbers) for _ in range(options.max_num_seqs)))
    finally:
        save_finished()
