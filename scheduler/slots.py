"""Tracks which adapter is in each of the target's device slots, or is being loaded into it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.requests import AdapterRef, Request


@dataclass(frozen=True, slots=True, eq=False)
class AdapterLoad:
    """One transfer of an adapter into a slot. It is compared by identity, since the same one may be repeated."""

    slot: int
    adapter: AdapterRef
    name: str  # The request that caused the load has this name for the adapter. Only the statistics use it.


@dataclass(slots=True)
class _Slot:
    index: int
    name: str
    load: AdapterLoad | None  # This is None once the load has ended.
    users: int = 0


class AdapterSlots:
    """A slot is taken from an adapter only when no running sequence uses it, and no load is writing to it."""

    def __init__(self, num_slots: int, on_eviction: Callable[[str], None]) -> None:
        """`on_eviction` gets the name under which an evicted adapter was loaded."""
        self._on_eviction = on_eviction
        self._num_slots = num_slots
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # The least recently used digest is first.

    def assign(self, waiting: Iterable[Request]) -> list[AdapterLoad]:
        """Finds slots for the waiting requests' adapters, in their order, and returns the loads to start."""
        upcoming: dict[str, tuple[AdapterRef, str]] = {}
        for request in waiting:
            if request.adapter is not None:
                upcoming.setdefault(request.adapter.digest, (request.adapter, request.adapter_name))
                if len(upcoming) == self._num_slots:
                    break
        loads = []
        later = list(upcoming)
        for digest, (adapter, name) in upcoming.items():
            later.remove(digest)
            if digest in self._slots:
                continue
            # An adapter that is wanted too gives way only to an earlier request, and the last one first.
            unwanted = [old for old in self._slots if old not in upcoming]
            if (index := self._vacate([*unwanted, *reversed(later)])) is None:
                break
            loads.append(AdapterLoad(index, adapter, name))
            self._slots[digest] = _Slot(index, name, loads[-1])
        return loads

    def _vacate(self, candidates: list[str]) -> int | None:
        """Returns an empty slot, or else evicts the first of these adapters that is not in use."""
        if empty := set(range(self._num_slots)) - {slot.index for slot in self._slots.values()}:
            return min(empty)
        for digest in candidates:
            if (slot := self._slots.get(digest)) and not slot.users and not slot.load:
                self._on_eviction(slot.name)
                return self._slots.pop(digest).index
        return None

    def end_load(self, load: AdapterLoad, has_failed: bool = False) -> None:
        digest = load.adapter.digest
        # The slot has another load, or none, if the target was replaced since this one began.
        if digest in self._slots and self._slots[digest].load is load:
            self._slots[digest].load = None
            if has_failed:
                del self._slots[digest]

    def has_slot(self, digest: str) -> bool:
        return digest in self._slots

    def is_loaded(self, digest: str) -> bool:
        return digest in self._slots and self._slots[digest].load is None

    def acquire(self, digest: str) -> int:
        self._slots[digest].users += 1
        return self._slots[digest].index

    def release(self, digest: str) -> None:
        self._slots[digest].users -= 1
        self._slots.move_to_end(digest)

    def forget_weights(self) -> None:
        self.check_idle()
        self._slots.clear()

    def check_idle(self) -> None:
        if held := {slot.index: slot.users for slot in self._slots.values() if slot.users}:
            raise AssertionError(f"no request is live, but these adapter slots have users: {held}")
