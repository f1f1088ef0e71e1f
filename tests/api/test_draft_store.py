"""An adapter's draft is found beside it, read in the background and swapped, and a bad one never stops the adapter."""

import asyncio
import shutil
import threading

import pytest

from outrider import LLM, AdapterError, LoRARequest
from outrider.api.adapters import draft_reader, draft_store
from outrider.api.base import frontend_of
from support import local, reference
from support.fine_tunes import DRAFT_WEIGHTS, exact_draft, put, truncate, warnings_in, with_a_poor_shared_draft
from support.local import greedy, inside
from support.remote_stores import files_in, running_bucket, running_hub
from support.serving import eventually
from support.zoo import VOCAB, edit_json, prompt_ids, save_tokenizer

PROMPT = prompt_ids(9)
LENGTH = 9


@pytest.fixture(scope="module")
def adapter(zoo, target):
    return zoo.adapter(target)


@pytest.fixture(scope="module")
def exact(target, adapter):
    return exact_draft(target, adapter)


@pytest.fixture(scope="module")
def shared_llm(zoo, target):
    with local.start(LLM, target, **with_a_poor_shared_draft(zoo)) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    for name in shared_llm.list_loras():
        shared_llm.remove_lora(name)
    local.check_idle(shared_llm)
    eventually(lambda: not drafts_of(shared_llm).cache.drafts)


@pytest.fixture(scope="module")
def own_rate(target, adapter):
    """Runs a request, checks its text, and returns the acceptance of its own draft, or None if that did not propose."""
    expected = reference.greedy(target, PROMPT, LENGTH, adapter)

    def run(llm, request, may_be_plain=False):
        [output] = llm.generate([PROMPT], greedy(LENGTH), lora_request=request, use_tqdm=False)
        assert local.tokens([output]) == [expected] and (may_be_plain or output.metrics.speculation.num_drafts)
        return output.metrics.speculation.own_draft.acceptance_rate

    return run


@pytest.fixture
def reads(monkeypatch):
    """The paths of the drafts whose weights have been read."""
    paths = []
    read = draft_reader.read_draft
    monkeypatch.setattr(draft_reader, "read_draft", lambda *given: paths.append(given[1]) or read(*given))
    return paths


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def drafts_of(llm):
    return frontend_of(llm).adapters.drafts


def digest_of(llm, name):
    """Waits for the read of the name's draft, and returns its digest."""
    return frontend_of(llm).call(drafts_of(llm).wait_for(name)).result(60)


def test_names_have_their_own_drafts_and_equal_weights_are_held_once(llm, zoo, adapter, exact, own_rate, tmp_path):
    folder = put(tmp_path / "a", adapter, exact)
    inner = LoRARequest("inner", 1, folder)
    copied = LoRARequest("copied", 2, adapter, draft_path=exact)
    other = LoRARequest("other", 3, folder, draft_path=zoo.model(seed=8))
    for request in (inner, copied, other):
        llm.add_lora(request)
    assert len(drafts_of(llm).cache.drafts) == 2
    eventually(lambda: own_rate(llm, inner) == own_rate(llm, LoRARequest("copied", 2)) == 1)
    eventually(lambda: own_rate(llm, other) == 0)
    assert own_rate(llm, LoRARequest("none", 4, adapter)) is None


def test_a_request_starts_without_its_draft_and_gets_it_when_it_has_been_read(
    llm, target, adapter, exact, monkeypatch, tmp_path
):
    may_read = threading.Event()
    read = draft_reader.read_draft
    monkeypatch.setattr(draft_reader, "read_draft", lambda *given: may_read.wait(60) and read(*given))
    steps = iter(range(1000))

    async def read_after_two_steps(batch):
        if next(steps) == 2:
            may_read.set()
            await drafts_of(llm).wait_for("a")
        await asyncio.sleep(0.002)

    monkeypatch.setattr(inside(llm), "before_verify", read_after_two_steps)
    request = LoRARequest("a", 1, put(tmp_path / "a", adapter, exact))
    [output] = llm.generate([PROMPT], greedy(60), lora_request=request, use_tqdm=False)
    assert local.tokens([output]) == [reference.greedy(target, PROMPT, 60, adapter)]
    speculation = output.metrics.speculation
    assert 0 < speculation.own_draft.num_accepted_tokens == speculation.own_draft.num_draft_tokens
    assert speculation.own_draft.num_draft_tokens < speculation.num_draft_tokens


