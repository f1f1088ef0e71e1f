"""These tests run `outrider doctor --full` as a dry run, in a fresh process without Ray, transformers or a network."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from outrider.cli.main import main
from outrider.doctor import timing
from outrider.doctor.full.run import _TOTAL_S, STAGES, time_limit

PROGRAM = """
import socket, sys
sys.modules["ray"] = sys.modules["transformers"] = sys.modules["triton"] = None
socket.socket.connect = socket.getaddrinfo = None
{patch}
from outrider.cli.main import main
sys.exit(main(sys.argv[1:]))
"""
EACH_BACK_END = """
from outrider.model.kernels.native import NativeKernels
from outrider.model.kernels.reference import Kernels
for back_end in (Kernels, NativeKernels):"""
WRONG_NORM = f"""{EACH_BACK_END}
    def rms_norm(self, x, gain, eps, *rest, original=back_end.rms_norm):
        return original(self, x, gain, 0.2, *rest)
    back_end.rms_norm = rms_norm
"""
MATMUL_THAT_DEPENDS_ON_THE_BATCH = f"""{EACH_BACK_END}
    def linear(self, x, *rest, original=back_end.linear):
        return original(self, x, *rest) * (1 + 1e-6 * (len(x) == 8))
    back_end.linear = linear
"""
HANG_AND_CRASH = """
import os, subprocess, time
from outrider.doctor.full import run

def hang(stage):
    stage.measure("before the hang", child=subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

run.STAGES["races"] = (hang, 1)
run.STAGES["loading"] = (lambda stage: os.abort(), 20)
"""
STOP_THE_COMMAND = """
import os, signal, time
from outrider.doctor.full import run

def interrupt(stage):
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)

run.STAGES["shapes"] = (interrupt, 60)
"""


def doctor(path, *flags, patch=""):
    command = [sys.executable, "-c", PROGRAM.format(patch=patch), "doctor", "--full", "--output", path, *flags]
    result = subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr, json.loads(path.read_text())


def statuses(report):
    return {name: stage["status"] for name, stage in report["stages"].items()}


def failed_checks(report, stage):
    return [check["name"] for check in report["stages"][stage]["checks"] if check["status"] == "failed"]


CLEAN = {name: "skipped" if name in ("compile", "memcheck") else "passed" for name in STAGES}


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    return doctor(tmp_path_factory.mktemp("doctor") / "results.json")


def test_the_dry_run_passes_and_says_that_it_measured_no_gpu(dry_run):
    status, output, report = dry_run
    assert status == 0 and "measured no GPU" in output
    assert (report["version"], report["measured_gpu"], statuses(report)) == (1, False, CLEAN)
    assert report["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert all(f"] {name}, for up to" in output for name in STAGES)


def test_what_needs_cuda_or_triton_is_skipped_and_never_passed(dry_run):
    checks = [check for stage in dry_run[2]["stages"].values() for check in stage["checks"]]
    gpu_checks = [c for c in checks if any(word in c["name"] for word in ("graph", "NCCL", "GPU", "cuBLAS", "tiles"))]
    assert len(gpu_checks) > 30 and {check["status"] for check in gpu_checks} == {"skipped"}
    assert all(check["detail"] for check in gpu_checks)
    assert sum(check["status"] == "passed" for check in checks) > 50


def test_each_step_is_timed_against_its_floor(dry_run):
    stages = dry_run[2]["stages"]
    for name, count in (("engine", 9), ("draft", 4), ("experts", 2)):
        steps = [step for step in stages[name]["measurements"] if step["name"] != "start-up"]
        assert len(steps) == count and all({"step_ms", "floor_ms", "workers_ms"} <= step.keys() for step in steps)
    assert {frozenset(kernel) for kernel in stages["tiles"]["measurements"]} == {
        frozenset({"name", "ms", "floor_ms", "torch_ms"})
    }


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_stages_that_check_it(tmp_path):
    status, output, report = doctor(tmp_path / "results.json", patch=WRONG_NORM)
    assert status == 1 and "The stage shapes FAILED: the norm against float64" in output
    assert failed_checks(report, "shapes") == [f"the norm{of} against float64" for of in ("", " of the ranks' parts")]
    assert statuses(report) == {**CLEAN, "shapes": "failed"}


def test_a_kernel_that_depends_on_the_batch_fails(tmp_path):
    flags = ("--stage", "shapes", "--stage", "races")
    status, _, report = doctor(tmp_path / "results.json", *flags, patch=MATMUL_THAT_DEPENDS_ON_THE_BATCH)
    assert status == 1 and statuses(report) == {"shapes": "failed", "races": "failed"}
    assert all("has the same bits" in name for name in failed_checks(report, "shapes"))


@pytest.mark.slow
def test_a_stage_that_hangs_or_crashes_does_not_end_the_others_and_can_be_repeated(tmp_path):
    status, output, report = doctor(path := tmp_path / "results.json", patch=HANG_AND_CRASH)
    assert status == 1 and statuses(report) == {**CLEAN, "races": "failed", "loading": "failed"}
    assert "The stage races FAILED: the whole stage: it did not finish within its time limit" in output
    assert "The stage loading FAILED: the whole stage: its process was killed by SIGABRT" in output
    [before] = report["stages"]["races"]["measurements"]
    assert not psutil.pid_exists(before["child"]) or psutil.Process(before["child"]).status() == psutil.STATUS_ZOMBIE

    status, _, repeated = doctor(path, "--stage", "races")
    assert status == 0 and repeated["stages"]["races"]["status"] == "passed"
    assert {**repeated["stages"], "races": None} == {**report["stages"], "races": None}

    status, output, kept = doctor(path, "--stage", "races", "--dtype", "float32")
    assert status == 2 and "differs in dtype" in output and kept == repeated


@pytest.mark.slow
def test_a_stopped_run_keeps_the_stages_so_far(tmp_path):
    status, _, report = doctor(tmp_path / "results.json", patch=STOP_THE_COMMAND)
    assert status == 143 and list(report["stages"]) == ["machine", "compile", "probe"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stage", "tile"], "there is no stage 'tile'; choose from machine, compile"),
        (["--output", "other.json"], "need --full"),
        (["--full", "--no-speed"], "choose its stages with --stage"),
        (["--full", "--output", "absent/results.json"], "cannot write absent/results.json: No such file"),
        (["--full", "--output", "."], "cannot write .: it is not a regular file"),
        (["--stage", "races", "--output", "other.json"], "other.json is not a doctor's report"),
    ],
)
def test_bad_flags_are_refused_before_any_stage(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    assert main(["doctor", "--device", "cpu", *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"other.json": "{}"}


def test_on_a_gpu_the_stages_end_within_nine_minutes_even_if_each_one_hangs():
    names = list(STAGES)
    seconds_left = _TOTAL_S - 20  # Finding the device takes some of the time.
    for index, name in enumerate(names):
        limit_s = time_limit(names[index:], seconds_left, is_gpu=True)
        assert limit_s >= STAGES[name][1]
        seconds_left -= limit_s
    assert seconds_left >= 0 and _TOTAL_S < 540


def test_the_profile_names_the_kernels_that_ran():
    x = torch.ones(8, 8)
    assert "aten::mm" in timing.kernel_seconds(lambda: x @ x, torch.device("cpu"))
