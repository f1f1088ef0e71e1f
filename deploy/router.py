"""Tells Serve which replica gets a request. Serve sends this module to its proxies by value, so it imports only Ray.

Each process that calls the deployment has a router of its own. They agree because the replicas publish what they hold.
"""

import asyncio
import math
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from heapq import nlargest
from itertools import takewhile
from typing import Any
from zlib import crc32

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

HANDLE_METHODS = ("chat", "completions", "__call__")
RELAY_METHOD = "answer_relayed"

_MIN_PREFIX_CHARACTERS = 64  # This is about one KV block.
_MAX_PREFIX_CHARACTERS = 2**17
_MAX_MESSAGES = 256
_MAX_PREFIXES = 4096  # A replica remembers this many hashes, which cover a few hundred prompts.
_IDLE_SLOT_S = 10.0  # An adapter that has had no request for this long may be evicted to balance the load.
_MIN_BACKLOG = 64
_NUM_TRIES = 3
_MAX_TURN_WAIT_S = 0.7  # This is how long those tries take if the replica does not answer.
_RECENT_PER_REPLICA = 16  # An adapter's share of the traffic is taken over this many requests for each replica.
_HOT_SHARE = 4 / 3  # An adapter is hot if it has this many times its replicas' even share of the traffic.
_MIN_BURST = 3  # This many requests in a row for one adapter, all open at once, may evict from an idle replica.
_QUIET_S = 1.0  # They may do so only after this long without a request for another model.


@dataclass(frozen=True)
class Affinity:
    """What a router needs to know of a request."""

    model: str  # This is empty if the request names none.
    prefixes: tuple[int, ...]  # These hash ever longer beginnings of the prompt, and last the session, if there is one.


def _content_text(content: Any) -> str:
    """Returns a message's content as text, without what Anthropic's clients change from one turn to the next.

    They move `cache_control` to the latest block, and Claude Code puts a new billing label in each system prompt.
    """
    if not isinstance(content, list | tuple):
        return str(content)
    texts = (
        str(part.get("text", part.get("content", part.get("input"))) if isinstance(part, Mapping) else part)
        for part in content[:_MAX_MESSAGES]
    )
    return "".join(text for text in texts if not text.startswith("x-anthropic-billing-header:"))


