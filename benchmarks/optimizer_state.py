"""How many bytes of optimizer state `gpt` has: in all, and inside each worker under `ShardedOptimizer`."""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import turret
from benchmarks.workloads import WORKLOADS, cross_entropy


def state_bytes(optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """The memory behind these optimizers' state. A view counts as all that it keeps alive, once."""
    values = (value for optimizer in optimizers for state in optimizer.state.values() for value in state.values())
    storages = (value.untyped_storage() for value in values if isinstance(value, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measuring_tower(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Logs the state of every optimizer in its worker's process, so that no inner one escapes."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    turret.log(f"state_bytes_{turret.context().tower}", state_bytes(optimizers), reduce="max")
    return cross_entropy(model, inputs, labels)


def whole_state() -> int:
    workload = WORKLOADS["gpt"]
    model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters())
    cross_entropy(model, *(field[:1] for field in workload.data())).backward()
    optimizer.step()
    return state_bytes([optimizer])


def sharded_state(workers: int) -> list[float]:
    workload = WORKLOADS["gpt"]
    model = workload.model()
    with turret.Trainer(
        model,
        measuring_tower,
        torch.optim.AdamW(model.parameters()),
        workload.data(),
        batch_size=workload.batch_size,
        devices=["cpu"] * workers,
        strategy="sharded_optimizer",
        progress=False,
    ) as trainer:
        history = trainer.fit(steps=3)
    return [max(history[f"state_bytes_{tower}"]) for tower in range(workers)]
