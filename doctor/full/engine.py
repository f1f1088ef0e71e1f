"""The stages `engine`, `draft` and `experts`: whole steps of the real engine, each beside its floor."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from ...core.messages import Sampling
from ...core.model_spec import DTYPE_BYTES, ModelSpec
from ...core.requests import AdapterRef
from ...model.profiling import usual_modules
from .. import models, timing
from .scale import LORA_RANK
from .stage import Ceilings, Failure, Skip, Stage
from .timed_engine import ACCEPTED_TOKENS, DRAFT_TOKENS, Pass, Step, TimedEngine

_GREEDY, _TOP_P = Sampling(), Sampling(temperature=0.6, top_p=0.9)
_LISTED_KERNELS = 12
_TIMING_S = 0.2  # a step is repeated on cuBLAS for this long


def _floor_s(one_pass: Pass, dtype: str, ceilings: Ceilings) -> float:
    """A pass must read its weights and its sequences' caches once, and multiply each row by them."""
    spec, chunks = one_pass.spec, one_pass.chunks
    sizes = {name: outputs * inputs for name, (outputs, inputs) in models.all_matrices(spec).items()}
    attention, mlp = sizes["qkv"] + sizes["output"], sizes["gate and up"] + sizes["down"]
    num_rows, mlps_each = sum(len(chunk.token_ids) for chunk in chunks), max(1, spec.experts_per_token)
    mlps_read = 1.0
    if spec.num_experts:  # the number of experts that rows choosing at random reach
        mlps_read = spec.num_experts * (1 - (1 - mlps_each / spec.num_experts) ** num_rows)
    num_cached = sum(chunk.start + len(chunk.token_ids) for chunk in chunks)
    num_pairs = sum(len(chunk.token_ids) * (chunk.start + (len(chunk.token_ids) + 1) / 2) for chunk in chunks)

    num_bytes = (spec.num_layers * (attention + mlps_read * mlp) + sizes["head"]) * DTYPE_BYTES[dtype]
    num_bytes += num_cached * spec.kv_bytes_per_token(dtype, 1)
    layer_operations = 2 * num_rows * (attention + mlps_each * mlp) + 4 * num_pairs * spec.num_heads * spec.head_dim
    return ceilings.floor_s(num_bytes, spec.num_layers * layer_operations + 2 * len(chunks) * sizes["head"])


@dataclass(frozen=True, slots=True)
class _Timed:
    name: str
    seconds: float
    calls: Sequence[Callable[[], object]]

    def warm_up(self) -> None:
        """The first two calls reach both the draft and the target, and capture any graphs that they lack."""
        for call in self.calls[:2]:
            call()

    def repeat(self) -> None:
        for call in self.calls:
            call()


