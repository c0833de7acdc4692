"""A history that is longer than one of its blocks."""

from turret import History


def test_a_long_history_keeps_every_value_in_order():
    history = History()
    for step in range(1, 5001):
        history.append(step, {"loss": float(step)} | ({"even": -float(step)} if step % 2 == 0 else {}))
    assert history["loss"] == history.steps("loss") == list(range(1, 5001))
    assert [-value for value in history["even"]] == history.steps("even") == list(range(2, 5001, 2))
    assert [row["loss"] for row in history.since(2000).values()] == list(range(2000, 5001))
