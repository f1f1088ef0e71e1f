"""Which adapter lies in which of the target's device slots."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(slots=True)
class _Slot:
    index: int
    users: int = 0
    loaded: bool = False


class AdapterSlots:
    """A slot is taken from an adapter only when no running sequence uses it."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # by digest, least recently used first

    def can_acquire(self, digest: str) -> bool:
        return digest in self._slots or sum(slot.users > 0 for slot in self._slots.values()) < self._num_slots

    def acquire(self, digest: str) -> int:
        if digest not in self._slots:
            index = len(self._slots)
            if index == self._num_slots:
                index = self._slots.pop(next(old for old, slot in self._slots.items() if not slot.users)).index
            self._slots[digest] = _Slot(index)
        self._slots[digest].users += 1
        return self._slots[digest].index

    def release(self, digest: str) -> None:
        self._slots[digest].users -= 1
        self._slots.move_to_end(digest)

    def is_loaded(self, digest: str) -> bool:
        return self._slots[digest].loaded

    def mark_loaded(self, digest: str) -> None:
        self._slots[digest].loaded = True

    def forget_weights(self) -> None:
        for slot in self._slots.values():
            slot.loaded = False

    def check_idle(self) -> None:
        if held := {slot.index: slot.users for slot in self._slots.values() if slot.users}:
            raise AssertionError(f"no request is live, but these adapter slots have users: {held}")
