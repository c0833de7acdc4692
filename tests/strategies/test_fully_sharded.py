"""Models and towers on which sharding by module hooks goes wrong. Each makes the definition's update here."""

import copy
import os
import signal
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import turret
from tests import oracle
from tests.distributed import processes
from tests.helpers import (
    ON_STANDIN,
    adamw,
    assert_close,
    assert_identical,
    classify,
    examples,
    mlp,
    noisy_mlp,
    sgd,
    trainer,
)
from turret.callbacks import EMA, Checkpoint, CopyWeights, Evaluate, Histograms, ModelSummary, Profile, TensorBoard
from turret.chief.objective import check_model
from turret.strategies.flat import CUT, Layout
from turret.strategies.fully_sharded.units import divide

pytestmark = pytest.mark.timeout(300)
GPUS = pytest.param(2, marks=pytest.mark.cuda, id="gpu-2")
on_2_3 = pytest.mark.parametrize("devices", [2, 3, GPUS])
on_2 = pytest.mark.parametrize("devices", [2, GPUS])
WIDTH = 112  # a block's weight is then cut among three workers


class Deep(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x, order=None, call=lambda block, hidden: block(hidden)):
        hidden = self.first(x)
        for at in range(len(self.blocks)) if order is None else order:
            hidden = hidden + call(self.blocks[at], hidden).tanh()
        return self.head(hidden)


def skipping(model, x, y):
    return F.cross_entropy(model(x, [at for at in range(4) if at != int(y.sum()) % 5]), y)


def experts(model, x, y):
    """The last one is never picked."""
    return F.cross_entropy(model(x, [int(y[0]), int(y[-1])]), y)


def backwards(model, x, y):
    return F.cross_entropy(model(x, range(4)[:: 1 if y[0] else -1]), y)


def outside(model, x, y):
    early = model.blocks[3].weight.t()[:6]  # a view, used long after its unit's turn
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    logits = model(x) + (x @ early)[:, :3] + torch.cat([block.bias for block in model.blocks]).mean()
    return F.cross_entropy(logits, y) + 1e-3 * penalty


def penalised(model, x, y):
    x = x.clone().requires_grad_()
    loss = F.cross_entropy(model(x), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def checkpointed(reentrant):
    def tower(model, x, y):
        return F.cross_entropy(model(x, call=lambda block, h: checkpoint(block, h, use_reentrant=reentrant)), y)

    return tower


def tied():
    model = Deep()
    model.blocks[3].weight = model.blocks[0].weight
    return model


def frozen():
    model = Deep()
    model.blocks[1].requires_grad_(False)
    model.blocks[2].weight.requires_grad_(False)
    return model


def mixed():
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(50, 6, sparse=True), "net": mlp(), "extra": nn.ParameterList([torch.tensor(1.5)])}
    return nn.ModuleDict(parts)


def mixed_tower(model, x, y):
    return F.cross_entropy(model["net"](x + model["table"](y * 7)) * model["extra"][0], y)


def image_net():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 40, 3, padding=1), nn.Tanh(), nn.Conv2d(40, 40, 3, padding=1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(120, 3)).to(memory_format=torch.channels_last)


def matrices(kind):
    return lambda model: kind([block.weight for block in model.blocks], lr=0.01)


def frozen_norms():
    model = Deep()
    for at, layer in enumerate(model.blocks):
        model.blocks[at] = nn.Sequential(nn.LayerNorm(WIDTH).requires_grad_(False), layer)
    return model


def checkpointed_whole(model, x, y):
    return F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)


def selective(model, x, y):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return F.cross_entropy(model(x, call=partial(checkpoint, use_reentrant=False, context_fn=contexts)), y)


def offloaded(model, x, y):
    with torch.autograd.graph.save_on_cpu():
        return classify(model, x, y)


def taught(model, x, y):
    with torch.no_grad() if ON_STANDIN else torch.inference_mode():  # which the stand-in lacks
        target = model(x, [0])
    return F.cross_entropy(model(x, [1, 2, 3, 0]), y) + (model(x) - target.clone()).square().mean()


