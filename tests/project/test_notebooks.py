import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))

# Figures that a notebook's own text rests on.
FINDINGS = {
    "3_sentiment": ["training error: 0.119", "cross-validated error: 0.3"],
    "4_prostate_ols": ["orthogonal: True", "mean squared error: 0.521", "mean alone: 1.057"],
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text_of(notebook):
    return "\n".join(one.get("text") or one.data["text/plain"] for one in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_as_saved(path, request, tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    saved, count = text_of(notebook), len(outputs(notebook))
    assert not re.search(r"(^|\s)/\w+/|Warning", saved)
    if any("SCREENFIT_DATA" in cell.source for cell in code):
        monkeypatch.setenv("SCREENFIT_DATA", str(request.getfixturevalue("data_folder").resolve()))

    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)

    shown = [one for one in outputs(notebook) if one.get("name") != "stderr"]
    assert len(shown) >= count
    assert "Warning" not in text_of(notebook)
    for finding in FINDINGS.get(path.stem, []):
        assert finding in saved
        assert finding in text_of(notebook)
