"""Data that the model makes for itself, a round at a time."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from turret.data import collating
from turret.data.datasets import DatasetSource
from turret.data.feed import Feed, Position
from turret.data.fields import collate_loosely
from turret.data.lengths import Lengths
from turret.data.source import Batch, DataShard, Source
from turret.errors import TurretError, whole_number


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Training data that is generated in rounds, each from `size` of the `prompts`.

    `generate(model, *slice_of_the_prompts)` runs like a tower, in eval mode and without gradients, and returns a list
    of examples. `score(examples)` runs in the calling process on all of them, and returns those to train on. They are
    shuffled and cut by the trainer's `batch_size`, `passes` times. `collate_fn` and `lengths` apply to them.
    """

    generate: Callable[..., list[Any]]
    prompts: Any
    _: KW_ONLY
    size: int
    score: Callable[[list[Any]], list[Any]] | None = None
    passes: int = 1
    collate_fn: Callable[[list[Any]], Any] | None = None
    lengths: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("size", "passes"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        forms = {
            "generate": "(model, *prompts) -> list of examples",
            "score": "from a round's examples to those to train on",
            "collate_fn": "from a list of examples to a batch",
            "lengths": "of an example, since the examples do not exist yet",
        }
        for name, form in forms.items():
            if not callable(value := getattr(self, name)) and (value is not None or name == "generate"):
                raise TurretError(f"The `{name}` of Rollouts must be a function {form}, but it is {value!r:.100}.")


class Batching(NamedTuple):
    """How a round's examples are made into batches."""

    batch_size: int | None  # None for all at once
    passes: int
    collate_fn: Callable[[list[Any]], Any] | None
    lengths: Lengths | None

    def source_of(self, examples: list[Any]) -> Source:
        source = DatasetSource(examples, self.batch_size or len(examples) or None)
        source.collate, source.lengths = self._collate, self.lengths
        return source

    def _collate(self, examples: list[Any]) -> Any:
        # Copies, since later passes and checkpoints need the examples as they were.
        return (self.collate_fn or collate_loosely)(collating.fresh(examples))


class Round(NamedTuple):
    number: int  # from 1
    step: int  # the first that trains on it
    examples: list[Any]
    metrics: dict[str, float]  # which `generate` and `score` have logged


class RolloutFeed(Feed):
    """A position in the prompts, and in the round that their current batch has given.

    That batch is held until the round has been trained on, so a pass over the prompts ends with its last round.
    """

    def __init__(self, prompts: Source, batching: Batching, position: Position | None) -> None:
        super().__init__(prompts, position)
        self._batching = batching
        saved = (position or {}).get("round", {})
        self.round = Round(*(saved.get(name, empty) for name, empty in Round(0, 0, [], {})._asdict().items()))
        self._examples = Feed(batching.source_of(self.round.examples), saved.get("position"))
        self._ends_round = False  # whether the batch that `next_batch` has given does

    def attach(self, shard: DataShard) -> None:
        super().attach(shard)
        self.begin(self.round, self._examples.position())

    def begin(self, new: Round, position: Position | None = None) -> None:
        """Train on this round from now on."""
        self.round, self._examples = new, Feed(self._batching.source_of(new.examples), position)
        self._examples.attach(replace(self._shard, label=f"round {new.number}", is_saved=False))

    @property
    def needs_round(self) -> bool:
        return not self.round.examples

    @property
    def needs_pause(self) -> bool:
        return self._ends_round

    def prompts(self) -> Batch | None:
        """Return this worker's prompts for the current round, or None if they have run dry. Collective."""
        return super().next_batch()

    def next_batch(self) -> Batch | None:
        prompts, batch = self.prompts(), self._examples.next_batch()
        if prompts is None or batch is None:
            return None
        self._ends_round = batch.last and self._examples.passes + 1 >= self._batching.passes
        failures = [each for each in prompts.micro_batches if each.failure]  # in loading them again, after a resume
        last = self._ends_round and prompts.last
        return batch._replace(micro_batches=failures or batch.micro_batches, last=last, example_ids=None)

    def advance(self, *, for_now: bool = False) -> None:
        self._examples.advance(for_now=for_now)
        if self._ends_round:  # the workers pause here, so there is no going back
            super().advance()
            self.begin(self.round._replace(examples=[]))

    def go_back(self) -> None:
        self._examples.go_back()

    def distrust(self) -> None:
        self._examples.distrust()

    def position(self, *, with_streams: bool = True) -> Position:
        return super().position(with_streams=with_streams) | self._own_position()

    def position_since(self, earlier: Position | None) -> Position:
        return super().position_since(earlier) | self._own_position()

    def _own_position(self) -> Position:
        if self._shard.group.index:  # the chief's stands for all
            return {}
        if self.needs_round:
            return {"round": {"number": self.round.number}}
        return {"round": self.round._asdict() | {"position": self._examples.position()}}
