"""The server gives adapters their drafts, keeps a client's drafts under the root, and swaps them on every replica."""

import asyncio
import json
import shutil
from collections import defaultdict
from functools import partial

import pytest
from safetensors.torch import save_file

from outrider import AdapterError
from outrider.api.adapters.registry import SharedRegistry
from outrider.core.service_options import LoraModule
from support import block_drafters, mtp, reference
from support.fine_tunes import DRAFT_WEIGHTS, exact_draft, put, truncate, warnings_in, with_a_poor_shared_draft
from support.loopback import loopback_server
from support.serving import deployed, eventually
from support.speculators import load_tensors, save_eagle, save_mlp
from support.zoo import prompt_ids

PROMPT = prompt_ids(9)
LOAD = "/v1/load_lora_adapter"


@pytest.fixture(scope="module")
def adapter(zoo, target):
    return zoo.adapter(target)


@pytest.fixture(scope="module")
def exact(target, adapter):
    return exact_draft(target, adapter)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def replica(zoo, target, adapter, exact, root):
    """Starts a replica of one deployment."""
    modules = [json.dumps({"name": "listed", "path": str(adapter), "draft_path": str(exact)})]
    options = {"lora_root": str(root), "lora_modules": modules, "allow_runtime_lora_updating": True}
    return partial(
        loopback_server, defaultdict(dict).__getitem__, model=target, **options, **with_a_poor_shared_draft(zoo)
    )


@pytest.fixture(scope="module")
def server(replica):
    with replica() as server:
        yield server


def own_tokens(server, kind, adapter, **labels):
    """Returns how many tokens of the adapter's own draft were proposed (`draft`) or `accepted`."""
    name = f"vllm:spec_decode_own_{kind}_tokens_total"
    labels["adapter"] = adapter
    return sum(s.value for s in server.samples() if s.name == name and labels.items() <= s.labels.items())


@pytest.fixture(scope="module")
def own_rate(target, adapter):
    """Runs a request, checks its text, and returns the acceptance of its own draft, or None if that did not propose."""
    expected = reference.greedy(target, PROMPT, 9, adapter)

    def run(server, name):
        before = [own_tokens(server, kind, name) for kind in ("draft", "accepted")]
        assert server.complete(PROMPT, 9, model=name) == expected
        proposed = own_tokens(server, "draft", name) - before[0]
        return (own_tokens(server, "accepted", name) - before[1]) / proposed if proposed else None

    return run


def draft_path(server, name):
    return server.request("GET", f"/v1/models/{name}").json()["draft_path"]


@pytest.mark.slow
def test_listed_and_rooted_adapters_use_and_show_their_drafts(server, adapter, exact, root, own_rate):
    put(root / "rooted", adapter, exact)
    put(root / "bare", adapter)
    eventually(lambda: own_rate(server, "listed") == own_rate(server, "rooted") == 1)
    assert own_rate(server, "bare") is None and server.metric("spec_decode_draft_loads_total") >= 1
    shown = [draft_path(server, name) for name in ("listed", "rooted", "bare")]
    assert shown == [str(exact), str(root / "rooted" / "draft"), None]
    assert server.post("/v1/completions", model="rooted/draft", prompt=PROMPT).status_code == 404


def test_the_route_refuses_a_bad_draft_and_the_old_one_keeps_serving(server, zoo, adapter, exact, root, own_rate):
    folder = put(root / "kept", adapter, exact)
    assert server.post(LOAD, lora_name="kept", lora_path="kept").ok
    shutil.copytree(zoo.model(hidden_size=32), root / "narrow")
    put(root / "holds-narrow", adapter, root / "narrow")
    truncate(folder / "draft" / DRAFT_WEIGHTS)
    for body, cause in [
        ({"draft_path": "narrow"}, "width"),
        ({"draft_path": "missing"}, "no config.json"),
        ({"draft_path": "kept/draft"}, "cannot read"),
        ({"draft_path": ""}, "not empty"),
        ({"lora_path": "holds-narrow"}, "width"),
        ({"lora_path": "kept"}, "cannot read"),
    ]:
        response = server.post(LOAD, **{"lora_name": "kept", "lora_path": "kept", "load_inplace": True, **body})
        error = response.json()["error"]
        assert (response.status_code, [error["param"]]) == (400, [*body]) and cause in error["message"]
    eventually(lambda: own_rate(server, "kept") == 1)

    before = server.metric("spec_decode_draft_failures_total")
    assert server.post(LOAD, lora_name="damaged", lora_path="kept").ok
    assert own_rate(server, "damaged") is None and server.metric("spec_decode_draft_failures_total") == before + 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mlp_speculator", "eagle3", "dflash", "mtp"])
