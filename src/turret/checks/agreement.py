"""Check that the workers hold the same weights, buffers, modes and hyper-parameters, and read the same data."""

from turret import seeding
from turret.checksums import checksums
from turret.data.source import DataShard, Source
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError, listed, refusal
from turret.objects.fields import is_code
from turret.objects.record import Record
from turret.state import hyper
from turret.state.buffers import Buffers
from turret.state.train_state import TrainState
from turret.strategies.weights import Weights


def check(state: TrainState, group: WorkerGroup, buffers: dict[str, object], weights: Weights) -> None:
    """Raise on every worker if the workers' states differ. Collective."""
    values = buffers | {"the modules' train and eval modes": tuple(m.training for m in state.model.modules())}
    values |= weights.replicas(state.model)
    if weights.steps_everywhere:
        for objective, optimizer in state.optimizers.items():
            # With a scheduler, which only the chief has, the others are given its values in each update.
            for at, each in enumerate(() if objective in state.schedulers else optimizer.param_groups):
                owner = f"{objective} optimizer.param_groups[{at}]".strip()
                values |= {f"{owner}[{key!r}]": v for key, v in hyper.of_group(each).items() if key != "param_names"}
    own = dict(zip(values, checksums(list(values.values())), strict=True))
    if len(set(group.exchange(checksums([list(own.values())])[0]))) == 1:
        return
    told = group.exchange(own)
    for worker, theirs in enumerate(told):
        if names := [name for name in theirs if told[0].get(name, theirs[name]) != theirs[name]]:
            raise group.together(
                TurretError(
                    f"Worker {worker} and the chief differ in {listed(names)}, so this state is not saved. Something "
                    "changed it on one of them alone: a tower that writes through `.data` or a raw pointer, a "
                    "`readonly` callback, or an optimizer or a transform with state or random numbers of its own. "
                    "Make such changes in a callback that is not `readonly`. If the devices are of different kinds, "
                    "and only round differently, pass self_check=False."
                )
            )


def check_constant(buffers: Buffers, state: TrainState, group: WorkerGroup) -> None:
    """Raise on every worker if a large buffer has changed while it was assumed constant. Collective."""
    if names := sorted({name for own in group.exchange(buffers.missed()) for name in own}):
        state.stale = refusal(
            "buffer",
            f"The buffer {listed(names)} had seemed constant, but was written in a way that torch does not record, "
            "as through a raw pointer or the array that it was made from. Towers have seen different values since, so "
            "this state is not saved. Write it with torch's operations, as in buffer.copy_(values).",
        )
        raise group.together(TurretError(state.stale))


def check_reopened(source: Source, shard: DataShard) -> None:
    """Raise unless the workers that reopen a dataset's files get the same examples as the chief. Collective."""
    group, unopened = shard.group, Record({("data",): source.given}, is_code, contents=False)
    with seeding.preserved(group.device):
        told = group.exchange(source.fingerprint(shard))
        if group.index:  # so that its loader processes open their own
            unopened.undo()
        differ = len(set(told) - {None}) > 1
        if differ and group.exchange(group.index or source.fingerprint(shard))[0] == told[0]:  # it is not just random
            raise group.together(
                TurretError(
                    "The dataset holds an open file or connection, which each worker opens anew, but they then get "
                    "other examples than this process does. After changing its path or its file, set the attribute "
                    "that holds the handle back to how it began, or build a new dataset."
                )
            )
