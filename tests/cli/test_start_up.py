"""What an engine and a server say while they start."""

import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from outrider import LLM, ConfigError
from outrider.cli.main import main
from outrider.core import logs
from outrider.core.cache_layout import CacheLayout
from outrider.core.config import SchedulerConfig
from outrider.core.model_spec import HubAccess, ModelSource
from outrider.core.options import SpeculativeConfig
from outrider.model import hub
from support.local import drafted_by
from support.serving import eventually, serve_command


@pytest.fixture(autouse=True)
def no_level_in_the_environment(monkeypatch):
    monkeypatch.delenv("OUTRIDER_LOGGING_LEVEL", raising=False)
    monkeypatch.delenv("VLLM_LOGGING_LEVEL", raising=False)


def test_an_llm_logs_its_summary_and_prints_nothing(in_process, target, caplog, capsys):
    options = {"dtype": "float32", "max_model_len": 64, "block_size": 16, "num_gpu_blocks_override": 14}
    options |= {"max_num_seqs": 5, "enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    with LLM(target, speculative_config=drafted_by(target, 3), **options) as llm:
        assert caplog.messages == [
            f"kernels: {llm.info.kernels} on cpu, float32",
            "KV cache: 224 tokens, enough for 3 requests of max_model_len=64; up to 5 sequences at once",
            f"proposer: draft_model {target}, adapters' own drafts; a fixed length of up to 3 tokens",
            "adapters: 2 slots of rank up to 8",
        ]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("layout", "expected"),
    [(CacheLayout(1), 10), (CacheLayout(1, 1, window=32), 4), (CacheLayout(1, state_bytes=1), 2)],
    ids=["full", "sliding", "recurrent"],
)
def test_the_pool_that_fills_first_limits_the_full_length_requests(layout, expected):
    speculation = SpeculativeConfig(num_speculative_tokens=1)
    config = SchedulerConfig(
        100, 16, 160, 32, 512, True, 0, speculation, layout=layout, num_window_blocks=12, num_states=2
    )
    assert config.num_full_requests == expected


@pytest.mark.parametrize("variable", ["OUTRIDER_LOGGING_LEVEL", "VLLM_LOGGING_LEVEL"])
def test_the_environment_sets_the_level(monkeypatch, capsys, caplog, variable):
    monkeypatch.setenv(variable, "loud")
    assert main(["generate", "hi"]) == 2
    assert f"{variable}='loud' is not one of DEBUG, INFO" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=variable):
        LLM("unused")
    monkeypatch.setenv(variable, "warning")
    logs.configure_logging()
    with logs.phase("loading"):
        assert not caplog.text and logs.rays_logging_level() == "WARNING"
    monkeypatch.setenv(variable, "debug")
    assert logs.rays_logging_level() == "INFO"


def test_a_program_gets_each_line_once_before_and_after_it_configures_logging():
    script = """
import logging
from outrider.core.logs import configure_logging, logger
configure_logging()
configure_logging()
logger.info("one")
logging.basicConfig(format="mine: %(message)s")
logger.info("two")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("", "outrider: one\nmine: two\n")


def test_a_slow_phase_is_logged_again(monkeypatch, caplog):
    monkeypatch.setattr(logs, "_REMIND_EVERY_S", 0.01)
    logs.configure_logging()
    with logs.phase("loading"):
        eventually(lambda: len(caplog.messages) > 1)
    assert caplog.messages[0] == "loading" and caplog.messages[1].startswith("still loading, after")


class OneFileHub(BaseHTTPRequestHandler):
    """A hub whose every repository holds only model.safetensors."""

    size = 25_000_000

    def do_HEAD(self):
        is_found = self.path.endswith("/model.safetensors")
        self.send_response(200 if is_found else 404)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header(*(("ETag", "weights") if is_found else ("X-Error-Code", "EntryNotFound")))
        self.send_header("Content-Length", str(self.size * is_found))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(self.size))

    def log_message(self, *_):
        pass


def test_a_download_without_a_terminal_is_logged_in_whole_lines(monkeypatch, tmp_path, caplog, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("outrider.model.download_log._LOG_EVERY_S", 0)
    logs.configure_logging()
    with HTTPServer(("127.0.0.1", 0), OneFileHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        access = HubAccess(commit="0" * 40, cache_dir=str(tmp_path), endpoint=endpoint, offline=False, token="unused")
        try:
            [path] = hub.fetch_weights(ModelSource("team/model", access))
        finally:
            server.shutdown()
    assert path.stat().st_size == OneFileHub.size
    first, second, *_, last = [record.message for record in caplog.records if record.name.startswith("outrider")]
    assert first == "downloading model.safetensors"
    assert re.fullmatch(r"downloading model.safetensors: \d\d% of 25.0MB, .+B/s, .+ left", second)
    assert last.startswith("downloading model.safetensors: 100% of 25.0MB")
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_server_logs_its_progress_then_its_summary_then_its_url_and_nothing_of_rays(zoo, target, tmp_path):
    log = tmp_path / "log"
    with serve_command([target, "--lora-modules", f"sql={zoo.adapter(target)}", "--swap-space", 0], log):
        lines = log.read_text().splitlines()
    assert all(line.startswith("outrider: ") and line.isprintable() for line in lines), lines
    topics = " ".join(line.split()[1] for line in lines if not line.startswith("outrider: still "))
    assert re.fullmatch(r"starting .* loading .* kernels: KV proposer: adapters: serving", topics)
    assert "outrider: adapters: 'sql'; 1 slot of rank up to 16" in lines
    assert "outrider: These options have no effect in Outrider: swap_space" in lines
