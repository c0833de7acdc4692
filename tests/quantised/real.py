"""Train over a base that the real torchao or bitsandbytes has quantised: `python -m tests.quantised.real CASE`."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import turret
from turret.callbacks import Checkpoint, Evaluate

SAME = {"rtol": 0, "atol": 0}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base.requires_grad_(False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return (self.base(x) + self.adapter(x)).tanh()


def regress(model, x):
    return (model(x) - x).square().mean()


def by_hand(base, optimizer):
    model = nn.Sequential(*(Adapted(base()) for _ in range(2))).to("cpu")
    return model, regress, optimizer(model.parameters(), 0.01), [torch.randn(8, 64) for _ in range(4)]


def bnb_int8():
    import bitsandbytes as bnb

    return by_hand(lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False), torch.optim.AdamW)


def bnb_nf4():
    import bitsandbytes as bnb

    return by_hand(lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4"), bnb.optim.AdamW8bit)


def ao_nf4():
    from torchao.optim import AdamW8bit
    from torchao.quantization import to_nf4

    def base():
        layer = nn.Linear(64, 64, bias=False)
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
        return layer

    return by_hand(base, AdamW8bit)


def predict_next(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def with_peft(config, optimizer):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    if not Path("base").exists():
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        with torch.random.fork_rng():
            AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=20, **sizes)).save_pretrained("base")
    base = AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
    model = get_peft_model(base, LoraConfig(r=64, target_modules=["q_proj", "v_proj"])).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, predict_next, optimizer(trained, 0.01), [torch.randint(20, (4, 6)) for _ in range(4)]


def bnb_peft():
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return with_peft(config, torch.optim.AdamW)


def ao_peft():
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    return with_peft(TorchAoConfig(Int8WeightOnlyConfig()), torch.optim.AdamW)


CASES = {case.__name__: case for case in (bnb_int8, bnb_nf4, ao_nf4, bnb_peft, ao_peft)}


def build(case, seed=0):
    torch.manual_seed(seed)
    return CASES[case]()


def trained(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def check(case):
    expected, tower, optimizer, data = build(case)
    for batch in data:
        optimizer.zero_grad()
        for half in batch.chunk(2):
            (tower(expected, half) / 2).backward()
        optimizer.step()
    # torch's fused AdamW rounds differently. The libraries' own optimizers give the same bits.
    close = {"rtol": 0, "atol": 1e-4} if type(optimizer) is torch.optim.AdamW else SAME
    # Each run goes from two workers to one or from one to two, and one of them leaves the frozen base out.
    for strategy, frozen, counts in (("auto", True, (2, 1)), ("fully_sharded", False, (1, 2, 1))):
        for steps, count in zip((2, 4) if frozen else (2, 3, 4), counts, strict=True):
            model, tower, optimizer, data = build(case)
            callbacks = [Checkpoint(frozen=frozen), Evaluate(data[:1], every=1)]
            options = {"devices": ["cpu"] * count, "strategy": strategy, "run_dir": strategy, "callbacks": callbacks}
            with turret.Trainer(model, tower, optimizer, data, towers=2, progress=False, **options) as trainer:
                trainer.fit(steps)
        torch.testing.assert_close(trained(model), trained(expected), **close)
        if not frozen:
            files = Path(strategy, "checkpoints/step-000000004")
            assert load_file(files / "model.safetensors").keys() == trained(model).keys()
            assert all(
                each.numel() < 2048 or each.is_floating_point()
                for each in load_file(files / "state.safetensors").values()
            )
        loaded = build(case, seed=int(frozen))[0]  # a full checkpoint brings its own base
        assert turret.load_weights(strategy, loaded) == 4
        torch.testing.assert_close(tower(loaded, data[0]), tower(model, data[0]), **SAME)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained("adapter")
            saved = load_file("adapter/adapter_model.safetensors")
            torch.testing.assert_close(saved, {n.replace(".default", ""): p for n, p in trained(model).items()}, **SAME)


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # bitsandbytes would fetch a kernel
    check(sys.argv[1])
