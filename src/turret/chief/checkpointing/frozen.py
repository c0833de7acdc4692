"""Follow which parameters are still as the script has made them, so that a checkpoint can leave them out."""

from collections.abc import Collection

import torch

from turret import quantised
from turret.checkpoint.frozen import fingerprint, fingerprints, has_fingerprint, matching
from turret.chief.workers import Workers
from turret.state import touched
from turret.strategies.wrappers import parameters_of
from turret.tensors import plain_name
from turret.wrapped import parts


class FrozenWeights:
    def __init__(self, workers: Workers, *, keeps_originals: bool) -> None:
        """With `keeps_originals`, keep frozen weights on the chief for restarts, as a dead worker's shards are lost."""
        self._workers = workers
        self._keeps_originals = keeps_originals
        self._scripted: dict[str, str] = {}
        self.originals: dict[str, torch.Tensor] = {}

    def note_script(self) -> None:
        """Fingerprint the frozen parameters as the script made them. Call it before anything is loaded or trained."""
        state = self._workers.state
        entries, packed = quantised.entries(state.model), quantised.tensors(state.model)
        named = dict(state.model.named_parameters(remove_duplicate=False))
        groups = map(parameters_of, state.optimizers.values())
        stepped = {id(p): p for group in groups for p in group if p.requires_grad and has_fingerprint(p)}
        unfit = stepped.keys() | touched.ids_in(state.model)
        frozen = {
            plain_name(name): p
            for name, p in named.items()
            if id(p) not in unfit and entries.get(plain_name(name)) is p and has_fingerprint(p)
        }
        # The twin of a trained parameter may be as random as that: peft keeps a frozen copy of a new head.
        shapes = {parameter.shape for parameter in frozen.values()}
        twins = set(fingerprints({str(key): p for key, p in stepped.items() if p.shape in shapes}).values())
        self._scripted = {name: mark for name, mark in fingerprints(frozen).items() if mark not in twins}
        if not any(id(p) in unfit and quantised.is_quantised(p) for p in named.values()):
            self._scripted |= fingerprints({n: t for n, t in packed.items() if n in entries and has_fingerprint(t)})
        if self._keeps_originals:
            self.originals = self._workers.job.strategy.spare_copies(frozen)

    def note_checkpoint(self, left_out: Collection[str]) -> None:
        """Keep saving each parameter that the loaded checkpoint had to hold, even if the model had it already."""
        if left_out:
            self._scripted = {name: mark for name, mark in self._scripted.items() if name in left_out}

    def unchanged(self) -> dict[str, str]:
        """Return the fingerprints of the entries that have the script's bits now, and note the rest as touched."""
        model = self._workers.state.model
        packed = quantised.tensors(model)  # which are never sharded
        same = {name: self._scripted[name] for name in matching(self._scripted, packed)}
        first = {
            n: p
            for n, p in model.named_parameters()
            if plain_name(n) in self._scripted and not quantised.is_quantised(p)
        }
        bits = self._workers.checksums([name for name, p in first.items() if p.element_size() <= 8])
        now = {id(first[name]): fingerprint(first[name], number) for name, number in bits.items()}
        same |= {
            plain_name(name): now[id(parameter)]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if now.get(id(parameter), "") == self._scripted.get(plain_name(name))
        }
        named = model.named_parameters(remove_duplicate=False)
        changed = {id(p) for name, p in named if not parts(p, plain_name(name)).keys() <= same.keys()}
        touched.note(model, changed)
        return same
