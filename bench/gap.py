"""The gap suite. It measures for how long a GPU would stand idle between two steps, while the host works.

The scheduler actor, the channels, the detokenizer and the target's runner are real. Only the devices are stubs.
"""

import asyncio
import random
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import mean, median, quantiles
from typing import Any, NamedTuple

import ray
from tokenizers import Tokenizer, decoders, models
from tqdm.auto import tqdm

from ..actors.scheduler import SchedulerActor
from ..cluster.connection import connected
from ..cluster.placement import on_callers_node
from ..cluster.scheduler_client import SchedulerClient
from ..core.config import RunnerConfig, SchedulerConfig
from ..core.draft_spec import DraftSpec
from ..core.errors import EngineError
from ..core.messages import Sampling
from ..core.model_spec import (
    AttentionSpec,
    GatedMlpSpec,
    LayerNorms,
    LayerSpec,
    ModelSource,
    ModelSpec,
    NormSpec,
    RopeSpec,
)
from ..core.options import SpeculativeConfig
from ..core.requests import Request, Stopping, TextOptions
from .stub_workers import StubDraftActor, StubTargetActor

_VOCAB_SIZE = 512  # A small vocabulary keeps the head and the sampler, which a GPU would run, from loading the host.
_BLOCK_SIZE = 16
_NEW_TOKENS = 128
_DRAFT_TOKENS = 3
_PATIENCE_S = 60


class Load(NamedTuple):
    """A batch that decodes, and the time that an H100 needs for its step with an 8B model."""

    num_sequences: int
    context: int
    step_s: float


class Mode(NamedTuple):
    speculation: SpeculativeConfig
    temperature: float = 1.0  # The stub target's text is random, or at 0 one token over and over.
    runs_ahead: bool = True


LOADS = {"256 x 1k": Load(256, 1024, 0.0165), "32 x 32k": Load(32, 32768, 0.0064)}
_DRAFTING = partial(SpeculativeConfig, method="draft_model", model="stub", num_speculative_tokens=_DRAFT_TOKENS)
MODES = {
    "plain": Mode(SpeculativeConfig(method="none")),
    "plain, not ahead": Mode(SpeculativeConfig(method="none"), runs_ahead=False),
    "lookup, wrong guesses": Mode(SpeculativeConfig()),
    "lookup, right guesses": Mode(SpeculativeConfig(), temperature=0.0),
    "draft": Mode(_DRAFTING(), temperature=0.0),
    "draft, always": Mode(_DRAFTING(adaptive=False), temperature=0.0),
}


