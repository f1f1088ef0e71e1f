"""The stage `tiles` times the table's tiles and other candidates, against the floor and against torch's kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...core.errors import first_line
from ...core.model_spec import ModelSpec, MoeSpec
from ...model.kernels.gpu.tiles import NO_TENSOR_CORES, Tiles, read_tiles
from ...model.kernels.reference import Kernels
from ...model.kernels.select import INTERPRETED_CAPABILITY
from .. import models, timing
from . import candidates, grouped_workloads, workloads
from .candidates import Candidate
from .compile_ahead import launch_attention, launch_experts, launch_lora, launch_matmul
from .compiler import Job, compile_jobs
from .scale import Scale
from .stage import Skip, Stage
from .workloads import Workload

_MAX_SPLIT_ROWS = 512  # A larger step fills the card anyway, and its pieces would take a lot of memory.
_VERIFIED_ROWS = 9
_SPARE_S = 5  # The stage stops this long before its time limit.


@dataclass(frozen=True, slots=True)
class _Trial:
    """A candidate that was compiled for one rank's shapes, with the fault in its machine code or None."""

    candidate: Candidate
    fault: str | None


def _experts_of(scale: Scale, spec: ModelSpec) -> MoeSpec:
    """Returns a mixture in which each expert has the size of this rank's dense feed-forward network."""
    moe = models.ffn_of(scale.experts)
    assert isinstance(moe, MoeSpec)
    return replace(moe, intermediate_size=models.ffn_of(spec).intermediate_size)


def _trials(stage: Stage, table: Tiles, specs: list[ModelSpec]) -> dict[tuple[str, ModelSpec], list[_Trial]]:
    """Compiles every candidate on all cores, and returns the trials by kernel and shapes."""
    dtype = stage.dtype
    capability = stage.setup.capability
    wanted: list[tuple[str, ModelSpec, Candidate, Job]] = []
    for spec in specs:
        for candidate in candidates.attention_candidates(table):
            job = partial(launch_attention, candidate.tiles, dtype, models.attention_of(spec), 1)
            wanted.append(("attention", spec, candidate, job))
        for candidate in candidates.matmul_candidates(table):
            job = partial(launch_matmul, candidate.tiles, dtype, spec.hidden_size, 1)
            wanted.append(("matmul", spec, candidate, job))
        for candidate in candidates.lora_candidates(table):
            wanted.append(("LoRA", spec, candidate, partial(launch_lora, candidate.tiles, dtype, spec.hidden_size)))
        moe = _experts_of(stage.scale, spec)
        for candidate in candidates.expert_candidates(table):
            job = partial(launch_experts, candidate.tiles, dtype, moe, spec.hidden_size, 1, has_lora=False)
            wanted.append(("experts", spec, candidate, job))
    jobs = [job for *_, job in wanted]
    results = compile_jobs(capability, jobs) if capability else [[] for _ in jobs]  # The interpreter compiles nothing.
    trials: dict[tuple[str, ModelSpec], list[_Trial]] = {}
    for (kernel, spec, candidate, _), result in zip(wanted, results, strict=True):
        fault = result if isinstance(result, str) else next(filter(None, (variant.fault for variant in result)), None)
        trials.setdefault((kernel, spec), []).append(_Trial(candidate, fault))
    return trials


def _milliseconds(stage: Stage, workload: Workload, run_copy: Callable[[int], object]) -> float:
    def run_all() -> None:
        for copy in range(workload.num_copies):
            run_copy(copy)

    total_s = timing.seconds(timing.replayed(run_all, stage.kernels), stage.device, stage.scale.rounds)
    return 1e3 * total_s / workload.num_copies


def _with_tiles(stage: Stage, tiles: Tiles) -> Kernels:
    from ...model.kernels.gpu.back_end import TritonKernels

    return TritonKernels(stage.device, tiles)