@pytest.mark.parametrize("how", ["load_inplace", "draft_path", *slow("id", "third id")])
def test_a_swap_changes_the_draft_and_keeps_the_slot_and_the_prefix_cache(
    llm, zoo, adapter, exact, own_rate, tmp_path, how
):
    folder = put(tmp_path / "a", adapter, zoo.model(seed=8))
    prompt = prompt_ids(40)
    for number in (1, 2) if how == "third id" else (1,):
        llm.generate([prompt], greedy(1), lora_request=LoRARequest("a", number, folder), use_tqdm=False)
    assert digest_of(llm, "a")
    num_loads = len(inside(llm).adapter_loads)

    if how != "draft_path":
        shutil.copyfile(exact / DRAFT_WEIGHTS, folder / "draft" / DRAFT_WEIGHTS)
    swaps = {
        "load_inplace": LoRARequest("a", 1, load_inplace=True),
        "draft_path": LoRARequest("a", 1, folder, draft_path=exact),
    }
    llm.add_lora(swaps.get(how, LoRARequest("a", 3, folder)))
    [output] = llm.generate([prompt], greedy(1), lora_request=LoRARequest("a", 1), use_tqdm=False)
    assert output.num_cached_tokens and len(inside(llm).adapter_loads) == num_loads
    eventually(lambda: own_rate(llm, LoRARequest("a", 1)) == 1)
    assert len(drafts_of(llm).cache.drafts) == 1


def test_an_untouched_draft_is_not_read_again(llm, adapter, exact, reads, tmp_path):
    folder = put(tmp_path / "a", adapter, exact)
    for number in (1, 2, 3):
        llm.add_lora(LoRARequest("a", number, folder))
    llm.add_lora(LoRARequest("a", 3, folder, load_inplace=True))
    assert len(reads) == 1


def unfit_drafts(zoo, adapter, exact):
    save_tokenizer(other_tokens := zoo.copy(exact), VOCAB, swap=(10, 11))
    return {
        "vocabulary size of 200": zoo.model(vocab_size=200),
        "width": zoo.model(hidden_size=32),
        "another tokenizer": other_tokens,
        "is a LoRA adapter": adapter,
    }


def test_an_unfit_draft_is_refused_if_it_is_named_and_passed_over_if_it_is_found(
    llm, zoo, adapter, exact, own_rate, tmp_path, caplog
):
    llm.add_lora(LoRARequest("a", 1, adapter, draft_path=exact))
    before = digest_of(llm, "a")
    for cause, draft in unfit_drafts(zoo, adapter, exact).items():
        for name in ("a", "new"):
            with pytest.raises(AdapterError, match=cause) as raised:
                own_rate(llm, LoRARequest(name, 1, adapter, draft_path=draft))
            assert str(draft) in str(raised.value) and "outrider-draft-" not in str(raised.value)
        assert own_rate(llm, LoRARequest(cause, 1, put(tmp_path / cause, adapter, draft))) is None
        assert cause in warnings_in(caplog)[-1].rpartition("/draft': ")[2]
    assert digest_of(llm, "a") == before and "new" not in llm.list_loras()


def test_a_named_draft_is_refused_even_if_its_check_is_slow(llm, zoo, adapter, monkeypatch):
    monkeypatch.setattr(draft_store, "_CHECK_TIMEOUT_S", 0)
    with pytest.raises(AdapterError, match="width"):
        llm.add_lora(LoRARequest("a", 1, adapter, draft_path=zoo.model(hidden_size=32)))


DAMAGE = {
    "cannot read": lambda draft: truncate(draft / DRAFT_WEIGHTS),
    "no config.json": shutil.rmtree,
    "has no weights": lambda draft: (draft / DRAFT_WEIGHTS).unlink(),
    "not valid JSON": lambda draft: truncate(draft / "config.json"),
    "cannot load the tokenizer": lambda draft: truncate(draft / "tokenizer.json"),
}


