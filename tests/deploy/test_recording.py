"""record_answers keeps a bounded sample of a server's answers, and `read_answers` reads it back."""

import errno
import json
import os
import shutil
import stat
import threading
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from outrider.api.adapters.source import digest_at
from outrider.api.adapters.store import AdapterStore
from outrider.api.engine.resolve import resolve
from outrider.api.outputs import CompletionOutput, RequestMetrics, RequestOutput
from outrider.api.recording import Answer, read_answers, recorder, writer
from outrider.api.recording.archive import Archive
from outrider.api.recording.recorder import Recorder
from outrider.core.errors import ConfigError, StorageError
from outrider.core.options import EngineOptions
from outrider.core.service_options import ServerOptions
from support import reference
from support.loopback import loopback_server
from support.remote_stores import running_bucket
from support.serving import eventually, serve_command


def tokenizer_json(*words):
    return Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, words[0])).to_str()


TOKENIZER = tokenizer_json("a", "b")


def replica(location, max_answers=64, model="tiny", tokenizer=TOKENIZER):
    """Returns a recorder whose thread has not been started, so that the test decides when it writes."""
    config = SimpleNamespace(options=SimpleNamespace(model=model), tokenizer_json=tokenizer)
    return Recorder(str(location), max_answers, config)


def add(to, prompt_ids, answer_ids=(1, 2), adapter=None, finish_reason="stop"):
    """Gives a recorder a finished request. `adapter` is both the name and the digest."""
    lease = adapter and SimpleNamespace(lora_request=SimpleNamespace(lora_name=adapter))
    request = SimpleNamespace(prompt_ids=tuple(prompt_ids), sampling=SimpleNamespace(temperature=0.0))
    prepared = SimpleNamespace(request=request, lease=lease, tokenizer_info=SimpleNamespace(vocab_size=10_000))
    sample = CompletionOutput(0, token_ids=list(answer_ids), finish_reason=finish_reason)
    to.add(prepared, RequestOutput("0", None, list(prompt_ids), [sample], RequestMetrics(0), finished=True), adapter)


def record(to, numbers, **request):
    """Writes one answer for each number, which is also its prompt."""
    for number in numbers:
        add(to, [number], **request)
    to.flush()


def numbers_in(location, adapter=None):
    return [answer.prompt_ids[0] for answer in read_answers(str(location), adapter, TOKENIZER)]