def _time_trial(stage: Stage, workload: Workload, trial: _Trial, expected: list[torch.Tensor]) -> dict[str, Any]:
    result: dict[str, Any] = {"tile": trial.candidate.fields, "fault": trial.fault}
    kernels = _with_tiles(stage, trial.candidate.tiles)
    try:
        result["same_bits"] = all(map(torch.equal, workload.run(kernels, 0), expected))
    except Exception as error:  # Triton refuses a tile that needs more shared memory than the card has
        timing.synchronize(stage.device)  # A fault on the device, unlike that refusal, is raised again here.
        return {**result, "fault": f"{type(error).__name__}: {first_line(error)}"}
    return {**result, "ms": _milliseconds(stage, workload, partial(workload.run, kernels))}


def _require_time(stage: Stage) -> None:
    if stage.seconds_left < _SPARE_S:
        raise Skip("the stage ran out of time; run it alone with --stage tiles")


def _sweep(stage: Stage, name: str, workload: Workload, table: Tiles, trials: list[_Trial]) -> None:
    stage.require_triton()
    if not trials:
        raise Skip("the candidates are for tensor cores")
    expected = workload.run(_with_tiles(stage, table), 0)
    results = []
    for trial in trials:
        _require_time(stage)
        if workload.num_rows <= _MAX_SPLIT_ROWS or not trial.candidate.is_split:
            results.append(_time_trial(stage, workload, trial, expected))
    usable = [result for result in results if result.get("same_bits") and not result["fault"]]
    best = min(usable, key=lambda result: result["ms"], default={})
    stage.measure(name, best_ms=best.get("ms"), best_tile=best.get("tile"), candidates=results)


def _attention_steps(scale: Scale) -> list[tuple[int, int, int]]:
    """Returns (sequences, rows per sequence, context) for steps of decoding, of verification and of prefill."""
    decoding = [(count, 1, context) for count, context in scale.batches]
    prefill = [(1, scale.short_context, scale.short_context), (1, scale.step_tokens, scale.long_context)]
    return [*decoding, (8, _VERIFIED_ROWS, scale.long_context), *prefill]


def _cases(stage: Stage, spec: ModelSpec) -> Iterator[tuple[str, str, Callable[[], Workload]]]:
    """Yields each case's kernel, a description of its step, and a function that makes its operands."""
    scale = stage.scale
    for num_rows in scale.timed_row_counts:
        yield "matmul", f"{num_rows} rows", partial(workloads.matmuls, stage, spec, num_rows)
    for count, rows_per_sequence, context in _attention_steps(scale):
        make = partial(workloads.attention, stage, spec, count, rows_per_sequence, context)
        yield "attention", f"{count} x {rows_per_sequence} rows at {context} tokens", make
    moe = _experts_of(scale, spec)
    for num_rows in sorted({1, scale.timed_row_counts[0], scale.timed_row_counts[-1]}):
        yield "LoRA", f"{num_rows} rows", partial(grouped_workloads.loras, stage, spec, num_rows)
        yield "experts", f"{num_rows} rows", partial(grouped_workloads.experts, stage, moe, spec.hidden_size, num_rows)


def run(stage: Stage) -> None:
    scale = stage.scale
    table = read_tiles(stage.setup.capability or INTERPRETED_CAPABILITY, stage.dtype)
    specs = {num_ranks: models.per_rank_spec(scale.target, num_ranks) for num_ranks in scale.rank_counts}
    trials = {} if table.kind == NO_TENSOR_CORES else _trials(stage, table, list(specs.values()))
    for num_ranks, spec in specs.items():
        for kernel, step, make in _cases(stage, spec):
            name = f"a layer's {kernel} at TP={num_ranks}, {step}"
            with stage.attempt(f"other tiles for {name}"):
                _require_time(stage)
                workload = make()
                table_ms = _milliseconds(stage, workload, partial(workload.run, stage.kernels))
                stage.measure(name, ms=table_ms, floor_ms=1e3 * workload.floor_s)
                with stage.attempt(f"torch's kernel for {name}"):
                    library = workload.library if stage.device.type == "cuda" else "torch"
                    stage.measure(name, **{f"{library}_ms": _milliseconds(stage, workload, workload.run_library)})
                _sweep(stage, name, workload, table, trials.get((kernel, spec), []))
