import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conftest import command
from hypothesis import given
from hypothesis import strategies as st

from cbm_sanity import LinearHead, Readout, audit, compare
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.cli.collect import collect, render
from cbm_sanity.common.estimates import mean_of
from cbm_sanity.comparison.intervals import SeedMean, interval
from cbm_sanity.comparison.simulate import two_methods
from cbm_sanity.experiments import compare_records
from cbm_sanity.experiments.parameters import PARAMETERS
from cbm_sanity.experiments.record import RECORD_TYPE
from cbm_sanity.experiments.run import Experiment
from cbm_sanity.report.latex import to_latex

A, B = two_methods(n=300, models=3).values()
QUICK = "accuracy,retention"
needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext on PATH",
)


@pytest.mark.parametrize(("seed_luck", "group_luck"), [(0, 1), (0.1, 1), (0.3, 0)])
def test_intervals_cover_in_a_model_whose_truth_is_known(seed_luck, group_luck):
    rng, units, hits = np.random.default_rng(0), np.arange(200) // 4, []

    def method(shared, n_seeds):
        own = shared + rng.normal(0, group_luck / 2, 50)[units]
        seeds = own + rng.normal(0, seed_luck, (n_seeds, 1)) + rng.normal(size=(n_seeds, 200))
        return SeedMean.of([mean_of(values) for values in seeds], units)

    for _ in range(1000):
        shared = rng.normal(0, group_luck, 50)[units]
        first, second = method(shared, 5), method(shared, 4)
        hits.append([low < 0 < high for _, low, high in (interval(first), interval(second, first))])
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.021)  # 3 standard errors


def test_compare_covers_on_simulated_models():
    large = [two_methods(n=4000, models=6, seed=seed) for seed in range(7000, 7010)]
    tables = [compare(case, figures="accuracy").table["value"] for case in large]
    truth, hits = np.mean(tables, axis=0), []
    for seed in range(200):
        result = compare(two_methods(n=300, models=3, repeats=3, seed=seed), figures="accuracy")
        ends = np.vstack([result.table[["low", "high"]], result.differences[["low", "high"]]])
        wanted = np.append(truth, truth[1] - truth[0])
        hits.append((ends[:, 0] < wanted) & (wanted < ends[:, 1]))
    assert (np.mean(hits, axis=0) >= 0.92).all() and np.mean(hits) < 0.99


@pytest.mark.parametrize("seed", range(3))
def test_three_seeds_show_a_private_code(seed):
    honest, private = (simulate(seed=seed, fault=fault) for fault in (None, "private code"))
    result = compare({"honest": honest, "private": private}, figures="retention,swap")
    assert result.sure["better"].tolist() == ["honest", "honest"]
    assert (result.differences["low"][0] >= -1) and (result.table["low"][2] >= 0)


def test_methods_whose_classes_are_in_another_order():
    one = simulate(n=300, models=1)
    order = [2, 0, 1]
    head = LinearHead(one.heads[0].weight[order], one.heads[0].bias[order])
    names, labels = np.array(one.class_names), np.argsort(order)[one.labels]
    other = replace(one, heads=head, labels=labels, class_names=names[order])
    assert compare({"a": one, "b": other}, figures="accuracy").differences["difference"][0] == 0
    assert audit(one, reference=other).has_reference