def files_under(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def fill_disk(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("outrider.api.recording.archive.os.fsync", fail)


def test_a_server_records_each_version_of_an_adapter_apart(zoo, target, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 3600)  # Only the shutdown writes.
    config = resolve(EngineOptions(model=target, dtype="float32", enable_lora=True)).config
    adapters = [shutil.copytree(zoo.adapter(target, seed=seed), tmp_path / "root" / str(seed)) for seed in (0, 1)]
    location = tmp_path / "answers"
    name = "../../modèle"
    loading = {"lora_root": str(tmp_path / "root"), "allow_runtime_lora_updating": True}
    tuned = []
    with loopback_server(model=target, record_answers=str(location), **loading) as server:
        plain = server.complete([5, 6], 4)
        settings = {"ignore_eos": True, "return_token_ids": True, "max_tokens": 5}
        events = list(server.events(prompt=[7], n=2, temperature=1.5, seed=1, **settings))
        assert server.post("/v1/completions", prompt=[8, 9], echo=True, max_tokens=0, logprobs=1).ok
        for folder in adapters:
            assert server.post("/v1/load_lora_adapter", lora_name=name, lora_path=folder.name, load_inplace=True).ok
            tuned.append(server.complete([5, 6], 6, model=name))

    assert "users' prompts and answers are stored" in caplog.text
    choices = [event["choices"][0] for event in events]
    sampled = [tuple(token for c in choices if c["index"] == index for token in c["token_ids"]) for index in (0, 1)]
    expected = [Answer((5, 6), tuple(plain), 0), *(Answer((7,), ids, 1.5) for ids in sampled)]
    assert read_answers(str(location), None, config.tokenizer_json) == expected
    for folder, token_ids in zip(adapters, tuned, strict=True):
        answers = read_answers(str(location), digest_at(str(folder), config), config.tokenizer_json)
        assert answers == [Answer((5, 6), tuple(token_ids), 0)]
    assert len(files_under(location)) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in [location, *location.rglob("*")]} == {0o600, 0o700}


@pytest.mark.slow
def test_an_answer_is_filed_under_the_adapter_that_wrote_it_if_that_was_replaced_during_the_wait(
    zoo, target, tmp_path, monkeypatch
):
    config = resolve(EngineOptions(model=target, dtype="float32", enable_lora=True)).config
    folder = shutil.copytree(zoo.adapter(target), tmp_path / "root" / "tuned")
    pin = AdapterStore.pin

    async def pin_after_a_replacement(store, lease):
        shutil.copytree(zoo.adapter(target, seed=1), folder, dirs_exist_ok=True)
        await store.load("tuned", str(folder), None, str(folder.parent), in_place=True)
        return await pin(store, lease)

    monkeypatch.setattr(AdapterStore, "pin", pin_after_a_replacement)
    location = str(tmp_path / "answers")
    with loopback_server(model=target, record_answers=location, lora_root=str(folder.parent)) as server:
        token_ids = server.complete([5, 6], 6, model="tuned")
    assert token_ids == reference.greedy(target, [5, 6], 6, folder)
    answers = read_answers(location, digest_at(str(folder), config), config.tokenizer_json)
    assert answers == [Answer((5, 6), tuple(token_ids), 0)]


def test_a_full_disk_stops_the_recording_and_not_the_serving(target, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 0.01)
    with loopback_server(model=target, record_answers=str(tmp_path)) as server:
        with monkeypatch.context() as patch:
            fill_disk(patch)
            server.complete([5], 3)
            eventually(lambda: server.metric("answer_recording_failures_total") >= 3)
            assert len(server.complete([6], 3)) == 3
            assert server.metric("recorded_answers_total") == 0
            assert not list(tmp_path.rglob("*.json"))
        eventually(lambda: server.metric("recorded_answers_total") == 2)
    assert caplog.text.count("No space left on device") == 1
    assert [path.suffix for path in files_under(tmp_path)] == [".json"]


def test_a_location_that_is_plainly_wrong_is_refused_at_start(target, tmp_path):
    (file := tmp_path / "file").touch()
    for location, cause in {file: "not a folder", file / "below": "Not a directory", "gs://data": "neither"}.items():
        with pytest.raises(ConfigError, match=cause), loopback_server(model=target, record_answers=str(location)):
            pass
    joining = replica(file)
    joining.check_location(joins=True)
    assert joining.num_failures == 1
    with pytest.raises(ConfigError, match="max_recorded_answers needs record_answers"):
        ServerOptions(model=target, max_recorded_answers=5)


def test_only_distinct_answers_that_ended_well_are_kept(tmp_path):
    one = replica(tmp_path)
    for finish_reason in ("abort", "error", "repetition", "length"):
        add(one, [1], [1, len(finish_reason)], finish_reason=finish_reason)
    add(one, [2], [7])
    record(one, [3] * 100)
    for token in range(100):
        add(one, [4], [token, token])
    one.flush()
    record(replica(tmp_path), [3])
    assert numbers_in(tmp_path) == [1, 3, *[4] * 8]


def test_a_long_prompt_keeps_its_start_and_its_end(tmp_path):
    one = replica(tmp_path)
    add(one, range(9000), range(5000))
    one.flush()
    assert read_answers(str(tmp_path), None, TOKENIZER) == [
        Answer((*range(512), *range(9000 - 1536, 9000)), tuple(range(2048)), 0)
    ]


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_newest_answers_are_kept_over_many_restarts(tmp_path, request, on_s3):
    location = tmp_path
    if on_s3:
        request.getfixturevalue("bucket")
        location = "s3://data/answers/"
    record(replica(location), [9999], adapter="quiet")
    for start in range(0, 150, 15):
        restarted = replica(location)
        restarted.check_location(joins=False)
        for first in range(start, start + 15, 5):
            record(restarted, range(first, first + 5))
    kept = numbers_in(location)
    assert 60 < len(kept) <= 64 and kept == list(range(150 - len(kept), 150))
    assert sum(name.size.num_answers for name in Archive(str(location)).files("base")) == len(kept)
    assert numbers_in(location, "quiet") == [9999]


def test_long_answers_are_bounded_by_their_tokens(tmp_path):
    record(replica(tmp_path, max_answers=8), range(8), answer_ids=range(1023))
    assert numbers_in(tmp_path) == [4, 5, 6, 7]


def test_many_adapters_are_bounded_together_in_memory_and_in_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SAMPLES_IN_STORAGE", 5)
    monkeypatch.setattr(recorder, "_PRUNE_ALL_EVERY_S", 0)
    (tmp_path / "notes.json").touch()
    one = replica(tmp_path, max_answers=2)
    for number in range(30):
        record(one, [number], adapter=f"tuned-{number}")
    assert len(list(tmp_path.glob("adapter-*"))) == 10 and (tmp_path / "notes.json").exists()
    assert numbers_in(tmp_path, "tuned-20") == [20]
    fill_disk(monkeypatch)
    for number in range(30):
        record(one, [number], adapter=f"later-{number}")
    assert (len(one._waiting), len(one._writer._open_files), len(one._recent)) == (4, 4, 2)


def test_answers_that_were_deleted_do_not_come_back(tmp_path):
    one = replica(tmp_path / "answers")
    record(one, [1])
    shutil.rmtree(tmp_path / "answers")
    record(one, [2])
    assert numbers_in(tmp_path / "answers") == [2]


def test_an_adapter_whose_subfolder_fails_does_not_hold_up_the_others(tmp_path):
    (tmp_path / "base").touch()
    one = replica(tmp_path)
    add(one, [1])
    record(one, [2], adapter="tuned")
    one.flush()
    assert numbers_in(tmp_path, "tuned") == [2] and one.num_failures == 2


def test_stalled_storage_holds_up_neither_requests_nor_the_shutdown(tmp_path, monkeypatch, caplog):
    stalled = threading.Event()
    released = threading.Event()
    monkeypatch.setattr(Archive, "write", lambda *_: (stalled.set(), released.wait()))
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 0.01)
    monkeypatch.setattr(recorder, "_CLOSE_TIMEOUT_S", 0.01)
    one = replica(tmp_path)
    one.start()
    add(one, [1])
    assert stalled.wait(60)
    add(one, [2])
    one.close()
    released.set()
    assert "The last answers were not recorded" in caplog.text


