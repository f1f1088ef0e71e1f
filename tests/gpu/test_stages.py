"""These tests run the doctor's stages on Triton: at real shapes on a GPU, and at tiny ones in the interpreter."""

import os
import sys
from dataclasses import replace

import pytest

from outrider.doctor import models
from outrider.doctor.full import candidates, compile_ahead, long_context, memcheck, recurrence, scale
from outrider.doctor.full.machine_code import CompiledKernel
from outrider.doctor.full.run import STAGES
from outrider.doctor.full.stage import Failure, Setup, Skip, Stage
from outrider.model import host, profiling
from support.environment import DEVICE

on_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, `outrider doctor --full` does this")
# The interpreter takes about a second for a step.
INTERPRETED = replace(
    scale.TINY, rank_counts=(2,), row_counts=(1, 66), timed_row_counts=(8,), batch_sizes=(2,), long_batch_sizes=(),
    long_context=80, num_replays=1, num_loads=2, num_steps=1, attention_variants={}, fp8_attention={},
)  # fmt: skip


@pytest.fixture
def run(device, monkeypatch):
    """Runs a stage's function in this process, and returns its checks' statuses and its measurements by their names."""
    monkeypatch.setenv("OUTRIDER_KERNELS", "triton")

    def run_stage(function, capability=None, **changes):
        facts = host.device_facts(device)
        checks = {}
        measurements = {}
        dtype = "bfloat16" if DEVICE == "cuda" and facts.has_bfloat16 else "float16"
        sizes = replace(scale.REAL if DEVICE == "cuda" else INTERPRETED, **changes)

        def receive(record):
            kind, fields = record
            assert fields.get("status") != "failed", fields
            if kind == "checks":
                checks[fields["name"]] = fields["status"]
            else:
                measurements.setdefault(fields["name"], {}).update(fields)

        function(Stage(Setup(DEVICE, dtype, capability or facts.capability, sizes), receive, limit_s=600))
        return checks, measurements

    return run_stage


@pytest.mark.parametrize(
    "name", ["races", *(pytest.param(name, marks=pytest.mark.slow) for name in ("shapes", "loading"))]
)
def test_a_stage_passes_with_nothing_skipped(run, name):
    checks, _ = run(STAGES[name][0])
    assert set(checks.values()) == {"passed"}


@pytest.mark.slow
def test_a_quantized_layout_is_checked_and_timed(run):
    checks, measurements = run(STAGES["quantized"][0], layouts=("reordered int4",), row_counts=(1, 17))
    assert len(checks) == 10 and set(checks.values()) == {"passed"}
    assert all(figures["ms"] > 0 and figures["floor_ms"] > 0 for figures in measurements.values())
    assert measurements["a layer's unquantized matmuls, 17 rows"]["bits"] == 16


@pytest.mark.slow
def test_a_long_context_in_the_last_blocks_of_a_pool_above_2_to_the_31_elements(run):
    """On CPU, the pool's untouched pages take no memory."""
    spec = models.LLAMA_8B if DEVICE == "cuda" else models.per_rank_spec(models.TINY, 2)
    checks, _ = run(lambda stage: long_context.check_long_context(stage, spec, "attention"), pool_elements=2**31)
    assert len(checks) == 4 and set(checks.values()) == {"passed"}


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "num_steps"), [("engine", 5), ("draft", 2), ("experts", 1)])
def test_the_timed_engines_capture_only_at_start(run, name, num_steps):
    checks, measurements = run(STAGES[name][0], row_counts=(1, 16), long_context=24)
    assert checks["no graph was captured after start-up"] == "passed" and measurements["start-up"]["graphs"] > 1
    assert sum("step_ms" in figures for figures in measurements.values()) == num_steps


@on_cpu
@pytest.mark.slow
def test_the_parts_of_a_timed_engine_that_only_a_gpu_reaches_run_on_a_simulated_one(run, monkeypatch):
    def peak_gpu_bytes(work):
        work()
        return 2**28

    monkeypatch.setattr(host, "peak_gpu_bytes", peak_gpu_bytes)
    monkeypatch.setattr(host, "spare_gpu_bytes", lambda *_: 2**30)
    monkeypatch.setattr("outrider.cluster.capacity.MAX_BLOCKS", 8)
    checks, measurements = run(STAGES["experts"][0], capability=(9, 0), row_counts=(1, 8), long_context=24)
    assert set(checks.values()) == {"passed"}
    start_up, step, memory = measurements.values()
    assert start_up["pool_tokens"] == 8 * 16
    assert start_up["working_gib"] == (2**28 + profiling.OTHER_GRAPHS_BYTES) / 2**30
    assert {"workers_on_cublas_ms", "device_ms", "host_ms"} <= step.keys() and step["kernels_ms"]
    assert memory["spare_gib"] == 1


