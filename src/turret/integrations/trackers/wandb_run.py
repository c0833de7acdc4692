"""One run of Weights & Biases. Its client hands rows to a process of its own, which uploads and retries."""

import json
import re
from collections.abc import Collection
from typing import Any

from turret.errors import logger
from turret.integrations.trackers.base import Opened, Outcome, Rows, free_prefix, is_same, respelled
from turret.integrations.trackers.wandb_files import Mark, logged_rows
from turret.text import printable

_SECTION = "turret"  # of the config, apart from a sweep's and the user's keys
_AXIS = "turret/step"  # W&B's own step cannot be relied on: the user's calls of `log` move it too
_LAST_ROW = "turret/last row"  # in the summary. A later `fit` may add to the step at which one has ended.


def key_of(name: str) -> str:
    """Return a valid W&B key for `name`. W&B reserves names that begin with "_", and reads "*" as a pattern."""
    text = "".join(each if each.isprintable() and each != "*" else "_" for each in name)
    return respelled(name, re.sub(r"^(_|turret/|$)", r"metric \1", text))


class WandbRun:
    def __init__(
        self,
        run: Any,
        is_users: bool,
        token: str,
        description: dict[str, Any],
        config: dict[str, Any],
        folders: Collection[str],
        agreed: int,
    ) -> None:
        """The run's earlier files are looked for in `folders`. Steps after `agreed` may be those of a lost attempt."""
        self._run, self._is_users, self._token, self._folders = run, is_users, token, folders
        self._description, self._config = description, config
        self._prefix, self._mark = "", Mark()
        self._agreed = agreed
        self._doubted: range | None = None  # the steps that a lost attempt may have left
        self._earlier: dict[int, dict[str, str]] = {}  # their values as JSON, where this host has the files
        self._defined: set[str] = set()

    def _is_free(self, prefix: str) -> bool:
        section = self._run.config.get(prefix + _SECTION)
        return section is None or (isinstance(section, dict) and section.get("id") == self._token)

    def open(self) -> Opened:
        run = self._run
        prefix = self._prefix = free_prefix(self._is_free)
        step, (last, keys) = (
            run.summary.get(prefix + _AXIS, 0),
            json.loads(run.summary.get(prefix + _LAST_ROW, "[0,0]")),
        )
        if step > self._mark.step:
            self._mark = Mark(int(step), frozenset(keys) if last == step else None)
        if self._doubted is None:
            if run.offline or self._mark.step > self._agreed:
                self._read_files()
            self._doubted = range(self._agreed + 1, self._mark.step + 1)
        section = {prefix + _SECTION: self._description | {"id": self._token}}
        run.config.update(self._config | section, allow_val_change=True)
        run.define_metric(prefix + _AXIS, hidden=True)
        return Opened(run.id, self._mark.step, prefix)

    def _read_files(self) -> None:
        run = self._run
        for step, row in logged_rows(self._folders, run.id, self._token, self._prefix + _AXIS):
            if run.offline:
                self._mark |= Mark(step, frozenset(row))
            if step > self._agreed:
                self._earlier.setdefault(step, {}).update(row)

    def _news(self, step: int, row: dict[str, float]) -> dict[str, float]:
        """Return the part of a row that the run lacks, or holds with another value."""
        if step in (self._doubted or ()):
            held = self._earlier.get(step, {})
            return {k: v for k, v in row.items() if k not in held or not is_same(float(json.loads(held[k])), v)}
        last, had = self._mark
        if step == last and had is not None:
            return {key: value for key, value in row.items() if key not in had}
        return row if step > last else {}

    def send(self, rows: Rows) -> None:
        run, axis = self._run, self._prefix + _AXIS
        keys, is_level = {name: self._prefix + key_of(name) for name in set().union(*rows.values())}, False
        for step, metrics in rows.items():
            if not (row := self._news(step, {keys[name]: value for name, value in metrics.items()})):
                continue
            for key in row.keys() - self._defined:
                run.define_metric(key, step_metric=axis, step_sync=False)
                self._defined.add(key)
            # A row that names its own `step` is dropped if that is too low. One that names none never is.
            if not is_level and run.settings.mode != "shared" and run.step < step:
                run.log({}, step=step, commit=False)
            is_level = True
            run.log(row | {axis: step})
            self._mark |= Mark(step, frozenset(row))
            if step in (self._doubted or ()):
                self._earlier.setdefault(step, {}).update({key: json.dumps(value) for key, value in row.items()})

    def close(self, outcome: Outcome) -> None:
        run, (step, keys) = self._run, self._mark
        try:
            if keys:
                run.summary[self._prefix + _LAST_ROW] = json.dumps([step, sorted(keys)])
            if not self._is_users:
                run.finish(exit_code=int(outcome != "finished"))
        except Exception as error:  # a run cannot be finished twice
            if not self._is_users:  # a user may well have finished their own run
                folder = printable(run.settings.sync_dir)
                logger.warning("W&B has not got all of the run: %s\nUpload it with: wandb sync %s", error, folder)

    def abandon(self) -> None:
        """Do nothing: W&B's client ends any open run when the script ends."""
