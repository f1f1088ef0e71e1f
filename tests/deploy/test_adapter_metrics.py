"""Tests the metrics and the log lines by adapter, on the real application with an in-process engine."""

import json
import logging
import shutil
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.deploy import adapter_metrics
from outrider.deploy.adapter_metrics import AdapterMetrics, adapter_exposition
from support.local import drafted_by
from support.loopback import loopback_server
from support.serving import eventually
from support.zoo import prompt_ids

PROMPT = prompt_ids(7)
QUOTED = 'b "\\é'


@pytest.fixture(scope="module")
def root(zoo, target, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for name, seed in (("a", 0), (QUOTED, 1), ("broken", 0), ("changed", 2), ("late", 0)):
        shutil.copytree(zoo.adapter(target, seed=seed), root / name)
    (root / "broken" / "adapter_model.safetensors").write_text("not weights")
    return root


@pytest.fixture(scope="module")
def published():
    return defaultdict(dict)


@pytest.fixture(scope="module")
def server(target, root, published):
    with loopback_server(
        published.__getitem__,
        model=target,
        served_model_name="base",
        lora_root=str(root),
        max_loras=1,
        max_cpu_loras=1,
        max_adapter_labels=4,
        num_gpu_blocks_override=40,
        speculative_config=drafted_by(target, 2),
    ) as server:
        yield server


@pytest.fixture
def ask(server, caplog):
    """Sends a generation request, and returns its one log line."""
    caplog.set_level(logging.INFO, "outrider.requests")

    def ask(model, route="/v1/completions", **fields):
        caplog.clear()
        if route == "/v1/completions":
            fields = {"prompt": PROMPT, "max_tokens": 6, "ignore_eos": True, "temperature": 0, **fields}
        response = server.post(route, model=model, **fields)
        [line] = eventually(lambda: [r.getMessage() for r in caplog.records if r.name == "outrider.requests"])
        assert json.loads(line)["status"] == response.status_code
        return json.loads(line)

    return ask


def values(samples, name, **labels):
    """Returns the sums of an adapter metric's series that have these labels, by adapter. Zeros are left out."""
    sums = defaultdict(float)
    for sample in samples:
        if sample.name == f"vllm:adapter_{name}" and labels.items() <= sample.labels.items() and sample.value:
            sums[sample.labels["adapter"]] += sample.value
    return sums


def changes(before, after, name, **labels):
    earlier = values(before, name, **labels)
    later = values(after, name, **labels)
    return {adapter: total - earlier[adapter] for adapter, total in later.items() if total != earlier[adapter]}


def parsed(*replicas):
    text = adapter_exposition(json.loads(json.dumps(replica.snapshot())) for replica in replicas).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_requests_tokens_latencies_loads_and_evictions_are_counted_by_adapter(server, ask):
    ask(QUOTED)
    before = server.samples()
    ask("a", n=2, temperature=1)
    ask("a", stream=True)
    ask("base")
    ask(QUOTED, max_tokens=4)
    after = server.samples()
    requests = {"a": 2, "": 1, QUOTED: 1}
    expected = {
        "requests_total": requests,
        "request_errors_total": {},
        "request_success_total": requests | {"a": 3},
        "prompt_tokens_total": {"a": 14, "": 7, QUOTED: 7},
        "generation_tokens_total": {"a": 18, "": 6, QUOTED: 4},
        "time_to_first_token_seconds_count": requests,
        "e2e_request_latency_seconds_count": requests,
        "request_queue_time_seconds_count": requests,
        "loads_total": {"a": 1, QUOTED: 1},
        "evictions_total": {"a": 1, QUOTED: 1},
    }
    assert {name: changes(before, after, name) for name in expected} == expected
    assert changes(before, after, "spec_decode_num_draft_tokens_total").keys() == requests.keys()

    # Each series that also exists for the whole engine adds up to that one, bucket by bucket.
    totals = defaultdict(float)
    for sample in after:
        totals[sample.name, sample.labels.get("le")] += sample.value
    pairs = {(name, le): (name.replace("adapter_", ""), le) for name, le in totals if name.startswith("vllm:adapter_")}
    pairs = {ours: whole for ours, whole in pairs.items() if whole in totals}
    assert len(pairs) > 90 and [totals[key] for key in pairs] == pytest.approx([totals[key] for key in pairs.values()])


def test_the_log_line_has_the_id_and_the_version_that_the_models_route_gives(server, ask):
    lines = [ask(name, request_id="mine") for name in ("a", QUOTED, "base")]
    cards = {card["id"]: card for card in server.request("GET", "/v1/models").json()["data"]}
    expected = [*((name, cards[name]["digest"]) for name in ("a", QUOTED)), (None, None)]
    assert [(line["adapter"], line["version"]) for line in lines] == expected
    assert cards["a"]["digest"] != cards[QUOTED]["digest"] and cards["a"]["draft"] is None
    assert {line["id"] for line in lines} == {"cmpl-mine"}


def test_errors_are_counted_by_cause_and_invented_names_take_no_label(server, ask, root):
    before = server.samples()
    invented = [*(f"guess-{number}" for number in range(5)), "x" * 5000, "../a", "a/adapter_config.json", "a\0"]
    assert {(line["adapter"], line["cause"]) for line in map(ask, invented)} == {(None, "request")}
    root.rename(away := root.with_name("unmounted"))
    assert ask("guess")["status"] == 503
    away.rename(root)

    broken = ask("broken")
    assert (broken["status"], broken["adapter"], broken["cause"]) == (400, "broken", "adapter")
    assert "adapter_model.safetensors" in broken["error"]
    version = ask("changed")["version"]
    ask(QUOTED)
    ask("a")
    (root / "changed" / "adapter_model.safetensors").unlink()
    changed = ask("changed")
    assert (changed["status"], changed["cause"], changed["version"]) == (503, "adapter", version)
    bad_fields = [{"max_tokens": 10**6}, {"prompt": {}}, {"structured_outputs": {"regex": "("}}]
    assert [(line := ask("a", **fields))["cause"] for fields in bad_fields] == ["request"] * 3 and "error" not in line
    assert ask("late")["adapter"] == "late"

    after = server.samples()
    assert changes(before, after, "request_errors_total", cause="request")["a"] == 3
    assert changes(before, after, "request_errors_total") == {"(unknown)": 10, "broken": 1, "changed": 1, "a": 3}
    assert values(after, "requests_total").keys() - {""} == {"(unknown)", "(other)", "a", QUOTED, "broken", "changed"}


@pytest.mark.parametrize(
    ("route", "fields", "unserved_tool"),
    [
        ("/v1/responses", {"input": "w5", "max_output_tokens": 16}, {"type": "web_search"}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "w5"}], "max_tokens": 4},
            {"type": "web_search_20250305", "name": "web_search"},
        ),
    ],
)
def test_the_other_apis_are_counted_and_logged_by_adapter(server, ask, route, fields, unserved_tool):
    before = server.samples()
    lines = [ask("a", route, **fields | more) for more in ({}, {"stream": True}, {"tools": [unserved_tool]})]
    after = server.samples()
    assert [(line["adapter"], line["status"]) for line in lines] == [("a", 200), ("a", 200), ("a", 400)]
    assert lines[0]["id"].startswith(("resp_", "msg_"))
    assert changes(before, after, "time_to_first_token_seconds_count") == {"a": 2}
    assert changes(before, after, "request_errors_total", cause="request") == {"a": 1}


