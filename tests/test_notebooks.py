"""The notebooks hold the outputs of one clean run. `.ci/run` checks that they still run."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from tools import run_notebooks

MACHINE_PATH = r"(?<![\w.<])/(?:home|opt|root|tmp|usr|var|work|Users)/|site-packages|ipykernel_"
NOT_STATIC = r"<(?:iframe|progress|script|svg)|\\r|\\u001b"

each_notebook = pytest.mark.parametrize("path", run_notebooks.NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]


@each_notebook
def test_every_cell_was_run_in_order(path):
    counts = [cell.execution_count for cell in cells(path, "code")]
    assert counts == list(range(1, len(counts) + 1)), "run python -m tools.run_notebooks"


@each_notebook
def test_the_outputs_are_clean_static_and_small(path):
    outputs = [output for cell in cells(path, "code") for output in cell.outputs]
    assert outputs and path.stat().st_size < 300_000
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr", output
        forms = output.get("data") or {"text/plain": output.text}
        assert set(forms) <= {"text/plain", "text/html", "image/png"}
        assert forms["text/plain"].strip()
        text = json.dumps([forms["text/plain"], forms.get("text/html")]).replace("\\n", " ")
        assert not re.findall(f"{MACHINE_PATH}|{NOT_STATIC}", text)


@each_notebook
def test_links_lead_to_files(path):
    for cell in cells(path, "markdown"):
        for link in re.findall(r"\]\((?!https?:)([^)#\s]+)", cell.source):
            assert (path.parent / link).exists(), link


def test_tidying_names_cells_and_drops_erased_lines():
    source = "print(error)"
    file = run_notebooks.get_file_name(source)
    text = f"{file}:2, {Path(file).name}:3, {nbformat.__file__}:4, {run_notebooks.__file__}, 7.py"
    erased = [{"text/plain": ""}, {"text/plain": "<HTML object>", "text/html": ""}]
    table = {"text/plain": file, "text/html": f"<td>{file}</td>"}
    shown = [new_output("display_data", data) for data in (*erased, table)]
    cell = new_code_cell(
        source, execution_count=5, outputs=[new_output("stream", text=text), *shown]
    )

    scrub = run_notebooks.path_scrubber(new_notebook(cells=[cell]))
    printed, displayed = run_notebooks.tidy_outputs(cell, scrub)
    assert printed.text == "In[5]:2, In[5]:3, nbformat/__init__.py:4, tools/run_notebooks.py, 7.py"
    assert displayed.data == {"text/plain": "In[5]", "text/html": "<td>In[5]</td>"}
