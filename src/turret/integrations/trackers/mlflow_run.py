"""One MLflow run, as the process that talks to MLflow holds it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from turret.credentials import masked
from turret.errors import TurretError
from turret.integrations.trackers.base import (
    Opened,
    Outcome,
    Rows,
    UnusedArgumentError,
    free_prefix,
    is_same,
    respelled,
)

_ID = "turret.id"  # the tag that ties a tracked run to a run directory
_NAME, _VALUE = 180, 5000  # characters. MLflow's limits are higher, but names get prefixes and suffixes.
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_PASSING = (408, 409, 429)  # HTTP statuses below 500 that are no refusal


def key_of(name: str) -> str:
    """Return a valid MLflow key for `name`. MLflow takes only some characters, and only tidy relative paths."""
    parts = re.sub(r"[^/\w.\- :]", "_", name[:_NAME]).split("/")
    return respelled(name, "/".join(re.sub(r"^(\.\.|\.?$)", "_", part) for part in parts)[:_NAME])


@dataclass(frozen=True)
class Request:
    token: str
    step: int  # at which this `fit` begins
    agreed: int  # the last step up to which the run cannot hold values of a lost attempt
    uri: str | None
    users_run: str | None  # the id of a run that the user has started
    experiment: str | None
    name: str | None
    tags: dict[str, str]
    params: dict[str, str]
    script: str


@contextmanager
def _refusals() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if (status := error.get_http_status_code()) < 500 and status not in _PASSING:
            raise TurretError(error.message) from error
        raise


class MlflowRun:
    """A `TrackedRun` in MLflow. Steps are sent in order, so each metric's latest step says exactly what it has."""

    def __init__(self, request: Request) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # a blind second try could make a second run
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        self._request, self._id = request, request.users_run
        with _refusals():
            self._client = MlflowClient(request.uri or os.environ.get("MLFLOW_TRACKING_URI"))
        self._prefix = ""
        self._has: dict[str, int] = {}  # the last step of each key
        # What a lost attempt may have left, by key: its last step, and the latest entry of each step after `agreed`.
        self._earlier: dict[str, tuple[int, dict[int, Any]]] | None = None
        self._has_files: bool | None = None
        self._times: dict[int, int] = {}  # of the current steps. MLflow drops a value that comes twice with one time.

    def open(self) -> Opened:
        request, client = self._request, self._client
        with _refusals():
            self._id = self._id or self._find()
            run = client.get_run(self._id)
            if request.users_run:
                self._check_arguments(run)
            tags, has = run.data.tags, {each.key: each.step for each in run.data.to_proto().metrics}
            prefix = self._prefix = free_prefix(
                lambda prefix: (
                    tags[prefix + _ID] == request.token if prefix + _ID in tags else not has.get(prefix + "loss")
                )
            )
            self._has = has if prefix + _ID in tags else dict.fromkeys(has, 0)
            if self._earlier is None:
                ahead = {key: last for key, last in self._has.items() if last > request.agreed}
                self._earlier = {key: (last, self._entries(key)) for key, last in ahead.items()}
            self._describe(run)
            if not request.users_run:
                client.update_run(self._id, "RUNNING", request.name)
        return Opened(self._id, self._has.get(prefix + "loss", 0), prefix)

    def _check_arguments(self, run: Any) -> None:
        request = self._request
        experiment = request.experiment and self._client.get_experiment(run.info.experiment_id).name
        pairs = {"experiment": (request.experiment, experiment), "name": (request.name, run.info.run_name)}
        for argument, (given, actual) in pairs.items():
            if given and given != actual:
                raise UnusedArgumentError(
                    f"MLflow logs to the run that is active, whose {argument} is {actual!r}, so it cannot use "
                    f"{argument}={given!r}. Leave that argument out, or end the active run before `fit`."
                )

    def _entries(self, key: str) -> dict[int, Any]:
        assert self._id is not None
        history = sorted(self._client.get_metric_history(self._id, key), key=lambda entry: entry.timestamp)
        return {entry.step: entry for entry in history if entry.step > self._request.agreed}

    def _keeps_files(self) -> bool:
        """Whether the store, which may be behind a server, keeps each key as a file. A trial with a tag tells."""
        from mlflow.exceptions import MlflowException

        assert self._id is not None
        if self._has_files is None:
            self._client.set_tag(self._id, name := self._prefix + _ID, self._request.token, synchronous=True)
            try:
                self._client.set_tag(self._id, f"{name}/trial", "", synchronous=True)
            except (OSError, MlflowException):
                self._client.get_run(self._id)  # which raises if the cause was an outage
                self._has_files = True
            else:
                self._client.delete_tag(self._id, f"{name}/trial")
                self._has_files = False
        return self._has_files

    def _placed(self, key: str, taken: set[str]) -> str:
        """Return `key`, respelled if it clashes with one that is `taken`: a file `loss` rules out `loss/first`."""
        if key not in taken:
            if any(key.startswith(f"{other}/") for other in taken) and self._keeps_files():
                key = key.replace("/", " - ")
            elif any(other.startswith(f"{key}/") for other in taken) and self._keeps_files():
                key += " value"
        taken.add(key)
        return key

    def _find(self) -> str:
        from mlflow.tracking.context.registry import resolve_tags

        request, experiment = self._request, self._experiment()
        if found := self._client.search_runs([experiment], f"tags.`{_ID}` = '{request.token}'", max_results=1):
            return found[0].info.run_id
        tags = masked(resolve_tags({_ID: request.token, "mlflow.source.name": request.script}))
        return self._client.create_run(experiment, tags=tags, run_name=request.name).info.run_id

    def _experiment(self) -> str:
        """Find or create the experiment, and return its id. `mlflow.set_experiment` chooses through the environment."""
        from mlflow.exceptions import MlflowException

        client, name = self._client, self._request.experiment
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if not (found := client.get_experiment_by_name(name)):
            try:
                return client.create_experiment(name)
            except MlflowException:  # another run of a sweep may have been quicker
                if not (found := client.get_experiment_by_name(name)):
                    raise
        return found.experiment_id

    def _describe(self, run: Any) -> None:
        """Log the params and tags. A param cannot change, so a new value for one is logged as a tag."""
        from mlflow.entities import Param, RunTag

        request, params = self._request, []
        tags = {key_of(name): value for name, value in request.tags.items()} | {self._prefix + _ID: request.token}
        taken = set(run.data.params)
        for name, text in sorted(request.params.items(), reverse=True):  # `optimizer/lr` comes before `optimizer`
            key, value = self._placed(self._prefix + key_of(name), taken), text[:_VALUE]
            if key not in run.data.params:
                params.append(Param(key, value))
                continue
            later = (re.fullmatch(rf"{re.escape(key)} from step (\d+)", tag) for tag in run.data.tags)
            latest = max(filter(None, later), key=lambda match: int(match[1]), default=None)
            if value != (run.data.tags[latest[0]] if latest else run.data.params[key]):
                tags[f"{key} from step {request.step + 1}"] = value
        taken = set(run.data.tags)
        placed = [RunTag(self._placed(key, taken), value) for key, value in tags.items()]
        self._client.log_batch(run.info.run_id, params=params, tags=placed, synchronous=True)

    def send(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._times = {step: self._times.get(step, now) for step in rows}
        taken, names = set(self._has), sorted(set().union(*rows.values()))
        keys = {name: self._placed(self._prefix + key_of(name), taken) for name in names}
        metrics = [
            Metric(keys[name], value, when, step)
            for step, row in rows.items()
            for name, value in row.items()
            if (when := self._time_for(keys[name], step, value))
        ]
        assert self._id is not None and self._earlier is not None
        with _refusals():
            self._client.log_batch(self._id, metrics, synchronous=True)
        for metric in metrics:
            self._has[metric.key] = max(metric.step, self._has.get(metric.key, 0))
            last, entries = self._earlier.get(metric.key, (0, {}))
            if metric.step <= last:
                entries[metric.step] = metric

    def _time_for(self, key: str, step: int, value: float) -> int | None:
        """Return the timestamp for a value, or None if the run has it. Of two values for a step, the later counts."""
        last, entries = (self._earlier or {}).get(key, (0, {}))
        if not self._request.agreed < step <= last:
            return self._times[step] if step > self._has.get(key, 0) else None
        if step not in entries:
            return self._times[step]
        return None if is_same(entries[step].value, value) else max(self._times[step], entries[step].timestamp + 1)

    def close(self, outcome: Outcome) -> None:
        if self._id and not self._request.users_run:
            with _refusals():
                self._client.set_terminated(self._id, _STATUS[outcome])

    def abandon(self) -> None:
        """Do nothing, since this object holds nothing to release."""
