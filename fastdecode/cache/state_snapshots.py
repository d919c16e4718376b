"""The recurrent states that were saved at block boundaries, by the key of the block that they follow. No tensors."""

from collections import OrderedDict


class StateSnapshots:
    """Allocates the state `slots`, and evicts the least recently used snapshot when none is free."""

    def __init__(self, slots: range) -> None:
        self._free_slots = list(reversed(slots))
        self._slots: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._slots

    def clear_slots(self) -> None:
        self._free_slots += self._slots.values()
        self._slots.clear()

    def get_slot(self, key: bytes) -> int:
        self._slots.move_to_end(key)
        return self._slots[key]

    def allocate_slot(self, key: bytes) -> int | None:
        """The slot to which the caller copies the state. None if it is already saved, or if there are no slots."""
        if key in self._slots or not (self._free_slots or self._slots):
            return None
        self._slots[key] = self._free_slots.pop() if self._free_slots else self._slots.popitem(last=False)[1]
        return self._slots[key]
