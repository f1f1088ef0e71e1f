"""`TimedEngine` runs the real scheduler and runners on dummy weights, and times each call to a worker.

It starts up as a cluster's workers do: it profiles memory, sizes the KV pools and captures the graphs.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from ...cluster import capacity
from ...core.cache_layout import PoolSizes
from ...core.config import DraftConfig, EngineConfig, RunnerConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ConfigError
from ...core.messages import Chunk, DraftBatch, DraftOutput, DraftReply, Sampling, Verdict, VerifyBatch, VerifyReply
from ...core.model_spec import ModelSource, ModelSpec
from ...core.options import EngineOptions, SpeculativeConfig
from ...core.requests import AdapterRef, Request, Stopping
from ...model import host, profiling
from ..local import LocalWorkers
from .scale import BLOCK_SIZE, LORA_RANK
from .stage import Skip, Stage

DRAFT_TOKENS = 4
ACCEPTED_TOKENS = 3  # Random weights give no realistic acceptance, so this many draft tokens are accepted by force.


@dataclass(frozen=True, slots=True)
class ForwardPass:
    """One forward pass of a model over these chunks."""

    spec: ModelSpec
    chunks: tuple[Chunk, ...]


@dataclass(slots=True)
class Step:
    """The record of one engine step: the draft's call, if there was one, and the target's."""

    ended_at: float = 0.0
    workers_s: float = 0.0  # This time is spent in the workers, and leaves out the scheduler's.
    passes: list[ForwardPass] = field(default_factory=list)
    calls: list[Callable[[], object]] = field(default_factory=list)  # Each call can be repeated, with the same result.


def _is_prompt(chunk: Chunk) -> bool:
    return chunk.start == 0


def _engine_config(stage: Stage, target: ModelSpec, draft: ModelSpec | None) -> EngineConfig:
    scale = stage.scale
    length = scale.long_context + (scale.num_steps + 2) * (DRAFT_TOKENS + 1)
    dtype = stage.setup.dtype_name
    target_config = RunnerConfig(
        ModelSource("target", is_dummy=True), target, dtype, length, BLOCK_SIZE, max_loras=1, max_lora_rank=LORA_RANK
    )
    draft_spec = DraftSpec("draft_model", length, DRAFT_TOKENS)
    drafting = SpeculativeConfig(
        method="draft_model", model="draft", adaptive=False, num_speculative_tokens=DRAFT_TOKENS
    )
    options = EngineOptions(
        model="target",
        speculative_config=drafting if draft else SpeculativeConfig(method="none"),
        max_num_seqs=max(scale.batch_sizes),
        max_num_batched_tokens=scale.step_tokens,
        enable_prefix_caching=False,
    )
    return EngineConfig(
        options,
        target_config,
        DraftConfig(ModelSource("draft", is_dummy=True), draft_spec, draft, target_config, dtype) if draft else None,
        tokenizer_json="",
        end_token_id=None,
    )


class TimedEngine(LocalWorkers):
    """In-process workers that record each step's calls, forward passes and times."""

    def __init__(self, stage: Stage, target: ModelSpec, draft: ModelSpec | None = None) -> None:
        self._stage = stage
        self._target_spec = target
        self._draft_spec = draft
        self._config = config = _engine_config(stage, target, draft)
        self._models = [model for model in (config.target, config.draft) if model is not None]
        self._step_limits = capacity.step_limits(config, stage.device.type)
        self._steps = [Step()]
        self._skips_prompts = False
        weights = sum(model.model_bytes(1) for model in self._models)
        try:
            capacity.check_fits("this device", weights, 0, self._available_bytes())
        except ConfigError as error:
            raise Skip(str(error)) from None
        started = time.perf_counter()
        super().__init__(stage.kernels, config.target, config.draft)
        stage.kernels.wait()
        stage.measure("start-up", weights_gib=weights / 2**30, loading_s=time.perf_counter() - started)
        planned = capacity.scheduler_config(config, self._size_pools(), stage.device.type)
        self._planned = replace(planned, runs_ahead=False)  # Each step is timed alone, and may be replayed.
        self._allocate(self._planned.pool_sizes)

    def _available_bytes(self) -> int:
        return host.device_facts(self._stage.device, self._config.options.gpu_memory_utilization).available_bytes

    def _size_pools(self) -> PoolSizes:
        if self._stage.setup.capability is None:
            return capacity.size_cpu_pools(self._config)
        started = time.perf_counter()
        working = profiling.target_working_bytes(self.target, self._step_limits)
        if self.draft is not None:
            working += profiling.draft_working_bytes(self.draft, self._step_limits)
        self._stage.measure("start-up", working_gib=working / 2**30, profiling_s=time.perf_counter() - started)
        layouts = [model.cache_layout() for model in self._models]
        gpu = capacity.GpuLoad("this GPU", self._available_bytes(), working, layouts)
        return capacity.size_gpu_pools(self._config, [gpu])

    def _allocate(self, sizes: PoolSizes) -> None:
        started = time.perf_counter()
        self.allocate_caches(sizes, self._step_limits)
        self._stage.measure(
            "start-up",
            pool_tokens=sizes.num_blocks * BLOCK_SIZE,
            graphs=self.num_captures,
            capturing_s=time.perf_counter() - started,
        )
        for cache in (*self.target.decoder.caches, *(self.draft.model.caches if self.draft else ())):
            cache.normal_()  # Random values stand in for the keys and values of the prompts that `decode` skips.

    def spare_bytes(self) -> int:
        """Returns the unused part of `gpu_memory_utilization`, while torch still holds the steps' memory."""
        return host.spare_gpu_bytes(self._stage.device, self._config.options.gpu_memory_utilization)

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self.draft is not None and self._draft_spec is not None
        chunks = tuple(item.chunk for item in batch.items)
        if self._skips_prompts and any(map(_is_prompt, chunks)):
            return DraftReply(batch.tag, (DraftOutput(),) * len(chunks))
        reply = await super().propose(batch)
        step = self._steps[-1]
        step.workers_s += reply.busy_s
        step.passes += [ForwardPass(self._draft_spec, chunks)] * max(len(drafted.token_ids) for drafted in reply.drafts)
        step.calls.append(partial(self.draft.propose, batch))
        return reply

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        chunks = tuple(item.chunk for item in batch.items)
        if self._skips_prompts and any(map(_is_prompt, chunks)):
            return VerifyReply(batch.tag, (Verdict((0,)),) * len(chunks))
        reply = await super().verify(batch)
        step = self._steps[-1]
        step.workers_s += reply.busy_s
        step.passes.append(ForwardPass(self._target_spec, chunks))
        step.calls.append(partial(self.target.verify, batch))
        step.ended_at = time.perf_counter()
        self._steps.append(Step())
        verdicts = []
        for item, verdict in zip(batch.items, reply.verdicts, strict=True):
            accepted = item.chunk.token_ids[len(item.chunk.token_ids) - item.num_proposed :][:ACCEPTED_TOKENS]
            verdicts.append(verdict.replace(token_ids=accepted + verdict.token_ids[-1:]) if accepted else verdict)
        return reply.replace(verdicts=tuple(verdicts))

    def _run(self, requests: list[Request], step_tokens: int) -> list[Step]:
        needed = sum(-(-(len(r.prompt_ids) + r.stopping.max_tokens + DRAFT_TOKENS) // BLOCK_SIZE) for r in requests)
        if needed > self._planned.num_blocks:
            raise Skip(f"it needs {needed} blocks, and the pool has {self._planned.num_blocks}")
        self._steps = [Step()]
        planned = replace(self._planned, max_num_batched_tokens=step_tokens, max_num_seqs=len(requests))
        self.generate(planned, requests)
        return self._steps[:-1]

    def decode(self, count: int, context: int, sampling: Sampling, adapter: AdapterRef | None = None) -> list[Step]:
        """Runs and returns the decoding steps of `count` sequences. It skips their prefill, which takes minutes."""
        tokens_per_step = 1 + (ACCEPTED_TOKENS if self.draft else 0)
        num_steps = self._stage.scale.num_steps + 1
        stopping = Stopping(1 + num_steps * tokens_per_step + (DRAFT_TOKENS if self.draft else 0))
        requests = [Request(number, (0,) * context, sampling, stopping, adapter=adapter) for number in range(count)]
        self._skips_prompts = True
        return self._run(requests, count * (context + DRAFT_TOKENS))[:num_steps]

    def prefill(self, length: int) -> list[Step]:
        """Runs and returns the steps of one prompt, up to its first token."""
        self._skips_prompts = False
        prompt = tuple(index % self._target_spec.vocab_size for index in range(length))
        return self._run([Request(0, prompt, Sampling(), Stopping(1))], self._step_limits.num_tokens)
