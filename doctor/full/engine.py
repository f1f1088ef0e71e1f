"""The stages `engine`, `draft` and `experts` time whole steps of the real engine, and compare each with its floor.

A step's *floor* is its least possible time under the roofline model, given the device's measured peak rates.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from ...core.messages import Sampling
from ...core.model_spec import DTYPE_BYTES, ModelSpec, MoeSpec
from ...core.requests import AdapterRef
from ...model.profiling import usual_modules
from .. import models, timing
from .scale import LORA_RANK
from .stage import Failure, Roofline, Skip, Stage
from .timed_engine import ACCEPTED_TOKENS, DRAFT_TOKENS, ForwardPass, Step, TimedEngine

_GREEDY = Sampling()
_TOP_P = Sampling(temperature=0.6, top_p=0.9)
_LISTED_KERNELS = 12
_TIMING_S = 0.2  # A step is repeated on cuBLAS for this long.


def _floor_s(forward: ForwardPass, dtype: str, roofline: Roofline) -> float:
    """Returns a forward pass's floor. It reads its weights and KV caches once, and multiplies each row by them."""
    spec = forward.spec
    chunks = forward.chunks
    sizes = {name: outputs * inputs for name, (outputs, inputs) in models.all_matrices(spec).items()}
    attention = sizes["qkv"] + sizes["output"]
    mlp = sizes["gate and up"] + sizes["down"]
    num_rows = sum(len(chunk.token_ids) for chunk in chunks)
    heads = models.attention_of(spec)
    mlps_per_row = 1
    mlps_read = 1.0
    if isinstance(moe := models.ffn_of(spec), MoeSpec):
        mlps_per_row = moe.experts_per_token
        # This is the expected number of experts in use, if each row chooses at random.
        mlps_read = moe.num_experts * (1 - (1 - mlps_per_row / moe.num_experts) ** num_rows)
    num_cached = sum(chunk.start + len(chunk.token_ids) for chunk in chunks)
    num_pairs = sum(len(chunk.token_ids) * (chunk.start + (len(chunk.token_ids) + 1) / 2) for chunk in chunks)

    num_bytes = (spec.num_layers * (attention + mlps_read * mlp) + sizes["head"]) * DTYPE_BYTES[dtype]
    num_bytes += num_cached * spec.kv_bytes_per_token(dtype, 1)
    layer_operations = (
        2 * num_rows * (attention + mlps_per_row * mlp) + 4 * num_pairs * heads.num_heads * heads.head_dim
    )
    return roofline.floor_s(num_bytes, spec.num_layers * layer_operations + 2 * len(chunks) * sizes["head"])


@dataclass(frozen=True, slots=True)
class _TimedCase:
    """A measured case, with the worker calls that repeat it."""

    name: str
    seconds: float
    calls: Sequence[Callable[[], object]]

    def warm_up(self) -> None:
        """Makes the first two calls, which reach both the draft and the target, and capture any missing graphs."""
        for call in self.calls[:2]:
            call()

    def rerun(self) -> None:
        for call in self.calls:
            call()


