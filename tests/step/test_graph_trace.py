"""A compiled tower is watched without being compiled again. The stand-in has no compiler, so this runs on the CPU."""

from types import SimpleNamespace

import pytest
import torch

import turret
from turret.cuda_graphs.trace import Trace
from turret.tower.compiling import compiled
from turret.tower.context import WatchedContext, active

pytestmark = pytest.mark.slow


def test_a_compiled_tower_shows_its_graphs_its_numbers_and_its_read_of_the_step(monkeypatch):
    def tower(x):
        return (x * turret.context().step).sin().sum()

    def watched(step):
        monkeypatch.setattr(active, "context", context := WatchedContext(step=step))
        trace = Trace(SimpleNamespace(index=0), capturing=False, exact=False)
        with trace.listening(for_waits=False):
            function(x).backward()
        return trace, context.frozen

    monkeypatch.setattr(torch.cuda, "default_generators", [torch.Generator()])
    monkeypatch.setattr(active, "context", WatchedContext(step=2))
    function, x = compiled(tower, exact=False), torch.ones(3, requires_grad=True)
    function(x).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        (first, read), (same, _), (later, _) = map(watched, (3, 3, 4))
    assert read == "step"
    assert [call.name.split()[0] for call in first.calls] == ["compiled", "compiled"]
    assert same.difference(first) is None
    assert "(3, then 4)" in str(later.difference(first))