def _tokenizer_json() -> str:
    """Returns a byte-level tokenizer, as Llama 3 and Qwen have, whose tokens are words."""
    tokenizer = Tokenizer(models.BPE({f"\u0120word{token_id}": token_id for token_id in range(_VOCAB_SIZE)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return str(tokenizer.to_str())


def scheduler_config(load: Load, mode: Mode) -> SchedulerConfig:
    length = load.context + _BLOCK_SIZE + _NEW_TOKENS
    return SchedulerConfig(
        num_blocks=(load.num_sequences + 1) * (length // _BLOCK_SIZE + 1),
        block_size=_BLOCK_SIZE,
        max_model_len=length,
        max_num_seqs=load.num_sequences,
        max_num_batched_tokens=2048,
        enable_prefix_caching=True,
        max_loras=0,
        speculation=mode.speculation,
        draft_spec=DraftSpec("draft_model", length, _DRAFT_TOKENS) if mode.speculation.has_shared_draft else None,
        runs_ahead=mode.runs_ahead,
    )


def requests(load: Load, mode: Mode) -> list[Request]:
    """Returns a request that puts a text into the prefix cache, and then the batch's, whose prompts begin with it.

    Their lengths differ, so that in each step some of them fill a block.
    """
    rng = random.Random(0)
    text = tuple(rng.choices(range(_VOCAB_SIZE), k=load.context))
    batch = [Request(0, text, Sampling(), Stopping(_DRAFT_TOKENS + 1))]
    for number in range(1, load.num_sequences + 1):
        prompt_ids = (*text, *rng.choices(range(_VOCAB_SIZE), k=1 + number % _BLOCK_SIZE))
        sampling = Sampling(mode.temperature, seed=number)
        batch.append(Request(number, prompt_ids, sampling, Stopping(_NEW_TOKENS), TextOptions()))
    return batch


async def _serve(client: SchedulerClient, batch: list[Request]) -> None:
    await client.submit(batch)
    num_open = len(batch)
    while num_open:
        try:
            updates = await asyncio.wait_for(client.next_updates(), _PATIENCE_S)
        except TimeoutError:  # No watchdog replaces a stub that has failed.
            raise EngineError(f"the stub target gave no token for {_PATIENCE_S} s") from None
        num_open -= sum(update.finish is not None for update in updates)


def _measure(load: Load, mode: Mode, target: Any, draft: Any) -> dict[str, float]:
    config = scheduler_config(load, mode)
    ray.get(target.load_stub.remote(stub_config(config), load.step_s))
    with ExitStack() as stack:
        scheduler: Any = ray.remote(SchedulerActor).options(**on_callers_node()).remote(_tokenizer_json(), None)
        stack.callback(ray.kill, scheduler)
        client = SchedulerClient(scheduler)
        stack.callback(client.close)
        client.start(config, [target], draft if config.draft_spec else None)
        first, *batch = requests(load, mode)
        asyncio.run(_serve(client, [first]))
        asyncio.run(_serve(client, batch))
        times = asyncio.run(client.stats()).decode_times
    steps = pairwise(ray.get(target.gaps.remote()))
    gaps_ms = [1e3 * gap_s for (before, _), (size, gap_s) in steps if before == size == load.num_sequences]
    return {
        "steps": len(gaps_ms),
        "median_ms": median(gaps_ms),
        "mean_ms": mean(gaps_ms),
        "p90_ms": quantiles(gaps_ms, n=10)[-1],
        "scheduler_ms": 1e3 * times.scheduler_s / times.num_steps,
        "draft_ms": 1e3 * times.draft_s / times.num_steps,
        "tokens_per_sequence": times.num_tokens / times.num_sequences,
    }


def stub_config(config: SchedulerConfig) -> RunnerConfig:
    """Returns a model of one tiny layer. Only its head ever runs."""
    norm = NormSpec(1e-6)
    layer = LayerSpec(AttentionSpec(1, 1, head_dim=32, rope=RopeSpec(1e4)), GatedMlpSpec(32), LayerNorms(norm, norm))
    spec = ModelSpec(
        family="llama",
        layers=(layer,),
        vocab_size=_VOCAB_SIZE,
        hidden_size=32,
        max_positions=config.max_model_len,
        final_norm=norm,
        tied_head=False,
        stored_dtype="float32",
    )
    return RunnerConfig(ModelSource("stub", is_dummy=True), spec, "float32", config.max_model_len, _BLOCK_SIZE)


def measure_gaps() -> dict[str, dict[str, float]]:
    """Returns the gaps between the steps that hold the whole batch, for each load in each mode."""
    with connected(), ExitStack() as stack:
        workers = []
        for actor_class in (StubTargetActor, StubDraftActor):
            remote: Any = ray.remote  # Ray's annotations leave out `concurrency_groups`.
            with_groups = remote(concurrency_groups=actor_class.concurrency_groups)(actor_class)
            workers.append(with_groups.options(**on_callers_node()).remote("cpu"))
            stack.callback(ray.kill, workers[-1])
        cases = {f"{size}, {name}": (load, mode) for size, load in LOADS.items() for name, mode in MODES.items()}
        return {name: _measure(*case, *workers) for name, case in tqdm(cases.items(), "Cases")}
