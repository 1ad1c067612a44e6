"""Runs the tutorials and stores their outputs, which is what GitHub shows.

    python3 dev.py run python notebooks/refresh.py [NOTEBOOK...]

Only text and pictures are stored. The interactive views come back when a reader runs the cells.
"""

import base64
import copy
import importlib.util
import io
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

KEPT = ("text/plain", "image/png")


def smaller(encoded: str) -> str:
    """The picture with a palette, at about a third of the size."""
    picture = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    file = io.BytesIO()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def is_progress_bar(output: nbformat.NotebookNode) -> bool:
    kinds = output.get("data", {}).keys()
    return kinds == {"text/plain", "application/vnd.jupyter.widget-view+json"}


def made_by_compiler(notebook: nbformat.NotebookNode) -> dict[int, list[nbformat.NotebookNode]]:
    """The outputs that this machine could not make again, by the position of their cell."""
    if importlib.util.find_spec("libtpu") is not None:
        return {}
    return {
        n: copy.deepcopy(cell.outputs)
        for n, cell in enumerate(notebook.cells)
        if "compiler-output" in cell.metadata.get("tags", ())
    }


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    kept = made_by_compiler(notebook)
    client = NotebookClient(
        notebook, timeout=600, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    client.execute(cwd=path.parent)
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if not is_progress_bar(output)]
        for output in cell.outputs:
            if "data" in output:
                output.data = {kind: output.data[kind] for kind in KEPT if kind in output.data}
                if "image/png" in output.data:
                    output.data["image/png"] = smaller(output.data["image/png"])
    for n, outputs in kept.items():
        notebook.cells[n].outputs = outputs
        for output in outputs:
            if "execution_count" in output:
                output.execution_count = notebook.cells[n].execution_count
    nbformat.write(notebook, path)
    print(f"{path.name}: {path.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(Path(name))
