"""What sets each strategy apart. That they all make the same update is in tests/step."""

import pickle
import socket

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import turret
from tests import oracle
from tests.helpers import adamw, assert_close, classify, examples, mlp, trainer
from turret.distributed.transport.collectives import Collectives
from turret.distributed.transport.messages import SocketTransport
from turret.strategies.flat import CUT
from turret.strategies.shared import slice_of


@given(st.lists(st.integers(0, 50_000), min_size=1, max_size=8), st.integers(1, 6))
def test_slices_cover_each_element_once_and_are_even(sizes, workers):
    slices = [slice_of(worker, workers, dict(enumerate(sizes))) for worker in range(workers)]
    for index, size in enumerate(sizes):
        edges = [edge for stretches in slices for edge in stretches[index]]
        assert edges == sorted(edges) and edges[1:-1:2] == edges[2::2] and (edges[0], edges[-1]) == (0, size)
        assert all(edge % CUT == 0 or edge == size for edge in edges)
    assert all(sum(stop - start for start, stop in each.values()) <= sum(sizes) / workers + CUT for each in slices)


def test_an_ordinary_step_in_shared_memory_uses_no_socket_and_no_pickle(monkeypatch):
    calls = []

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    for owner, name in [(SocketTransport, "send"), (SocketTransport, "receive"), (pickle, "loads"), (pickle, "dumps")]:
        count(owner, name)
    count(socket.socket, "send")
    marks = []
    mark = turret.at([2, 4, 90], lambda run: marks.append(len(calls)), readonly=True)
    with trainer(data=examples(800), batch_size=8, devices=2, callbacks=[mark]) as run:
        run.fit(steps=90)
    assert 0 < marks[2] - marks[1] == marks[1] - marks[0]


def test_after_fit_weights_and_state_have_memory_of_their_own():
    model = mlp()
    with trainer(model, optimizer=adamw(model), devices=2) as run:
        run.fit(steps=2)
    tensors = [*model.parameters(), *(t for state in run.optimizer.state.values() for t in state.values())]
    assert all(t.untyped_storage().resizable() and t.untyped_storage().nbytes() == t.nbytes for t in tensors)
    classify(model, *examples()).backward()
    run.optimizer.step()
    assert run.optimizer.state[model[0].weight]["step"] == 3


def test_replicated_reduces_during_backward_and_once_per_update(monkeypatch):
    events, start = [], Collectives.start_sum
    monkeypatch.setattr(Collectives, "start_sum", lambda *arguments: events.append("sum") or start(*arguments))
    model = nn.Sequential(nn.Linear(6, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 3))

    def tower(model, x, y):
        hidden = model[0](x)
        hidden.register_hook(lambda _: events.append("first layer"))
        return classify(model[1:], hidden, y)

    with trainer(model, tower, towers=4, devices=2, strategy="replicated") as run:
        run.add_callback(turret.at(1, lambda run: events.clear(), readonly=True))
        run.fit(steps=2)
    assert events == ["first layer", "sum", "first layer", "sum"]  # the large weight alone, and then all the rest


@pytest.mark.parametrize(
    ("rule", "owners"),
    [("greedy", [0, 1, 1, 1]), ("round_robin", [0, 1, 0, 1]), (lambda name, p, n: int(name[0] == "0"), [1, 1, 0, 0])],
)
def test_only_a_parameters_owner_holds_its_state(rule, owners):
    model, twin = mlp(), mlp()
    optimizer, plain = adamw(model), adamw(twin)

    def tower(model, x, y):
        held = [2**at for at, parameter in enumerate(model.parameters()) if optimizer.state.get(parameter)]
        turret.log(f"held {turret.context().tower}", sum(held))
        return classify(model, x, y)

    sizes = []
    save = turret.at(1, lambda run: sizes.append(len(run.optimizer.state_dict()["state"])))
    with trainer(model, tower, optimizer, devices=2, strategy=turret.ShardedOptimizer(rule), callbacks=[save]) as run:
        run.fit(steps=3)
    assert list(run.placement.owners.values()) == owners
    assert "worker 1:" in str(run.placement) and "2.weight" in str(run.placement)
    for worker in (0, 1):
        assert run.metrics[f"held {worker}"] == sum(2**at for at, owner in enumerate(owners) if owner == worker)
    assert sizes == [4]
    oracle.train(twin, classify, plain, examples(), batch_size=32, towers=2, steps=3)
    assert_close(optimizer, plain)


def test_shared_memory_runs_an_optimizer_that_couples_its_parameters():
    class Normalised(torch.optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    model, twin = mlp(), mlp()
    with trainer(model, optimizer=Normalised(model.parameters(), 1), devices=3) as run:
        run.fit(steps=3)
    oracle.train(twin, classify, Normalised(twin.parameters(), 1), examples(), batch_size=32, towers=3, steps=3)
    assert_close(model, twin)


@pytest.mark.parametrize("gathers", [False, True])
def test_sharded_state_is_edited_whole_or_not_at_all(gathers):
    def halve(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"] *= 0.5

    model, twin = mlp(), mlp()
    optimizer, plain = adamw(model), adamw(twin)
    edit = turret.at(2, lambda run: (gathers and optimizer.state_dict(), halve(optimizer)))
    with trainer(model, optimizer=optimizer, devices=2, strategy="sharded_optimizer", callbacks=[edit]) as run:
        if not gathers:
            with pytest.raises(turret.TurretError, match=r"Call optimizer\.state_dict\(\) first"):
                run.fit(steps=4)
            return
        run.fit(steps=4)
    oracle.train(
        twin,
        classify,
        plain,
        examples(),
        batch_size=32,
        towers=2,
        steps=4,
        after=lambda step: step == 2 and halve(plain),
    )
    assert_close(model, twin)
