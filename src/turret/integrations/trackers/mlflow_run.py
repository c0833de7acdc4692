"""One MLflow run, as the process that talks to MLflow holds it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from turret.errors import TurretError
from turret.integrations.trackers.base import Opened, Outcome, Rows, free_prefix, respelled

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
        self._times: dict[int, int] = {}  # of the current steps. MLflow drops a value that comes twice with one time.

    def open(self) -> Opened:
        request, client = self._request, self._client
        with _refusals():
            self._id = self._id or self._find()
            run = client.get_run(self._id)
            tags, has = run.data.tags, {each.key: each.step for each in run.data.to_proto().metrics}
            prefix = self._prefix = free_prefix(
                lambda prefix: (
                    tags[prefix + _ID] == request.token if prefix + _ID in tags else not has.get(prefix + "loss")
                )
            )
            self._has = has if prefix + _ID in tags else {}
            self._describe(run)
            if not request.users_run:
                client.update_run(self._id, "RUNNING", request.name)
        return Opened(self._id, self._has.get(prefix + "loss", 0), prefix)

    def _find(self) -> str:
        from mlflow.tracking.context.registry import resolve_tags

        request, experiment = self._request, self._experiment()
        if found := self._client.search_runs([experiment], f"tags.`{_ID}` = '{request.token}'", max_results=1):
            return found[0].info.run_id
        tags = resolve_tags({_ID: request.token, "mlflow.source.name": request.script})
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
        for name, text in request.params.items():
            key, value = self._prefix + key_of(name), text[:_VALUE]
            if key not in run.data.params:
                params.append(Param(key, value))
                continue
            later = (re.fullmatch(rf"{re.escape(key)} from step (\d+)", tag) for tag in run.data.tags)
            latest = max(filter(None, later), key=lambda match: int(match[1]), default=None)
            if value != (run.data.tags[latest[0]] if latest else run.data.params[key]):
                tags[f"{key} from step {request.step + 1}"] = value
        self._client.log_batch(run.info.run_id, params=params, tags=[RunTag(*each) for each in tags.items()])

    def send(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._times = {step: self._times.get(step, now) for step in rows}
        keys = {name: self._prefix + key_of(name) for name in set().union(*rows.values())}
        metrics = [
            Metric(keys[name], value, self._times[step], step)
            for step, row in rows.items()
            for name, value in row.items()
            if step > self._has.get(keys[name], 0)
        ]
        assert self._id is not None
        with _refusals():
            self._client.log_batch(self._id, metrics, synchronous=True)
        self._has.update((metric.key, metric.step) for metric in metrics)

    def close(self, outcome: Outcome) -> None:
        if self._id and not self._request.users_run:
            with _refusals():
                self._client.set_terminated(self._id, _STATUS[outcome])

    def abandon(self) -> None:
        """Do nothing, since this object holds nothing to release."""