def _pieces(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yields a request's prompt in parts: a chat's messages, a text, or token ids written as text."""
    messages = fields.get("messages", fields.get("input"))  # The second is the Responses API's.
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, list | tuple):
        if system := fields.get("system") or fields.get("instructions"):
            yield f"system:{_content_text(system)}"
        for message in messages[:_MAX_MESSAGES]:
            is_object = isinstance(message, Mapping)
            yield f"{message.get('role')}:{_content_text(message.get('content'))}" if is_object else str(message)
        return
    prompt = fields.get("prompt", fields.get("token_ids", ""))
    if isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]  # A request with several prompts follows its first.
    yield str(prompt[: _MAX_PREFIX_CHARACTERS // 4] if isinstance(prompt, list | tuple) else prompt)


def _hash(text: str, seed: int = 0) -> int:
    return crc32(text.encode(errors="surrogatepass"), seed)


def _prefix_hashes(pieces: Iterable[str], seed: int) -> Iterator[int]:
    """Hashes the text up to the end of each piece, and up to lengths that grow by half."""
    length = 0
    next_cut = _MIN_PREFIX_CHARACTERS
    for piece in pieces:
        start = length
        end = min(start + len(piece), _MAX_PREFIX_CHARACTERS)
        while length < end:
            cut = min(end, next_cut)
            seed = _hash(piece[length - start : cut - start], seed)
            length = cut
            if cut == next_cut:
                next_cut += next_cut // 2
            if length >= _MIN_PREFIX_CHARACTERS:
                yield seed


def affinity_of(request: Any, session_id: str = "") -> Affinity | None:
    """Reads a request's fields, or a pydantic object. It never raises, since refusing a request is a replica's job."""
    try:
        fields = request if isinstance(request, Mapping) else request.model_dump(exclude_unset=True)
        if not any(name in fields for name in ("messages", "input", "prompt", "token_ids")):
            return None
        model = str(fields.get("model") or "")[:4096]
        # The prefix cache keeps adapters and salts apart, and so do these hashes.
        seed = _hash(repr((model, fields.get("cache_salt"))))
        session = [_hash(f"session {session_id}", seed)] if session_id else []
        return Affinity(model, (*_prefix_hashes(_pieces(fields), seed), *session))
    except Exception:
        return None


class Holdings:
    """The adapters and prefixes of a replica's latest requests, which its slots and its prefix cache likely hold."""

    def __init__(self, num_slots: int = 1) -> None:
        self.num_slots = num_slots
        self.adapters: dict[str, float] = {}  # Each name maps to the time of its last request.
        self.prefixes: OrderedDict[int, None] = OrderedDict()

    def add_adapter(self, name: str, used_at: float) -> None:
        self.adapters[name] = max(used_at, self.adapters.get(name, used_at))
        if len(self.adapters) > self.num_slots:
            self.adapters = dict(nlargest(self.num_slots, self.adapters.items(), key=lambda item: item[1]))

    def add_prefixes(self, prefixes: Iterable[int]) -> None:
        for prefix in prefixes:
            self.prefixes[prefix] = None
            self.prefixes.move_to_end(prefix)
        while len(self.prefixes) > _MAX_PREFIXES:
            self.prefixes.popitem(last=False)

    def as_stats(self, num_open_prompts: int, max_num_seqs: int, base_names: list[str]) -> dict[str, Any]:
        """Returns what a replica publishes to the routers, as `ReplicaView.update` reads it."""
        return {
            "num_open_prompts": num_open_prompts,
            "max_num_seqs": max_num_seqs,
            "base_names": base_names,
            "num_slots": self.num_slots,
            "adapters": dict(self.adapters),
            "prefixes": array("I", self.prefixes).tobytes(),
        }


@dataclass(eq=False)
class ReplicaView:
    """One router's picture of a replica: what that has published, and what the router has sent it."""

    replica_id: str
    holdings: Holdings = field(default_factory=Holdings)
    published: Mapping[str, Any] = field(default_factory=dict)
    published_prefixes: frozenset[int] = frozenset()
    num_own_requests: int = 0  # This router's requests are counted as they start and end.
    num_other_prompts: int = 0  # The rest of the load is as old as the published figures.

    def update(self, stats: Mapping[str, Any]) -> None:
        if not stats or stats == self.published:
            return
        if stats["prefixes"] != self.published.get("prefixes"):
            self.published_prefixes = frozenset(array("I", stats["prefixes"]))
        self.published = stats
        self.num_other_prompts = max(0, stats["num_open_prompts"] - self.num_own_requests)
        self.holdings.num_slots = stats["num_slots"]
        for name, used_at in stats["adapters"].items():
            self.holdings.add_adapter(name, used_at)

    @property
    def load(self) -> int:
        return self.num_own_requests + self.num_other_prompts

    @property
    def has_backlog(self) -> bool:
        return bool(self.load >= max(_MIN_BACKLOG, self.published.get("max_num_seqs", 0)))

    @property
    def victim_used_at(self) -> float:
        """When the adapter that a new one would evict was last used. It is minus infinity if a slot is free."""
        adapters = self.holdings.adapters
        return -math.inf if len(adapters) < self.holdings.num_slots else min(adapters.values(), default=math.inf)

    def match(self, prefixes: tuple[int, ...]) -> int:
        """Returns the place, from 1, of the last of these hashes that the replica has seen, or 0."""
        for place in range(len(prefixes), 0, -1):
            if prefixes[place - 1] in self.holdings.prefixes or prefixes[place - 1] in self.published_prefixes:
                return place
        return 0


@dataclass(frozen=True)
class Recent:
    """What a router's latest requests say about the next one."""

    adapter_share: float  # This part of them had the same adapter.
    num_in_a_row: int  # This many of the last ones had it, the next one included.
    other_at: float | None  # The last of them for another model came at this time.
    has_miss: bool  # One of them had an adapter that no replica held.
    started_at: float  # The first of them came at this time.


def choose(
    views: list[ReplicaView], adapter: str | None, prefixes: tuple[int, ...], recent: Recent, now: float
) -> ReplicaView:
    """Returns the replica for a request.

    Loading an adapter on a second replica evicts one there, which must be loaded again in turn. So an adapter gets a
    second copy only if its traffic calls for one or a slot is spare, while a prefix always leaves a busy replica.
    """
    least = min(view.load for view in views)
    calm = [view for view in views if view.load <= 2 * least + 2]  # The others are busy.
    holders = [view for view in views if adapter is None or adapter in view.holdings.adapters]
    num_needed = recent.adapter_share * len(views) / _HOT_SHARE  # The adapter's traffic calls for this many replicas.
    is_alone = recent.other_at is None
    is_run = recent.num_in_a_row >= _MIN_BURST and (recent.other_at is None or recent.other_at < now - _QUIET_S)
    # While slots are short, an adapter's requests keep to one of its copies, so that the others are evicted.
    follows_load = adapter is None or num_needed > 1 or is_run or not recent.has_miss

    def rank(view: ReplicaView) -> bytes:
        """Orders the replicas for this adapter, in the same way in every router."""
        return sha256(repr((adapter, view.replica_id)).encode()).digest()

    def by_prefix(view: ReplicaView) -> tuple[int, int, bytes]:
        return -view.match(prefixes), view.load if follows_load else 0, rank(view)

    def by_victim(view: ReplicaView) -> tuple[float, bytes]:
        return view.victim_used_at, rank(view)

    if not holders:
        # The slots of all replicas act as one LRU cache, so unused adapters and spare copies are the first to go.
        return min((view for view in views if view in calm or not view.has_backlog), key=by_victim)
    calm_holders = [view for view in holders if view in calm]
    lightest = min(holders, key=lambda view: view.load)
    holder = min(calm_holders, key=by_prefix, default=lightest)
    if lightest.load == least:
        return holder
    other = min((view for view in calm if view.load < lightest.load), key=by_victim)  # It lacks the adapter.
    # A pause in all traffic makes no slot spare, since its adapter's requests are likely to resume with the others.
    has_spare_slot = other.victim_used_at < min(now - _IDLE_SLOT_S, recent.started_at)
    is_burst = is_run and lightest.load + 1 >= _MIN_BURST and not other.load
    if num_needed > len(holders) or is_burst:
        return other
    if calm_holders:
        return other if has_spare_slot and is_alone and not holder.match(prefixes) else holder
    return other if has_spare_slot or holder.has_backlog else holder


class Chooser:
    """Applies `choose` to a stream of requests, and remembers its choices, since the replicas publish with a delay."""

    def __init__(self) -> None:
        self.views: dict[str, ReplicaView] = {}
        self._recent: deque[tuple[str | None, float]] = deque()  # These are requests' adapters and times.
        self._num_since_miss = math.inf

    def update(self, stats_by_replica: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes the published figures of all live replicas, and forgets any other replica."""
        self.views = {name: self.views.get(name) or ReplicaView(name) for name in stats_by_replica}
        for name, view in self.views.items():
            view.update(stats_by_replica[name])
        self._recent = deque(self._recent, maxlen=_RECENT_PER_REPLICA * max(1, len(self.views)))

    def assign(self, affinity: Affinity, candidates: Iterable[str], now: float) -> str:
        """Returns the id of the replica that should take the request."""
        views = [self.views[replica_id] for replica_id in candidates]
        is_base = any(affinity.model in view.published.get("base_names", ()) for view in views)
        adapter = None if is_base else affinity.model or None
        is_miss = adapter is not None and not any(adapter in view.holdings.adapters for view in views)
        self._num_since_miss = 0 if is_miss else self._num_since_miss + 1
        self._recent.append((adapter, now))
        window = _RECENT_PER_REPLICA * len(self.views)
        is_same = [name == adapter for name, _ in reversed(self._recent)]
        num_in_a_row = sum(takewhile(bool, is_same))
        other_at = None if all(is_same) else self._recent[-1 - num_in_a_row][1]
        has_miss = self._num_since_miss < window
        recent = Recent(sum(is_same) / window, num_in_a_row, other_at, has_miss, self._recent[0][1])
        chosen = choose(views, adapter, affinity.prefixes, recent, now)
        chosen.holdings.add_prefixes(affinity.prefixes)
        if adapter is not None:
            chosen.holdings.add_adapter(adapter, now)
        return chosen.replica_id

    def count(self, replica_id: str, change: int) -> None:
        """Counts a request of this router's that has started (1) or ended (-1)."""
        if view := self.views.get(replica_id):
            view.num_own_requests = max(0, view.num_own_requests + change)


class LeastLoadedRouter(FIFOMixin, RequestRouter):
    """Chooses the replica with the fewest open requests, on whichever node it runs.

    Serve's own router first fills the replicas on the proxy's node. That saves a hop on the network, which is nothing
    beside the wait in an engine's queue. Without the mixin, Serve would route only one of the calls that a deployment
    makes at once for a request of its own, because they share an id.
    """

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns groups of candidates. Serve takes the shortest queue in the first group that has room."""
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # Serve then pauses between tries if all are busy.
            metadata = pending_request.metadata
            if not metadata.is_http_request and metadata.call_method in HANDLE_METHODS:
                # Serve does not tell a method these options of the handle that called it.
                pending_request.kwargs |= {"_is_streamed": metadata.is_streaming, "_session_id": metadata.session_id}
        return [candidate_replicas]


class AffinityRouter(LeastLoadedRouter):
    """Chooses an engine by a request's adapter and prompt. Of an HTTP request, a proxy's router sees neither."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._chooser = Chooser()
        self._unassigned: list[asyncio.Future[Any]] = []  # Each ends when Serve has given its request a replica.

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._chooser.update({replica.replica_id.unique_id: replica.routing_stats for replica in replicas})
        super().update_replicas(replicas)

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._chooser.count(replica_id.unique_id, 1)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._chooser.count(replica_id.unique_id, -1)

    async def _wait_for_turn(self, request: PendingRequest) -> None:
        """Waits until the earlier requests have been sent and counted.

        `FIFOMixin` gives a chosen replica to the oldest request, whichever it was chosen for. So while Serve probes one
        request's replica, the choice for the next would send it to a replica that lacks its adapter.
        """
        self._unassigned = [future for future in self._unassigned if not future.done()]
        if request.future not in self._unassigned:
            self._unassigned.append(request.future)
        earlier = self._unassigned[: self._unassigned.index(request.future)]
        if earlier and (timeout_s := request.created_at + _MAX_TURN_WAIT_S - time.time()) > 0:
            await asyncio.wait(earlier, timeout=timeout_s)
        await asyncio.sleep(0)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        everyone = await super().choose_replicas(candidate_replicas, pending_request)
        if pending_request is None or pending_request.metadata.is_http_request:
            return everyone
        await self._wait_for_turn(pending_request)
        replicas = {replica.replica_id.unique_id: replica for replica in self.curr_replicas.values()}
        metadata = pending_request.metadata
        # A replica that hands a request to a peer gives the peer's id as the session. An HTTP client cannot choose.
        wanted = replicas.get(metadata.session_id)
        if wanted is None and replicas:
            request = pending_request.args[0] if pending_request.args else pending_request.kwargs.get("request")
            if metadata.call_method == RELAY_METHOD:
                affinity = getattr(request, "affinity", None)
            else:
                affinity = affinity_of(request, metadata.session_id)
            if affinity is not None:
                wanted = replicas[self._chooser.assign(affinity, replicas, time.time())]
        # After a pause Serve probes a replica first, and gives it 0.1 s to answer. Each further try doubles that.
        return everyone if wanted is None else [[wanted]] * _NUM_TRIES + everyone
