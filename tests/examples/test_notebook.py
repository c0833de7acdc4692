"""The notebook runs in a real kernel, with its classes defined in cells and two workers."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"

# Runs before the notebook's last cell closes the trainer.
INSPECT = """
import json, psutil
workers = psutil.Process().children()
with torch.no_grad():
    guesses = trainer.model.eval()(test.points).argmax(1)
print(json.dumps({
    "workers": len(workers),
    "accuracy": (guesses == test.labels).float().mean().item(),
    "evaluated_at": list(held_out.accuracy),
}))
"""


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
def test_notebook_trains_on_two_workers_and_matches_one(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    inspect = nbformat.v4.new_code_cell(INSPECT)
    left_over = nbformat.v4.new_code_cell("print(sum(worker.is_running() for worker in workers))")
    notebook.cells[-1:] = [inspect, notebook.cells[-1], left_over]

    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()

    state = json.loads(printed(inspect))
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert state["workers"] == 1  # the kernel itself is the other
    assert state["accuracy"] > 0.95
    assert state["evaluated_at"] == [11 * epoch for epoch in range(1, 16)]  # 1,000 points, 96 a batch
    assert "identical weights: True" in "".join(map(printed, code))
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    assert printed(left_over) == "0\n"
