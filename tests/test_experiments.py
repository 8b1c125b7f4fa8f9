import json
import re

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES, ROOT, papermill

from cbm_sanity import read_records
from cbm_sanity.experiments.grid import plan
from cbm_sanity.experiments.parameters import EXPERIMENTS as DECLARED
from cbm_sanity.experiments.parameters import (
    PARAMETERS,
    parameter_names,
    read_parameters,
    training_options,
)
from cbm_sanity.experiments.record import RECORD_TYPE
from cbm_sanity.experiments.run import Experiment
from cbm_sanity.training.store import read_entry

EXPERIMENTS = sorted(path.stem for path in ROOT.glob("nbs/[01]*.ipynb") if "05" < path.stem < "11")


def parameter_cell(name):
    cells = nbformat.read(ROOT / "nbs" / f"{name}.ipynb", 4).cells
    (cell,) = [
        cell
        for cell in cells
        if {"parameters", "injected-parameters"} & set(cell.metadata.get("tags", []))
    ]
    return cell.source


def test_experiments_share_one_tagged_parameter_cell():
    cells = (parameter_cell(name).splitlines()[: len(PARAMETERS)] for name in EXPERIMENTS)
    (source,) = {"\n".join(lines) for lines in cells}
    assert tuple(re.findall(r"^(\w+) =", source, re.M)) == PARAMETERS


@pytest.mark.parametrize("name", DECLARED)
def test_a_notebook_has_the_parameters_that_it_declares_and_watches_them(name):
    assert tuple(re.findall(r"^(\w+) =", parameter_cell(name), re.M)) == parameter_names(name)
    sources = [cell.source for cell in nbformat.read(ROOT / "nbs" / f"{name}.ipynb", 4).cells]
    place = sources.index(parameter_cell(name))
    assert sources[place - 1].endswith("Experiment.watch(globals())")
    assert f'Experiment("{name}", globals())' in sources[place + 1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["seed = 0", "Experiment.watch(globals())", "report = None; seed = 1"], "mean 'seeds'"),
        (["Experiment.watch(globals())", "report = colour = None"], "Unknown parameter 'colour'"),
        (["Experiment.watch(globals())", "lam = 1"], "lacks report"),
        (["Experiment.watch(globals())", "report = None; dataset = 'birds'"], "Unknown dataset"),
        (["mine = report = None; dataset = 'birds'"], "Unknown dataset"),
    ],
)
def test_only_what_is_assigned_as_a_parameter_is_held_to_the_declaration(cells, message):
    variables = {"Experiment": Experiment}
    for cell in cells:
        exec(cell, variables)
    with pytest.raises(ValueError, match=message):
        Experiment("10_audit", variables)


def test_every_records_parameters_are_still_valid():
    for record in read_records([ROOT / "nbs/_records", FIXTURES / "record_v1.ipynb"]).itertuples():
        given = read_parameters(record.notebook, record.parameters)
        assert list(training_options(record.notebook, given)["seeds"]) == list(record.seeds)


def test_a_records_parameters_run_on_todays_notebook(tmp_path, monkeypatch):
    page = "".join(c.source for c in nbformat.read(ROOT / "nbs/howto/experiments.ipynb", 4).cells)
    (code,) = re.findall(r"```python\n(import papermill.*?)```", page, re.S)
    small = {"epochs": 1, "data_options": {"n_train": 64, "n_val": 32, "n_test": 32}}
    old = json.loads((FIXTURES / "record_v1.ipynb").read_text(encoding="utf-8"))
    for output in (output for cell in old["cells"] for output in cell.get("outputs", [])):
        if record := output.get("data", {}).get(RECORD_TYPE):
            record["parameters"] |= small
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.ipynb").write_text(json.dumps(old))
    (tmp_path / "nbs").symlink_to(ROOT / "nbs")
    exec(code, {})
    first, again = read_records(["old.ipynb", "again.ipynb"])["parameters"]
    assert again | {"device": "cpu"} == first


