"""Starts servers on Ray Serve, and gives the tests a client for any server. loopback.py starts one without Ray."""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

from outrider.deploy.serve import build_app

KEY = "sesame"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=90):
    """Polls until the condition is true, and returns its value. The time limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


class Server:
    """A client for a running server. `client` is OpenAI's own, and the methods send raw HTTP with the API key."""

    def __init__(self, url, process=None):
        self.url = url
        self.process = process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=240)

    def request(self, method, route, **settings):
        settings = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 240, **settings}
        return requests.request(method, self.url + route, **settings)

    def post(self, route, **body):
        return self.request("POST", route, json=body)

    def send_without_reading(self, **body):
        """Sends a completion request, and returns its open connection. Closing that is a client's disconnect."""
        address = urlsplit(self.url)
        connection = http.client.HTTPConnection(address.netloc)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        connection.request("POST", f"{address.path}/v1/completions", json.dumps(body), headers)
        return connection

    def send(self, route, data):
        """Posts `data` unchanged, labelled as JSON."""
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        return self.request("POST", route, data=data, headers=headers)

    def complete(self, prompt, max_tokens, **body):
        """Returns the token ids of a greedy completion."""
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
        response = self.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, **body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def events(self, route="/v1/completions", **body):
        """Yields the events of a streamed response, and fails if it does not end with [DONE]."""
        with self.request("POST", route, json={**body, "stream": True}, stream=True) as response:
            assert response.status_code == 200, response.text
            for line in response.iter_lines(chunk_size=None):
                if line == b"data: [DONE]":
                    return
                if line and not line.startswith(b":"):
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream was cut off")

    def samples(self):
        families = text_string_to_metric_families(self.request("GET", "/metrics", headers={}).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """Returns the sum of the metric's series that have these labels."""
        found = [s.value for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()]
        assert found, f"no series {name} {labels}"
        return sum(found)

    def engines(self):
        return {sample.labels["engine"] for sample in self.samples()}

    def models(self):
        return [model.id for model in self.client.models.list()]


@contextmanager
def running_serve():
    """Yields the address of a Serve proxy on the Ray that is connected."""
    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        serve.shutdown()


@contextmanager
def deployed(proxy, name, **args):
    """Deploys `build_app(args)` under the route prefix `name`, and yields a `Server` for it."""
    try:
        serve.run(build_app({"dtype": "float32", "drain_timeout_s": 5, **args}), name=name, route_prefix=f"/{name}")
        yield Server(f"{proxy}/{name}")
    finally:
        serve.delete(name)


@contextmanager
def serve_command(arguments, log):
    """Runs `outrider serve` as a user would, and stops it with SIGTERM."""
    port = free_port()
    command = [sys.executable, "-m", "outrider", "serve", *map(str, arguments), "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, cwd=log.parent) as process:
        try:
            eventually(lambda: process.poll() is not None or "outrider: serving" in log.read_text(), 400)
            assert process.poll() is None, log.read_text()
            yield Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()
