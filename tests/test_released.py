"""Programs that follow the last release's user docs keep working.

That release wrote the fixtures. `released_examples.txt` has the code of its README, how-tos and
reference, without the results that they print. Change an example only by an upgrade step that
CHANGELOG.md gives.
"""

import ast
import json
import re
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import typer
from conftest import FIXTURES, ROOT

from cbm_sanity import Readout, audit, compare, edit_test
from cbm_sanity.cli.main import app

_, *PARTS = re.split(r"(?m)^### (.*)\n", (FIXTURES / "released_examples.txt").read_text("utf-8"))
EXAMPLES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
OPTIONS = json.loads((FIXTURES / "released_options.json").read_text())


@pytest.mark.parametrize("page", EXAMPLES)
def test_released_examples_run(page, tmp_path, monkeypatch, request):
    if page == "howto/concepts":
        request.getfixturevalue("real_data")
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[page], page, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.parametrize(("notebook", "names"), OPTIONS["notebooks"].items())
def test_released_notebook_parameters(notebook, names):
    cells = json.loads((ROOT / "nbs" / f"{notebook}.ipynb").read_text(encoding="utf-8"))["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    assert {line.targets[0].id for line in ast.parse("".join(cell["source"])).body} >= set(names)


@pytest.mark.parametrize(("command", "flags"), OPTIONS["flags"].items())
def test_released_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert {flag for parameter in parameters for flag in parameter.opts} >= set(flags)


def shape(content, path=""):
    "Each key's path in a JSON value, with the kind of value that it holds."
    if isinstance(content, dict):
        return {entry for key, value in content.items() for entry in shape(value, f"{path}/{key}")}
    if isinstance(content, list):
        columns = {key for row in content if isinstance(row, dict) for key in row}
        return {(path, "list"), *((f"{path}/{key}", "column") for key in columns)}
    return {(path, "number" if type(content) in (int, float) else type(content).__name__)}


def with_blurred(readout):
    return compare({"sharp": readout, "blurred": replace(readout, probs=0.25 + readout.probs / 2)})


def with_reversed(readout):
    truth = {"concepts": readout.concepts[::-1], "labels": readout.labels[::-1]}
    return edit_test(readout, replace(readout, probs=readout.probs[:, ::-1], **truth))


WRITERS = {"audit": audit, "comparison": with_blurred, "edits": with_reversed}


@pytest.mark.parametrize("kind", WRITERS)
def test_json_only_gains_keys_within_a_version(kind):
    "A new version needs a new fixture: what its writer makes of `audit_v1_input.npz`."
    today = WRITERS[kind](Readout.load(FIXTURES / "audit_v1_input.npz")).to_dict()
    stored = json.loads((FIXTURES / f"{kind}_v{today['version']}.json").read_text())
    assert shape(stored) - shape(today) == set()
