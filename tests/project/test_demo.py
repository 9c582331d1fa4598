import subprocess
import sys

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["sklearn", "matplotlib", "dask", "polars"]))
runpy.run_module("screenfit.demo", run_name="__main__")
assert not {"numba", "cupy"} & set(sys.modules)
"""


def test_demo_needs_no_extras_or_files_and_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("SCREENFIT_DEVICE", raising=False)
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", WITHOUT_EXTRAS],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Found 5 of the 5 true features, and 0 false." in done.stdout
    assert "Device: cpu. Time:" in done.stdout
