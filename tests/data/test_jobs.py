"""Whole Ray Data jobs, on a real Ray."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
import ray
from ray.util.placement_group import placement_group_table

from outrider import LoRARequest, SamplingParams
from outrider.cluster import ray_internals
from outrider.data import OutriderProcessorConfig, build_processor
from support.processes import actors
from support.serving import eventually

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]

MAP_ACTOR = "MapWorker"


@pytest.fixture(scope="module")
def data_cluster(ray_cluster):
    ray_internals.disable_auto_init()  # Ray Data's threads may outlast the cluster, and must not start another.


@pytest.fixture
def new_groups(data_cluster):
    """Returns a function that gives the states of the placement groups that the test has made."""
    before = set(placement_group_table())
    return lambda: [group["state"] for key, group in placement_group_table().items() if key not in before]


def wait_until_engines_are_gone(new_groups):
    eventually(lambda: not actors() and set(new_groups()) == {"REMOVED"})


def test_each_of_10000_rows_comes_back_once_with_chats_text_when_one_of_two_engines_is_killed(
    engine, zoo, target, tmp_path, new_groups
):
    count = 10_000
    for seed in range(3):
        shutil.copytree(zoo.adapter(target, seed=seed), tmp_path / f"tenant{seed}")

    def request(row):
        index = row["id"]
        return {
            "messages": [{"role": "user", "content": f"w{3 + index % 100} w{3 + index // 100}"}],
            "sampling_params": {"max_tokens": 2, **({"temperature": 0} if index % 10 else {"seed": index})},
            "model": f"tenant{index % 3}",
        }

    config = OutriderProcessorConfig(
        model_source=target,
        engine_kwargs={"dtype": "float32", "max_loras": 3, "cpus_per_rank": 1},
        dynamic_lora_loading_path=tmp_path,
        concurrency=2,
        batch_size=100,
    )
    processor = build_processor(config, request, lambda row: {"id": row["id"], "text": row["generated_text"]})
    answers = []
    for row in processor(ray.data.range(count, override_num_blocks=1)).iter_rows():
        answers.append((row["id"], row["text"]))
        if len(answers) == count // 2:
            victim, _ = actors(names=[MAP_ACTOR])[MAP_ACTOR]
            victim.kill()
    assert len(new_groups()) == 3  # The killed engine had batches, so its successor had to start.
    wait_until_engines_are_gone(new_groups)

    requests = [request({"id": index}) for index in range(count)]
    expected = engine(target, enable_lora=True, max_loras=3, max_num_seqs=256).chat(
        [fields["messages"] for fields in requests],
        [SamplingParams(**fields["sampling_params"]) for fields in requests],
        use_tqdm=False,
        lora_request=[LoRARequest(fields["model"], 1, tmp_path / fields["model"]) for fields in requests],
    )
    assert sorted(answers) == [(index, output.outputs[0].text) for index, output in enumerate(expected)]


def test_a_job_outlasts_its_engines_scheduler_and_writes_failed_rows_beside_good_ones(
    engine, target, tmp_path, new_groups
):
    def messages(index):
        return [{"role": "user", "content": f"w{3 + index}"}]

    settings = [{"temperature": 0}, {"seed": 3, "max_tokens": 5}, {"top_p": 2.0}, {"temperature": 0, "stop": ["w9"]}]
    rows = [{"id": i, "messages": messages(i), "sampling_params": settings[i % 4]} for i in range(64)]
    for row in rows[:4]:  # A whole batch fails.
        row["sampling_params"] = settings[2]
    config = OutriderProcessorConfig(
        model_source=target,
        engine_kwargs={"dtype": "float32"},
        should_continue_on_error=True,
        batch_size=4,
        max_concurrent_batches=1,
    )
    driver_pid = os.getpid()

    def kill_scheduler(row):
        """The engine is ready before the first row is read, and this row has yet to reach it."""
        if row["id"] == 63:
            for process in psutil.Process(driver_pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if "".join(process.cmdline()).startswith("ray::SchedulerActor"):
                        process.kill()
        return {}

    processor = build_processor(config, kill_scheduler, postprocess_map_kwargs={"num_cpus": 1})
    answers = processor(ray.data.from_items(rows, override_num_blocks=3)).materialize()
    assert len(new_groups()) == 2
    wait_until_engines_are_gone(new_groups)

    answers.repartition(1).write_parquet(tmp_path)
    written = pq.read_table(tmp_path).sort_by("id").to_pylist()
    llm = engine(target)
    for row, answer in zip(rows, written, strict=True):
        if row["sampling_params"] is settings[2]:
            assert "top_p=2.0" in answer["__inference_error__"]
        else:
            [output] = llm.chat(row["messages"], SamplingParams(**row["sampling_params"]), use_tqdm=False)
            assert (answer["generated_text"], answer["__inference_error__"]) == (output.outputs[0].text, "")


_FAILING_JOB = """
import sys, time
import ray
from outrider.data import OutriderProcessorConfig, build_processor

processor = build_processor(OutriderProcessorConfig(model_source=sys.argv[1], batch_size=1))
print("Ray is at", ray.nodes()[0]["NodeManagerAddress"])
rows = [{"id": index, "messages": [{"role": "user", "content": "w9"}]} for index in range(7)]
try:
    processor(ray.data.from_items([*rows, {"id": 7, "messages": [{"role": "user"}]}])).take_all()
finally:  # The exception is still alive here.
    while {group["state"] for group in ray.util.placement_group_table().values()} != {"REMOVED"}:
        time.sleep(0.1)
"""


def test_a_script_gets_a_private_ray_and_a_bad_row_fails_it_with_the_cause_and_frees_the_engine(target):
    environment = os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"}  # Without it, a fault would start Ray's default head.
    command = [sys.executable, "-c", _FAILING_JOB, target]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert (ended.returncode, "Ray is at 127.0.0.1" in ended.stdout) == (1, True), ended.stderr
    assert "messages[0] has no content. The row is {'id': 7" in ended.stderr
