"""Log to Weights & Biases."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from turret.callbacks.tracker import Identity, Tracker, by_name, text
from turret.callbacks.view import TrainerView
from turret.errors import TurretError, import_extra, listed, logger
from turret.integrations.trackers.base import TrackedRun, UnusedArgumentError
from turret.integrations.trackers.wandb_run import WandbRun, key_of
from turret.text import printable

_TURRETS = {"id", "resume", "reinit", "resume_from", "fork_from", "settings"}  # `wandb.init` arguments that Turret sets


def _wandb() -> Any:
    return import_extra("wandb", "callbacks.WandB", "wandb", "wandb")


def _has(run: Any, option: str, value: Any) -> bool:
    """Whether an active run was started with this value for an option of `wandb.init`. A disabled run takes any."""
    if run.disabled:
        return True
    actual = getattr(run, option, None) or getattr(run.settings, option, None)
    return set(value) <= set(actual or ()) if option == "tags" else actual == value


class WandB(Tracker):
    """Log every step's metrics and the run's settings to Weights & Biases. A resume goes on in the same run.

    If the script has called `wandb.init`, that run is used. Otherwise it makes one called `name` in `project`, and
    `options`, such as `entity`, `group` or `tags`, go to `wandb.init`. `config` is logged beside Turret's own.
    `timeout` is how many seconds the start and the end of `fit` wait for a tracker that does not answer.
    """

    title = "W&B"

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        config: Mapping[str, Any] | None = None,
        timeout: float = 30,
        **options: Any,
    ) -> None:
        super().__init__(timeout)
        named = {"project": text("project", project), "name": text("name", name)}
        self._options = {key: value for key, value in (named | options).items() if value is not None}
        self._config = by_name("config", config)
        if taken := sorted(options.keys() & _TURRETS):
            raise TurretError(f"WandB sets {listed(taken)} itself. To choose, call wandb.init before `fit`.")
        if unknown := sorted(options.keys() - inspect.signature(_wandb().init).parameters.keys()):
            raise TurretError(f"Neither WandB nor wandb.init takes {listed(unknown)}.")

    def _connect(self, trainer: TrainerView, identity: Identity, is_new: bool) -> TrackedRun | None:
        users_run = _wandb().run
        if users_run and (
            unused := [name for name, value in self._options.items() if not _has(users_run, name, value)]
        ):
            raise UnusedArgumentError(
                f"WandB logs to the run that is active, so it cannot use {listed(unused)}. Pass that to wandb.init "
                "instead, or finish the active run before `fit`."
            )
        run = users_run or self._start(trainer, identity, is_new)
        if run is None or run.disabled:
            if run and not users_run:
                run.finish()
            return None
        if (folder := os.path.abspath(run.settings.wandb_dir)) not in identity.folders:
            identity.folders.append(folder)
        described = trainer.description, self._config
        return WandbRun(run, bool(users_run), identity.token, *described, identity.folders, identity.agreed or 0)

    def _start(self, trainer: TrainerView, identity: Identity, is_new: bool) -> Any:
        """Call `wandb.init`, offline if need be. It runs in this thread, so the user's callbacks find `wandb.run`."""
        wandb, options = _wandb(), dict(self._options)
        if not os.environ.get("WANDB_RUN_ID"):  # which a sweep's agent sets
            options["id"] = identity.token
        if trainer.run_dir and not os.environ.get("WANDB_NAME"):
            options.setdefault("name", trainer.run_dir.name)
        limits = {"init_timeout": self._timeout, "finish_timeout": self._timeout, "finish_timeout_raises": True}
        settings = {name: value for name, value in limits.items() if name in wandb.Settings.model_fields}
        try:
            return wandb.init(**options, resume="allow", settings=settings)
        except Exception as error:
            trouble, is_refusal = printable(error), isinstance(error, wandb.UsageError | ValueError | TypeError)
        if is_new and is_refusal:  # raised here, since a chained error would show its credentials
            raise TurretError(f"wandb.init refuses the run: {trouble}\nCheck the login and the arguments.")
        try:
            run = wandb.init(**options | {"mode": "offline"}, resume="allow", settings=settings)
        except Exception as error:
            logger.warning("W&B cannot start, so this fit is not tracked: %s\nA later one sends its steps.", error)
            return None
        logger.warning(
            "W&B cannot be reached: %s\nThis fit is logged offline. A later one that reaches W&B sends its steps; if "
            "there is none, upload them with: wandb sync %s",
            *(trouble, printable(run.settings.sync_dir)),
        )
        return run

    def _key_of(self, name: str) -> str:
        return key_of(name)
