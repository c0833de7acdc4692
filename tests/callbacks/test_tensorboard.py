import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import turret
from tests import oracle
from tests.callbacks.events import read, steps
from tests.helpers import classify, examples, mlp, on_1_2_3, sgd, trainer
from turret.callbacks import Checkpoint, Evaluate, Histograms, TensorBoard


@on_1_2_3
def test_every_steps_metrics_are_written_with_those_of_later_callbacks(devices, tmp_path):
    callbacks = [TensorBoard(every=3), Evaluate(examples(8), every=2)]
    with trainer(devices=devices, towers=3, run_dir=tmp_path, callbacks=callbacks) as run:
        run.fit(steps=10)
    model, board = mlp(), read(tmp_path / "tensorboard")
    losses = oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=3, steps=10)
    assert steps(board.Scalars("loss")) == steps(board.Scalars("lr")) == list(range(1, 11))
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses, 1e-5)
    assert steps(board.Scalars("val/loss")) == [2, 4, 6, 8, 10]
    assert steps(board.Scalars("examples_per_second")) == [3, 6, 9]
    assert all(event.value > 0 for event in board.Scalars("examples_per_second"))


def test_the_files_are_up_to_date_during_the_run(tmp_path):
    seen = []
    look = turret.at(6, lambda run: seen.extend(steps(read(tmp_path).Scalars("loss"))))
    with trainer(callbacks=[TensorBoard(5, folder=tmp_path), look]) as run:
        run.fit(steps=7)
    assert seen == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("saved", [None, 4, 7])
def test_no_step_is_doubled_or_lost_when_a_resume_redoes_steps(saved, tmp_path):
    def fit(total, *more):
        callbacks = [TensorBoard(2), Histograms(2), Evaluate(examples(8), every=1), Checkpoint(every=saved), *more]
        with trainer(run_dir=tmp_path, callbacks=callbacks) as run:
            run.fit(steps=total)

    with pytest.raises(ZeroDivisionError):
        fit(12, turret.at(11, lambda run: 1 / 0))
    for total in (9, 12, 12):
        fit(total)
    board = read(tmp_path / "tensorboard")
    assert steps(board.Scalars("loss")) == steps(board.Scalars("val/loss")) == list(range(1, 13))
    assert steps(board.Scalars("examples_per_second")) == [2, 4, 6, 8, 10, 12]
    assert steps(read(tmp_path / "tensorboard/histograms").Histograms("weights/0.bias")) == [2, 4, 6, 8, 10, 12]


def test_the_files_reach_as_far_as_each_checkpoint(tmp_path):
    seen = []
    look = turret.at(4, lambda run: seen.extend(steps(read(tmp_path / "tensorboard").Scalars("loss"))))
    with trainer(run_dir=tmp_path, callbacks=[TensorBoard(), Checkpoint(every=3), look]) as run:
        run.fit(steps=4)
    assert seen == [1, 2, 3]


def test_added_to_a_run_later_it_writes_the_whole_history(tmp_path):
    for total, callbacks in [(9, []), (10, [TensorBoard()])]:
        with trainer(run_dir=tmp_path, callbacks=[Evaluate(examples(8)), *callbacks]) as run:
            history = run.fit(steps=total)
    board = read(tmp_path / "tensorboard")
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(history["loss"])
    assert steps(board.Scalars("val/loss")) == [4, 8]


@pytest.mark.filterwarnings("ignore:html5lib")
def test_settings_are_written_as_text_and_not_as_markdown(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    with trainer(callbacks=[TensorBoard(folder=tmp_path)]) as run:
        run.settings["note"] = "*a* <b>c</b>\n# [d](e)"
        run.fit(steps=1)
    (event,) = read(tmp_path).Tensors("settings")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert ["batch_size", "32"] in [line.split() for line in html.splitlines()]
    assert r"*a* &lt;b&gt;c&lt;/b&gt;\n# [d](e)" in html


@pytest.mark.parametrize(
    ("make", "pixels"),
    [
        (lambda x: x.sigmoid().view(-1, 2, 3), lambda images: images[:, None] * 255),
        (lambda x: x.view(-1, 3, 1, 2), lambda images: (images - images.min()) / (images.max() - images.min()) * 255),
        (lambda x: (x.abs() * 50).byte().view(-1, 1, 2, 3), lambda images: images),
    ],
)
def test_exposed_images_show_the_first_examples_of_all_towers(make, pixels, tmp_path):
    def tower(model, x, y):
        turret.expose("input", make(x))
        return classify(model, x, y)

    callbacks = [TensorBoard(1, images="input", folder=tmp_path)]
    with trainer(tower=tower, devices=2, batch_size=10, callbacks=callbacks) as run:
        run.fit(steps=1)
    (event,) = read(tmp_path).Images("input")
    x, _ = next(oracle.batches(examples(), 10))
    expected = torch.cat(list(pixels(make(x[:8]))), dim=2).permute(1, 2, 0).squeeze(2)
    np.testing.assert_allclose(np.array(Image.open(io.BytesIO(event.encoded_image_string))), expected, atol=0.51)


def test_misuse_is_explained(tmp_path, monkeypatch):
    with pytest.raises(turret.TurretError, match="`folder`, or the trainer a `run_dir`"):
        trainer(callbacks=[TensorBoard()]).fit(steps=1)
    with pytest.raises(turret.TurretError, match=r"`logits` has shape \(32, 3\)"):
        trainer(callbacks=[TensorBoard(1, images=["logits"], folder=tmp_path)]).fit(steps=1)
    with pytest.raises(turret.TurretError, match="`folder="):
        TensorBoard("runs/board")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(turret.TurretError, match="pip install tensorboard"):
        TensorBoard()
