"""Save the tensors and arrays that modules hold in plain attributes. The script may draw them anew in each run."""

from typing import Any

import numpy as np
import torch

from turret import quantised
from turret.chief.workers import Workers
from turret.objects.aliases import storage_of
from turret.objects.assignments import Assignment
from turret.objects.contents import fingerprint, is_large_map
from turret.objects.fields import WHOLE, find
from turret.objects.walking import is_writer, walk
from turret.state import stored
from turret.state.places import data_roots, module_roots
from turret.state.stored import Stored


def _is_plain(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return storage_of(value) is not None and not (value.requires_grad or value.is_meta)
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and not is_large_map(value)


class PlainTensors:
    def __init__(self, workers: Workers) -> None:
        """Create it while the model is still as the script has made it."""
        self._workers, model = workers, workers.state.model
        weights = set(map(storage_of, [*model.parameters(), *model.buffers()]))
        # bitsandbytes keeps its codes and scales in plain attributes too.
        codes = {tensor.data_ptr() for tensor in quantised.tensors(model).values()}
        data = {id(node.value) for node in walk(data_roots(workers.job), lambda each: each is model or is_writer(each))}
        self._found = {
            node.path: node.value
            for node in walk(module_roots(model), lambda each: id(each) in data or is_writer(each))
            if _is_plain(node.value)
            and not (
                torch.is_tensor(node.value) and (storage_of(node.value) in weights or node.value.data_ptr() in codes)
            )
        }

    def saved(self) -> list[Stored]:
        """Return a checkpoint's entries for those that are still in their place. The ledger has any that changed."""
        where, entries = module_roots(self._workers.state.model), self._workers.script.ledger.entries
        return [
            stored.with_value(Assignment(path, WHOLE, value), where, self._workers.devices[0]) | {"by training": True}
            for path, value in self._found.items()
            if find(where, path) is value and (path, WHOLE) not in entries
        ]

    def differing(self, saved: list[Stored]) -> list[Stored]:
        """Return the entries to load. A tensor that the script has dropped or reshaped is the script's."""
        where, found = module_roots(self._workers.state.model), []
        for entry in saved:
            own: Any = self._found.get(stored.place_of(entry)[0])
            then = stored.assignment_of(entry, where, {}, self._workers.devices[0]).value
            fits = type(own) is type(then) and (own.shape, own.dtype) == (then.shape, then.dtype)
            found += [entry] if fits and fingerprint(own) != fingerprint(then) else []
        return found
