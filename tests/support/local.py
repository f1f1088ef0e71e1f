"""The in-process engine as tests use it, with a record of its steps, and shorthands for common settings."""

import asyncio
import threading
from unittest import mock

import torch

from outrider import SamplingParams
from outrider.api.base import client_for, frontend_of
from outrider.api.engine.frontend import Frontend
from outrider.api.engine.resolve import resolve
from outrider.cluster.in_process import InProcessEngine, RankThreads, cpu_kernels, load_on_cpu
from outrider.core.cache_layout import PoolSizes
from outrider.core.options import EngineOptions
from outrider.model.kernels.probe import find_fault

from .clock import Clock

_faults = {}
_loading = threading.Lock()  # A batch job starts engines from threads, and overlapping patches are never undone.


def _find_fault_once(kernels, *settings):
    """Runs the kernels' start-up probe once for each back end and dtype. It is half of a tiny engine's start."""
    if (key := (kernels.name, *settings)) not in _faults:
        _faults[key] = find_fault(kernels, *settings)
    return _faults[key]


def spoil(model):
    """Fills a model's KV cache with NaN, so that a read of a position that was never written shows in the output."""
    for cache in getattr(model, "caches", ()):
        cache.fill_(torch.nan)


class Ranks(RankThreads):
    """The target's decoders with their KV caches, for tests that run batches without a scheduler."""

    def __init__(self, config, size, num_blocks, threads=1, back_end=None):
        super().__init__(config, [cpu_kernels(config, threads, back_end) for _ in range(size)])
        self.run(lambda decoder: decoder.allocate_cache(PoolSizes.uniform(num_blocks)))
        self.run(spoil)


class RecordingEngine(InProcessEngine):
    """The in-process engine on a simulated clock. It stands between the step loop and the workers.

    `steps`, `drafts` and `adapter_loads` record the workers' calls. A test acts in the middle of a step by setting
    `before_verify`, `after_propose`, `before_load` or `before_draft_load` to a coroutine function.
    """

    def __init__(self, config):
        with _loading, mock.patch("outrider.model.kernels.select.find_fault", _find_fault_once):
            scheduler_config, self.workers = load_on_cpu(config)
        self.ranks = self.workers.ranks
        self.target = self.workers.target
        self.draft = self.workers.draft
        self._spoil_caches()
        self.clock = Clock()
        self.steps = []
        self.drafts = []
        self.adapter_loads = []
        self.before_verify = self.after_propose = self.before_load = self.before_draft_load = None
        self._verifying = asyncio.Lock()
        self.is_started = False
        super().__init__(scheduler_config, self, config.tokenizer_json, self.clock)
        self.is_started = True
        self.steps.clear()  # The steps so far were the calibration's.
        self.drafts.clear()

    @property
    def engine(self):
        """The `EngineCore`."""
        return self.core

    async def load_adapter(self, slot, adapter):
        self.adapter_loads.append((slot, adapter.digest))
        if self.before_load:
            await self.before_load(adapter)
        await self.workers.load_adapter(slot, adapter)

    async def load_draft(self, draft, kept):
        if self.before_draft_load:
            await self.before_draft_load(draft)
        return await self.workers.load_draft(draft, kept)

    def free_memory(self, level):
        self.workers.free_memory(level)

    def restore_memory(self, tag):
        self.workers.restore_memory(tag)
        if tag == "kv_cache":
            self._spoil_caches()

    def _spoil_caches(self):
        self.ranks.run(spoil)
        if self.draft is not None:
            spoil(getattr(self.draft.model, "decoder", self.draft.model))

    async def verify(self, batch):
        async with self._verifying:  # A step that was sent ahead must not overtake one that a test holds up.
            if self.before_verify:
                await self.before_verify(batch)
            reply = await self.workers.verify(batch)
        self.steps.append(list(zip(batch.items, reply.verdicts, strict=True)))
        return reply.replace(busy_s=self.clock.verify(batch))

    async def propose(self, batch):
        reply = await self.workers.propose(batch)
        self.drafts.append(list(zip(batch.items, [drafted.token_ids for drafted in reply.drafts], strict=True)))
        if self.after_propose:
            await self.after_propose(batch)
        return reply.replace(busy_s=self.clock.propose(batch, reply))

    def close(self):
        """Frees the models, and keeps the records and the scheduler for the test to read."""
        self.workers = self.ranks = self.target = self.draft = None

    def proposal_lengths(self):
        return [item.num_proposed for step in self.steps for item, _ in step if item.num_proposed]


def start(interface, model, **options):
    """Returns an `LLM` or `AsyncLLM` over a `RecordingEngine`."""
    resolved = resolve(EngineOptions(model=model, **{"dtype": "float32", "max_num_seqs": 32, **options}))
    return client_for(Frontend(resolved, RecordingEngine(resolved.config)), interface)


def inside(llm):
    """Returns the engine behind an `LLM` or `AsyncLLM`."""
    return frontend_of(llm).engine


def check_idle(llm):
    """Waits until the engine is idle, and checks that it holds no block, slot or pinned adapter."""

    async def check():
        engine = inside(llm).engine
        await engine.wait_until_idle()
        engine.scheduler.check_idle()
        assert not any(cached.num_pins for cached in frontend_of(llm).adapters.cache.adapters.values())

    frontend_of(llm).call(check()).result(60)


def drafted_by(model, k, **settings):
    """Returns a speculative_config in which the draft model proposes `k` tokens in every step."""
    fixed = {"method": "draft_model", "adaptive": False, "quantization": "none"}
    return {**fixed, "model": str(model), "num_speculative_tokens": k, **settings}


def ngram(k, shortest=1, longest=3):
    """Returns a speculative_config for n-gram lookup with a fixed `k`."""
    lookup = {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
    return {"method": "ngram", "adaptive": False, "num_speculative_tokens": k, **lookup}


def greedy(max_tokens, **settings):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens, **settings})


def tokens(outputs):
    """Returns the token ids of each output's first sample, and checks that no request failed."""
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [output.outputs[0].token_ids for output in outputs]


async def last(stream):
    return [output async for output in stream][-1]
