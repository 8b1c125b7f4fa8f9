import json
import os
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import cli, command

from cbm_sanity.checks.simulate import simulate
from cbm_sanity.readout.from_tables import read_predictions

NAMES = ["has wings", "<script>alert(1)</script>", "c", "d", "e"]
R = replace(simulate(n=300, k=5, models=2), concept_names=NAMES)


def test_the_command_on_a_readout(tmp_path):
    replace(simulate(k=5, fault="dead concept"), concept_names=NAMES[::-1]).save(tmp_path / "r.npz")
    pd.DataFrame({"text": [f"Review {k}" for k in range(2000)]}).to_csv(tmp_path / "texts.csv")
    flags = ["--report", "report.html", "--json", "report.json", "--inputs", "texts.csv"]
    traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = command("cbm-sanity", "audit", "r.npz", *flags, cwd=tmp_path, env=traced)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "numpy" in imported and "torch" not in imported
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["verdict"] == "warn" and found["checks"]["concepts"]["figures"]["failed"] == [
        "has wings"
    ]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>alert" not in page and "&lt;script&gt;" in page and 'src="http' not in page
    assert "<bdi>r.npz</bdi>" in page and ">Review " in page


@pytest.fixture
def tables():
    ids = pd.Index([f"img{row}" for row in range(300)], name="id")
    truth = pd.DataFrame(R.concepts, ids, NAMES).assign(label=np.array(["x", "y", "z"])[R.labels])
    return truth, [pd.DataFrame(probs, ids, NAMES) for probs in R.probs]


def test_the_command_on_tables(tables, tmp_path):
    truth, (first, second) = tables
    truth.to_csv(tmp_path / "truth.csv")
    first.to_csv(tmp_path / "seed0.csv")
    second.iloc[::-1, ::-1].to_csv(
        tmp_path / "seed1.csv", sep=";", decimal=",", encoding="utf-8-sig"
    )
    words = ["audit", "--predictions", "seed0.csv", "seed1.csv", "--truth", "truth.csv"]
    done = command(
        "cbm-sanity", *words, "--label-column", "label", "--json", "a.json", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "a.json").read_text())["checks"]["swap"]["status"] == "pass"
    for extra in (["--label-column", "nope"], ["--json", "truth.csv"], ["--report", "no/a.html"]):
        with chdir(tmp_path):
            done = cli(*words, *extra)
        assert done.returncode == 2 and done.stderr.startswith("Error:")


def test_files_from_r_and_pandas_without_ids(tables, tmp_path):
    truth, (first, _) = tables
    paths = tmp_path / "p.txt", tmp_path / "t.csv"
    from_r = first.set_axis(range(1, 301)).rename(columns={"has wings": "has.wings"})
    from_r.to_csv(paths[0], sep=" ", index_label=False, quoting=2)
    truth.reset_index(drop=True).astype(dict.fromkeys(NAMES, bool)).to_csv(paths[1])
    readout = read_predictions(paths[:1], paths[1])
    np.testing.assert_allclose(readout.probs[0], R.probs[0])
    assert (readout.concepts == R.concepts).all() and (readout.labels == R.labels).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t * 8 - 4, "apply a sigmoid"),
        (lambda t: t.mask(t > 0.99), r"is missing \(NaN\)"),
        (lambda t: t.T, "transposed"),
        (lambda t: t.iloc[200:], "lacks the ids img0"),
        (lambda t: t.iloc[1:].reset_index(drop=True), "299 rows"),
        (lambda t: t.rename(index={"img1": "img0"}), "repeated"),
        (lambda t: t.rename(columns={"c": "k"}), "Name them alike"),
    ],
)
def test_bad_tables(tables, tmp_path, spoil, message):
    tables[0].to_csv(tmp_path / "t.csv")
    spoil(tables[1][0]).to_csv(tmp_path / "p.csv")
    with pytest.raises(ValueError, match=message):
        read_predictions([tmp_path / "p.csv"], tmp_path / "t.csv")
