"""Apply gradient transforms, which see gradients by name, to Turret's gradients, which are kept by index."""

from collections.abc import Mapping, Sequence

import torch

from turret.data.source import describe
from turret.errors import TurretError
from turret.gradients.finite import SAFE, first_nonfinite, magnitude
from turret.gradients.norms import exact_norm
from turret.gradients.summation import Gradients
from turret.gradients.transforms import BuiltIn, Named, Transform, are_built_in
from turret.state.job import CheckedObjective
from turret.step.stats import not_applied
from turret.step.transform_logs import TransformLogs
from turret.strategies.flat import laid_out_as
from turret.strategies.plan import Plan


def by_name(plan: Plan, gradients: Gradients) -> Named:
    """Gradients by parameter name, in the model's order."""
    return {plan.names[index]: gradients[index] for index in sorted(gradients)}


def copies(gradients: Gradients, transforms: Sequence[Transform]) -> Gradients:
    """Return the gradients to give these transforms: copies if any is the user's, since it may keep its input."""
    if are_built_in(transforms):
        return gradients
    return {index: (g.coalesce() if g.is_sparse else g).clone() for index, g in gradients.items()}


def transform_average(
    objective: CheckedObjective, plan: Plan, step: int, gradients: Gradients, large: bool, logs: TransformLogs
) -> Gradients:
    """Transform the averaged gradient, and check it wherever it may have stopped being finite."""
    if objective.grad_transforms:
        gradients = transform(plan, objective.grad_transforms, gradients, logs)
    if large or not are_built_in(objective.grad_transforms):
        on_gpu = any(gradient.is_cuda for gradient in gradients.values())
        index = None if magnitude(gradients.values(), on_gpu) < SAFE else first_nonfinite(gradients.items())
        if index is not None:
            problem = f"After averaging and transforms, the gradient of `{plan.names[index]}` is not finite"
            raise not_applied(problem, objective.title, step, None, plan.names[index])
    return gradients


def transform(plan: Plan, transforms: Sequence[Transform], gradients: Gradients, logs: TransformLogs) -> Gradients:
    """Transform the result of `copies`. Each output is sparse or laid out as its parameter, and the user holds none."""
    trusted = are_built_in(transforms)
    named: Mapping[str, torch.Tensor | None] = by_name(plan, gradients)
    for function in transforms:
        label = getattr(function, "__name__", type(function).__name__)
        given = {name: gradient for name, gradient in named.items() if gradient is not None}
        try:
            with torch.no_grad():
                if isinstance(function, BuiltIn):
                    result = function(given, exact_norm if plan.exact and given else None, logs.built_in)  # type: ignore[func-returns-value]
                else:
                    with logs.listening():
                        result = function(given)
        except Exception as error:
            raise TurretError(f"The gradient transform `{label}` raised {describe(error)}") from error
        named = given if result is None else result
        if not trusted:
            _check(plan, label, named)
    indices = {name: index for index, name in enumerate(plan.names)}
    result_by_index = {}
    for name, gradient in named.items():
        if gradient is not None:
            parameter, gradient = (plan.like[indices[name]], gradient if trusted else gradient.detach().clone())
            result_by_index[indices[name]] = (
                gradient.coalesce() if gradient.is_sparse else laid_out_as(parameter, gradient)
            )
    return dict(sorted(result_by_index.items()))


def _check(plan: Plan, label: str, result: object) -> None:
    if not isinstance(result, Mapping):
        raise TurretError(
            f"The gradient transform `{label}` returned a {type(result).__name__}. It must return a dict of "
            "gradients by name, or None after changing them in place."
        )
    shapes = {name: parameter.shape for name, parameter in zip(plan.names, plan.parameters, strict=True)}
    for name, gradient in result.items():
        if name not in shapes:
            raise TurretError(
                f"The gradient transform `{label}` returned {name!r}, which the optimizer does not train."
            )
        if gradient is not None and getattr(gradient, "shape", None) != shapes[name]:
            raise TurretError(
                f"The gradient transform `{label}` returned {tuple(getattr(gradient, 'shape', ()))} as the shape "
                f"for `{name}`, which is {tuple(shapes[name])}."
            )
