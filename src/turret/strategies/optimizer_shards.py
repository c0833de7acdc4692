"""The chief's view of optimizer state that may lie on other workers, and what callbacks see in its place."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

from torch.optim import Optimizer

from turret.strategies.moving import move_state


class OptimizerShards:
    """The base case: the chief has all of the state, so no method has anything to do."""

    def __init__(self) -> None:
        self.is_partial = False  # whether other workers now hold state that the chief lacks
        self.replaced: set[str] = set()  # the optimizers whose `state` a callback has assigned, loaded or cleared

    def note_update(self) -> None:
        """The optimizers are about to step, which outdates whatever has been gathered."""

    def note_gathered(self, *, for_callback: bool) -> None:
        """The other workers' state has arrived, on the chief's host."""

    def guard(self, *, may_write: bool) -> None:
        """A callback is about to run. Have its use of `optimizer.state` gather what is missing."""

    def unguard(self) -> None:
        """Give the optimizers their own `state` back."""

    def close(self) -> None:
        """Training has ended."""


class OwnedParameters(OptimizerShards):
    """The chief has the complete state of some parameters, in `optimizer.state`, and nothing of the others."""

    def __init__(
        self, optimizers: Mapping[str, Optimizer], gather: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.is_partial = True
        self._optimizers, self._gather, self._warn = optimizers, gather, warn
        self._stand_ins: dict[str, GatheredOnDemand] = {}
        # So that a callback which saves an optimizer saves all of it.
        self._hooks = [each.register_state_dict_pre_hook(lambda _: gather()) for each in optimizers.values()]

    def note_update(self) -> None:
        self.is_partial = True

    def note_gathered(self, *, for_callback: bool) -> None:
        self.is_partial = False
        if for_callback:
            move_state(self._optimizers.values(), self._warn, but_counts=True)

    def guard(self, *, may_write: bool) -> None:
        if may_write:
            self._stand_in(GatheredOnDemand)

    def _stand_in(self, kind: type["GatheredOnDemand"]) -> None:
        if self.is_partial and not self._stand_ins:
            for name, optimizer in self._optimizers.items():
                optimizer.state = self._stand_ins[name] = kind(optimizer.state, self._gather)  # type: ignore[assignment]

    def unguard(self) -> None:
        while self._stand_ins:
            name, stand_in = self._stand_ins.popitem()
            optimizer = self._optimizers[name]
            if optimizer.state is stand_in:  # type: ignore[comparison-overlap]
                optimizer.state = stand_in.own  # type: ignore[assignment]
            if stand_in.was_cleared or optimizer.state is not stand_in.own:  # type: ignore[comparison-overlap]
                self.replaced.add(name)

    def close(self) -> None:
        self.unguard()
        for hook in self._hooks:
            hook.remove()


class OwnedPieces(OwnedParameters):
    """The chief has only pieces, which its reducers keep. What is gathered stays on the host, as the weights do."""

    def note_gathered(self, *, for_callback: bool) -> None:
        self.is_partial = False

    def guard(self, *, may_write: bool) -> None:
        self._stand_in(AllOnDemand)


class GatheredOnDemand(MutableMapping[Any, Any]):
    """Stands in for a sharded `optimizer.state` during callbacks. Asking about a parameter gathers the rest."""

    def __init__(self, own: MutableMapping[Any, Any], gather: Callable[[], None]) -> None:
        self.own = own
        self.was_cleared = False  # which `own` cannot show if this worker's part is empty
        self._gather = gather

    def _complete(self) -> MutableMapping[Any, Any]:
        self._gather()
        return self.own

    def __getitem__(self, parameter: Any) -> Any:
        return self._complete()[parameter]

    def __setitem__(self, parameter: Any, state: Any) -> None:
        self._complete()[parameter] = state

    def __delitem__(self, parameter: Any) -> None:
        del self._complete()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._complete()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._complete())

    def __reduce__(self) -> Any:
        return self._complete().__reduce__()

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self._complete().get(parameter, default)

    # The next methods see only this worker's part, so that looking at it needs no memory for the rest.

    def __len__(self) -> int:
        return len(self.own)

    def items(self) -> ItemsView[Any, Any]:
        return self.own.items()

    def values(self) -> ValuesView[Any]:
        return self.own.values()

    def clear(self) -> None:
        self.was_cleared = True
        self.own.clear()


class AllOnDemand(GatheredOnDemand):
    """A stand-in for which any access gathers the state, since this worker has only pieces, kept elsewhere."""

    def __len__(self) -> int:
        return len(self._complete())

    def items(self) -> ItemsView[Any, Any]:
        return self._complete().items()

    def values(self) -> ValuesView[Any]:
        return self._complete().values()

    def clear(self) -> None:
        self._complete().clear()
