"""For torchrun with three ranks: many trainers in one launch. Each rank saves what it saw."""

import os
import signal
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import turret
from tests.distributed import jobs
from tests.helpers import classify, examples, mlp, noisy_mlp, trainer
from turret.callbacks import Evaluate

RANK = int(os.environ["RANK"])
LOG = Path("output.log")
seen = {}


class OwnError(Exception):
    pass


class Locked(TensorDataset):
    """It cannot be pickled."""

    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.lock = threading.Lock()


def failure(action):
    try:
        action()
    except (turret.TurretError, SystemExit) as error:
        return type(error).__name__, str(error)
    except OwnError as error:
        return "this script's OwnError", str(error)
    return "nothing", ""


for strategy in jobs.SYNCHRONOUS:
    with jobs.exact(strategy=strategy, callbacks=[Evaluate(examples(50), every=3)]) as run:
        if RANK:
            torch.nn.init.zeros_(run.model[0].weight)  # rank 0's weights are the start
        run.fit(4)
        history = run.fit(jobs.STEPS)
        seen[strategy] = {
            "outcome": jobs.outcome(run),
            "validation": history["val/loss"],
            "evaluate": run.evaluate(examples(101)),
            "predict": run.predict(examples(101), ["logits"]),
        }
    with jobs.exact(strategy=strategy, towers=2) as run:
        run.fit(jobs.STEPS)
        seen[strategy]["with an idle rank"] = jobs.outcome(run)

with torch.device("meta" if RANK else "cpu"):
    hollow = noisy_mlp()
with jobs.exact(model=hollow, strategy="fully_sharded") as run:
    run.fit(jobs.STEPS)
    seen["meta"] = jobs.outcome(run)

run = trainer(data=examples(96), batch_size=32, strategy="async")
seen["async"] = {"losses": run.fit(epochs=15)["loss"], "weights": run.model.state_dict()}
seen["verify"] = (trainer().verify().ok, jobs.exact().verify().ok)

calls = []
run = jobs.exact(callbacks=[turret.every(1, calls.append), *([Evaluate(examples(50), every=3)] if RANK == 0 else [])])
seen["callbacks"] = run.fit(jobs.STEPS)["val/loss"], len(calls)

loader = DataLoader(Locked(*examples(50)), batch_size=32)
run = jobs.exact(callbacks=[Evaluate(loader, every=3)])
seen["unpicklable"] = run.fit(jobs.STEPS)["val/loss"], run.evaluate(loader)["loss"]

run = jobs.exact(run_dir="run")
run.fit(4)
run = jobs.exact(run_dir="run", towers=None)
run.fit(jobs.STEPS)
seen["resumed"] = jobs.outcome(run)

run = trainer(data=(tuple(field.roll(step, 0)[:30] for field in examples()) for step in range(99)), exact=True)
run.fit(5)
seen["stream"] = jobs.outcome(run)


def fussy(model, x, y):
    if (turret.context().step, turret.context().tower) == (3, 2) and not turret.context().settings:
        raise KeyError("no such word")
    return classify(model, x, y)


def refuse(_trainer):
    raise OwnError("enough")


errors = seen["errors"] = {}
run = jobs.exact(fussy)
errors["tower"] = failure(lambda: run.fit(jobs.STEPS))
run.settings["mended"] = True
run.fit(jobs.STEPS)
seen["after an error"] = jobs.outcome(run)
errors["callback"] = failure(lambda: trainer(callbacks=[turret.at([2], refuse)]).fit(5))
errors["length"] = failure(lambda: trainer(data=examples(100 + (RANK == 2)), batch_size=32).fit(1))
x, y = examples()
errors["content"] = failure(lambda: trainer(data=(x + (RANK == 1), y), batch_size=32).fit(1))
errors["evaluation"] = failure(lambda: trainer().evaluate((x + (RANK == 1), y)))
errors["model"] = failure(lambda: trainer(mlp().append(torch.nn.Linear(3, 3 + RANK))).fit(1))
errors["method"] = failure(lambda: trainer().fit(1) if RANK else trainer().evaluate(examples()))
errors["devices"] = failure(lambda: trainer(devices=2))
errors["resize"] = failure(lambda: trainer().resize(2))
errors["restarts"] = failure(lambda: trainer(restarts=1, run_dir="unused"))

spare = os.getpid() if RANK != 2 else None
run = jobs.exact(jobs.signalling(signal.SIGTERM, 3, spare), run_dir="stopped")
errors["signal"] = failure(lambda: run.fit(jobs.STEPS))
seen["stopped"] = jobs.outcome(run)

os.environ |= {"TURRET_STALL_WARNING": "1"}


def dawdling(model, x, y):
    if turret.context().step == 2 and RANK == 1:
        while "in dawdling" not in LOG.read_text():
            time.sleep(0.1)
    return classify(model, x, y)


run = trainer(tower=dawdling)
run.fit(2)
while RANK == 2 and "to call `predict`" not in LOG.read_text():
    time.sleep(0.1)
run.predict(examples(), "logits")

torch.save(seen, f"rank-{RANK}.pt")
# The script ends right after a long parting message, which must still arrive.
trainer(mlp().append(torch.nn.Linear(3, 500_000))).fit(0)
