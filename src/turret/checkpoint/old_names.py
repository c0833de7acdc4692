"""Read checkpoints of release 0f07712 and earlier, whose names had the level that `checkpoint_wrapper` adds."""

import json
from typing import Any

from turret.tensors import plain_name


def are_in(encoded: Any) -> bool:
    return "_checkpoint_wrapped_module" in json.dumps(encoded)


def _plain(value: Any) -> Any:
    """Return a name, or a tuple or list of names, without that level."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return plain_name(value) if type(value) is str else value


def _keys(named: dict[Any, Any]) -> dict[Any, Any]:
    return {_plain(name): value for name, value in named.items()}


def _path(path: tuple[Any, ...]) -> tuple[Any, ...]:
    title, kind, owner = path[0]
    return (_plain(title) if kind in ("module", "parameter") else title, kind, _plain(owner)), *path[1:]


def rename(part: str, tree: dict[str, Any]) -> None:
    """Update the names that Turret gave in one part of a checkpoint. Those in the user's own state stay."""
    if part == "optimizer":
        for saved in tree.values():
            saved |= {"state": _keys(saved["state"])} if "state" in saved else {}
    if part != "state":
        return
    tree |= {key: _keys(tree[key]) for key in ("controls", "buffers", "replaced modules") if key in tree}
    tree["unreached"] = _plain(tree["unreached"])
    for group in (group for key, groups in tree["controls"].items() if key[0] == "groups" for group in groups):
        group["params"] = _plain(group["params"])
    if "generators" in tree:
        tree["generators"] = [(_path(path), salt) for path, salt in tree["generators"]]
    for entry in (*tree.get("assignments", ()), *tree.get("callbacks", ())):
        entry["path"] = _path(entry["path"])
        if "aliases" in entry:
            entry["aliases"] = [(keys, _path(home), view) for keys, home, view in entry["aliases"]]
