"""Listen to what a tower exposes."""

from collections.abc import Collection, Mapping
from typing import Any

from turret.errors import TurretError, listed
from turret.objects.trees import map_tensors


class Finished(BaseException):
    """Stops a tower that has exposed all that is wanted. It is no Exception, so a tower will not catch it."""


class Capture:
    """Collects the `wanted` tensors, and substitutes the `given` ones."""

    def __init__(self, wanted: Collection[str], *, stop: bool = False, given: Mapping[str, Any] | None = None) -> None:
        self.wanted = wanted
        self.found: dict[str, Any] = {}
        self.seen: list[str] = []
        self.stop = stop
        self._given = given or {}

    def __call__(self, name: str, value: Any) -> Any:
        self.seen.append(name)
        value = self._given.get(name, value)
        if name in self.wanted and not (self.stop and name in self.found):  # a prediction keeps a name's first value
            self.found[name] = value if self.stop and self._is_last(name) else map_tensors(_copy, value)
            if self.stop and self._is_last(name):
                raise Finished
        return value

    def _is_last(self, name: str) -> bool:
        return all(other == name or other in self.found for other in self.wanted)

    def shortfall(self) -> str:
        """Say, for an error message, which wanted names are missing and which have been exposed."""
        absent = [name for name in self.wanted if name not in self.found]
        known = listed(list(dict.fromkeys(self.seen)), 40) or "nothing"
        return f"It has not exposed {listed(absent)}. It has exposed {known}."

    def unknown(self) -> TurretError:
        """The error for a tower that ended without exposing all that is wanted."""
        return TurretError(f"The tower has ended. {self.shortfall()} Name tensors with turret.expose.")


def _copy(tensor: Any) -> Any:
    return tensor.detach().clone()  # the tower may go on to change it in place
