"""Tests `outrider bench --suite serve` against a scripted server on loopback.

tests/deploy/test_openai_api.py runs it against a real one.
"""

import json
import signal
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from matplotlib.image import imread

from outrider.bench.serve.sending import send_run
from outrider.cli.main import main

KEY = "sesame"
TOKENS = {"choices": [{"delta": {"content": "two tokens"}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"completion_tokens": 4, "prompt_tokens": 3}}
# A prompt with one of these names gets these events. Any other gets a whole answer.
STREAMS = {
    "cut": [TOKENS],
    "crash": [TOKENS, {"error": {"message": "out of\nmemory\x1b[2J"}}],
    "abort": [TOKENS, {"choices": [{"delta": {}, "finish_reason": "abort"}]}, USAGE],
    "uncounted": [TOKENS, FINISH],
    "garbled": [[]],
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        with suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

    def refuse(self, status, message):
        self.reply(status, json.dumps({"error": {"message": message}}))

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        if prompt != "Say hello.":
            self.server.bodies.append((self.path, body))
        if prompt == "gather":
            self.server.barrier.wait(60)
        if prompt == "hang":
            self.server.closing.wait(60)
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.refuse(401, "wrong key")
        elif body["model"] not in self.server.models:
            self.refuse(404, f"no model {body['model']}")
        elif prompt == "full":
            self.refuse(429, "the queue is full")
        elif prompt != "drop":
            events = STREAMS.get(prompt, [TOKENS, TOKENS, FINISH, USAGE])
            self.reply(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events))


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 256
    models = ("base", "a", "b", "c")

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.closing = threading.Event()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OUTRIDER_API_KEY", KEY + "\n")
    with ScriptedServer() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.closing.set()
        running.shutdown()


@pytest.fixture
def bench(server, tmp_path):
    def run(prompts, *flags, status=0):
        (tmp_path / "prompts").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
        files = ["--prompts", tmp_path / "prompts", "--output", tmp_path / "out.json"]
        assert main(["bench", "--suite", "serve", "--url", f"one={server.url}", *map(str, [*files, *flags])]) == status
        text = (tmp_path / "out.json").read_text()
        assert KEY not in text
        return json.loads(text, parse_constant=pytest.fail)

    return run


def test_every_server_gets_the_same_requests_with_fresh_salts(bench, server, tmp_path, capsys):
    flags = ["--url", f"$_two$={server.url}/two/v1/", "--request-rate", "inf", 1000, 500, "--num-prompts", 6]
    flags += ["--lora-modules", "a", "b", "c", "--goodput", "ttft:60000", "--seed", 3, "--rounds", 2]
    flags += ["--extra-body", '{"temperature": 0.5, "repetition_penalty": null}', "--plot", tmp_path / "plot.png"]
    result = bench(["x", "y", "z"], *flags)

    assert (result["version"], result["suite"], list(result["rounds"]["one"])) == (1, "serve", ["500", "1000", "inf"])
    one, two = (
        [(own["arrival_s"], own["model"], own["case"]) for runs in rates.values() for run in runs for own in run]
        for rates in result["rounds"].values()
    )
    assert one == two and one[:6] != one[6:12]
    for route in ("/v1/chat/completions", "/two/v1/chat/completions"):
        received = [(body["model"], body["messages"][0]["content"]) for path, body in server.bodies if path == route]
        assert Counter(received) == Counter((model, "xyz"[case]) for _, model, case in one)
    assert len({body["cache_salt"] for _, body in server.bodies}) == 2 * 36
    assert all(body["temperature"] == 0.5 and "repetition_penalty" not in body for _, body in server.bodies)
    assert result["summary"]["one"]["rates"]["500"]["tokens_per_chunk"] == 2
    assert "within TTFT 60000 ms: 1000 requests/s, the highest that was tried" in capsys.readouterr().out
    assert imread(tmp_path / "plot.png").std() > 0


def test_requests_keep_arriving_while_the_server_answers_none(bench, server):
    server.barrier = threading.Barrier(110)  # This is more than a default connection pool holds.
    result = bench(["gather"], "--request-rate", 2000, "--num-prompts", 110)
    [records] = result["rounds"]["one"]["2000"]
    assert {own["error"] for own in records} == {None}
    assert min(own["chunk_times_s"][0] for own in records) > records[-1]["arrival_s"] == 110 / 2000


def test_the_wait_for_a_free_slot_counts_as_latency(bench):
    result = bench(["x"], "--max-concurrency", 1, "--num-prompts", 3)
    [[first, second, third]] = result["rounds"]["one"]["inf"]
    assert first["end_s"] < second["chunk_times_s"][0] and second["end_s"] < third["chunk_times_s"][0]
    assert result["summary"]["one"]["rates"]["inf"]["ttft_ms"]["median"] == 1000 * second["chunk_times_s"][0]


def test_each_kind_of_failure_is_counted_with_its_cause(bench, capsys):
    result = bench(
        ["fine", "full", "drop", *STREAMS], "--request-rate", 1000, "--num-prompts", 16, "--goodput", "e2el:60000"
    )
    figures = result["summary"]["one"]["rates"]["1000"]
    assert (figures["completed"], figures["failed"], figures["attainment"]) == (2, 14, 1 / 8)
    assert figures["output_throughput"] * figures["duration_s"] == pytest.approx(2 * 4)
    causes = ["429: the queue is full", "disconnected", "without a streamed finish_reason", "out of memory?[2J"]
    for cause in [*causes, "'abort'", "no usage", "not in OpenAI's form"]:
        assert [count for error, count in figures["errors"].items() if cause in error] == [2]
    printed = capsys.readouterr().out
    assert "4 failed for other causes" in printed and "none, since the lowest rate (1000) misses" in printed


def test_a_server_that_answers_nothing_is_an_error_after_the_files_are_written(bench, tmp_path, capsys):
    result = bench(["full"], "--num-prompts", 2, "--plot", tmp_path / "plot.svg", status=1)
    assert result["summary"]["one"]["rates"]["inf"]["failed"] == 2 and (tmp_path / "plot.svg").exists()
    assert "error: every request to one failed" in capsys.readouterr().err


def test_an_interruption_keeps_the_runs_that_every_server_had_finished(bench, server, monkeypatch, capsys):
    started = []

    async def interrupt_the_fourth_run(*arguments):
        started.append(arguments)
        if len(started) == 4:
            signal.raise_signal(signal.SIGTERM)  # Unlike SIGINT, a background job does not ignore it.
        return await send_run(*arguments)

    monkeypatch.setattr("outrider.bench.serve.run.send_run", interrupt_the_fourth_run)
    flags = ["--url", f"two={server.url}", "--request-rate", 500, 1000, "--num-prompts", 2, "--goodput", "ttft:60000"]
    result = bench(["x"], *flags, status=143)
    assert {name: list(rates) for name, rates in result["rounds"].items()} == {"one": ["500"], "two": ["500"]}
    printed = capsys.readouterr().out
    assert "was interrupted" in printed and "500 requests/s, the highest that was tried" in printed


@pytest.mark.slow
def test_a_request_that_hangs_fails_at_the_timeout(bench):
    figures = bench(["hang", "x"], "--num-prompts", 2, "--request-timeout", 3)["summary"]["one"]["rates"]["inf"]
    assert (figures["completed"], figures["errors"]) == (1, {"no complete answer within 3 s": 1})


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--api-key wrong", 1, "HTTP 401: wrong key (see --api-key)"),
        ("--model nobody", 1, "HTTP 404: no model nobody"),
        ("--lora-modules a b typo c", 1, "HTTP 404: no model typo"),
        ("--lora-modules a b a", 2, "--lora-modules names 'a' twice"),
        ("--request-rate 0", 2, "'0' is not a positive number"),
        ("--burstiness nan", 2, "'nan' is not a positive number"),
        ("--goodput itl:5", 2, "'itl:5' is not METRIC:MS"),
        ("--goodput ttft:5 ttft:6", 2, "two limits"),
        ("--goodput ttft:5 --attainment 99", 2, "at most 1"),
        ("--attainment 0.9", 2, "--attainment needs --goodput"),
        ("--lora-zipf 2", 2, "--lora-zipf needs --lora-modules"),
        ('--extra-body {"n":2}', 2, "cannot set 'n'"),
        ("--seed x", 2, "seed='x'"),
        ("--dtype float32", 2, "does not use --dtype"),
        ("--concurrency 8", 2, "does not use --concurrency"),
        ("--output /no/such/file", 2, "cannot write"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_measured(server, capsys, flags, status, cause):
    assert main(["bench", "--base-url", server.url, "--request-rate", "1000", *flags.split()]) == status
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("outrider: error: ") and cause in line and not server.bodies