def test_the_tables():
    result = compare({"a": A, "b": B, "c": A}, figures=QUICK)
    table, differences = result.table.set_index(["method", "figure"]), result.differences
    assert list(table) == ["value", "low", "high"] and len(differences) == 6
    own = [B.accuracy(m, scores) for m, scores in enumerate(B.probs)]
    assert table.loc[("b", "accuracy"), "value"] == pytest.approx(np.mean(own))
    for first, second, figure, difference, low, high in differences.itertuples(index=False):
        assert difference == pytest.approx(
            table["value"][second, figure] - table["value"][first, figure]
        )
        assert low < difference < high
    alone = compare({"a": A, "b": B}, figures="accuracy").differences
    assert differences.loc[0, "low"] == alone.loc[0, "low"]  # only headline metrics are adjusted
    three, two = (
        compare(m, figures="side_channel") for m in ({"a": A, "b": B, "c": A}, {"a": A, "b": B})
    )
    assert three.differences.loc[0, "low"] < two.differences.loc[0, "low"]
    against_b = compare({"a": A, "b": B, "c": A}, figures=QUICK, baseline="b").differences
    assert set(against_b["first"]) == {"b"} and len(against_b) == 4


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (B.take(slice(200)), "300 and 200 examples"),
        (B.take(np.arange(300)[::-1]), "another order"),
        (replace(B, concepts=1 - B.concepts), "annotations of"),
        (replace(B, example_names=range(1, 301)), "ids differ"),
        (replace(B, groups=np.arange(300) // 3), "group the examples differently"),
    ],
)
def test_other_examples_are_refused(other, reason):
    first = replace(A, example_names=range(300), groups=np.arange(300) // 2)
    with pytest.raises(ValueError, match=reason):
        compare({"a": first, "b": other})


def test_it_says_who_leaks_less_and_agrees_with_each_audit(tmp_path):
    methods = two_methods(n=2000)
    result = compare(methods, baseline="leaky")
    assert result.findings[0].startswith(
        "“honest” leaks significantly less than the baseline “leaky”"
    )
    for method, readout in methods.items():
        found = audit(readout)
        statuses = {name: check.status for name, check in found.checks.items()}
        assert result.statuses[method] == {"verdict": found.verdict} | statuses
    assert result.statuses["honest"]["side_channel"] != result.statuses["leaky"]["side_channel"]
    result.to_appendix(tmp_path)
    rows = (tmp_path / "statuses.tex").read_text().splitlines()
    assert any("honest" in row and "leaky" in row for row in rows)
    assert any("verdict" in row and result.statuses["leaky"]["verdict"] in row for row in rows)


def test_what_is_missing_is_said():
    bare = Readout(B.probs[:1], concepts=None, labels=B.labels)
    result = compare({"a": A, "bare": bare}, figures="accuracy,retention,concepts")
    assert result.table.query("method == 'bare'")["value"].isna().tolist() == [False, True, True]
    assert result.differences["figure"].tolist() == ["accuracy"]
    for words in ("For bare: With one seed", "stand-ins", "concepts was not measured"):
        assert words in result.sentence
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_worse_detector_is_not_praised_for_its_side_channel():
    noise = np.random.default_rng(0).random(A.probs.shape)
    poor = replace(A, probs=np.where(noise < 0.5, noise * 2, A.probs))
    lame = replace(A, probs=np.where(noise < 0.1, noise * 10, A.probs))
    result = compare({"poor": poor, "lame": lame}, figures="side_channel")
    assert (result.table["value"] < 0).all() and "better" not in result.sentence


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_other_tasks(task):
    weights = np.array([[1.0, -1, 2, 0, 1, 0], [0, 2, 0, -2, 0, 1]])[: 1 + (task == "multilabel")]
    numbers = A.concepts @ weights.T - 0.5
    labels = numbers > 0 if task == "multilabel" else numbers[:, 0]
    heads = [LinearHead(weights, np.full(len(weights), -0.5))] * 3
    good = Readout(A.probs, heads, concepts=A.concepts, labels=labels, task=task)
    result = compare({"good": good, "blurred": replace(good, probs=good.probs**0.1)})
    assert result.sure.set_index("figure").loc["accuracy", "better"] == "good"


def test_the_command(tmp_path):
    A.save(tmp_path / "joint.npz")
    B.save(tmp_path / "anchored.npz")
    traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    words = ["compare", "joint.npz", "anchored.npz", "--out", "appendix/"]
    done = command("cbm-sanity", *words, cwd=tmp_path, env=traced)
    assert done.returncode == 0 and "leak" in done.stdout.splitlines()[0]
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    found = json.loads((tmp_path / "appendix/comparison.json").read_text())
    assert list(found["methods"]) == ["joint", "anchored"] and len(found["differences"]) >= 8
    B.take(slice(200)).save(tmp_path / "anchored.npz")
    done = command("cbm-sanity", *words[:-1], "other", cwd=tmp_path)
    assert done.returncode == 2 and "300 and 200" in done.stderr
    assert not (tmp_path / "other").exists()


def test_a_papers_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "methods.tex").write_text("mine")
    with pytest.raises(ValueError, match="already holds methods"):
        compare({"a": A, "b": B}, figures="accuracy").to_appendix(tmp_path)
    assert (tmp_path / "methods.tex").read_text() == "mine"


def typeset(folder, name, *, bibliography=False):
    "The text of the PDF, which must compile with nothing over the margins."
    latex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
    for words in [latex, ["bibtex", name], latex, latex] if bibliography else [latex]:
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-2000:]
    assert not re.search("Overfull|too large|undefined", done.stdout), done.stdout
    return subprocess.check_output(
        ["pdftotext", "-layout", f"{name}.pdf", "-"], cwd=folder
    ).decode()


@needs_latex
def test_the_appendix_compiles(tmp_path):
    names = ["[a] λ ≥ 5% <b>", r"\input{x} $&#_^~", "*Zoë 猫", "a_very_long_name_" * 5]
    settings = {name: {"lam": 0.0005 * 2**k, "epochs": 7} for k, name in enumerate(names)}
    readouts = dict(zip(names, [A, B, A, B], strict=True))
    figures = "accuracy,retention,swap,oracle,identity"
    result = compare(readouts, data="R&D", settings=settings, figures=figures)
    with pytest.warns(UserWarning, match="lacks some letters"):
        result.to_appendix(tmp_path)
    text = " ".join(typeset(tmp_path, "appendix", bibliography=True).split())
    for words in (
        "[a] λ ≥ 5% <b>",
        r"\input{x}",
        "U+732B",
        "R&D",
        "λ=0.0005",
        "epochs=7",
        "Hillis",
    ):
        assert words in text
    assert result.summary.iloc[0, 1] in text
    for name in ("figures.pdf", "curve.pdf"):
        assert b"/Subtype /Image" not in (tmp_path / name).read_bytes()


