"""Track the state that callbacks keep in attributes and variables, unless they have their own `state_dict`."""

import zlib
from collections import Counter
from functools import partial
from types import FunctionType
from typing import Any

import torch

from turret.objects.assignments import Place, Root
from turret.objects.fields import is_a
from turret.objects.record import Difference, Record
from turret.objects.walking import is_writer
from turret.state.ledger import Ledger
from turret.state.schedules import within
from turret.state.train_state import TrainState


def _is_turrets(value: Any) -> bool:
    return value.__module__.partition(".")[0] == "turret"


def _name(code: Any) -> str:
    """Return a name for `code` that is the same when the script is run again, even if other callbacks are added."""
    while type(code) is partial:
        code = code.func
    name = getattr(code, "__qualname__", type(code).__qualname__)
    if type(code) is FunctionType and code.__name__ == "<lambda>":
        return f"{name} {zlib.crc32(ascii((code.__code__.co_names, code.__code__.co_freevars)).encode())}"
    return name


def roots(state: TrainState) -> dict[Root, Any]:
    found, seen = {}, Counter[str]()
    for callback in state.callbacks:
        if _is_turrets(type(callback)):
            own = [each for name, each in vars(callback).items() if name.startswith("on_")]
        else:
            own = [callback] if _is_turrets(type(callback).state_dict) else []
        for each in own:
            seen[name := _name(each)] += 1
            found[Root(name.rpartition(".")[2].partition(" ")[0], "callback", f"{name} {seen[name]}")] = each
    return found


class CallbackState:
    """Changes are checked only for a save, and around each hook's first call, in which files may be opened."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self.ledger = Ledger()
        self._record: Record | None = None
        self._called: set[tuple[int, str]] = set()
        self._known: list[Any] = []
        self.lasting: set[Place] = set()

    def begin(self, known: list[Any]) -> None:
        """Start recording. The `known` objects belong to the job, and are left out."""
        self._called = set()
        if own := roots(self._state):
            others = [each for each in self._state.callbacks if not any(each is root for root in own.values())]
            schedulers = [each for own in self._state.schedulers.values() for one in own for each in within(one)]
            self._record = Record(own, is_writer, known=[*known, *others, *schedulers]).take_digests()
        self._known = known

    def end(self) -> None:
        self.look(thorough=True)
        self._record = None

    def is_first_call(self, callback: object, event: str) -> bool:
        if (id(callback), event) in self._called or (
            _is_turrets(type(callback)) and f"on_{event}" not in vars(callback)
        ):
            return False
        self._called.add((id(callback), event))
        if roots(self._state).keys() != (self._record.roots if self._record else {}).keys():  # a callback was added
            called = self._called
            self.end()
            self.begin(self._known)
            self._called = called
        return True

    def look(self, *, thorough: bool = False, after: str | None = None) -> None:
        """Enter new changes in the ledger. What `on_exception` has written survives a restart.

        `after` names the event, if exactly one hook has been called since the last check.
        """
        if self._record:
            differences = self._record.differences(thorough=thorough)
            self._record.accept(differences)
            self._record.take_digests()
            own = [each for each in differences if not self._is_built_in(each)]
            for each in own if after == "exception" else ():
                self.ledger.entries.pop(each.place, None)
                self.lasting.add(each.place)
            self.ledger.add(
                [each for each in own if each.place not in self.lasting],
                self._state.step,
                by_callback=False,
                is_narrow=bool(after),
            )

    def _is_built_in(self, change: Difference) -> bool:
        """Whether the change is to a private attribute of a built-in callback that the user's class extends."""
        assert self._record is not None
        kind, name = type(self._record.roots[change.path[0]]), (*change.path, change.key)[1]
        return str(name).startswith("_") and sum(map(_is_turrets, kind.__mro__)) > 1

    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimizers that callbacks step themselves, as for a linear probe."""
        nodes = self._record.nodes if self._record else ()
        return {
            repr((tuple(path[0]), *path[1:])): value for path, value, *_ in nodes if is_a(value, torch.optim.Optimizer)
        }


def may_steer(state: TrainState) -> set[int]:
    """Return the `id` of each of the `roots` whose callback is not `readonly`, and so may change the training."""
    steering = [each for each in state.callbacks if not each.readonly]
    return {id(each) for callback in steering for each in (callback, *vars(callback).values())}