class _StepBenchmark:
    """A benchmark of steps on one engine. `finish` then splits each case's time between the host and the device."""

    def __init__(self, stage: Stage, target: ModelSpec, draft: ModelSpec | None = None) -> None:
        self._stage = stage
        self._roofline = stage.roofline  # The roofline is measured before the KV pools take the memory.
        self._engine = TimedEngine(stage, target, draft)
        self._cases: list[_TimedCase] = []
        self._captures_at_start = self._engine.num_captures

    def _add(self, name: str, seconds: float, workers_s: float, steps: list[Step]) -> None:
        passes = [forward for step in steps for forward in step.passes]
        floor_s = sum(_floor_s(forward, self._stage.setup.dtype_name, self._roofline) for forward in passes)
        self._stage.measure(name, step_ms=1e3 * seconds, floor_ms=1e3 * floor_s, workers_ms=1e3 * workers_s)
        self._cases.append(_TimedCase(name, seconds, [call for step in steps for call in step.calls]))

    def decode(
        self, label: str, count: int, context: int, sampling: Sampling = _GREEDY, adapter: AdapterRef | None = None
    ) -> None:
        name = f"{label}, {count} x {context} tokens"
        with self._stage.attempt(name):
            steps = self._engine.decode(count, context, sampling, adapter)
            rows_per_sequence = 1 + (DRAFT_TOKENS if self._engine.draft else 0)
            if any([len(c.token_ids) for c in step.passes[-1].chunks] != [rows_per_sequence] * count for step in steps):
                raise Failure(f"not every step verified {count} sequences of {rows_per_sequence} rows")
            seconds = statistics.median(later.ended_at - earlier.ended_at for earlier, later in pairwise(steps))
            self._add(name, seconds, statistics.median(step.workers_s for step in steps[1:]), steps[-1:])

    def prefill(self, length: int) -> None:
        name = f"a prompt of {length} tokens"
        with self._stage.attempt(name):
            self._engine.prefill(min(length, self._stage.scale.step_tokens))  # The first prefill is a warm-up.
            started = time.perf_counter()
            steps = self._engine.prefill(length)
            self._add(name, time.perf_counter() - started, sum(step.workers_s for step in steps), steps)

    def check_start_up(self) -> None:
        """Checks that start-up captured every graph, and left enough memory, for the steps that were timed."""
        stage = self._stage
        engine = self._engine
        with stage.check("no graph was captured after start-up"):
            stage.require_graphs()
            if num_captures := engine.num_captures - self._captures_at_start:
                raise Failure(f"{num_captures} were")
        with stage.check("the pools, graphs and steps fit gpu_memory_utilization"):
            stage.require_gpu()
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
        """Times the same calls with the dense layers on cuBLAS, as `batch_invariant=False` runs them."""
        stage = self._stage
        kernels = stage.kernels
        with stage.attempt("the same steps on cuBLAS"):
            stage.require_gpu()
            stage.require_batch_invariance()
            kernels.is_batch_invariant = False
            self._engine.clear_graphs()
            try:
                for case in self._cases:
                    case.warm_up()
                    times: list[float] = []
                    deadline = time.perf_counter() + _TIMING_S
                    while (started := time.perf_counter()) < deadline or not times:
                        case.rerun()
                        times.append(time.perf_counter() - started)
                    seconds = statistics.median(times)
                    stage.measure(case.name, workers_on_cublas_ms=1e3 * seconds)
            finally:
                kernels.is_batch_invariant = True
                self._engine.clear_graphs()

    def profile(self) -> None:
        """Records each case's time in each kernel. It runs last, because the profiler slows the launches after it."""
        stage = self._stage
        with stage.attempt("the time of the host, the device and each kernel"):
            stage.require_gpu()
            for case in self._cases:
                case.warm_up()
                by_kernel = timing.kernel_seconds(case.rerun, stage.device)
                if not by_kernel:
                    raise Skip("torch's profiler saw no kernel on this GPU")
                device_s = sum(by_kernel.values())
                slowest = sorted(by_kernel.items(), key=lambda pair: -pair[1])[:_LISTED_KERNELS]
                stage.measure(
                    case.name,
                    device_ms=1e3 * device_s,
                    host_ms=1e3 * (case.seconds - device_s),
                    kernels_ms=[{"name": name[:100], "ms": 1e3 * seconds} for name, seconds in slowest],
                )

    def finish(self) -> None:
        self.check_start_up()
        self.compare_with_cublas()
        self.profile()


def run_dense(stage: Stage) -> None:
    scale = stage.scale
    spec = scale.target
    benchmark = _StepBenchmark(stage, spec)
    for count, context in scale.batches:
        benchmark.decode("greedy", count, context)
    adapter = models.random_adapter(spec, usual_modules(spec), LORA_RANK)
    for count in scale.batch_sizes:
        benchmark.decode("top_p", count, scale.short_context, _TOP_P)
        benchmark.decode("LoRA", count, scale.short_context, adapter=adapter)
    for length in (scale.short_context, scale.long_context):
        benchmark.prefill(length)
    benchmark.finish()


def run_with_draft(stage: Stage) -> None:
    scale = stage.scale
    benchmark = _StepBenchmark(stage, scale.target, scale.draft)
    drafting = f"{ACCEPTED_TOKENS} of {DRAFT_TOKENS} accepted"
    for count in scale.batch_sizes[:2]:
        benchmark.decode(f"{drafting}, greedy", count, scale.short_context)
        benchmark.decode(f"{drafting}, top_p", count, scale.short_context, _TOP_P)
    benchmark.finish()


def run_experts(stage: Stage) -> None:
    scale = stage.scale
    benchmark = _StepBenchmark(stage, scale.experts)
    for count in scale.batch_sizes:
        benchmark.decode(f"{scale.experts.num_layers} layers of experts", count, scale.short_context)
    benchmark.finish()
