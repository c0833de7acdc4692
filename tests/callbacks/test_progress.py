"""One progress display, whatever the number of workers."""

import logging
import os
import pty
import re
import signal
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import turret
from tests import oracle
from tests.helpers import classify, examples, mlp, on_1_2_3, sgd, trainer
from turret.chief import progress


@pytest.fixture(autouse=True)
def _no_notebook(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def drain(descriptor):
    shown = b""
    with suppress(OSError):  # Linux reports the other end's closing as an error
        while chunk := os.read(descriptor, 4096):
            shown += chunk
    os.close(descriptor)
    return shown.decode()


@on_1_2_3
def test_without_a_terminal_there_are_plain_lines(devices, capfd, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with trainer(devices=devices, towers=3, progress=True) as run:
        run.fit(steps=5)
    lines = capfd.readouterr().err.splitlines()
    pattern = r"epoch (\d)  step (\d)/5  loss (\S+)  [\d,]+ examples/s  [\d:]+ left"
    shown = [re.fullmatch(pattern, line).groups() for line in lines]
    assert [(epoch, step) for epoch, step, _ in shown] == list(zip("11112", "12345", strict=True))
    model = mlp()
    losses = oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=3, steps=5)
    assert float(shown[-1][2]) == pytest.approx(sum(losses) / 5, abs=1e-3)


def test_a_terminal_gets_one_bar_that_starts_where_the_run_stands(monkeypatch, tmp_path):
    trainer(towers=2, run_dir=tmp_path).fit(steps=4)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(drain, ours)
        with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            with trainer(devices=2, run_dir=tmp_path, progress=True) as run:
                run.fit(epochs=2)
    notice, _, bar = reading.result().partition("\n")
    assert notice.strip() == f"resuming {tmp_path} after step 4"
    assert bar.count("\n") == 1
    frames = bar.strip().split("\r")
    assert frames[0].startswith("50%")
    assert re.match(r"100%\|█+\| epoch 2  step 8/8  loss \S+  [\d,]+ examples/s", frames[-1])


def test_the_answer_to_ctrl_c_has_a_line_of_its_own(monkeypatch):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(drain, ours)
        with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            patch.setattr(logging.getLogger("turret"), "handlers", [logging.StreamHandler(terminal)])
            with pytest.raises(KeyboardInterrupt):
                trainer(progress=True, callbacks=[turret.at(2, lambda _: signal.raise_signal(signal.SIGINT))]).fit(9)
    assert "\nSIGINT: stopping after this step" in reading.result()


def test_progress_false_prints_nothing(capfd):
    trainer(progress=False).fit(steps=2)
    assert capfd.readouterr() == ("", "")