def test_a_file_that_is_replaced_during_a_read_loses_no_answer(tmp_path, monkeypatch):
    one = replica(tmp_path)
    record(one, [1])
    read = Archive.read

    def read_after_a_write(archive, name):
        record(one, [2])  # The second time, this is a repeat and writes nothing.
        return read(archive, name)

    monkeypatch.setattr(Archive, "read", read_after_a_write)
    assert numbers_in(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"version":1,', ""),
        lambda text: text.replace("[1,2]", "[1,-2]"),
        lambda text: text.replace("[1,2]", "[1,10000]"),
        lambda text: text.replace("[1,2]", "[]"),
        lambda text: text.replace("0.0", "Infinity"),
        lambda text: text.replace('"adapter_digest": null', '"adapter_digest": "other"'),
    ],
)
def test_a_damaged_file_is_left_out_with_a_warning(tmp_path, caplog, damage):
    for number in (1, 2):
        record(replica(tmp_path), [number])
    first = files_under(tmp_path)[0]
    first.write_text(damage(first.read_text()))
    assert numbers_in(tmp_path) == [2]
    assert f"{first} is damaged" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_is_read(tmp_path, encoding):
    record(replica(tmp_path), [1], adapter="è\ud800")
    [file] = files_under(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert numbers_in(tmp_path, "è\ud800") == [1]


def test_a_newer_version_is_refused_by_name(tmp_path):
    for number in (1, 2):
        record(replica(tmp_path), [number])
    first = files_under(tmp_path)[0]
    first.write_text('{"version": 2}')
    with pytest.raises(ConfigError, match=f"{first.name} has format version 2; this release reads 1"):
        numbers_in(tmp_path)


def test_answers_of_another_tokenizer_are_never_returned(tmp_path, caplog):
    record(replica(tmp_path, model="other", tokenizer=tokenizer_json("b", "a")), [1])
    with pytest.raises(ConfigError, match="recorded with the tokenizer of 'other'"):
        numbers_in(tmp_path)
    record(replica(tmp_path), [2])
    assert numbers_in(tmp_path) == [2] and "tokenizer of 'other'" in caplog.text


def test_a_location_without_the_adapters_answers_says_what_it_has(tmp_path):
    with pytest.raises(ConfigError, match=r"no answers of the base model\. Name the location"):
        numbers_in(tmp_path / "missing")
    one = replica(tmp_path)
    record(one, [1, 2], adapter="sql")
    record(one, [1])
    with pytest.raises(
        ConfigError, match=r"no answers of this adapter\. It holds 2 of the adapter 'sql', 1 of the base"
    ):
        numbers_in(tmp_path, "chat")


@pytest.mark.slow
def test_s3_is_refused_at_start_only_if_it_is_plainly_wrong(monkeypatch, bucket):
    with pytest.raises(ConfigError, match="NoSuchBucket"):
        replica("s3://missing/answers").check_location(joins=False)
    with running_bucket(monkeypatch) as failing:  # It has no PUT, and answers one with the status 501.
        one = replica("s3://data/answers")
        one.check_location(joins=False)
        record(one, [1])
        assert (one.num_recorded, one.num_failures) == (0, 2)
        failing.fault = (503, "SlowDown")
        with pytest.raises(StorageError, match="cannot read s3://data/answers"):
            numbers_in("s3://data/answers")


@pytest.mark.slow
@pytest.mark.starts_ray
def test_the_command_says_that_it_records_and_writes_the_last_answers_at_sigterm(target, tmp_path):
    log = tmp_path / "log"
    with serve_command([target, "--dtype", "float32", "--record-answers", "answers"], log) as server:
        token_ids = server.complete([5, 6], 4)
    assert f"answers are stored in {tmp_path / 'answers'}" in log.read_text()
    tokenizer = resolve(EngineOptions(model=target)).config.tokenizer_json
    assert read_answers(str(tmp_path / "answers"), None, tokenizer) == [Answer((5, 6), tuple(token_ids), 0)]