def test_the_cache_and_the_requests_settings_have_vllms_series(server, ask):
    expected = {"params_n": 3, "params_max_tokens": 5, "max_num_generation_tokens": 5, "generation_tokens": 15}
    before = {name: server.metric(f"request_{name}_sum") for name in expected}
    ask("base", n=3, max_tokens=5, temperature=1)
    assert {name: server.metric(f"request_{name}_sum") - before[name] for name in expected} == expected
    assert server.metric("cache_config_info", block_size="16", num_gpu_blocks="40", kv_cache_size_tokens="640") == 1


def test_a_scrape_has_the_other_replicas_series_even_beside_an_older_release(server, published):
    entry = json.loads(published["metrics"]["loopback"])
    peer = AdapterMetrics("base", "peer", 1)
    peer.count_request("elsewhere", None)
    published["metrics"]["peer"] = json.dumps(entry | {"text": "", "adapters": peer.snapshot()})
    published["metrics"]["older"] = json.dumps({"time": entry["time"], "text": ""})
    samples = server.samples()
    del published["metrics"]["peer"], published["metrics"]["older"]
    assert values(samples, "requests_total", engine="peer") == {"elsewhere": 1}


def test_an_idle_adapter_gives_its_label_to_a_new_one(monkeypatch):
    metrics = AdapterMetrics("base", "engine", 2, initial=["unused"])
    assert "unused" in {sample.labels["adapter"] for sample in parsed(metrics)}
    for name in ("a", "b", "c", "a"):
        metrics.count_request(name, None)
    assert values(parsed(metrics), "requests_total") == {"a": 2, "b": 1, "(other)": 1}
    monkeypatch.setattr(adapter_metrics, "IDLE_S", 0)
    metrics.count_request("c", None)
    assert values(parsed(metrics), "requests_total") == {"a": 2, "c": 1, "(other)": 1}