def test_the_route_refuses_a_speculator_whose_tensors_do_not_fit_its_config(zoo, target, tmp_path, method):
    good = tmp_path / "good"
    if method == "dflash":
        target = block_drafters.FOLDER / "target"
        shutil.copytree(block_drafters.FOLDER / "zlab-dflash", good)
    elif method == "mtp":
        target = zoo.model("qwen3.5")
        mtp.Head(target).save_alone(good)
    else:
        (save_eagle if method == "eagle3" else save_mlp)(good, target)
    tensors = load_tensors(good)
    name = next(name for name in sorted(tensors) if "proj" in name)
    bad = shutil.copytree(good, tmp_path / "bad")
    save_file(tensors | {name: tensors[name][1:]}, bad / DRAFT_WEIGHTS)
    put(tmp_path / "a", zoo.adapter(target))
    options = {"lora_root": str(tmp_path), "allow_runtime_lora_updating": True, "max_drafts": 1}
    with loopback_server(model=str(target), **options) as server:
        assert server.post(LOAD, lora_name="a", lora_path="a", draft_path="good").ok
        response = server.post(LOAD, lora_name="a", lora_path="a", draft_path="bad", load_inplace=True)
        assert response.status_code == 400 and f"misshapen tensors: {name}" in response.text
        assert draft_path(server, "a") == str(good)


@pytest.mark.parametrize("way_out", ["draft", "draft/config.json", f"draft/{DRAFT_WEIGHTS}", "index", "path"])
def test_a_clients_draft_stays_under_the_root(server, adapter, exact, root, own_rate, caplog, way_out):
    name = "out-" + way_out.replace("/", "-")
    messages = []
    for outside in (exact, exact.with_name("missing")):
        shutil.rmtree(root / name, ignore_errors=True)
        folder = put(root / name, adapter, None if way_out == "draft" else exact)
        if way_out == "index":
            (folder / "draft" / DRAFT_WEIGHTS).unlink()
            index = {"weight_map": {"lm_head.weight": str(outside / DRAFT_WEIGHTS)}}
            (folder / "draft" / f"{DRAFT_WEIGHTS}.index.json").write_text(json.dumps(index))
        elif way_out != "path":
            (folder / way_out).unlink(missing_ok=True)
            (folder / way_out).symlink_to(outside / way_out.removeprefix("draft").lstrip("/"))
        named = {"draft_path": str(outside)} if way_out == "path" else {}
        response = server.post(LOAD, lora_name="x", lora_path=name, **named)
        assert response.status_code == 400
        messages.append(response.text.replace(str(outside), ""))
    assert messages[0] == messages[1] and ("outside lora_root" in messages[0] or "not directly in" in messages[0])
    if way_out != "path":
        assert own_rate(server, name) is None and len(warnings_in(caplog)) == 1


@pytest.mark.slow
def test_a_link_to_a_draft_under_the_root_is_followed(server, adapter, exact, root, own_rate):
    shutil.copytree(exact, root / "v2")
    (put(root / "linked", adapter) / "draft").symlink_to("../v2")
    eventually(lambda: own_rate(server, "linked") == 1)


