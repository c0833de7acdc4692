"""Print a table of the model's parameters."""

from torch import Tensor

from turret.callbacks.base import Callback
from turret.callbacks.view import TrainerView
from turret.tensors import plain_name
from turret.text import table


class ModelSummary(Callback):
    """At the start of `fit`, print each parameter's shape, size, whether it is trained, and any owner."""

    readonly = True

    def on_train_start(self, trainer: TrainerView) -> None:
        named, placement = dict(trainer.model.named_parameters()), trainer.placement
        groups = [group for o in trainer.objectives for optimizer in o.optimizers for group in optimizer.param_groups]
        stepped = {parameter for group in groups for parameter in group["params"]}
        rows: list[list[object]] = [["parameter", "shape", "dtype", "count", "bytes", "trained", "owner"]]
        for name, p in named.items():
            trained = "frozen" if not p.requires_grad else "yes" if p in stepped else "in no optimizer"
            owner = f"worker {placement.owners[name]}" if placement and name in placement.owners else ""
            dtype = str(p.dtype).removeprefix("torch.")
            rows.append([plain_name(name), tuple(p.shape), dtype, f"{p.numel():,}", f"{p.nbytes:,}", trained, owner])
        totals: dict[str, list[Tensor]] = {
            "all parameters": list(named.values()),
            "trained": [p for p in named.values() if p.requires_grad and p in stepped],
            "buffers": list(trainer.model.buffers()),
        }
        for label, tensors in totals.items():
            count, size = sum(t.numel() for t in tensors), sum(t.numel() * t.element_size() for t in tensors)
            rows.append([label, "", "", f"{count:,}", f"{size:,}", "", ""])
        columns = 7 if placement else 6
        print(table([row[:columns] for row in rows], "<<<>><<"[:columns]), flush=True)
