"""A worker's pieces of a moving average of the weights."""

from collections.abc import Mapping

import torch

from turret.out_of_memory import as_turret_error
from turret.strategies.fully_sharded.model import ShardedModel
from turret.torch_internals import foreach_lerp_


class MovingAverage:
    """All methods are collective. Dicts go by the parameter's name, and only the chief's count."""

    def __init__(self, model: ShardedModel, dtypes: Mapping[str, torch.dtype]) -> None:
        """Start the averages of these parameters at their current values."""
        self._model, self._store = model, model.store
        self._shards = [shard for shard in model.shards if shard.name in dtypes]
        self._pieces: dict[str, torch.Tensor] = {}
        pieces = self._pieces
        self._table, self._dtypes = model.add_table(lambda shard: {"": pieces.get(shard.name)}), dtypes
        model.group.agree(self._make_room)

    def _make_room(self) -> None:
        store = self._store
        with as_turret_error(f"Worker {self._model.group.index}"):
            for shard in filter(lambda shard: shard.is_held, self._shards):
                room = store.empty_like(shard.own, self._dtypes[shard.name])
                self._pieces[shard.name] = store.put(room, store.fetch(shard.own))

    def take(self, wholes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Empty `wholes`, which holds the averages so far. Return a stand-in for each average."""
        self._store.wait()
        for shard in self._shards:
            whole = wholes.pop(shard.name, None)
            if own := shard.scatter(None if whole is None else {"": whole}):
                self._pieces[shard.name].copy_(own[""])
        return {s.name: self._model.stand_in(s, self._table, "", self._dtypes[s.name]) for s in self._shards}

    def move(self, share: float) -> None:
        """Move each average this `share` of the way to its parameter."""
        for block in self._model.blocks:
            self._model.group.beats += 1
            if shards := [shard for shard in block.shards if shard.name in self._pieces]:
                with self._store.changing() as fetch:
                    weights = [self._store.fetch(shard.own).to(self._dtypes[shard.name]) for shard in shards]
                    foreach_lerp_([fetch(self._pieces[shard.name]) for shard in shards], weights, share)

    def give_back(self) -> dict[str, torch.Tensor]:
        wholes = {}
        for shard in self._shards:
            if whole := shard.gather({"": self._pieces.pop(shard.name, None)}, self._model.folder):
                wholes[shard.name] = whole[""]
        return wholes
