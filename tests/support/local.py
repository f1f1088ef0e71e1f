"""The real scheduler and runners in one process. Ranks are threads in a real gloo group; only Ray is left out."""

import asyncio
import copy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from outrider import SamplingParams
from outrider.cluster import capacity
from outrider.core.config import EngineInfo
from outrider.model.adapters.base import BaseWeights
from outrider.model.collectives import Rendezvous
from outrider.model.decoder import Decoder
from outrider.model.draft_runner import DraftRunner
from outrider.model.kernels.select import requested_back_end, select_kernels
from outrider.model.parallel import Group
from outrider.model.target_runner import TargetRunner
from outrider.scheduler.engine_core import EngineCore
from outrider.scheduler.executor import TimedExecutor

from .clock import Clock

SCRATCH = tempfile.TemporaryDirectory()


def kernels_for(config, threads=1, back_end=None):
    dtype = getattr(torch, config.dtype)
    return select_kernels(torch.device("cpu"), dtype, threads, back_end or requested_back_end()).kernels


def spoil(model):
    """So that reading a slot that was never written shows."""
    for cache in getattr(model, "caches", ()):
        cache.fill_(torch.nan)


class Ranks:
    """One decoder for each rank, each on a thread of its own."""

    def __init__(self, config, size, num_blocks, threads=1, back_end=None):
        self._threads = ThreadPoolExecutor(size)
        rendezvous = Rendezvous("127.0.0.1", SCRATCH.name)

        def load(rank):
            kernels = kernels_for(config, threads, back_end)
            decoder = Decoder(config, kernels, Group(kernels, rank, size, rendezvous.address))
            decoder.allocate_cache(num_blocks)
            spoil(decoder)
            return decoder

        self.decoders = list(self._threads.map(load, range(size)))

    def run(self, function, objects=None):
        return list(self._threads.map(function, objects or self.decoders))


class LocalSupervisor:
    """Stands where cluster.Supervisor does. It records each step, and lets a test act in the middle of one."""

    def __init__(self, config):
        planned = capacity.scheduler_config(config, capacity.count_blocks(config), "cpu")
        self.ranks = Ranks(config.target, config.options.tensor_parallel_size, planned.num_blocks)
        self.runners = [TargetRunner(decoder, config.tapped_layers) for decoder in self.ranks.decoders]
        self.draft = None
        if config.draft is not None:
            self.draft = DraftRunner(config.draft, kernels_for(config.draft), config.target.spec.vocab_size)
            self.draft.allocate_cache(planned.num_blocks)
            spoil(getattr(self.draft.model, "decoder", self.draft.model))
        self.clock, base = Clock(), BaseWeights(config.target)
        self.table_prints, self.merged_norms = base.table_prints, base.merged_norms
        workers = TimedExecutor(self, self.draft and self, self.clock)
        self.engine = EngineCore(planned, workers, config.tokenizer_json)
        self.info = EngineInfo("cpu", config.target.dtype, self.ranks.decoders[0].kernels.name, planned.max_model_len)
        self.steps, self.drafts, self.adapter_loads = [], [], []
        self.before_verify = self.after_propose = self.before_load = None  # coroutine functions
        with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
            thread.submit(asyncio.run, workers.calibrate(planned)).result()
        self.steps.clear()
        self.drafts.clear()

    async def load_adapter(self, slot, adapter):
        self.adapter_loads.append((slot, adapter.digest))
        if self.before_load:
            await self.before_load(adapter)
        for runner in self.runners:
            await asyncio.to_thread(runner.decoder.load_adapter, slot, adapter.weights)

    async def verify(self, batch):
        if self.before_verify:
            await self.before_verify(batch)
        replies = await asyncio.to_thread(self.ranks.run, lambda runner: runner.verify(batch), self.runners)
        assert replies[1:] == [None] * (len(replies) - 1)
        self.steps.append(list(zip(batch.items, replies[0].verdicts, strict=True)))
        return replace(replies[0], busy_s=self.clock.verify(batch))

    async def propose(self, batch):
        reply = self.draft.propose(batch)
        self.drafts.append(list(zip(batch.items, [drafted.token_ids for drafted in reply.drafts], strict=True)))
        if self.after_propose:
            await self.after_propose(batch)
        return replace(reply, busy_s=self.clock.propose(batch, reply))

    async def watch(self):
        """Tests that lose a worker replace it themselves."""

    async def submit(self, requests):
        self.engine.submit(requests)

    async def abort(self, request_ids):
        self.engine.abort(request_ids)

    async def has_begun(self, request_ids):
        return self.engine.has_begun(request_ids)

    async def next_updates(self):
        return await self.engine.next_updates()

    async def stats(self):
        return self.engine.stats()

    async def reset_memory(self, answers):
        self.engine.reset_memory(answers)

    def share(self, adapter):
        return copy.deepcopy(adapter)

    def close(self):
        self.runners = self.ranks = self.draft = None

    def proposal_lengths(self):
        return [item.num_proposed for step in self.steps for item, _ in step if item.num_proposed]


def start(interface, model, **options):
    options = {"dtype": "float32", "max_num_seqs": 32, **options}
    with mock.patch("outrider.api.engine.frontend.RayEngine", LocalSupervisor):
        return interface(model, **options)


def inside(llm):
    return llm._frontend.supervisor


def check_idle(llm):
    """No block, slot or adapter reference is held, once any step under way has landed."""

    async def check():
        engine = inside(llm).engine
        while pending := [task for task in (engine._stepping, *engine._errands) if task and not task.done()]:
            await asyncio.wait(pending)
        assert engine._failure is None
        engine.scheduler.check_idle()
        assert not any(cached.users for cached in llm._frontend.adapters._cache.values())

    llm._frontend.call(check()).result(60)


def drafted_by(model, k, **settings):
    fixed = {"method": "draft_model", "adaptive": False, "quantization": "none"}
    return {**fixed, "model": str(model), "num_speculative_tokens": k, **settings}


def ngram(k, shortest=1, longest=3):
    lookup = {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}
    return {"method": "ngram", "adaptive": False, "num_speculative_tokens": k, **lookup}


def greedy(max_tokens, **settings):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens, **settings})


def tokens(outputs):
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [output.outputs[0].token_ids for output in outputs]


async def last(stream):
    return [output async for output in stream][-1]
