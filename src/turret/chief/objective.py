"""An objective as the user gives it, and the checks that it has to pass."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from turret.data.kinds import source_beside, source_of, source_of_prompts
from turret.data.lengths import GivenLengths, Lengths
from turret.data.rollouts import Batching, Rollouts
from turret.data.source import Source
from turret.errors import TurretError, whole_number
from turret.gradients.transforms import BuiltIn, Transform
from turret.objects.fields import is_code, spelled
from turret.objects.walking import walk
from turret.state.counting import PerEpoch, takes_counts, unwrapped
from turret.state.job import CheckedObjective, CheckedRollouts
from turret.state.places import module_roots
from turret.state.train_state import optimizer_key
from turret.strategies.plan import check_disjoint, names_in_groups
from turret.tower.binding import Binding
from turret.wrapped import is_wrapper


@dataclass(frozen=True)
class Objective:
    """A further loss over the same model, with an optimizer of its own, or several.

    At each step that is a multiple of `every`, it is updated `repeat` times before the primary objective,
    each time on a fresh batch from its own pass over `data`, or else over the primary's data.
    """

    tower: Callable[..., Any]
    optimizer: Optimizer | Sequence[Optimizer]
    data: Any = None
    _: KW_ONLY
    name: str
    batch_size: int | None = None
    lengths: GivenLengths = None
    repeat: int = 1
    every: int = 1
    scheduler: Any = None
    grad_transforms: Sequence[Transform] = ()
    tower_grad_transforms: Sequence[Transform] = ()

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """`optimizer` as a tuple, whether it is one or several."""
        return tuple(self.optimizer) if isinstance(self.optimizer, list | tuple) else (self.optimizer,)  # type: ignore[return-value]

    def schedulers_of(self, optimizer: Optimizer) -> tuple[Any, ...]:
        """Return the schedulers of one of the `optimizers`. A scheduler that names none belongs to the first."""
        given = self.scheduler if isinstance(self.scheduler, list | tuple) else [self.scheduler]
        first = self.optimizers[0]
        return tuple(
            each for each in given if each is not None and getattr(unwrapped(each), "optimizer", first) is optimizer
        )


def check_model(model: object, *, may_be_meta: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TurretError(
            f"`model` must be a torch.nn.Module, not a {type(model).__name__}. Put several in an nn.ModuleDict."
        )
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise TurretError(
                f"`{name or 'model'}` is wrapped in {type(module).__name__}, but Turret averages gradients itself. "
                "Pass the plain model."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise TurretError(
                f"`{name or 'model'}` has max_norm, so its forward pass writes its weight, but parameters are "
                "read-only in a tower. Remove max_norm, and call weight.data.renorm_(2, 0, limit) in a callback."
            )
    if may_be_meta:
        _refuse_attributes_on_meta(model)
    owners: dict[tuple[torch.device, int], str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or is_wrapper(parameter) or (parameter.is_meta and may_be_meta):
            continue
        if parameter.is_meta or parameter.layout != torch.strided:
            raise TurretError(
                f"The parameter `{name}` is sparse or on the meta device. Turret trains dense parameters, and only a "
                "launcher's ranks other than 0 may leave out their values."
            )
        twin = owners.setdefault((parameter.device, parameter.data_ptr()), name)
        if twin != name and parameter.numel():
            raise TurretError(
                f"`{twin}` and `{name}` are two parameters in the same memory. To tie weights, use one Parameter "
                "in both places: a.weight = b.weight."
            )


def _refuse_attributes_on_meta(model: nn.Module) -> None:
    roots, sent = module_roots(model), {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for path, tensor, *_ in walk(roots, skip=is_code):
        # A norm or a mask makes the weight anew in each forward pass.
        is_remade = len(path) == 2 and any(hasattr(roots[path[0]], f"{path[1]}_{end}") for end in ("orig", "v"))
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and not is_remade and id(tensor) not in sent:
            raise TurretError(
                f"`{spelled(path)}` is on the meta device, and only parameters and buffers get their values "
                'from rank 0. Use register_buffer for it, or make it with device="cpu".'
            )


def checked_objectives(model: nn.Module, secondary: Sequence[Objective], primary: Objective) -> list[CheckedObjective]:
    """The checked objectives, in the order of their updates."""
    if not isinstance(secondary, Sequence) or not all(isinstance(objective, Objective) for objective in secondary):
        raise TurretError("`secondary` must be a list of turret.Objective.")
    names = [objective.name for objective in secondary]
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise TurretError(f"Each Objective needs a `name` of its own, but the names are {names}.")
    optimizers = [each for objective in (*secondary, primary) for each in set(map(id, objective.optimizers))]
    if len(set(optimizers)) < len(optimizers):
        raise TurretError("Each objective needs an `optimizer` of its own. They may train the same parameters.")
    main = _primary(model, primary)
    checked: list[CheckedObjective] = []
    for objective in secondary:
        try:
            if objective.data is None or objective.data is primary.data:
                lengths = primary.lengths if objective.lengths is None else objective.lengths
                source = source_of(primary.data, objective.batch_size or primary.batch_size, lengths)
                if type(source) is type(main.source):
                    source.share_with(main.source)
            else:
                source = source_beside(main.examples, objective.data, objective.batch_size, objective.lengths)
                for other in (each.source for each in (main, *checked)):
                    own, theirs = (each.given if each.dataset is None else each.dataset for each in (source, other))
                    if type(source) is type(other) and own is theirs:
                        source.share_with(other)
            checked.append(_checked(model, objective, source))
        except TurretError as error:
            raise TurretError(f"In the Objective `{objective.name}`: {error}") from None
    keys = [key for each in (*checked, main) for key in each.optimizer_keys]
    if clash := next((key for key in keys if keys.count(key) > 1), None):
        raise TurretError(f"The `name` {clash!r} stands for another objective's optimizer. Choose another.")
    return [*checked, main]


def _primary(model: nn.Module, primary: Objective) -> CheckedObjective:
    if not isinstance(data := primary.data, Rollouts):
        return _checked(model, primary, source_of(data, primary.batch_size, primary.lengths))
    if primary.lengths is not None:
        raise TurretError("With Rollouts, pass `lengths` to the Rollouts, as a function of a generated example.")
    batch_size = None if primary.batch_size is None else whole_number("batch_size", primary.batch_size)
    batching = Batching(
        batch_size, data.passes, data.collate_fn, None if data.lengths is None else Lengths(data.lengths)
    )
    checked = _checked(model, primary, source_of_prompts(data))
    return replace(checked, rollouts=CheckedRollouts(Binding(data.generate), data.score, batching))


def _trained_names(model: nn.Module, optimizers: tuple[Optimizer, ...]) -> list[str]:
    if not optimizers:
        raise TurretError("`optimizer` is an empty list. Pass a torch.optim.Optimizer, or a list of them.")
    names: list[str] = []
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TurretError(f"`optimizer` must be a torch.optim.Optimizer or a list of them, not {optimizer!r}.")
        try:
            inspect.signature(type(optimizer).step).bind(optimizer)
        except TypeError:
            raise TurretError(
                f"`optimizer` is a {type(optimizer).__name__}, whose step needs a closure. Turret computes one "
                "gradient per update, so choose an optimizer that needs no more."
            ) from None
        names += [name for group in names_in_groups(model, optimizer) for name in group]
    check_disjoint(model, optimizers)
    return names


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _check_schedulers(objective: Objective) -> None:
    given = objective.scheduler if isinstance(objective.scheduler, list | tuple) else [objective.scheduler]
    schedulers = [unwrapped(each) for each in given if each is not None]
    if any(isinstance(each, PerEpoch) and isinstance(each.scheduler, ReduceLROnPlateau) for each in given):
        raise TurretError("A callbacks.Evaluate steps a ReduceLROnPlateau, with its metric. Leave per_epoch out.")
    for scheduler in schedulers:
        methods = ("step", "state_dict", "load_state_dict")
        if isinstance(scheduler, type) or not all(callable(getattr(scheduler, each, None)) for each in methods):
            raise TurretError(f"`scheduler` must be a torch learning-rate scheduler, or a list, not {scheduler!r}.")
        if takes_counts(scheduler):
            if any(isinstance(each, ReduceLROnPlateau) for each in getattr(scheduler, "__dict__", {}).values()):
                raise TurretError(
                    f"The `scheduler`, a {type(scheduler).__name__}, needs a metric, and cannot save all of its state. "
                    "Use torch's ReduceLROnPlateau, with a callbacks.Evaluate."
                )
        elif not isinstance(scheduler, ReduceLROnPlateau) and _needs_arguments(scheduler.step):
            raise TurretError(
                f"The `scheduler`, a {type(scheduler).__name__}, needs an argument for `step`, but Turret passes none. "
                'Step it in a callback instead, as in turret.on("epoch_end", lambda trainer: '
                "scheduler.step(trainer.epoch))."
            )
        if not hasattr(scheduler, "optimizer") and len(objective.optimizers) > 1:
            raise TurretError(f"Give the {type(scheduler).__name__} an attribute `optimizer`, to say whose it is.")
    if sum(len(objective.schedulers_of(each)) for each in objective.optimizers) < len(schedulers):
        raise TurretError("`scheduler` belongs to another optimizer. Build it from `optimizer`.")
    if len(set(map(id, schedulers))) < len(schedulers):
        raise TurretError("`scheduler` lists one scheduler twice, which would step it twice. List it once.")


def _checked(model: nn.Module, objective: Objective, source: Source) -> CheckedObjective:
    names = _trained_names(model, objective.optimizers)
    _check_schedulers(objective)
    return CheckedObjective(
        objective.name,
        Binding(objective.tower),
        source,
        [optimizer_key(objective.name, at) for at in range(len(objective.optimizers))],
        whole_number("repeat", objective.repeat),
        whole_number("every", objective.every),
        _transforms("grad_transforms", objective.grad_transforms, names),
        _transforms("tower_grad_transforms", objective.tower_grad_transforms, names),
    )


def _transforms(argument: str, transforms: Sequence[Transform], names: list[str]) -> tuple[Transform, ...]:
    if not isinstance(transforms, Sequence) or not all(map(callable, transforms)):
        raise TurretError(
            f"`{argument}` must be a list of functions, as in [turret.clip_norm(1.0)], not {transforms!r}."
        )
    for transform in transforms:
        if isinstance(transform, BuiltIn):
            transform.check(names)
    return tuple(transforms)