@pytest.mark.parametrize("cause", [*list(DAMAGE)[:1], *slow(*list(DAMAGE)[1:])])
def test_a_damaged_draft_gives_one_warning_and_the_adapter_is_served(
    llm, zoo, adapter, exact, own_rate, reads, caplog, cause
):
    DAMAGE[cause](draft := zoo.copy(exact))
    before = llm.stats().num_draft_failures
    request = LoRARequest("a", 1, adapter, draft_path=draft)
    assert [own_rate(llm, request), digest_of(llm, "a"), own_rate(llm, request)] == [None] * 3
    [warning] = warnings_in(caplog)
    assert cause in warning and "outrider-draft-" not in warning
    assert llm.stats().num_draft_failures == before + 1 and len(reads) <= 1


@pytest.mark.slow
def test_a_draft_that_has_been_mended_is_taken_up(llm, adapter, exact, own_rate, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(draft_store, "_FIRST_RETRY_S", 0.001)
    folder = put(tmp_path / "a", adapter)
    (folder / "draft" / "training").mkdir(parents=True)
    request = LoRARequest("a", 1, folder)
    assert [own_rate(llm, request) for _ in range(3)] == [None] * 3
    shutil.copytree(exact, folder / "draft", dirs_exist_ok=True)
    eventually(lambda: own_rate(llm, request) == 1)
    assert len(warnings_in(caplog)) == 1


@pytest.mark.slow
def test_more_drafts_than_fit_do_not_displace_each_other_in_a_loop(
    engine, zoo, target, adapter, exact, own_rate, reads, monkeypatch, caplog
):
    monkeypatch.setattr(draft_store, "_MIN_HOST_CACHE", 1)
    monkeypatch.setattr(draft_store, "_HOST_CACHE_BYTES", 2 * (exact / DRAFT_WEIGHTS).stat().st_size)
    llm = engine(target, **with_a_poor_shared_draft(zoo), max_drafts=1)
    drafts = [zoo.copy(exact) for _ in range(3)]
    for number, draft in enumerate(drafts):
        edit_json(draft / "config.json", note=number)
    requests = [LoRARequest(f"a{n}", 1, adapter, draft_path=draft) for n, draft in enumerate(drafts)]
    for request in requests * 3:
        own_rate(llm, request)
        digest_of(llm, request.lora_name)
    assert reads == list(map(str, drafts)) and len(drafts_of(llm).cache.drafts) == 2

    monkeypatch.setattr(draft_store, "_DISPLACE_AFTER_S", 0)
    eventually(lambda: own_rate(llm, requests[0]) == 1)
    shutil.rmtree(drafts[1])  # This one has just made room, so it is missed when it is needed again.
    assert [own_rate(llm, requests[1]), digest_of(llm, "a1")] == [None, None]
    assert len(warnings_in(caplog)) == llm.stats().num_draft_failures == 1


@pytest.mark.parametrize("options", [{}, *slow({"speculative_config": {"method": "none"}})])
def test_an_engine_without_own_drafts_says_once_what_would_turn_them_on(
    engine, target, adapter, exact, reads, tmp_path, caplog, options
):
    llm = engine(target, enable_lora=True, **options)
    requests = [
        LoRARequest("a", 1, put(tmp_path / "a", adapter, exact)),
        LoRARequest("b", 2, adapter, draft_path=exact),
    ]
    outputs = llm.generate([PROMPT] * 2, greedy(LENGTH), lora_request=requests, use_tqdm=False)
    assert local.tokens(outputs) == [reference.greedy(target, PROMPT, LENGTH, adapter)] * 2
    [warning] = warnings_in(caplog)
    assert "set max_drafts" in warning and ('"method": "none"' in warning) == bool(options) and not reads


@pytest.mark.slow
def test_a_draft_does_not_count_towards_its_adapters_size(engine, zoo, target, adapter, exact, tmp_path):
    size = sum(map(len, files_in(adapter).values()))
    llm = engine(target, **with_a_poor_shared_draft(zoo), max_adapter_bytes=size)
    llm.add_lora(LoRARequest("a", 1, put(tmp_path / "a", adapter, exact)))
    assert digest_of(llm, "a")


@pytest.mark.slow
def test_a_draft_that_the_draft_actor_refuses_gives_one_warning(engine, zoo, target, adapter, exact, own_rate, caplog):
    llm = engine(target, enable_lora=True, speculative_config={"max_drafts": 2, "adaptive": False})
    eventually(lambda: own_rate(llm, LoRARequest("first", 1, adapter, draft_path=exact), may_be_plain=True))
    narrow = LoRARequest("narrow", 2, adapter, draft_path=zoo.model(hidden_size=32))
    eventually(lambda: own_rate(llm, narrow, may_be_plain=True) is None and warnings_in(caplog))
    assert own_rate(llm, narrow, may_be_plain=True) is None
    [warning] = warnings_in(caplog)
    assert "'narrow'" in warning and "width" in warning and llm.stats().num_draft_failures == 1


class Files(dict):
    """A bucket's objects, with a record of those that were asked for."""

    def __getitem__(self, name):
        self.fetched = [*getattr(self, "fetched", []), name]
        return super().__getitem__(name)


def remote_files(adapter, draft, prefix):
    training = {f"{prefix}draft/training/{name}": b"private" for name in ("config.json", DRAFT_WEIGHTS)}
    return files_in(adapter, prefix) | files_in(draft, f"{prefix}draft/") | training


@pytest.mark.parametrize(("sharded", "may_list"), [(False, True), (True, False)])
@pytest.mark.slow
def test_a_draft_is_read_and_swapped_on_s3(llm, zoo, target, adapter, monkeypatch, caplog, sharded, may_list):
    exact = exact_draft(target, adapter, sharded)
    llm.add_lora(LoRARequest("local", 1, adapter, draft_path=exact_draft(target, adapter)))
    with running_bucket(monkeypatch) as bucket:
        bucket.objects = Files(remote_files(adapter, zoo.model(seed=8), "a/") | files_in(adapter, "bare/"))
        bucket.may_list = may_list
        llm.add_lora(LoRARequest("a", 1, "s3://data/a"))
        assert digest_of(llm, "a") not in (None, digest_of(llm, "local"))
        del bucket.objects[f"a/draft/{DRAFT_WEIGHTS}"]
        bucket.objects.update(files_in(exact, "a/draft/"))
        llm.add_lora(LoRARequest("a", 1, load_inplace=True))
        llm.add_lora(LoRARequest("named", 1, adapter, draft_path="s3://data/a/draft/"))
        llm.add_lora(LoRARequest("bare", 1, "s3://data/bare"))
        assert digest_of(llm, "a") == digest_of(llm, "named") == digest_of(llm, "local")
        assert digest_of(llm, "bare") is None and not warnings_in(caplog)
        assert not [name for name in bucket.objects.fetched if "training" in name]


@pytest.mark.parametrize(("subfolder", "sharded"), [("", False), ("/v1", True)])
@pytest.mark.slow
def test_a_draft_on_the_hub_keeps_its_commit(llm, target, adapter, monkeypatch, tmp_path, caplog, subfolder, sharded):
    llm.add_lora(LoRARequest("local", 1, adapter, draft_path=exact_draft(target, adapter)))
    with running_hub(monkeypatch, tmp_path / "hub") as hub:
        files = remote_files(adapter, exact_draft(target, adapter, sharded), f"{subfolder}/".lstrip("/"))
        commit = hub.push("org/tuned", files)
        hub.push("org/bare", files_in(adapter))
        check = draft_reader.DraftReader.check

        def check_then_move_the_branch(reader, source):
            check(reader, source)
            hub.push("org/tuned", files_in(adapter))

        monkeypatch.setattr(draft_reader.DraftReader, "check", check_then_move_the_branch)
        llm.add_lora(LoRARequest("a", 1, f"org/tuned{subfolder}"))
        llm.add_lora(LoRARequest("named", 1, adapter, draft_path=f"org/tuned{subfolder}/draft@{commit}"))
        llm.add_lora(LoRARequest("bare", 1, "org/bare"))
    assert digest_of(llm, "a") == digest_of(llm, "named") == digest_of(llm, "local")
    assert digest_of(llm, "bare") is None and not warnings_in(caplog)
    assert not list((tmp_path / "hub").rglob("training"))


@pytest.mark.parametrize("value", ["", 3, b"draft"])
def test_a_draft_path_must_be_a_path(value):
    with pytest.raises(AdapterError, match="draft_path must be"):
        LoRARequest("a", 1, "adapter", draft_path=value)
