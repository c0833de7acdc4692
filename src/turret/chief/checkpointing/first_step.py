"""Refuse after the first step what the first save would refuse, without copying tensors or gathering shards."""

from turret import quantised
from turret.checkpoint import codec
from turret.chief.checkpointing.optimizer_saving import named_state
from turret.chief.workers import Workers
from turret.errors import CheckpointError, TurretError
from turret.strategies.wrappers import parameters_of
from turret.tensors import buffers_of
from turret.torch_internals import without_state_dict_pre_hooks


def check_saving(workers: Workers) -> None:
    """Check the model, the optimizers and the streams. Of sharded optimizer state, the chief's part stands for all."""
    state, executor = workers.state, workers.worker.executor
    assert executor is not None
    try:
        codec.check(quantised.entries(state.model) | buffers_of(state.model), "model")
    except CheckpointError:
        raise
    except TurretError:  # its `state_dict` computes from weights that are sharded
        pass
    for key, optimizer in state.optimizers.items():
        own, reducer = optimizer, next((r for r in executor.reducers.values() if optimizer in r.plan.optimizers), None)
        if reducer and not workers.job.strategy_in_use.chief_has_all:
            own = without_state_dict_pre_hooks(optimizer)  # one of which would gather the rest
            own.state = reducer.own_state(optimizer)
        numbers = [str(at) for at in range(len(parameters_of(own)))]  # under Async, it holds copies that have no names
        codec.check(named_state(own, numbers), f"{key} {type(optimizer).__name__}".strip())
    for name, feed in workers.worker.feeds.items():
        codec.check(feed.position(), f"{name} data".strip())
