"""The example notebook, on a real Jupyter kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "stepping.ipynb"


def test_notebook_runs_and_writes_no_file(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output["data"] for output in outputs if "data" in output]
    assert "uploaded" in results[0]["text/plain"]
    assert "image/png" in results[-1]
    assert not list(tmp_path.iterdir())
