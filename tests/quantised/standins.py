"""Small layers and optimizers that behave as those of torchao and bitsandbytes do."""

import torch
import torch.nn.functional as F
from torch import nn


class ExtraKeysLinear(nn.Module):
    """As bitsandbytes' Linear4bit: its `state_dict` has keys for the scales, which its own strict loading rejects."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(16, (4, 4), dtype=torch.uint8), requires_grad=False)
        self.scale = torch.rand(4, 1) / 8

    def forward(self, x):
        return F.linear(x, (self.weight - 8.0) * self.scale)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.scale"] = self.scale


class NestingMomentum(torch.optim.Optimizer):
    """As bitsandbytes' optimizers: `state_dict` nests the moments, and `load_state_dict` takes them out again."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, moment=torch.zeros_like(p))
                state["step"] += 1
                p -= group["lr"] * state["moment"].mul_(0.9).add_(p.grad)

    def state_dict(self):
        saved = super().state_dict()
        nested = {at: {"step": s["step"], "packed": {"moment": s["moment"]}} for at, s in saved["state"].items()}
        return saved | {"state": nested}

    def load_state_dict(self, saved):
        flat = {at: {"step": s["step"], **s.get("packed", {})} for at, s in saved["state"].items()}
        super().load_state_dict(saved | {"state": flat})


class Quantised(torch.Tensor):
    """As torchao's tensors: a wrapper around codes and a scale, which knows only a few operations."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"Quantised({tuple(self.shape)})"

    @classmethod
    def of(cls, values):
        scale = values.abs().max().clamp(min=1e-12) / 127
        return cls((values / scale).round().to(torch.int8), scale)

    def values_(self):
        return self.codes * self.scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], inner["scale"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        aten, own = torch.ops.aten, args[0]
        if function in (aten.detach.default, aten.alias.default):
            return cls(own.codes, own.scale)
        if function in (aten.clone.default, aten._to_copy.default):
            return cls(own.codes.clone(), own.scale.clone())
        if function is aten.copy_.default and isinstance(own, cls):
            source = args[1] if isinstance(args[1], cls) else cls.of(args[1])
            own.codes.copy_(source.codes), own.scale.copy_(source.scale)
            return own
        raise NotImplementedError(f"Quantised has no {function}")


class QuantisedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(Quantised.of(torch.randn(4, 4)), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.values_())


class QuantisedMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                kept = self.state[p].setdefault("moment", Quantised.of(torch.zeros_like(p)))
                moment = 0.9 * kept.values_() + p.grad
                kept.copy_(moment)
                p -= group["lr"] * moment


class BufferedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", Quantised.of(torch.randn(4, 4)))

    def forward(self, x):
        return F.linear(x, self.weight.values_())


class Codes(nn.Parameter):
    def values_(self):
        return self * self.scale


class SubclassLinear(nn.Module):
    """As bitsandbytes' layers: the weight is of a subclass of `Parameter`, and carries its scale."""

    def __init__(self):
        super().__init__()
        self.weight = Codes(torch.randint(-8, 8, (4, 4), dtype=torch.int8), requires_grad=False)
        self.weight.scale = torch.rand(4, 1) / 8

    def forward(self, x):
        return F.linear(x, self.weight.values_())

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.scale"] = self.weight.scale
