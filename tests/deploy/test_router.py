"""Tests the router's choice without Ray. test_routing.py has real replicas."""

import asyncio
import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from outrider.api.openai.protocol import ChatBody
from outrider.deploy.router import Affinity, AffinityRouter, Chooser, Holdings, affinity_of

NOW = 1000.0
DOCUMENT = "A long document, which several questions begin with. " * 20


def stats(adapters=(), load=0, prompts=(), num_slots=2, used_at=NOW - 1):
    holdings = Holdings(num_slots)
    for name in adapters:
        holdings.add_adapter(name, used_at)
    for request in prompts:
        holdings.add_prefixes(affinity_of(request).prefixes)
    return holdings.as_stats(load, 4, ["base"])


def chooser_of(**replicas):
    chooser = Chooser()
    chooser.update(replicas)
    return chooser


def assign(chooser, session="", **request):
    return chooser.assign(affinity_of({"prompt": "", **request}, session), chooser.views, NOW)


def test_the_adapter_counts_first_then_the_prefix_and_then_the_load():
    asked = {"model": "x", "prompt": DOCUMENT + "Who?"}
    seen = [{"model": "x", "prompt": DOCUMENT + "When?"}]
    assert assign(chooser_of(a=stats("pq", prompts=seen), b=stats("xy", 2)), **asked) == "b"
    assert assign(chooser_of(a=stats("xq"), b=stats("xy", 2, seen)), **asked) == "b"
    assert assign(chooser_of(a=stats("xq", 1), b=stats("xy")), **asked) == "b"


@pytest.mark.parametrize("change", [{"model": "y"}, {"cache_salt": "mine"}, {"prompt": "Another " + DOCUMENT}])
def test_a_prefix_that_the_cache_cannot_share_does_not_attract(change):
    request = {"model": "x", "prompt": DOCUMENT}
    assert assign(chooser_of(a=stats("xy", 1, [request]), b=stats("xy")), **request) == "a"
    assert assign(chooser_of(a=stats("xy", 1, [request]), b=stats("xy")), **request | change) == "b"


@pytest.mark.parametrize("field", ["prompt", "token_ids"])
def test_token_ids_have_a_prefix_too(field):
    chooser = chooser_of(a=stats(), b=stats(load=1, prompts=[{field: list(range(100))}]))
    assert chooser.assign(affinity_of({field: [*range(90), 7, 7]}), chooser.views, NOW) == "b"


