"""Record the objects reachable from some roots, and later find or undo all changes to them.

Finding that nothing has changed is one pass over `Views`. So it needs no budget, and is cheap enough for every tower
and every callback.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch

from turret import seeding
from turret.objects.contents import Content, digest
from turret.objects.fields import (
    LEAVES,
    ORDER,
    WHOLE,
    Absent,
    Path,
    assign,
    fields,
    get,
    is_a,
    is_name,
    same,
    spelled,
)
from turret.objects.views import Views, views_of
from turret.objects.walking import LARGE, Large, Node, Skip, walk_from, weights_in


class Difference(NamedTuple):
    path: Path  # of the owner
    key: Any
    owner: Any
    old: Any  # for the WHOLE of something large, `Absent` says that there is no copy
    new: Any
    is_hidden: bool = False  # whether the quick check missed it, and only a digest found it

    def __str__(self) -> str:
        return spelled(self.path, self.key)

    @property
    def place(self) -> tuple[Path, Any]:
        return self.path, self.key

    @property
    def can_be_undone(self) -> bool:
        return self.key != WHOLE or self.old is not Absent

    def kept(self) -> "Difference":
        """Return this difference with a `new` that an undo cannot overwrite, so that `redo` can use it."""
        if self.new is not self.owner:
            return self
        new = get(self.owner, WHOLE)
        return self._replace(
            new=new.detach().clone() if torch.is_tensor(new) else new.copy() if new is self.owner else new
        )


class _Region:
    """The recorded objects that are reachable from one root."""

    def __init__(self, nodes: list[Node], contents: list[tuple[Path, Content]]) -> None:
        self.nodes, self.contents = nodes, contents
        self.look_again()

    def look_again(self) -> None:
        pairs = [(node, views_of(node.value)) for node in self.nodes if node.fields is not None]
        self.viewed = [node for node, views in pairs if views]
        self.unviewed = [node for node, views in pairs if views is None]
        self.views = Views([n.value for n in self.viewed], [view for _, views in pairs for view in views or ()])


class Record:
    def __init__(
        self,
        roots: Mapping[Any, Any],
        skip: Skip | None = None,
        large: Large = LARGE,
        *,
        contents: bool = True,
        known: Iterable[Any] = (),
    ) -> None:
        """Without `contents`, writes to tensors and arrays are not looked for. The `known` objects are left out."""
        self.roots = dict(roots)
        self._skip, self._large, self._has_contents, self._known = skip, large, contents, list(known)
        self._regions: dict[Any, _Region] = {}
        self._walk_all({})

    def _walk_all(self, reusable: dict[int, Content]) -> None:
        self._homes: dict[int, Any] = dict.fromkeys(map(id, chain(self._known, weights_in(self.roots))))
        self._homes |= {id(root): name for name, root in self.roots.items()}
        self._shared: set[int] = set()  # ids of the objects that are reachable from more than one root
        self._regions = {name: self._walk(name, reusable) for name in self.roots}
        self._join()

    def _walk(self, name: Any, reusable: dict[int, Content]) -> _Region:
        homes, skip = self._homes, self._skip

        def enters(child: Any) -> bool:
            if id(child) in homes:
                if homes[id(child)] is not name:
                    self._shared.add(id(child))
                return False
            if (skip and skip(child)) or id(child) in seeding.own_generators:
                return False
            homes[id(child)] = name
            return True

        nodes, contents = list(walk_from(name, self.roots[name], enters, self._large)), []
        for node in nodes:
            is_wanted = node.is_table or self._has_contents
            if is_wanted and (content := reusable.get(id(node.value)) or Content.of(node, self._large)):
                contents.append((node.path, content))
        return _Region(nodes, contents)

    def _join(self) -> None:
        regions = self._regions.values()
        self._views = Views.joined(region.views for region in regions)
        self._unviewed = [node for region in regions for node in region.unviewed]
        self._contents = [each for region in regions for each in region.contents]

    @property
    def nodes(self) -> list[Node]:
        return [node for region in self._regions.values() for node in region.nodes]

    def take_digests(self, of: Callable[[Path], bool] = lambda path: True) -> "Record":
        """Digest the large data that has no digest yet, so that `differences(thorough=True)` compares it."""
        for path, content in self._contents:
            if content.needs_digest and content.digest is None and of(path):
                content.digest = digest(content.value, self._homes)
        return self

    def differences(self, *, thorough: bool = False) -> list[Difference]:
        """Return the changes since recording. Unless `thorough`, this reads no large data and never waits for a GPU."""
        found = [each for node in self._unviewed for each in _differences(node)]
        if not self._views.are_unchanged():
            moved = [region for region in self._regions.values() if not region.views.are_unchanged()]
            by_region = [[each for node in region.viewed for each in _differences(node)] for region in moved]
            found += chain.from_iterable(by_region)
            if alike := [region for region, own in zip(moved, by_region, strict=True) if not own]:
                for region in alike:  # such as a module's mode, or a number that has been replaced by its equal
                    region.look_again()
                self._join()
        for path, content in self._contents:
            is_seen, value = content.has_changed(), content.value
            if is_seen or (thorough and content.digest is not None and content.digest != digest(value, self._homes)):
                new = get(value, WHOLE) if type(content.copy) in (list, dict) and content.needs_digest else value
                found.append(Difference(path, WHOLE, value, content.old(), new, not is_seen))
        return found

    def replaced(self, roots: Mapping[Any, Any]) -> list[Difference]:
        """Compare each of `roots` with the recorded root of the same name and class that it has replaced."""
        found = []
        for name, value in roots.items():
            before = self._regions[name].nodes[0] if name in self._regions else Node((name,), {}, {})
            if value is not before.value and type(value) is type(before.value):
                found += _differences(before._replace(value=value))
        return found

    def holds(self, value: Any) -> bool:
        return self._homes.get(id(value)) is not None

    def accept(self, differences: list[Difference], roots: Mapping[Any, Any] | None = None) -> None:
        """Make the current state the baseline, given all `differences` of one check. Pass `roots` if they changed."""
        if not differences and roots is None:
            return
        changed = {id(each.owner) for each in differences if each.key == WHOLE}
        reusable = {id(c.value): c for _, c in self._contents if id(c.value) not in changed}
        if roots is not None:
            self.roots = dict(roots)
            self._walk_all(reusable)
            return
        for name in dict.fromkeys(each.path[0] for each in differences):
            before = self._regions[name].nodes[1:]
            for node in before:
                del self._homes[id(node.value)]
            self._regions[name] = self._walk(name, reusable)
            if any(id(node.value) in self._shared and id(node.value) not in self._homes for node in before):
                self._walk_all(reusable)  # another root has to take it over
                return
        self._join()

    def catch_up(self) -> None:
        """Accept the changes that a quick check finds. A new leaf value, such as a count, needs no new walk."""
        if not (differences := self.differences()):
            return
        if not all(self._is_an_end(each.old) and self._is_an_end(each.new) for each in differences):
            self.accept(differences)
            return
        for each in differences:
            region = self._regions[each.path[0]]
            next(node for node in region.nodes if node.value is each.owner).fields[each.key] = each.new
            region.views.read_again()
        self._views.read_again()

    def is_alike(self) -> bool:
        """Whether no field has changed, except that tensors and floats may have been replaced."""
        return self._views.are_alike() and not any(map(_differences, self._unviewed))

    def _is_an_end(self, value: Any) -> bool:
        return type(value) in LEAVES or bool(type(value) is torch.Tensor and self._skip and self._skip(value))

    def undo(self) -> list[Difference]:
        """Undo the changes that a quick check finds, and return them."""
        undo(differences := self.differences())
        return differences


def _differences(node: Node) -> list[Difference]:
    path, owner, before, _ = node
    now = fields(owner) or type(before)()
    if type(before) is list:
        is_same = len(before) == len(now) and (all(map(is_, before, now)) or all(map(same, before, now)))
        return [] if is_same else [Difference(path, WHOLE, owner, before, now)]
    if len(now) == len(before) and all(map(is_, now.values(), before.values())) and all(map(is_, now, before)):
        return []
    keys = [key for key in before | now if not same(before.get(key, Absent), now.get(key, Absent))]
    is_dict = is_a(owner, dict)
    moved = is_dict and not all(map(same, now, [key for key in before | now if key in now]))
    if is_dict and (len(keys) > 64 or not all(map(is_name, now if moved else keys))):
        return [Difference(path, WHOLE, owner, before, now)]
    found = [Difference(path, key, owner, before.get(key, Absent), now.get(key, Absent)) for key in keys]
    return [Difference(path, ORDER, owner, list(before), list(now)), *found] if moved else found


def undo(differences: list[Difference]) -> list[Difference]:
    """Undo the differences that can be undone, and return the rest."""
    for each in reversed(differences):
        if each.can_be_undone:
            assign(each.owner, each.key, each.old)
    return [each for each in differences if not each.can_be_undone]


def redo(differences: list[Difference]) -> None:
    """Apply undone changes again. Each must come from a call of `Difference.kept` before the undo."""
    for each in sorted(differences, key=lambda each: each.key == ORDER):
        assign(each.owner, each.key, each.new)
