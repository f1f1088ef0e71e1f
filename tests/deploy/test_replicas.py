"""Tests Serve deployments whose replicas are killed, scaled, rolled out or kept busy."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray import serve

from outrider.core.service_options import ServerOptions
from outrider.deploy.serve import DEPLOYMENT_NAME, bind, deployment_settings
from support import reference
from support.serving import Server, deployed, eventually
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]
PROMPT = prompt_ids(9)


def replica_states(app):
    return serve.status().applications[app].deployments[DEPLOYMENT_NAME].replica_states


def test_an_adapter_loaded_at_run_time_reaches_every_replica_and_outlasts_one(proxy, zoo, target, tmp_path):
    shutil.copytree(zoo.adapter(target), tmp_path / "files")
    expected = reference.greedy(target, PROMPT, 8, zoo.adapter(target))
    args = {"lora_root": str(tmp_path), "allow_runtime_lora_updating": True, "num_replicas": 2, "max_num_seqs": 4}
    with deployed(proxy, "pair", model=str(target), served_model_name="base", **args) as server:

        def serve_twenty_until_both_replicas_have_answered(engines):
            with ThreadPoolExecutor(8) as threads:
                assert list(threads.map(lambda _: server.complete(PROMPT, 8, model="x"), range(20))) == [expected] * 20
            assert [server.models() for _ in range(10)] == [["base", "x"]] * 10
            return all(server.metric("generation_tokens_total", engine=engine) for engine in engines)

        first = eventually(lambda: len(engines := server.engines()) == 2 and engines)
        assert server.post("/v1/load_lora_adapter", lora_name="x", lora_path="files").ok
        eventually(lambda: serve_twenty_until_both_replicas_have_answered(first))

        killed = min(first)
        [actor] = [a for a in ray.util.list_named_actors(all_namespaces=True) if a["name"].endswith(killed)]
        ray.kill(ray.get_actor(**actor))
        eventually(lambda: replica_states("pair") != {"RUNNING": 2})
        eventually(lambda: replica_states("pair") == {"RUNNING": 2})
        new = eventually(lambda: server.engines() - first)
        eventually(lambda: serve_twenty_until_both_replicas_have_answered(new))

        assert server.post("/v1/unload_lora_adapter", lora_name="x").ok
        assert {server.post("/v1/completions", model="x", prompt=PROMPT).status_code for _ in range(10)} == {404}


def test_scaling_with_the_engines_queue_from_one_replica_to_two_and_back_loses_no_request(proxy, target):
    options = ServerOptions(model=target, max_num_seqs=4, max_replicas=2)
    short_delays = {"upscale_delay_s": 1, "downscale_delay_s": 2, "look_back_period_s": 4, "metrics_interval_s": 1}
    scaling = deployment_settings(options)["autoscaling_config"] | short_delays
    serve.run(bind(options, autoscaling_config=scaling), name="scaling", route_prefix="/scaling")
    server = Server(f"{proxy}/scaling")
    expected = reference.greedy(target, PROMPT, 60)
    load_ended = threading.Event()
    done = threading.Event()

    def keep_asking(until, pause, n):
        count = 0
        while not until.wait(pause):
            assert server.complete(PROMPT, 60, n=n) == expected
            count += 1
        return count

    try:
        with ThreadPoolExecutor(2) as threads:
            # Two requests are below the target of 3, so only the first client's samples can cause the scaling up.
            # The second client asks once a second, until the end.
            clients = [threads.submit(keep_asking, *how) for how in [(load_ended, 0, 32), (done, 1, 1)]]
            try:
                both = eventually(lambda: len(engines := server.engines()) == 2 and engines, 240)
                eventually(lambda: all(server.metric("generation_tokens_total", engine=engine) for engine in both))
                load_ended.set()
                eventually(lambda: replica_states("scaling") == {"RUNNING": 1})
            finally:
                load_ended.set()
                done.set()
        assert all(client.result() for client in clients)
        assert len(server.engines()) == 1
    finally:
        serve.delete("scaling")


def test_a_rollout_lets_the_old_replica_finish_its_stream(proxy, zoo):
    args = {"model": str(zoo.model(max_position_embeddings=16384)), "max_num_seqs": 2, "drain_timeout_s": 500}
    with deployed(proxy, "rollout", served_model_name="old", **args) as server, ThreadPoolExecutor() as threads:
        stream = server.events(prompt=PROMPT, max_tokens=16000, ignore_eos=True, return_token_ids=True)
        events = [next(stream)]
        reading = threads.submit(list, stream)
        new = bind(ServerOptions(**args, served_model_name="new"))  # Without a surge, the drain begins at once.
        rolling = threads.submit(serve.run, new, name="rollout", route_prefix="/rollout")
        eventually(lambda: "STOPPING" in replica_states("rollout"))
        assert not reading.done()
        eventually(lambda: server.models() == ["new"])
        events += reading.result()
        rolling.result()
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 16000
    assert events[-1]["choices"][0]["finish_reason"] == "length"


def test_a_busy_replica_is_not_restarted(proxy, target):
    checks = {"health_check_period_s": 0.5, "health_check_timeout_s": 5}
    serve.run(bind(ServerOptions(model=target, max_num_seqs=1), **checks), name="busy", route_prefix="/busy")
    server = Server(f"{proxy}/busy")
    try:
        engines = server.engines()
        with ThreadPoolExecutor(100) as threads:
            answers = [threads.submit(server.complete, PROMPT, 200) for _ in range(100)]
            eventually(lambda: server.metric("num_requests_waiting") > 50)
            assert server.request("GET", "/health").ok and not all(answer.done() for answer in answers)
        assert [len(answer.result()) for answer in answers] == [200] * 100
        assert server.engines() == engines and server.metric("generation_tokens_total") == 20000
    finally:
        serve.delete("busy")
