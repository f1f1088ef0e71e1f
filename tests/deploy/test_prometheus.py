"""Runs the dashboards' queries and the alert rules on a real Prometheus, which listens and scrapes on loopback only."""

import json
import math
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
import yaml

from support.local import ngram
from support.serving import eventually, free_port, serve_command

CHECKOUT = Path(__file__).parents[2]
RULES = CHECKOUT / "deploy" / "prometheus-alerts.yaml"
ODD_NAME = 'é "b\\:job_id:'


def program(name):
    path = os.pathsep.join([os.environ["PATH"], str(CHECKOUT / "build" / "prometheus" / "bin")])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name} on the path; see `make prometheus`")


def dashboard_queries():
    """Returns the queries of Outrider's dashboard and of vLLM's, with Grafana's variables filled in."""
    panels = json.loads((CHECKOUT / "deploy" / "grafana-dashboard.json").read_text())["panels"]
    ours = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    lines = Path(__file__).with_name("vllm_dashboard_queries.txt").read_text().splitlines()
    variables = {"model": "base", "model_name": "base", "adapter": ".*", "__rate_interval": "5m"}
    queries = [*ours, *(line for line in lines if not line.startswith("#"))]
    return [re.sub(r"\$(\w+)", lambda match: variables[match[1]], query) for query in queries]


@contextmanager
def scraping(prometheus, server, folder):
    """Starts Prometheus on the server's metrics, and yields a function that runs a query."""
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "outrider", "static_configs": [{"targets": [server.url.split("//")[1]]}]}],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def is_ready():
        assert process.poll() is None, "Prometheus has stopped"
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/-/ready").ok

    def query(text):
        response = requests.get(f"http://{address}/api/v1/query", {"query": text})
        assert response.ok, response.text
        return [row for row in response.json()["data"]["result"] if not math.isnan(float(row["value"][1]))]

    with subprocess.Popen([prometheus, *flags, "--log.level=warn"], cwd=folder) as process:
        try:
            eventually(is_ready)
            yield query
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.starts_ray
def test_every_panel_has_data_and_only_the_failing_adapter_fires_an_alert(zoo, target, tmp_path):
    prometheus = program("prometheus")
    for seed, name in enumerate(("a", ODD_NAME, "broken")):
        shutil.copytree(zoo.adapter(target, seed=seed), tmp_path / "root" / name)
    (tmp_path / "root" / "broken" / "adapter_model.safetensors").write_text("not weights")
    arguments = f"--model {target} --served-model-name base --num-replicas 2 --cpus-per-rank 1 --max-loras 1".split()
    arguments += ["--lora-root", tmp_path / "root", "--speculative-config", json.dumps(ngram(2))]
    log = tmp_path / "log"
    answers = []

    with serve_command(arguments, log) as server, scraping(prometheus, server, tmp_path) as query:

        def ask(model):
            body = {"prompt": [5, 6, 7] * 8, "max_tokens": 12, "temperature": 0, "logit_bias": {"5": 100}}
            answers.append(server.post("/v1/completions", model=model, **body).json())

        def has_data():
            with ThreadPoolExecutor(6) as threads:
                list(threads.map(ask, ["base", "a", ODD_NAME] * 2))
            empty[:] = [text for text in empty if not query(text)]
            print("These queries have no data yet:", empty)
            return not empty and len(query("sum by (engine) (vllm:adapter_requests_total) > 0")) == 2

        empty = dashboard_queries()
        eventually(has_data)
        assert not query('ALERTS{alertstate="firing"}')
        for _ in range(3):
            ask("broken")
        [alert] = eventually(lambda: query('ALERTS{alertstate="firing"}'))
        assert (alert["metric"]["alertname"], alert["metric"]["adapter"]) == ("OutriderAdapterFailing", "broken")
        eventually(lambda: query(f"sum(vllm:adapter_requests_total) == {len(answers)}"))
        counted = query("sum by (adapter) (vllm:adapter_requests_total) > 0")
        assert {row["metric"].get("adapter") for row in counted} == {None, "a", ODD_NAME, "broken"}
        names = set(re.findall(r"vllm:\w+", RULES.read_text()))
        assert [name for name in names if not query(name)] == []
        digests = {card.id: getattr(card, "digest", None) for card in server.client.models.list()}

    lines = [json.loads(line) for line in log.read_text().splitlines() if '"route"' in line]
    assert len(lines) == len(answers)
    logged = {line["id"]: (line["adapter"] or "base", line["version"]) for line in lines if line["status"] == 200}
    assert logged == {answer["id"]: (answer["model"], digests[answer["model"]]) for answer in answers[:-3]}


@pytest.mark.slow
def test_promtool_accepts_the_rules_and_an_alert_ends_when_its_adapter_recovers(tmp_path):
    promtool = program("promtool")
    subprocess.run([promtool, "check", "rules", RULES], check=True)
    series = {
        'vllm:adapter_requests_total{adapter="sql"}': "0+100x30",
        'vllm:adapter_request_errors_total{adapter="sql", cause="engine"}': "0+0x9 50+50x5 300+0x14",
        'vllm:adapter_requests_total{adapter="busy"}': "0+100x30",
        'vllm:adapter_request_errors_total{adapter="busy", cause="engine"}': "0+1x30",
    }
    firing = 'count by (adapter) (ALERTS{alertname="OutriderAdapterFailing"})'
    expected = {"9m": [], "15m": [{"labels": '{adapter="sql"}', "value": 1}], "25m": []}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": firing, "eval_time": at, "exp_samples": rows} for at, rows in expected.items()],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yaml"], check=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_pod_monitor_scrapes_serves_port_on_the_head_alone(device):
    folder = CHECKOUT / "deploy" / "kuberay"
    monitor = yaml.safe_load((folder / "podmonitor.yaml").read_text())["spec"]
    cluster = yaml.safe_load((folder / f"rayservice-{device}.yaml").read_text())["spec"]["rayClusterConfig"]
    head, worker = (group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert head["metadata"]["labels"] == monitor["selector"]["matchLabels"] and "metadata" not in worker
    serve_port = worker["spec"]["containers"][0]["readinessProbe"]["httpGet"]["port"]
    assert monitor["podMetricsEndpoints"][0]["relabelings"][0]["replacement"] == f"$1:{serve_port}"