@pytest.mark.slow
def test_new_files_in_the_draft_folder_reach_every_replica(server, replica, zoo, adapter, exact, root, own_rate):
    folder = put(root / "swapped", adapter, zoo.model(seed=8))
    with replica() as other:
        eventually(lambda: own_rate(server, "swapped") == own_rate(other, "swapped") == 0)
        shutil.copyfile(exact / DRAFT_WEIGHTS, folder / "draft" / DRAFT_WEIGHTS)
        assert server.post(LOAD, lora_name="swapped", lora_path="swapped", load_inplace=True).ok
        eventually(lambda: own_rate(server, "swapped") == own_rate(other, "swapped") == own_rate(other, "listed") == 1)
        shutil.rmtree(folder / "draft")
        assert server.post(LOAD, lora_name="swapped", lora_path="swapped", load_inplace=True).ok
        assert own_rate(other, "swapped") is None and draft_path(other, "swapped") is None


@pytest.mark.slow
def test_an_unfit_listed_draft_fails_the_start(zoo, target, adapter):
    modules = [{"name": "a", "path": str(adapter), "draft_path": str(zoo.model(hidden_size=32))}]
    with (
        pytest.raises(AdapterError, match="width"),
        loopback_server(model=target, lora_modules=modules, **with_a_poor_shared_draft(zoo)),
    ):
        pytest.fail("the server has started")


def test_what_an_earlier_release_kept_on_the_head_is_still_found():
    entry = json.dumps({"path": "/a", "digest": "d+", "pinned_path": None, "checksums": {"adapter_config.json": "1"}})
    registration = asyncio.run(SharedRegistry({"a": entry}, {}, {}, {}).get("a"))
    assert (registration.path, registration.digest, registration.draft) == ("/a", "d+", None)
    # The entries are filed under a hash of this text.
    assert repr(LoraModule(name="a", path="/a")) == "LoraModule(name='a', path='/a', base_model_name=None)"


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_swap_reaches_the_running_streams_of_both_replicas(proxy, zoo, tmp_path):
    target = zoo.model(max_position_embeddings=8192)
    adapter = zoo.adapter(target)
    exact = exact_draft(target, adapter)
    folder = put(tmp_path / "a", adapter, zoo.model(seed=8))
    args = {"lora_root": str(tmp_path), "allow_runtime_lora_updating": True, "num_replicas": 2, "max_num_seqs": 4}
    args["num_ingress_replicas"] = 0  # Routing by adapter would keep so few streams on one replica.
    args |= with_a_poor_shared_draft(zoo)
    args["speculative_config"]["model"] = str(zoo.model(seed=7, max_position_embeddings=8192))
    with deployed(proxy, "swap", model=str(target), **args) as server:
        engines = eventually(lambda: len(found := server.engines()) == 2 and found)
        body = {"model": "a", "prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        streams = []
        texts = []
        while not all(own_tokens(server, "draft", "a", engine=engine) for engine in engines):
            if len(streams) < 4:
                streams.append(server.events(**body, max_tokens=8000))
                texts.append([])
            for stream, text in zip(streams, texts, strict=True):
                text += next(stream)["choices"][0]["token_ids"]

        def totals(engine):
            return [own_tokens(server, kind, "a", engine=engine) for kind in ("draft", "accepted")]

        assert all(accepted < 0.1 * proposed for proposed, accepted in map(totals, engines))
        shutil.copytree(exact, folder / "draft", dirs_exist_ok=True)
        assert server.post(LOAD, lora_name="a", lora_path="a", load_inplace=True).ok
        eventually(lambda: all(accepted > 200 for _, accepted in map(totals, engines)))

        # Each stream is read until it has shown steps in which a whole proposal was accepted.
        for stream, text in zip(streams, texts, strict=True):
            num_long = 0
            while num_long < 20:
                text += (token_ids := next(stream)["choices"][0]["token_ids"])
                num_long += len(token_ids) == 4
            stream.close()
        plain = server.complete(PROMPT, max(map(len, texts)), model="a", num_speculative_tokens=0)
        assert all(text == plain[: len(text)] for text in texts)