def test_every_experiment_runs_on_a_users_table_and_shares_models(tmp_path, cache):
    features = np.random.default_rng(0).normal(size=(3000, 3))  # enough to learn to smuggle
    frame = pd.DataFrame(features, columns=["a", "b", "c"]).assign(
        big=features[:, 0] > 0, red=features[:, 1] > 0
    )
    frame.assign(kind=(features > 0) @ [1, 2, 1]).to_csv(
        tmp_path / "mine.csv", sep=";", decimal=","
    )
    given = {"dataset": "table", "data_dir": tmp_path / "mine.csv", "label_column": "kind"}
    for name in EXPERIMENTS:
        done = papermill(name, tmp_path / f"{name}.ipynb", **given, lam=0.1, seeds="0-2", epochs=20)
        assert done.returncode == 0, done.stderr
    records = read_records(tmp_path).set_index("notebook")
    models = [read_entry(path)[1] for path in cache.glob("models/*.safetensors")]
    assert list(records.index) == EXPERIMENTS
    assert sum("big" in model["concept_names"] for model in models) == 3 + 3  # and the reference
    swap = records.loc["05_swap"]
    assert (swap["lam"], swap["seeds"], swap["backbone"]) == (0.1, (0, 1, 2), "mlp")
    assert swap["drop"] == pytest.approx(swap["matched"] - swap["swapped"])
    assert swap["duration"] > 0 and "torch" in swap["versions"] and swap["device"]
    assert records.loc["10_audit", "side_channel"] == "fail"


@pytest.mark.parametrize(
    ("given", "message"),
    [({"lamda": 0.1}, "Did you mean 'lam'"), ({"seeds": 3}, "at least 2 seeds")],
)
def test_bad_parameters_stop_the_run_and_leave_no_record(tmp_path, given, message):
    done = papermill("05_swap", tmp_path / "out.ipynb", **given)
    assert done.returncode == 1 and message in done.stderr
    with pytest.raises(ValueError, match="has no record"):
        read_records(tmp_path / "out.ipynb")
    with pytest.warns(UserWarning, match="Skipped"):
        assert read_records(tmp_path).empty


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset": "birds"}, "Valid: shapes"),
        ({"data_dir": "somewhere"}, "data_dir does not apply to dataset='shapes'"),
        ({"dataset": "digits", "task": "mixed"}, "task does not apply"),
        ({"dataset": "table"}, "needs data_dir"),
        ({"data_options": "task=mixed"}, "parameter of its own"),
    ],
)
def test_no_data_parameter_is_ignored(given, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        plan("05_swap", {name: [value] for name, value in given.items()}, tmp_path)


@pytest.mark.parametrize(
    ("notebook", "given", "message"),
    [
        ("11_robots", {"concept_preset": "feet"}, "Valid: ground_truth"),
        ("11_robots", {"dataset": "shapes"}, "Valid: robots"),
        ("11_robots", {"budgets": "1,two"}, "unless it is 'max'"),
        ("11_robots", {"expert_accuracy": 0.9}, "has no effect"),
        ("11_robots", {"stages": "dnn", "constraints": "has_knees=-1"}, "needs the stage align"),
        ("12_sudoku", {"target_accuracy": 90}, "from 0 to 1"),
    ],
)
def test_the_benchmarks_own_parameters_are_checked(notebook, given, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        plan(notebook, {name: [value] for name, value in given.items()}, tmp_path)


def test_the_thirty_species(real_data, tmp_path):
    given = {"dataset": "cub", "data_dir": real_data / "cub30", "backbone": "resnet18", "lam": 0.01}
    done = papermill("05_swap", tmp_path / "out.ipynb", **given)
    assert done.returncode == 0, done.stderr
    record = read_records(tmp_path / "out.ipynb").iloc[0]
    assert record["matched"] >= 0.65 and record["swapped"] < 0.3
    assert "class table at 50%" in record["notes"][0]


def test_committed_notebooks_hold_no_errors_or_progress_bars():
    for path in ROOT.glob("nbs/**/*.ipynb"):
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        assert not [
            o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"
        ], path
