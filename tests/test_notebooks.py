"""Each notebook runs from top to bottom, on the GPU if there is one, and draws something."""

from pathlib import Path

import pytest

from support import run_python

pytest.importorskip("nbclient")
NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path):
    if "import torch" in path.read_text("utf-8"):
        pytest.importorskip("torch")
    printed = run_python(
        """
        import sys, nbclient, nbformat
        cells = nbclient.execute(nbformat.read(sys.argv[1], 4)).cells
        for output in (output for cell in cells for output in cell.get("outputs", [])):
            print(*output.get("data", []), output.get("text", ""))
        """,
        str(path),
        NUMBA_ENABLE_CUDASIM=0,
        OMP_NUM_THREADS=1,  # PyTorch's threads spin, which takes minutes on a busy machine
    )
    assert "image/" in printed
    assert "Warning" not in printed
    assert "False" not in printed  # the notebooks print their own checks
    assert path.stat().st_size < 200_000
