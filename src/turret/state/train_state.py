"""All that the next step depends on, besides the job and its seed."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from turret.checkpoint.history import History
from turret.data.feed import Position
from turret.errors import TowerError
from turret.objects.fields import Path
from turret.state.given import Given
from turret.state.loss_scale import LossScale
from turret.tower.carried import Carried

PRIMARY = ""  # the primary objective's name, in seeds and in checkpoints too

# The fields that say how far the run has come. Each is a plain value, which one worker can simply give another.
PROGRESS = (
    *("loss_scales", "positions", "finished_updates", "carried", "generators"),
    *("unchecked", "unrepeatable", "unreached", "epochs", "examples"),
)


def optimizer_key(objective: str, at: int) -> str:
    """The name of one of an objective's optimizers, in checkpoints too."""
    return f"{objective}[{at}]" if at else objective


@dataclass
class TrainState:
    """Each worker has one. Dicts go by the objective's name, and those of optimizers by `optimizer_key`."""

    model: nn.Module  # its weights, buffers and plain attributes
    optimizers: dict[str, Optimizer]
    loss_scales: dict[str, LossScale]
    settings: dict[str, Any] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)  # in the data; while training, the feeds are ahead
    finished_updates: list[dict[str, float]] = field(default_factory=list)  # of the current step: each one's metrics
    carried: dict[str, Carried] = field(default_factory=dict)  # while training, each worker has only its own towers'
    # By its path: what is added to the seeds of each generator in the script's state. None for one that is not seeded.
    generators: dict[Path, int | None] = field(default_factory=dict)
    unchecked: dict[str, int] = field(default_factory=dict)  # by objective: its next updates that get a replay
    unrepeatable: set[str] = field(default_factory=set)  # objectives that draw unseeded randomness: not replayed
    unreached: set[str] | None = None  # trained parameters that have had no gradient; None before the first step
    epochs: int = 0  # finished, and announced to the callbacks
    examples: int = 0  # of the primary objective

    # Only the chief's values of these count. `__getstate__` leaves out those that are large or the user's.
    history: History = field(default_factory=History)
    given: Given = field(default_factory=Given)
    started: list[str] = field(default_factory=list)  # the `on_step_start` hooks that the current step has had
    pending: dict[str, list[Any]] = field(default_factory=dict)  # by event: callbacks still due, as after an error
    warned: set[str] = field(default_factory=set)  # the topics that have been warned about
    warned_unreached: bool = False
    stale: str | None = None  # why the model must not be saved or trained on, if a check found it corrupt
    built_in_metrics: dict[str, float] = field(default_factory=dict)  # logged by transforms in the latest step
    users_metrics: set[str] = field(default_factory=set)  # the built-in names that the user's code logs too
    schedulers: dict[str, list[Any]] = field(default_factory=dict)  # of each optimizer that has any
    unscheduled: set[str] = field(default_factory=set)  # objectives whose schedulers raised after their last update
    callbacks: list[Any] = field(default_factory=list)
    switched: Any = None  # an `eval_weights.Switched`, while the optimizers are in eval mode

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self.history.last_step

    def __getstate__(self) -> dict[str, Any]:
        own = {
            "history": History(),
            "given": Given(),
            "schedulers": {},
            "callbacks": [],
            "pending": {},
            "switched": None,
        }
        return vars(self) | own

    def check_sound(self) -> None:
        """Raise if a check has found the model corrupt, so that it must be neither saved nor trained on."""
        if self.stale:
            raise TowerError(self.stale)

    def schedule_replays(self) -> None:
        """Replay two updates after the workers change. They start equal, so only the second sees a tower's writes."""
        self.unchecked = dict.fromkeys(self.loss_scales, 2)