class _Cases:
    """Times steps on one engine, and then splits their time between the host and the device."""

    def __init__(self, stage: Stage, target: ModelSpec, draft: ModelSpec | None = None) -> None:
        self._stage = stage
        self._ceilings = stage.ceilings  # these are measured before the pools take the memory
        self._engine = TimedEngine(stage, target, draft)
        self._timed: list[_Timed] = []
        self._captures_at_start = self._engine.num_captures

    def _add(self, name: str, seconds: float, workers_s: float, steps: list[Step]) -> None:
        passes = [one_pass for step in steps for one_pass in step.passes]
        floor_s = sum(_floor_s(one_pass, self._stage.setup.dtype_name, self._ceilings) for one_pass in passes)
        self._stage.measure(name, step_ms=1e3 * seconds, floor_ms=1e3 * floor_s, workers_ms=1e3 * workers_s)
        self._timed.append(_Timed(name, seconds, [call for step in steps for call in step.calls]))

    def decode(
        self, label: str, count: int, context: int, sampling: Sampling = _GREEDY, adapter: AdapterRef | None = None
    ) -> None:
        name = f"{label}, {count} x {context} tokens"
        with self._stage.attempt(name):
            steps = self._engine.decode(count, context, sampling, adapter)
            rows_each = 1 + (DRAFT_TOKENS if self._engine.draft else 0)
            if any([len(c.token_ids) for c in step.passes[-1].chunks] != [rows_each] * count for step in steps):
                raise Failure(f"not every step verified {count} sequences of {rows_each} rows")
            seconds = statistics.median(later.ended_at - earlier.ended_at for earlier, later in pairwise(steps))
            self._add(name, seconds, statistics.median(step.workers_s for step in steps[1:]), steps[-1:])

    def prefill(self, length: int) -> None:
        name = f"a prompt of {length} tokens"
        with self._stage.attempt(name):
            self._engine.prefill(min(length, self._stage.scale.step_tokens))  # this warms up
            started = time.perf_counter()
            steps = self._engine.prefill(length)
            self._add(name, time.perf_counter() - started, sum(step.workers_s for step in steps), steps)

    def check_start_up(self) -> None:
        """Whether start-up foresaw what these steps needed."""
        stage, engine = self._stage, self._engine
        with stage.check("no graph was captured after start-up"):
            stage.need_graphs()
            if num_captures := engine.num_captures - self._captures_at_start:
                raise Failure(f"{num_captures} were")
        with stage.check("the pools, graphs and steps fit gpu_memory_utilization"):
            stage.need_gpu()
            spare_gib = engine.spare_bytes() / 2**30
            # A large gap between torch's two figures means fragmentation, and not too small an allowance for graphs.
            stage.measure(
                "memory after these steps",
                spare_gib=spare_gib,
                reserved_gib=torch.cuda.memory_reserved() / 2**30,
                peak_allocated_gib=torch.cuda.max_memory_allocated() / 2**30,
            )
            if spare_gib < 0:
                raise Failure(f"they take {-spare_gib:.2f} GiB more")

    def compare_with_cublas(self) -> None:
        """The same calls with the dense layers on cuBLAS, as `batch_invariant=False` runs them."""
        stage, kernels = self._stage, self._stage.kernels
        with stage.attempt("the same steps on cuBLAS"):
            stage.need_gpu()
            stage.need_batch_invariance()
            kernels.is_batch_invariant = False
            self._engine.clear_graphs()
            try:
                for timed in self._timed:
                    timed.warm_up()
                    times, deadline = list[float](), time.perf_counter() + _TIMING_S
                    while (started := time.perf_counter()) < deadline or not times:
                        timed.repeat()
                        times.append(time.perf_counter() - started)
                    seconds = statistics.median(times)
                    stage.measure(timed.name, workers_on_cublas_ms=1e3 * seconds)
            finally:
                kernels.is_batch_invariant = True
                self._engine.clear_graphs()

    def profile(self) -> None:
        """It comes last, because the profiler slows the launches after it."""
        stage = self._stage
        with stage.attempt("the time of the host, the device and each kernel"):
            stage.need_gpu()
            for timed in self._timed:
                timed.warm_up()
                by_kernel = timing.kernel_seconds(timed.repeat, stage.device)
                if not by_kernel:
                    raise Skip("torch's profiler saw no kernel on this GPU")
                device_s = sum(by_kernel.values())
                slowest = sorted(by_kernel.items(), key=lambda pair: -pair[1])[:_LISTED_KERNELS]
                stage.measure(
                    timed.name,
                    device_ms=1e3 * device_s,
                    host_ms=1e3 * (timed.seconds - device_s),
                    kernels_ms=[{"name": name[:100], "ms": 1e3 * seconds} for name, seconds in slowest],
                )

    def finish(self) -> None:
        self.check_start_up()
        self.compare_with_cublas()
        self.profile()


def run_dense(stage: Stage) -> None:
    scale, spec = stage.scale, stage.scale.target
    cases = _Cases(stage, spec)
    for count, context in scale.batches:
        cases.decode("greedy", count, context)
    adapter = models.random_adapter(spec, usual_modules(spec), LORA_RANK)
    for count in scale.batch_sizes:
        cases.decode("top_p", count, scale.short_context, _TOP_P)
        cases.decode("LoRA", count, scale.short_context, adapter=adapter)
    for length in (scale.short_context, scale.long_context):
        cases.prefill(length)
    cases.finish()


def run_with_draft(stage: Stage) -> None:
    scale = stage.scale
    cases = _Cases(stage, scale.target, scale.draft)
    drafting = f"{ACCEPTED_TOKENS} of {DRAFT_TOKENS} accepted"
    for count in scale.batch_sizes[:2]:
        cases.decode(f"{drafting}, greedy", count, scale.short_context)
        cases.decode(f"{drafting}, top_p", count, scale.short_context, _TOP_P)
    cases.finish()


def run_experts(stage: Stage) -> None:
    scale = stage.scale
    cases = _Cases(stage, scale.experts)
    for count in scale.batch_sizes:
        cases.decode(f"{scale.experts.num_layers} layers of experts", count, scale.short_context)
    cases.finish()
