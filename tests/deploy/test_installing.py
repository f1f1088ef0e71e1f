"""A trained draft is installed in its adapter whole or not at all, and a running server is told of it."""

import errno
import shutil
from types import SimpleNamespace

import pytest
import s3fs

from outrider.core.errors import ConfigError, EngineError, StorageError
from outrider.train.install import check_installable, install, installed_draft, swap
from support.loopback import loopback_server
from support.remote_stores import files_in
from support.serving import KEY, free_port

OLD = {"config.json": b"old", "model.safetensors": b"old weights", "vocab.json": b"old words"}
NEW = {"config.json": b"new", "model.safetensors": b"new weights", "tokenizer.json": b"new words"}
RETRAINED = NEW | {"model.safetensors": b"better weights"}


@pytest.fixture
def trained(tmp_path_factory):
    """Returns a function that writes files as a training run's output."""

    def write(files):
        folder = tmp_path_factory.mktemp("output")
        (folder / "training").mkdir()
        for name, content in (files | {"training/answers": b"private", ".config.json.partial": b"half"}).items():
            (folder / name).write_bytes(content)
        return folder

    return write


def draft_of(adapter):
    with installed_draft(str(adapter)) as folder:
        return folder and files_in(folder)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_draft_replaces_the_one_in_a_folder_which_is_kept(tmp_path, trained, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("outrider.train.install.ctypes.CDLL", lambda _: SimpleNamespace(renameat2=lambda *_: -1))
    assert draft_of(tmp_path) is None
    for files in (RETRAINED, OLD, NEW):
        install(trained(files), str(tmp_path))
        assert draft_of(tmp_path) == files
    assert files_in(tmp_path / "draft.previous") == OLD
    assert {path.name for path in tmp_path.rglob("*")} == {"draft", "draft.previous", *OLD, *NEW}


def test_a_linked_draft_is_replaced_and_not_written_through(tmp_path, trained):
    shared_draft = trained(OLD)
    (tmp_path / "draft").symlink_to(shared_draft)
    for files in (NEW, RETRAINED):
        install(trained(files), str(tmp_path))
    assert draft_of(tmp_path) == RETRAINED and OLD.items() <= files_in(shared_draft).items()


def test_a_failed_install_leaves_a_folder_as_it_was(tmp_path, trained, monkeypatch):
    install(trained(OLD), str(tmp_path))
    with pytest.raises(ConfigError, match="holds no draft"):
        install(trained({"model.safetensors": b"weights"}), str(tmp_path))
    new = trained(NEW)
    copy = shutil.copyfile

    def copy_until_full(source, destination):
        if source.name == "tokenizer.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy(source, destination)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(StorageError, match="No space left"):
        install(new, str(tmp_path))
    assert draft_of(tmp_path) == OLD and [path.name for path in tmp_path.iterdir()] == ["draft"]


@pytest.mark.slow
def test_s3_never_shows_a_mixture_as_a_draft_and_keeps_the_old_one_after_a_failure(bucket, trained, monkeypatch):
    def stored(prefix):
        keys = [item["Key"] for item in bucket.list_objects_v2(Bucket="data", Prefix=prefix).get("Contents", [])]
        return {key.removeprefix(prefix): bucket.get_object(Bucket="data", Key=key)["Body"].read() for key in keys}

    seen = []
    refused = []
    put_file = s3fs.S3FileSystem._put_file

    async def watched_put(store, source, destination, **settings):
        if destination in refused:
            raise OSError(errno.EIO, "S3 is down")
        await put_file(store, source, destination, **settings)
        seen.append(stored("sql/draft/"))

    monkeypatch.setattr(s3fs.S3FileSystem, "_put_file", watched_put)
    s3fs.S3FileSystem.clear_instance_cache()
    location = "s3://data/sql"
    bucket.put_object(Bucket="data", Key="sql/adapter_config.json", Body=b"{}")
    check_installable(location, None)
    assert draft_of(location) is None and list(stored("sql/")) == ["adapter_config.json"]
    install(trained(OLD), location)

    refused.append("data/sql/draft/tokenizer.json")
    with pytest.raises(StorageError, match=r"S3 is down\. The draft before it is kept"):
        install(trained(NEW), location)
    assert draft_of(location) == OLD
    refused.clear()
    install(trained(NEW), location)
    assert all(files in (OLD, NEW) or "config.json" not in files for files in seen)

    seen.clear()
    install(trained(RETRAINED), location)
    assert all(files in (NEW, RETRAINED) for files in seen)
    assert stored("sql/draft/") == RETRAINED and stored("sql/draft.previous/") == NEW


def test_a_place_that_cannot_take_a_draft_is_refused_before_training(zoo, target, tmp_path):
    adapter = str(zoo.copy(zoo.adapter(target)))
    with pytest.raises(ConfigError, match="on the hub"):
        check_installable("owner/adapter", None)
    with pytest.raises(ConfigError, match="there is no adapter"):
        check_installable(str(tmp_path / "missing"), None)
    with pytest.raises(ConfigError, match="must begin with http"):
        check_installable(adapter, "127.0.0.1:8000")
    with pytest.raises(EngineError, match="cannot reach the server"):
        check_installable(adapter, f"http://127.0.0.1:{free_port()}")
    without_route = loopback_server(model=target, lora_modules=[f"tuned={adapter}"])
    with without_route as server, pytest.raises(ConfigError, match="--allow-runtime-lora-updating"):
        check_installable(adapter, server.url)


@pytest.mark.slow
def test_a_server_that_would_not_use_the_installed_draft_is_reported(zoo, target, tmp_path):
    adapter = shutil.copytree(zoo.adapter(target), tmp_path / "sql")
    install(target, str(adapter))
    options = {"model": target, "lora_root": str(tmp_path), "allow_runtime_lora_updating": True}
    named = {"name": "named", "path": str(adapter), "draft_path": str(target)}
    with (
        loopback_server(lora_modules=[named], max_drafts=1, **options) as server,
        pytest.raises(ConfigError, match="the draft of 'named' from a draft_path"),
    ):
        check_installable(str(adapter), server.url)
    with (
        loopback_server(lora_modules=[f"sql={adapter}"], **options) as server,
        pytest.raises(EngineError, match="start it with --max-drafts"),
    ):
        swap(server.url, str(adapter))


@pytest.mark.slow
def test_a_swap_reloads_each_name_that_has_the_adapter_and_no_draft_path(zoo, target, tmp_path, monkeypatch):
    root = tmp_path / "root"
    adapter = shutil.copytree(zoo.adapter(target), root / "sql")
    shutil.copytree(adapter, root / "other")
    (link := tmp_path / "link").symlink_to(adapter)
    outside = zoo.copy(adapter)
    modules = [f"first={adapter}", f"second={adapter}", f"other={root / 'other'}", f"outside={outside}"]
    modules.append({"name": "named", "path": str(adapter), "draft_path": str(target)})
    options = {"lora_root": str(root), "lora_modules": modules, "allow_runtime_lora_updating": True}
    with loopback_server(model=target, api_key=KEY, max_drafts=1, **options) as server:
        monkeypatch.setenv("OUTRIDER_API_KEY", "wrong")
        with pytest.raises(ConfigError, match="OUTRIDER_API_KEY"):
            check_installable(str(adapter), server.url)
        monkeypatch.setenv("OUTRIDER_API_KEY", KEY)
        with pytest.raises(ConfigError, match="outside its lora_root"):
            check_installable(str(outside), server.url)
        names = server.models()
        check_installable(str(link), f"{server.url}/v1/")
        assert server.models() == names

        before = server.complete([5, 6], 8, model="first")
        shutil.copytree(zoo.adapter(target, seed=1), adapter, dirs_exist_ok=True)  # Other weights show in the text.
        install(target, str(adapter))
        assert swap(server.url, str(link)) == ["first", "second"]
        assert server.request("GET", "/v1/models/named").json()["draft_path"] == str(target)
        first, second, other = (server.complete([5, 6], 8, model=name) for name in ("first", "second", "other"))
        assert first == second != before == other

        (adapter / "adapter_config.json").write_text("{")
        with pytest.raises(EngineError, match=r"did not load 'first' again.*not valid JSON"):
            swap(server.url, str(adapter))