def copied(model, x, y):
    return F.cross_entropy(model(x) + copy.deepcopy(model)(2 * x).detach(), y)


def edited_cast(model, x, y):
    def call(block, hidden):
        weight = block.weight.bfloat16()
        weight.data.sign_()
        return (hidden.bfloat16() @ weight).float() / 100 + block.bias

    return F.cross_entropy(model(x, call=call), y)


class ByPosition(torch.optim.Optimizer):
    """It counts under a key of its own, and goes by a parameter's place in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        for group in self.param_groups:
            for at, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=group["lr"] * 0.8**at / self.state["k"])


CASES = {
    "frozen norms, checkpointed": (frozen_norms, checkpointed(False), sgd),
    "frozen norms, checkpointed as a whole": (frozen_norms, checkpointed_whole, sgd),
    "selective checkpointing": (Deep, selective, sgd),
    "other hooks on saved tensors": (frozen_norms, offloaded, sgd),
    "a teacher in inference mode": (Deep, taught, sgd),
    "a copy of the model": (Deep, copied, sgd),
    "an optimizer that goes by position": (Deep, classify, lambda model: ByPosition(model.parameters())),
    "plain": (Deep, classify, adamw),
    "a skipped layer": (Deep, skipping, adamw),
    "experts": (Deep, experts, adamw),
    "another order": (Deep, backwards, sgd),
    "weights outside their modules": (Deep, outside, sgd),
    "a gradient penalty": (Deep, penalised, sgd),
    "checkpointing": (Deep, checkpointed(False), sgd),
    "reentrant checkpointing": (Deep, checkpointed(True), sgd),
    "tied across units": (tied, classify, sgd),
    "frozen": (frozen, classify, adamw),
    "a ModuleDict, a scalar and a sparse table": (mixed, mixed_tower, sgd),
    "channels last": (image_net, classify, adamw),
    "Muon": (Deep, classify, matrices(torch.optim.Muon)),
    "Adafactor": (Deep, classify, lambda model: torch.optim.Adafactor(model.parameters())),
}


def trained(build=Deep, tower=classify, optimize=adamw, *, steps=4, strategy="fully_sharded", towers=5, **options):
    """The optimizer is built first, and with five towers the workers have unequal numbers of them."""
    model = build()
    with trainer(model, tower, optimize(model), strategy=strategy, towers=towers, **options) as run:
        run.fit(steps=steps)
    return run


def assert_same_run(run, reference):
    assert_identical(run.model, reference.model)
    assert_identical(run.optimizer, reference.optimizer)
    assert run.history["loss"] == reference.history["loss"]


@on_2
@pytest.mark.parametrize("case", CASES)
def test_the_update_is_the_definitions(case, devices, warned):
    build, tower, optimize = CASES[case]
    run, twin = trained(build, tower, optimize, devices=devices), build()
    oracle.train(twin, tower, plain := optimize(twin), examples(), batch_size=32, towers=5, steps=4)
    tolerance = 2e-3 if case == "Muon" or optimize is adamw else 2e-5  # Muon works in bfloat16
    assert_close(run.model, twin, tolerance)
    assert_close(run.optimizer, plain, tolerance)
    assert all(type(p) is nn.Parameter and p.is_cpu for p in run.model.parameters())
    assert [p.stride() for p in run.model.parameters()] == [p.stride() for p in twin.parameters()]
    if case == "experts":
        assert_identical(run.model.blocks[3], Deep().blocks[3])
    else:
        assert warned() == []


@on_2_3
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_exact_gives_the_bits_of_one_device(case, devices):
    options = {"exact": True, "towers": 8, "grad_transforms": [turret.clip_norm(0.3)]}
    reference = trained(*CASES[case], devices=1, strategy="auto", **options)
    assert_same_run(trained(*CASES[case], devices=devices, **options), reference)


@on_2
@pytest.mark.parametrize("tower", [checkpointed(False), checkpointed_whole, selective, edited_cast])
def test_casts_of_weights_are_recomputed_to_the_same_bits(tower, devices):
    options = {"exact": True, "precision": "bf16"}
    build = Deep if tower is edited_cast else frozen_norms
    assert_same_run(trained(build, tower, devices=devices, **options), trained(build, tower, devices=1, **options))


def test_state_under_a_key_that_is_no_parameter_survives_a_resume(tmp_path):
    case = *CASES["an optimizer that goes by position"][:2], lambda model: ByPosition(model.parameters())
    for steps in 2, 4:
        run = trained(*case, steps=steps, devices=2, exact=True, run_dir=tmp_path)
    assert_same_run(run, trained(*case, devices=1, exact=True))


def test_a_write_after_the_block_has_ended_is_an_error():
    def edit(run):
        with run.whole_model():
            weights = run.model.state_dict()
        weights["blocks.0.bias"].zero_()

    with pytest.raises(turret.TurretError, match="Move it into the block"):
        trained(devices=2, callbacks=[turret.at(2, edit)])


def test_a_plain_tensor_on_meta_is_refused_by_name():
    with torch.device("meta"):
        model = nn.Sequential(nn.LSTM(2, 2), nn.utils.spectral_norm(nn.Linear(2, 2)))
        check_model(model, may_be_meta=True)
        model[1].tables = [torch.ones(2)]
    with pytest.raises(turret.TurretError, match=r"model.1.tables\[0\].*register_buffer"):
        check_model(model, may_be_meta=True)


def noisy(gradients):
    return {name: gradient + 0.01 * torch.randn_like(gradient) for name, gradient in gradients.items()}


OPTIONS = {
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "built-in transforms": {"grad_transforms": [turret.scale_gradients({"head.*": 3}), turret.clip_value(0.01)]},
    "a user's transform": {"grad_transforms": [noisy, turret.clip_norm(0.3)]},
    "a tower's transform": {"tower_grad_transforms": [turret.clip_norm(0.3), noisy]},
}


@on_2
@pytest.mark.parametrize("option", OPTIONS)
def test_options_keep_the_bits_of_one_device(option, devices, warned):
    options = {"exact": True, **OPTIONS[option]}
    reference = trained(frozen, devices=1, **options)
    assert_same_run(trained(frozen, devices=devices, **options), reference)
    assert ["whole gradient" in text for text in warned()] == [True] * option.startswith("a ")


@on_2
def test_a_users_transform_gets_whole_gradients_on_the_host(devices):
    seen = []

    def halve(gradients):
        seen.append({name: (gradient.shape, gradient.device.type) for name, gradient in gradients.items()})
        return {name: gradient / 2 for name, gradient in gradients.items() if name != "head.bias"}

    run, twin = trained(optimize=sgd, devices=devices, grad_transforms=[halve]), Deep()
    assert seen[-1] == {name: (parameter.shape, "cpu") for name, parameter in twin.named_parameters()}
    oracle.train(twin, classify, sgd(twin), examples(), batch_size=32, towers=5, steps=4, grad_transforms=[halve])
    assert_close(run.model, twin)


@on_2
def test_a_checkpoint_moves_between_strategies_and_numbers_of_workers(devices, tmp_path):
    options = {"exact": True, "grad_transforms": [turret.clip_norm(0.3)]}
    legs = [("fully_sharded", devices), ("auto", 1), ("fully_sharded", 3), ("replicated", 2), ("fully_sharded", 2)]
    legs += [("sharded_optimizer", 3), ("fully_sharded", 3), ("auto", 2), ("fully_sharded", 1), ("fully_sharded", 2)]
    for step, (strategy, count) in enumerate(legs, 1):
        count = min(count, 2) if torch.cuda.device_count() else count
        run = trained(Deep, experts, steps=step, strategy=strategy, devices=count, run_dir=tmp_path, **options)
    assert_same_run(run, trained(Deep, experts, steps=len(legs), devices=1, **options))


@on_2
def test_towers_gather_and_a_secondary_objective_trains_the_same_weights(devices):
    def contrastive(model, x, y):
        own = model(x)
        return (own @ turret.gather(own).T).logsumexp(1).mean() + F.cross_entropy(own, y)

    def run(count):
        model = turret.sync_batch_norm(noisy_mlp())
        critic = turret.Objective(classify, torch.optim.RMSprop(model[4].parameters()), name="head", repeat=2)
        return trained(lambda: model, contrastive, devices=count, exact=True, secondary=[critic])

    assert_same_run(run(devices), run(1))


@on_2
def test_every_built_in_callback_works_without_a_block(devices, tmp_path):
    def run(count):
        model = nn.ModuleDict({"online": Deep(2), "target": Deep(2).requires_grad_(False)})

        def tower(model, x, y):
            return classify(model["online"], x, y) + (model["online"](x) - model["target"](x)).square().mean()

        ema, test = EMA(0.9), examples(40)
        callbacks = [CopyWeights(model["online"], model["target"], tau=0.3), ema, Evaluate(test, 2, ema=ema)]
        callbacks += [Histograms(3, per_tower=True), ModelSummary(), TensorBoard(), Checkpoint(2, best="val/loss")]
        callbacks += [CopyWeights(model["online"], model["target"], every=4), Profile()]
        options = {"exact": True, "callbacks": callbacks, "run_dir": tmp_path / str(count)}
        done = trained(lambda: model, tower, steps=6, devices=count, **options)
        with done:
            return done, (ema.state_dict(), done.history["val/loss"], done.evaluate(test), done.predict(test, "logits"))

    (sharded, results), (alone, expected) = run(devices), run(1)
    assert_same_run(sharded, alone)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)


@on_2
def test_a_callback_has_the_whole_model_and_optimizer_inside_the_block(devices):
    def edit(run):
        with run.whole_model():
            device = run.model[0].weight.device
            copies.append(copy.deepcopy(run.model).eval()(examples()[0].to(device)).cpu())
            run.model[0].weight.data.mul_(0.5)
            run.model[1].running_mean.add_(1)
            copies.append(run.evaluate(examples(40))["loss"])
            run.model[4].bias.data.zero_()
            if run.step == 3:
                for state in run.optimizer.state.values():
                    state["exp_avg"].zero_()

    copies, options = [], {"exact": True, "towers": 3, "callbacks": [turret.at([1, 2, 3], edit)]}
    assert_same_run(trained(noisy_mlp, devices=devices, **options), trained(noisy_mlp, devices=1, **options))
    torch.testing.assert_close(copies[:6], copies[6:])


TOUCHES = {
    "reading": lambda model: model.head.weight.sum(),
    "writing": lambda model: model.blocks[0].weight.data.zero_(),
    "state_dict": lambda model: model.state_dict(),
    "calling": lambda model: model.blocks[1](torch.zeros(1, WIDTH)),
    "copying": copy.deepcopy,
}


@pytest.mark.parametrize("touch", TOUCHES)
def test_a_released_weight_is_a_clear_error_that_loses_nothing(touch):
    model, touching = Deep(), turret.at(2, lambda run: TOUCHES[touch](run.model))
    options = {"strategy": "fully_sharded", "towers": 5, "exact": True}
    with trainer(model, optimizer=adamw(model), devices=2, callbacks=[touching], **options) as run:
        with pytest.raises(turret.TurretError, match=r"`.*weight` is sharded.*with trainer\.whole_model\(\)"):
            run.fit(steps=4)
        run.fit(steps=4)
    assert_same_run(run, trained(devices=1, exact=True))


def test_an_optimizers_state_can_be_replaced_by_a_callback():
    def reset(run):
        run.optimizer.state = type(sgd(run.model).state)(dict)

    options = {"exact": True, "callbacks": [turret.at(2, reset)]}
    assert_same_run(trained(devices=2, **options), trained(devices=1, **options))


@pytest.mark.parametrize("write", ["mul_", "assignment", "NumPy"])
def test_a_tower_that_writes_a_weight_is_told(write):
    def tower(model, x, y):
        weight = model.blocks[1].weight
        with torch.no_grad():
            if write == "mul_":
                weight.mul_(0.5)
            elif write == "assignment":
                weight.data = weight / 2
            else:
                weight.detach().numpy()[:] = 0
        return classify(model, x, y)

    with pytest.raises(turret.TowerError, match=r"wrote to `blocks\.1\.weight`"):
        trained(tower=tower, devices=2)


def test_a_saved_tensor_that_is_written_in_place_is_still_an_error():
    def tower(model, x, y):
        return F.cross_entropy(model(x).sigmoid().mul_(2), y)

    with pytest.raises(turret.TowerError, match="modified by an inplace operation"):
        trained(tower=tower, devices=2)


def test_a_gradient_in_several_parts_is_summed_or_under_exact_refused():
    def tower(model, x, y):
        return F.cross_entropy(model(x, [0, 1, 0], lambda block, h: checkpoint(block, h, use_reentrant=True)), y)

    assert_close(trained(Deep, tower, sgd, devices=2).model, trained(Deep, tower, sgd, devices=1).model)
    with pytest.raises(turret.TowerError, match="use_reentrant=False"):
        trained(Deep, tower, devices=2, exact=True)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_tower_that_fails_halfway_hangs_nobody_and_loses_nothing(where):
    def fail(_gradient=None):
        context = turret.context()
        if (context.step, context.tower) == (3, 3) and not context.settings:
            raise KeyError("halfway")

    def call(block, hidden):
        hidden.register_hook(fail) if where == "backward" else fail()
        return block(hidden)

    def tower(model, x, y):
        return F.cross_entropy(model(x, call=call), y)

    model = Deep()
    with trainer(model, tower, adamw(model), devices=2, strategy="fully_sharded", towers=5, exact=True) as run:
        with pytest.raises(turret.TowerError, match=r"Tower 3 .* step 3"):
            run.fit(steps=4)
        run.settings["mended"] = True
        run.fit(steps=4)
    assert_same_run(run, trained(devices=1, exact=True))


@pytest.mark.own_workers
@pytest.mark.parametrize("keeps", [True, False], ids=["run_dir", "no run_dir"])
def test_a_dead_worker_takes_its_shards_along(keeps, tmp_path, warned):
    def tower(model, x, y):
        if (turret.context().step, turret.context().tower) == (3, 4) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model, x, y)

    if keeps:
        run = trained(tower=tower, devices=2, exact=True, run_dir=tmp_path / "run", restarts=1)
        assert_same_run(run, trained(devices=1, exact=True))
        return
    with trainer(Deep(), tower, devices=2, strategy="fully_sharded", towers=5) as run:
        with pytest.raises(turret.WorkerError):
            run.fit(steps=4)
        assert "now holds NaN" in warned()[0]
        with pytest.raises(turret.TurretError, match="load weights into the model"):
            run.fit(steps=4)
        run.model.load_state_dict(Deep().state_dict())
        with pytest.raises(turret.TurretError, match="no checkpoint to go back to"):
            run.fit(steps=4)  # the optimizer's shards are lost too
    with trainer(run.model, tower, devices=2, strategy="fully_sharded", towers=5) as anew:
        assert anew.fit(steps=4).last_step == 4


def test_a_module_that_merges_weights_for_evaluation_has_them_merged():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight.data += -0.25 if mode else 0.25
                self.merged = not mode
            return super().train(mode)

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Merging(6, WIDTH), nn.Tanh(), Merging(WIDTH, 3))

    options = {"exact": True, "callbacks": [Evaluate(examples(40), 2)]}
    run, reference = trained(build, devices=2, **options), trained(build, devices=1, **options)
    assert_same_run(run, reference)
    assert run.history["val/loss"] == reference.history["val/loss"]


def test_a_transformer_encoder_is_evaluated_on_the_path_of_one_device():
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.ModuleList([nn.Linear(1, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 3)])

    def tower(model, x, y):
        padding = torch.arange(6) > 2 + y[:, None]
        return F.cross_entropy(model[2](model[1](model[0](x[..., None]), src_key_padding_mask=padding).mean(1)), y)

    options = {"exact": True, "callbacks": [Evaluate(examples(40), 2)]}
    losses = [trained(build, tower, devices=count, **options).history["val/loss"] for count in (1, 2)]
    assert losses[0] == losses[1]


@pytest.mark.slow
def test_units_that_a_script_defines_are_compiled_on_every_worker(tmp_path):
    assert "compiled: [1.0, 1.0, 1.0]" in processes.run([sys.executable, processes.SCRIPTS / "compiled.py"], tmp_path)


@pytest.mark.slow
def test_a_compiled_tower_makes_the_same_update():
    compiled = trained(Deep, outside, sgd, devices=2, towers=2, compile=True)
    assert_close(compiled.model, trained(Deep, outside, sgd, devices=1, towers=2).model)


def test_an_optimizer_that_cannot_be_sharded_keeps_the_weights_whole_with_one_warning(warned):
    def hooked(model):
        optimizer = sgd(model)
        optimizer.register_step_post_hook(lambda *_: model.head.weight.data.clamp_(-0.05, 0.05))
        return optimizer

    assert_same_run(trained(optimize=hooked, devices=2, exact=True), trained(optimize=hooked, devices=1, exact=True))
    assert ["has hooks on its step" in text for text in warned()] == [True]


@on_2
def test_verify_works_before_and_during_training(devices):
    reports = []
    checking = turret.at(2, lambda run: reports.append(run.verify().ok), readonly=True)
    with trainer(Deep(), devices=devices, strategy="fully_sharded", callbacks=[checking]) as run:
        reports.append(run.verify().ok)
        run.fit(steps=3)
    assert reports == [True, True]


def test_small_units_are_joined_and_not_divided():
    def stage(width):
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(3)))

    with torch.device("meta"):
        small = nn.Sequential(stage(64), nn.LayerNorm(64), stage(64), nn.Linear(64, 3, bias=False), stage(64))
        large = nn.Sequential(stage(1024), stage(1024))
    assert divide(small, None).parameters == [1, 1, 1, 1, 1, 3, 3, 3, 3, 5, 5, 5]
    assert divide(large, None).parameters == [2, 3, 4, 6, 7, 8]


def test_units_are_the_children_of_lists_or_the_classes_named(monkeypatch):
    monkeypatch.setattr("turret.strategies.fully_sharded.units._SMALL", 0)
    model = nn.Sequential(nn.Embedding(5, 6), tied(), nn.Embedding(5, 3, sparse=True))
    by_default, by_class = (divide(model, classes).parameters for classes in (None, [Deep]))
    assert by_default == [1, 2, 2, 2, 2, 0, 3, 4, 4, 5, 5, 6, None]
    assert by_class == [0, *[1] * 11, None]
    run = trained(lambda: nn.Sequential(Deep()), devices=2, strategy=turret.FullySharded([Deep]), exact=True)
    assert_identical(run.model[0], trained(devices=1, exact=True).model)


@pytest.mark.parametrize(
    ("units", "message"),
    [(nn.Linear, "list of module classes"), ([], "list of"), (["Block"], "list of"), ([nn.LSTM], "`LSTM`.*`Linear`")],
)
def test_bad_units_are_refused(units, message):
    with pytest.raises(turret.TurretError, match=message):
        trainer(strategy=turret.FullySharded(units))


def test_an_alias_of_a_weight_is_refused_by_name():
    model = Deep()
    model.kept = model.head.weight.detach()
    with pytest.raises(turret.TurretError, match=r"`model\.kept` shares a parameter's memory"):
        trained(lambda: model, devices=2)


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=6), st.integers(1, 6))
def test_a_layout_gives_each_element_to_one_worker_and_each_worker_its_share(sizes, workers):
    layout = Layout({at: torch.empty(size, device="meta") for at, size in enumerate(sizes)}, "cpu", workers)
    for index, size in enumerate(sizes):
        edges = [edge for worker in range(workers) for edge in layout.pieces(worker).get(index, ())]
        assert edges[1:-1:2] == edges[2::2] and (edges[0], edges[-1]) == (0, size)
        assert all(edge % CUT == 0 or edge == size for edge in edges)
    assert max(layout.sizes) <= layout.length / workers + CUT + 1
