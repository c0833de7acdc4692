"""Workers start as the chief is, whatever the script has done to imported modules."""

import functools
import importlib
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import turret
from tests.helpers import assert_close
from tests.promise.plain import X, Y, by_hand, mse, net, trainer
from tests.state.scripts import assert_devices_do_not_matter, assert_resumes, refused, run
from turret.objects import fields

SOURCE = """
import contextvars, threading, types, torch
SCALE, OPTIONS, ARGUMENTS, REGISTRY, BY_CLASS, STEPS = 1, {"shift": 0}, None, {}, {}, []
LOADED, LOCK, CONTEXT = False, None, contextvars.ContextVar("context", default=1)

class Lazy(dict):
    def __iter__(self): raise ImportError("an optional package is missing")
    keys = items = values = __getitem__ = __iter__

LAZY = Lazy(a=1)

class Defaults:
    power = 2
    @staticmethod
    def gain(): return 1

def squash(x):
    global LOADED, LOCK
    if not LOADED:
        LOADED, LOCK = True, threading.Lock()
    with LOCK:
        return x if LAZY is not None else None

def hook(module):
    module.register_forward_hook(lambda module, inputs, output: output * 2 * CONTEXT.get())

def tower(model, x, y):
    out = REGISTRY.get("act", squash)(model(x)) * BY_CLASS.get(type(model), 1) + sum(STEPS)
    gain = (ARGUMENTS.gain if ARGUMENTS else 1) * Defaults.gain()
    return gain * (out - SCALE * y - OPTIONS["shift"]).abs().pow(Defaults.power).mean()
"""


@pytest.fixture(params=["in the project", "installed"])
def module(request, tmp_path, monkeypatch):
    """One that a worker imports for itself."""
    name = "losses_" + "".join(filter(str.isalnum, tmp_path.name))
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.syspath_prepend(tmp_path)
    if request.param == "installed":
        monkeypatch.setattr(fields, "_LIBRARIES", (*fields._LIBRARIES, str(tmp_path)))
    yield importlib.import_module(name)
    del sys.modules[name]


def wrap(module):
    original = module.squash
    module.squash = functools.wraps(original)(lambda x: original(x) / 2)


EDITS = {
    "numbers": lambda m: (setattr(m, "SCALE", 2), m.OPTIONS.update(shift=0.5), setattr(m.Defaults, "power", 1.5)),
    "an object": lambda m: setattr(m, "ARGUMENTS", m.types.SimpleNamespace(gain=0.5)),
    "registries": lambda m: (
        m.REGISTRY.update(act=lambda x: x / 3),
        m.BY_CLASS.update({nn.Sequential: 2}),
        m.STEPS.append(1),
    ),
    "a swapped function": lambda m: setattr(m, "squash", torch.tanh),
    "a wrapped function": wrap,
    "a static method": lambda m: setattr(m.Defaults, "gain", staticmethod(lambda: 0.5)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_the_script_does_to_a_module_reaches_the_workers(module, edit, warned):
    EDITS[edit](module)
    expected = by_hand(net(), module.tower)  # which makes the lock, in this process alone
    assert_close(run(lambda: {"tower": module.tower}, 6, towers=2, devices=2), expected)
    assert warned() == []


def test_so_does_taking_it_back(module):
    original, model = module.squash, net()
    with trainer(model, module.tower, devices=2) as each:
        module.squash = torch.tanh
        each.fit(3)
        module.squash = original
        each.fit(6)
    module.squash = torch.tanh
    assert_close(
        model, by_hand(net(), module.tower, after=lambda step, *_: step == 3 and setattr(module, "squash", original))
    )


def test_a_callbacks_swap_reaches_the_workers_and_a_resume_without_it_is_refused(module, tmp_path):
    original = module.squash

    def script():
        module.squash = original
        return {"tower": module.tower, "callbacks": [turret.at(3, lambda _: setattr(module, "squash", torch.tanh))]}

    expected = by_hand(net(), module.tower, after=lambda step, *_: step == 3 and setattr(module, "squash", torch.tanh))
    assert_close(run(script, 6, towers=2, devices=2, run_dir=tmp_path / "run"), expected)
    with refused("change", "squash"):
        run(script, 8, towers=2, run_dir=tmp_path / "run")


def test_a_hook_that_a_module_has_made_keeps_that_modules_globals(module):
    def script():
        module.hook((model := net())[0])
        return {"model": model}

    assert_devices_do_not_matter(script, 6, expected=by_hand(script()["model"]))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [(nn.Tanh, "forward", lambda self, x: x.sigmoid()), (F, "mse_loss", F.l1_loss), (torch, "tanh", lambda x: x.sin())],
)
def test_a_patch_of_torch_reaches_them(owner, name, patch, monkeypatch):
    monkeypatch.setattr(owner, name, patch)
    assert_devices_do_not_matter(lambda: {"tower": mse}, 6, expected=by_hand(net()))


def llama(**options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, initializer_range=0.5, **sizes, **options)
    )
    return {
        "model": model,
        "tower": lambda model, ids: model(ids, labels=ids).loss,
        "data": list(zip(torch.randint(20, (4, 4, 6)))),
    }


def test_a_swapped_kernel_and_a_registered_attention_function_reach_them(monkeypatch):
    from transformers import AttentionInterface
    from transformers.models.llama import modeling_llama

    def attend(module, query, key, value, *_, **__):
        return F.scaled_dot_product_attention(query, key, value, scale=2.0, is_causal=True).transpose(1, 2), None

    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", attend)
    given = llama(attn_implementation="mine")
    expected = by_hand(given["model"], given["tower"], given["data"])
    assert_devices_do_not_matter(lambda: llama(attn_implementation="mine"), 4, expected=expected)


def test_a_librarys_cache_that_no_worker_can_read_is_left_out():
    """To hash a function with a tensor, `datasets` adds to a table of its pickler."""
    datasets, one = pytest.importorskip("datasets"), torch.ones(())
    rows = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()}).map(lambda row: row if one else None)
    data = DataLoader(rows.with_format("torch"), 8)
    assert_devices_do_not_matter(lambda: {"data": data}, 6, expected=by_hand(net()))


def test_a_callback_may_generate_with_an_adapter(tmp_path):
    def script():
        peft, given = pytest.importorskip("peft"), llama()
        model = peft.get_peft_model(given["model"], peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        generate = turret.every(
            2, lambda _: model.generate(input_ids=torch.ones(1, 2, dtype=torch.long), max_new_tokens=2)
        )
        return given | {"model": model, "callbacks": [generate]}

    assert_resumes(script, tmp_path, 2, 4)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_callback_may_be_the_first_to_ask_for_hidden_states(devices, tmp_path, warned):
    counts = []

    def look(run):
        counts.append(len(run.model(torch.ones(1, 3, dtype=torch.long), output_hidden_states=True).hidden_states))

    for steps in 2, 4:
        run(llama, steps, towers=2, devices=devices, run_dir=tmp_path, callbacks=[turret.every(1, look)])
    assert (counts, warned()) == ([2] * 4, [])