@given(st.text())
def test_any_text_has_balanced_braces_and_no_comment(text):
    latex = re.sub(r"\\[{}%$&#_]", "", to_latex(text))
    assert latex.count("{") == latex.count("}") and not set(latex) & set("%$&#\n")


def write_record(path, parameters, figures, **rest):
    record = {"version": 1, "notebook": "05_swap", "parameters": parameters, "figures": figures}
    output = {"output_type": "display_data", "data": {RECORD_TYPE: record | rest}}
    path.write_text(json.dumps({"cells": [{"outputs": [output]}]}, sort_keys=True))


@needs_latex
@pytest.mark.parametrize("n_records", [1, 3, 45])
def test_collects_table_compiles_and_keeps_its_digits(n_records, tmp_path):
    figures = {f"figure_{k}{end}": -0.25 for k in range(14) for end in ("", "_std")}
    for k in range(n_records):
        parameters = {"lam": 0.0005 * (k + 1), "task": f"[a] λ≥{k}<", "epochs": 7}
        write_record(tmp_path / f"{k}.ipynb", parameters, figures | {"matched": 0.5})
    table = collect([tmp_path])
    assert list(table).index("matched") < list(table).index("figure_2") < len(table.T) - 20
    assert " 0.0005 " in render(table, "text") and ("epochs" in table) == (n_records == 1)
    start = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
    (tmp_path / "paper.tex").write_text(start + render(table, "latex") + "\\end{document}")
    text = typeset(tmp_path, "paper")
    assert "[a] λ≥0<" in text and "0.0005" in text and text.count("−0.250 ±") == 14 * n_records


@pytest.fixture
def run(tmp_path, monkeypatch):
    "Store the record of a small experiment on a table, without starting a kernel."
    columns = np.column_stack([A.probs[0], A.concepts[:, :3], A.labels])
    header = "x0,x1,x2,x3,x4,x5,c0,c1,c2,label"
    np.savetxt(tmp_path / "mine.csv", columns, "%.3g", ",", header=header, comments="")
    (tmp_path / "records").mkdir()

    def run(name, **parameters):
        def display(content, raw):
            write_record(tmp_path / "records" / f"{name}.ipynb", **content[RECORD_TYPE])

        given = dict.fromkeys(PARAMETERS) | {"dataset": "table", "family": "cbm", "device": "cpu"}
        given |= {"data_dir": str(tmp_path / "mine.csv"), "concept_columns": "c0,c1,c2"}
        experiment = Experiment("10_audit", given | {"seeds": "0,1", "epochs": 2} | parameters)
        monkeypatch.setattr("IPython.display.display", display)
        experiment.record()
        return experiment.readout

    return run


def test_records_give_their_own_models_and_a_curve(run, tmp_path, cache):
    small, _, _ = run("a", lam=0.0005), run("b", lam=0.001), run("c", lam=0.001, seeds="1,2")
    run("d", family="cem", lam=0.001)
    before = sorted(cache.glob("models/*.safetensors"))
    result = compare_records(tmp_path / "records", figures=QUICK, baseline="family=cem, lam=0.001")
    assert sorted(cache.glob("models/*.safetensors")) == before
    names = ["family=cbm, λ=0.0005", "family=cbm, λ=0.001", "family=cem, λ=0.001"]
    assert result.n_seeds == dict(zip(names, [2, 3, 2], strict=True))
    own = [small.accuracy(m, scores) for m, scores in enumerate(small.probs)]
    assert result.table.loc[0, "value"] == pytest.approx(np.mean(own))
    assert list(result.curve.lines["family=cbm"].values()) == [0.0005, 0.001]
    shutil.rmtree(cache / "models")
    with pytest.warns(UserWarning, match="not in the cache"):
        again = compare_records(tmp_path / "records", figures=QUICK)
    assert "trained again" in again.sentence
    assert again.table["value"].tolist() == pytest.approx(result.table["value"].tolist())


def test_records_of_changed_data_are_left_out(run, tmp_path):
    run("old", lam=0.1)
    table = tmp_path / "mine.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    run("a", lam=1), run("b", lam=2)
    with pytest.warns(UserWarning) as caught:
        result = compare_records(tmp_path / "records", figures="accuracy")
    assert any("The data changed between runs" in str(each.message) for each in caught)
    assert list(result.n_seeds) == ["λ=1", "λ=2"] and "old.ipynb was left out" in result.sentence


def test_a_record_imports_only_a_network_that_is_named(run, tmp_path):
    for lam in (1, 2):
        run(lam, lam=lam, backbone="torch.nn:Identity")
    with pytest.raises(ValueError, match="name it with --module"):
        compare_records(tmp_path / "records")
    result = compare_records(tmp_path / "records", modules=["torch.nn:Identity"], figures=QUICK)
    assert len(result.n_seeds) == 2