@on_cpu
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("ptxas failed", "ptxas failed"),
        ([CompiledKernel("_attention_kernel", "key", 255, 0, 0, True, True)], "_attention_kernel ends a loop"),
    ],
)
def test_the_compile_stage_fails_for_an_error_or_a_fault(run, monkeypatch, result, message):
    monkeypatch.setattr(compile_ahead, "compile_jobs", lambda capability, jobs: [[], result])
    with pytest.raises(AssertionError, match=message):
        run(compile_ahead.run, capability=(9, 0))


@on_cpu
def test_the_best_tile_has_the_tables_bits(run, monkeypatch):
    monkeypatch.setattr(candidates, "_MATMUL_TILES", [(16, 64, 64, 4, 4), (48, 64, 64, 4, 4)])  # Triton refuses 48
    monkeypatch.setattr(candidates, "_EXPERT_TILES", [(16, 128, 64, 4, 4)])
    monkeypatch.setattr(candidates, "_LORA_TILES", [(32, 256, 128, 4, 3)])
    monkeypatch.setattr(candidates, "_ATTENTION_TILES", [(16, 4, 2)])
    monkeypatch.setattr(candidates, "_OTHER_SPLITS", (64,))
    monkeypatch.setattr("outrider.doctor.full.sweep._attention_steps", lambda sizes: [(1, 1, 200)])
    times = iter(range(10**6, 0, -1))  # Each candidate is faster than those before it.
    monkeypatch.setattr("outrider.doctor.full.sweep._milliseconds", lambda *_: float(next(times)))
    _, measurements = run(STAGES["tiles"][0])
    matmul, attention, *grouped = measurements.values()
    assert {len(kernel["candidates"]) for kernel in grouped} == {1, 2}  # These are the counts of LoRA and of experts.
    assert all(candidate["same_bits"] for kernel in grouped for candidate in kernel["candidates"])
    assert [candidate.get("same_bits") for candidate in matmul["candidates"]] == [True, None, True, None]
    assert "power of 2" in matmul["candidates"][1]["fault"]
    assert matmul["best_tile"] == {"split": False, "rows": 16, "columns": 64, "depth": 64, "warps": 4, "stages": 4}
    assert [candidate["same_bits"] for candidate in attention["candidates"]] == [True, False]
    assert attention["best_tile"] == {"queries": 16, "warps": 4, "stages": 2}


@on_cpu
@pytest.mark.parametrize(
    ("script", "outcome", "message"),
    [
        (f"echo '{memcheck._FINISHED}'", None, ""),
        ("echo '========= BANNER'; echo '========= Invalid __global__ read'; exit 1", Failure, "Invalid __global__"),
        ("echo 'it ended early'", Failure, "it ended early"),
        ("echo '========= Error: Device not supported'; exit 1", Skip, "does not support"),
    ],
)
def test_the_sanitizers_verdict_is_read(tmp_path, monkeypatch, script, outcome, message):
    (sanitizer := tmp_path / "compute-sanitizer").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/given\n{script}\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    if outcome is None:
        memcheck.run_sanitizer("cpu", "float16")
    else:
        with pytest.raises(outcome, match=message):
            memcheck.run_sanitizer("cpu", "float16")
    assert f"--error-exitcode 1 {sys.executable} -c" in (tmp_path / "given").read_text()


@on_cpu
@pytest.mark.slow
def test_the_program_under_the_sanitizer_runs_to_its_end(monkeypatch, capsys):
    monkeypatch.setattr(memcheck, "MAIN_LAYOUTS", ["int8"])  # The interpreter takes seconds for each.
    memcheck.launch_probe("cpu", "float16")
    assert memcheck._FINISHED in capsys.readouterr().out


@pytest.mark.slow
def test_the_recurrence_in_the_last_slots_of_a_pool_above_2_to_the_31_elements(run):
    """On CPU, the pool's untouched pages take no memory."""

    def check(stage):
        recurrence.check_recurrence(stage, stage.scale.recurrence.per_rank(2), "the recurrence")

    checks, measurements = run(check, pool_elements=2**31)
    assert len(checks) >= 4 and set(checks.values()) == {"passed"}
    assert measurements and all(figures["ms"] > 0 for figures in measurements.values())
