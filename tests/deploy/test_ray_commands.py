"""Runs Outrider through `ray job submit` and `serve deploy`, on a head that `ray start` started."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import yaml

from outrider.cluster.connection import private_ray_settings
from support import batches, reference
from support.serving import Server, eventually, free_port
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]
BIN = Path(sys.executable).parent


class Head:
    """A running Ray head, and the environment in which Ray's commands reach it."""

    def __init__(self, process, address, environment):
        self.process = process
        self.address = address
        self.environment = environment

    def start(self, program, *arguments):
        settings = {"env": self.environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([BIN / program, *map(str, arguments)], **settings)

    def run(self, program, *arguments):
        process = self.start(program, *arguments)
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return output

    def processes(self, word):
        """Returns the head's descendants that have an argument or a title that starts with `word`."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [child] * any(part.startswith(word) for part in child.cmdline())
            except psutil.Error:
                continue
        return found


@pytest.fixture(scope="module")
def head():
    # Ray makes Unix sockets in this folder, so its path must be shorter than pytest's are.
    with private_ray_settings() as private, tempfile.TemporaryDirectory(prefix="ray-") as folder:
        environment = {
            **os.environ,
            **private,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }
        del environment["RAY_ADDRESS"]
        port = free_port()
        log = Path(folder, "start.log")
        flags = f"--head --block --num-cpus 2 --port {free_port()} --temp-dir {folder} --node-ip-address 127.0.0.1"
        flags += f" --dashboard-host 127.0.0.1 --dashboard-port {port} --dashboard-agent-listen-port {free_port()}"
        flags += f" --ray-client-server-port {free_port()} --min-worker-port 0 --max-worker-port 0"
        with log.open("w") as file:
            process = subprocess.Popen(
                [BIN / "ray", "start", *flags.split()], env=environment, stdout=file, stderr=file
            )
        try:
            eventually(lambda: process.poll() is not None or "--block" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield Head(process, f"http://127.0.0.1:{port}", environment)
        finally:
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            process.wait()
            for survivor in psutil.wait_procs(children, timeout=10)[1]:
                survivor.kill()


def test_a_submitted_job_is_killed_and_resumed(head, target, tmp_path):
    (tmp_path / "in").write_text(batches.as_text([batches.completion(n, 30) for n in range(60)]))
    flags = f"-i {tmp_path}/in -o {tmp_path}/out --model {target} --max-num-seqs 1 --checkpoint-interval-s 0"
    submit = ["ray", "job", "submit", "--address", head.address, "--", "outrider", "run-batch", *flags.split()]
    saved = tmp_path / "out.state" / "state.json"

    first = head.start(*submit)
    eventually(lambda: first.poll() is not None or (saved.exists() and json.loads(saved.read_text())["num_lines"] >= 3))
    assert first.poll() is None, first.communicate()[0]
    for driver in head.processes("run-batch"):
        driver.kill()
    first.communicate()
    assert first.returncode != 0 and not (tmp_path / "out").exists()
    eventually(lambda: not head.processes("ray::TargetActor") and not head.processes("ray::SchedulerActor"))

    log = head.run(*submit)
    assert "lines were answered by an earlier run" in log and "60 answered, 0 failed" in log
    output = (tmp_path / "out").read_text()
    assert [answer["custom_id"] for answer in batches.answers(output)] == [f"line-{n}" for n in range(60)]
    assert list(batches.token_ids(output).values()) == [
        reference.greedy(target, prompt_ids(5, n), 30) for n in range(60)
    ]


def test_the_grpo_example_learns_as_a_submitted_job(head):
    examples = Path(__file__).parents[2] / "examples"
    submit = ["ray", "job", "submit", "--address", head.address, "--working-dir", examples, "--"]
    log = head.run(*submit, "python", "grpo.py", "--steps", 8)
    steps = re.findall(r"^step +\d+ +reward (\S+) +logprob gap (\S+)$", log, re.MULTILINE)
    rewards = [float(reward) for reward, _ in steps]
    assert len(steps) == 8 and max(float(gap) for _, gap in steps) < 1e-3, log
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.25, log


def test_the_cpu_ray_services_config_deploys_and_answers(head, tmp_path):
    manifest = yaml.safe_load((Path(__file__).parents[2] / "deploy" / "kuberay" / "rayservice-cpu.yaml").read_text())
    port = free_port()
    config = yaml.safe_load(manifest["spec"]["serveConfigV2"]) | {"http_options": {"host": "127.0.0.1", "port": port}}
    config["applications"][0]["args"]["speculative_config"]["adaptive"] = False  # The policy might rightly not draft.
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    head.run("serve", "deploy", "--address", head.address, tmp_path / "serve.yaml")
    try:

        def is_running():
            status = head.run("serve", "status", "--address", head.address)
            assert "DEPLOY_FAILED" not in status, status
            return "status: RUNNING" in status

        eventually(is_running, 400)
        server = Server(f"http://127.0.0.1:{port}")
        question = "What is the capital of France?"
        [name] = server.models()
        answer = server.client.chat.completions.create(
            model=name, messages=[{"role": "user", "content": question}], temperature=0, max_tokens=16
        )
        assert "Paris" in answer.choices[0].message.content
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
    finally:
        head.run("serve", "shutdown", "--yes", "--address", head.address)
