"""Log to MLflow."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from turret.callbacks.tracker import Identity, Tracker, by_name, text
from turret.callbacks.view import TrainerView
from turret.credentials import scrubbed
from turret.errors import import_extra
from turret.integrations.trackers.apart import Apart
from turret.integrations.trackers.base import TrackedRun
from turret.integrations.trackers.mlflow_run import MlflowRun, Request, key_of


class MLflow(Tracker):
    """Log every step's metrics and the run's settings to MLflow. A resume goes on in the same run.

    If the script has an active run, that run is used. Otherwise it makes one called `name` in `experiment`, at `uri`.
    `params` are logged beside Turret's own. `timeout` is how many seconds the start and the end of `fit` wait for a
    tracker that does not answer.
    """

    title = "MLflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        uri: str | None = None,
        timeout: float = 30,
    ) -> None:
        super().__init__(timeout)
        self._experiment, self._name, self._uri = text("experiment", experiment), text("name", name), text("uri", uri)
        self._params, self._tags = _as_text(by_name("params", params)), _as_text(by_name("tags", tags))
        if not sys.modules.get("mlflow") and find_spec("mlflow") is None:  # the import takes seconds
            import_extra("mlflow", "callbacks.MLflow", "mlflow", "mlflow")

    def _connect(self, trainer: TrainerView, identity: Identity, is_new: bool) -> TrackedRun:
        mlflow = sys.modules.get("mlflow")
        scripts_uri = mlflow.get_tracking_uri() if mlflow else os.environ.get("MLFLOW_TRACKING_URI")
        active = mlflow and mlflow.active_run()
        users_run = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        if self._uri and scripts_uri and self._uri != scripts_uri:  # the script's run is on another tracking server
            users_run = None
        name = self._name or (trainer.run_dir.name if trainer.run_dir and not users_run else None)
        uri = self._uri or scripts_uri
        self._address = uri or ""
        request = Request(
            *(identity.token, trainer.step, identity.agreed or 0, uri, users_run, self._experiment, name),
            tags=self._tags,
            params=_as_text(trainer.description) | self._params,
            script=sys.argv[0] if sys.argv else "",
        )
        return Apart(partial(MlflowRun, request))  # MLflow's client draws from Python's `random`

    def _key_of(self, name: str) -> str:
        return key_of(name)


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: scrubbed(str(value)).encode(errors="backslashreplace").decode() for name, value in values.items()}
