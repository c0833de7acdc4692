"""Which places of the script's state have changed since the script built it, and who has changed them."""

from dataclasses import dataclass
from typing import Any

from turret.objects.assignments import Place
from turret.objects.fields import ORDER, Absent, is_a
from turret.objects.record import Difference, undo


@dataclass
class Entry:
    first: Difference  # the first change; its `old` is the script's value
    look: int  # the number of the check that found it. Changes found by one check may have been written together.
    step: int  # the step of that check
    is_narrow: bool  # whether that check covered no more than one call or one step
    repeats: bool = False  # whether a later check found it changed again
    by_callback: bool = False
    by_training: bool = False  # by a tower, a forward pass, an optimizer or a transform


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Place, Entry] = {}
        self._looks = 0

    def add(
        self, differences: list[Difference], step: int, *, by_callback: bool, is_narrow: bool = False
    ) -> list[Place]:
        """Enter the differences that one check has found, and return their places."""
        self._looks += 1
        places = []
        for each in differences:
            if each.old is Absent and each.place in self.entries and is_a(each.owner, dict):  # it is now the last key
                places += self.add([each._replace(key=ORDER, old=list(each.owner))], step, by_callback=by_callback)
            entry = self.entries.setdefault(each.place, Entry(each._replace(new=None), self._looks, step, is_narrow))
            entry.repeats |= entry.look != self._looks
            entry.by_callback |= by_callback
            entry.by_training |= not by_callback
            places.append(each.place)
        return places

    def add_restored(self, place: Place, owner: Any, old: Any, *, by_callback: bool) -> None:
        first = Difference(*place, owner, old, None)
        self.entries.setdefault(place, Entry(first, -1, 0, False, True, by_callback, not by_callback))

    def undo(self) -> list[Difference]:
        """Restore the script's original values. Return the writes to large data, which has no copy to restore."""
        entries, self.entries = self.entries, {}
        return undo([entry.first for entry in entries.values()])