def test_an_anthropic_request_follows_its_system_prompt_whatever_its_label_and_cache_marks():
    def request(label, document, **marks):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {label}", document)]
        return {"system": system, "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **marks}]}]}

    marked = request("1", DOCUMENT, cache_control={"type": "ephemeral"})
    assert affinity_of(marked) == affinity_of(request("2", DOCUMENT))
    chooser = chooser_of(a=stats(prompts=[request("1", "Another " + DOCUMENT)]), b=stats(load=1, prompts=[marked]))
    assert assign(chooser, **request("2", DOCUMENT)) == "b"


def test_a_conversation_stays_with_its_earlier_turns_despite_a_shared_system_prompt():
    def chat(*turns):
        return {"messages": [{"role": "system", "content": DOCUMENT}, *({"role": "user", "content": t} for t in turns)]}

    chooser = chooser_of(a=stats(prompts=[chat("Cats?")]), b=stats(load=1, prompts=[chat("Dogs?")]))
    assert assign(chooser, **chat("Dogs?", "Why?")) == "b"
    assert affinity_of(ChatBody(**chat("Dogs?"))) == affinity_of(chat("Dogs?"))


def test_a_session_returns_to_its_replica_whatever_its_prompt():
    chooser = chooser_of(a=stats(load=1), b=stats())
    assert assign(chooser, "mine", prompt="one") == "b"
    chooser.update({"a": stats(prompts=[{"prompt": DOCUMENT}]), "b": stats(load=1)})
    assert assign(chooser, "mine", prompt=DOCUMENT) == "b"
    assert assign(chooser, "yours", prompt="one") == "a"


def test_a_prefix_leaves_a_busy_replica_and_the_base_model_takes_no_slot():
    request = {"model": "base", "prompt": DOCUMENT}
    chooser = chooser_of(a=stats("xy", 5, [request]), b=stats("pq", 1))
    assert assign(chooser, **request) == "b"
    assert set(chooser.views["b"].holdings.adapters) == set("pq")


@pytest.mark.parametrize(
    ("load", "other", "expected"),
    [
        (2, stats("p"), "a"),
        (20, stats("pq"), "a"),
        (3, stats("p"), "b"),
        (3, stats("pq", used_at=NOW - 60), "b"),
        (64, stats("pq"), "b"),
        (64, stats("pq", 40), "a"),
    ],
    ids=["calm", "every slot is in use", "a free slot", "an idle slot", "a backlog", "both have much to do"],
)
def test_an_adapter_leaves_a_busy_replica_only_for_a_spare_slot_or_a_backlog(load, other, expected):
    chooser = chooser_of(a=stats("xy", load), b=other)
    assign(chooser, model="base")  # The adapter is not alone in the traffic.
    assert assign(chooser, model="x") == expected


@pytest.mark.parametrize(("num_slots", "num_streams"), [(8, 2), (2, 4)], ids=["free slots", "every slot is in use"])
def test_a_few_streams_of_one_adapter_use_both_replicas(num_slots, num_streams):
    chooser = chooser_of(a=stats("xy", num_slots=num_slots), b=stats("pq", num_slots=num_slots))
    for _ in range(num_streams):
        chooser.count(assign(chooser, model="x"), 1)
    assert [view.load for view in chooser.views.values()] == [num_streams // 2] * 2


@pytest.mark.parametrize(("pause_s", "expected"), [(0.1, "aaa"), (2, "aab")])
def test_a_burst_evicts_from_an_idle_replica_only_if_the_other_traffic_has_paused(pause_s, expected):
    chooser = chooser_of(a=stats("xy"), b=stats("pq"))
    assign(chooser, model="p")
    for replica_id in expected:
        assert chooser.assign(Affinity("x", ()), chooser.views, NOW + pause_s) == replica_id
        chooser.count(replica_id, 1)


def test_two_clients_of_a_hot_adapter_use_both_replicas_although_their_prompt_is_the_same():
    chooser = chooser_of(a=stats("xy"), b=stats("pq"))
    chosen = ["a"]
    for _ in range(40):
        chooser.count(chosen[-1], 1)
        chosen.append(assign(chooser, model="x", prompt=DOCUMENT))
        chooser.count(chosen[-2], -1)
    assert Counter(chosen[-10:]) == {"a": 5, "b": 5}


def test_a_request_keeps_its_replica_while_serve_probes_it():
    deployment = DeploymentID("Outrider")

    def replica(name, adapters, delay_s):
        async def get_queue_len(deadline_s):
            await asyncio.sleep(delay_s)
            return 0

        fields = {"routing_stats": stats(adapters), "max_ongoing_requests": 9, "get_queue_len": get_queue_len}
        return SimpleNamespace(replica_id=ReplicaID(name, deployment), **fields)

    async def route(names):
        router = AffinityRouter(deployment, DeploymentHandleSource.REPLICA, use_replica_queue_len_cache=True)
        router.update_replicas([replica("slow", "xy", 0.02), replica("quick", "pq", 0)])
        requests = [
            PendingRequest([{"model": name, "prompt": ""}], {}, RequestMetadata("shared", "shared", call_method="chat"))
            for name in names
        ]
        for request in requests:
            request.created_at += 60  # A busy machine must not use up the time that a request may wait.
        return await asyncio.gather(*map(router._choose_replica_for_request, requests))

    assert [chosen.replica_id.unique_id for chosen in asyncio.run(route("xpyq"))] == ["slow", "quick"] * 2


def test_a_burst_after_a_pause_evicts_nothing():
    chooser = chooser_of(a=stats("xy"), b=stats("pq"))
    for name in "xpqy":
        assign(chooser, model=name)
    chooser.count("a", 5)
    assert chooser.assign(Affinity("x", ()), chooser.views, NOW + 60) == "a"


def test_a_hot_adapter_spreads_although_every_slot_is_in_use():
    chooser = chooser_of(a=stats("xy"), b=stats("pq"))
    for _ in range(60):
        chooser.count(assign(chooser, model="x"), 1)
    assert [view.load for view in chooser.views.values()] == [30, 30]


def test_a_new_adapter_takes_a_free_slot_or_else_the_one_that_was_used_longest_ago():
    assert assign(chooser_of(a=stats("xy", used_at=0), b=stats("p", 2)), model="new") == "b"
    assert assign(chooser_of(a=stats("xy"), b=stats("pq", 2, used_at=NOW - 2)), model="new") == "b"


def test_a_replica_that_has_yet_to_publish_gets_requests_and_a_lost_one_gets_none():
    chooser = chooser_of(a=stats("xy"), b={})
    assert assign(chooser, model="new") == "b"
    chooser.update({"b": {}})
    assert assign(chooser, model="x") == "b"


@pytest.mark.parametrize(
    "request_", [None, 7, "text", [], {}, {"prompt": None}, {"prompt": [[]]}, {"messages": [1], "model": ["\ud800"]}]
)
def test_a_malformed_request_is_still_routed(request_):
    chooser = chooser_of(a=stats())
    assert chooser.assign(affinity_of(request_) or Affinity("", ()), chooser.views, NOW) == "a"


@pytest.mark.parametrize("concurrency", [1, 8, 32])
@pytest.mark.parametrize("order", ["in turn", "random"])
@pytest.mark.parametrize("num_replicas", [2, 4])
def test_routers_that_learn_late_settle_on_one_slot_for_each_adapter(num_replicas, order, concurrency):
    """The adapters fill the slots exactly, and half way through, others take over the traffic.

    Two routers take 100 requests a second, and hear from the replicas four times a second.
    """
    rng = random.Random(0)
    replicas = {str(number): Holdings(8) for number in range(num_replicas)}
    routers = [Chooser(), Chooser()]
    open_requests = deque()
    hits = []
    for number in range(2400):
        now = number / 100
        if number % 25 == 0:
            loads = Counter(name for _, name in open_requests)
            for router in routers:
                router.update({name: held.as_stats(loads[name], 4, []) for name, held in replicas.items()})
        place = number if order == "in turn" else rng.randrange(8 * num_replicas)
        adapter = f"{number // 1200}-{place % (8 * num_replicas)}"
        router = rng.choice(routers)
        name = router.assign(Affinity(adapter, ()), replicas, now)
        hits.append(adapter in replicas[name].adapters)
        replicas[name].add_adapter(adapter, now)
        router.count(name, 1)
        open_requests.append((router, name))
        if len(open_requests) == concurrency:
            open_requests.rotate(rng.randrange(concurrency))
            router, name = open_requests.popleft()
            router.count(name, -1)
    assert min(sum(hits[600:1200]), sum(hits[1800:])) >= 0.97 * 600


def test_a_request_to_the_responses_route_goes_where_its_chat_would():
    rules = "Answer in one sentence. " * 8
    user = {"role": "user", "content": "Dogs?"}
    expected = affinity_of({"model": "a", "messages": [{"role": "system", "content": rules}, user]})
    assert expected.prefixes
    for given in ("Dogs?", [user]):
        assert affinity_of({"model": "a", "instructions": rules, "input": given}) == expected
