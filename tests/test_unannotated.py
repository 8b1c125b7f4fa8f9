"Readouts without annotations: effective concepts, and the sheet."

from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import FIXTURES
from hypothesis import given
from hypothesis import strategies as st

from cbm_sanity import Readout, audit
from cbm_sanity.checks import annotation_sheet, effective_concepts, read_annotation_sheet
from cbm_sanity.checks.effective import pruned
from cbm_sanity.checks.sheet import systematic_sample
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.readout.heads import LinearHead


@pytest.fixture(scope="module")
def truth():
    return simulate(n=600, models=1)


@pytest.fixture(scope="module")
def bare(truth):
    return replace(truth, concepts=None)


def filled(truth, path, **options):
    "Write a sheet for the readout without its annotations, and answer it from them."
    sheet = annotation_sheet(replace(truth, concepts=None), path, **options)
    cells = sheet["example"].astype(int), sheet["concept"].map(truth.concept_names.index)
    sheet["answer"] = np.where(truth.concepts[cells] == 1, "yes", "no")
    sheet.to_csv(path, index=False)
    return sheet


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_one_concept_for_each_output_beats_random_directions(task):
    features = np.random.default_rng(0).normal(size=(200, 12))
    labels = {
        "classification": features[:, :3].argmax(axis=1),
        "multilabel": features[:, :3] > 0,
        "regression": features[:, 0],
    }
    readout = Readout(features, labels=labels[task], scale="score", task=task)
    (row,) = effective_concepts(readout, features=features, necs=1).table.to_dict("records")
    assert row["concepts"] > 0.8 and row["lead_low"] > 0.1
    assert row["lead"] == pytest.approx(row["concepts"] - row["random"])


def test_sparse_heads_gain_nothing_from_near_copies_in_a_group():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    scores, labels = rng.normal(size=(40, 30))[groups], (np.arange(40) % 2)[groups]
    readout = Readout(scores, labels=labels, scale="score")
    apart, together = (
        effective_concepts(r, necs=30).table.loc[0]
        for r in (readout, replace(readout, groups=groups))
    )
    assert apart["concepts"] > 0.9 and together["concepts_low"] < 0.5 < together["concepts_high"]


@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 4))
def test_pruning_keeps_the_largest_weights_and_the_bias(seed, nec, n_classes):
    weights = np.random.default_rng(seed).normal(size=(7, n_classes))
    after = pruned(weights, nec)
    kept, sizes = after[:-1] != 0, np.abs(weights[:-1])
    assert kept.sum() == nec * n_classes and (after[-1] == weights[-1]).all()
    assert sizes[kept].min() >= sizes[~kept].max(initial=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"necs": [9]}, "Each of necs"),
        ({"necs": []}, "number of necs"),
        ({"necs": "1,2"}, "necs"),
        ({"features": np.zeros((5, 3))}, "600 examples × features"),
        ({"features": np.full((600, 3), np.nan)}, "NaN"),
    ],
)
def test_effective_concepts_refuses(bare, options, message):
    with pytest.raises(ValueError, match=message):
        effective_concepts(bare, **options)


@given(st.integers(0, 99), st.integers(1, 60))
def test_a_sample_has_no_repeats_and_gives_each_class_its_share(seed, n):
    rng = np.random.default_rng(seed)
    strata = rng.integers(3, size=60)
    rows = systematic_sample(strata, rng.random(60), n, rng)
    counts, sizes = (np.bincount(s, minlength=3) for s in (strata[rows], strata))
    assert len(set(rows)) == n and (np.abs(counts - sizes * n / 60) < 1).all()


def test_a_sheet_turns_inconclusive_into_a_verdict(truth, bare, tmp_path):
    assert audit(bare).verdict == "untestable"
    sheet = filled(truth, tmp_path / "sheet.csv")
    answered = read_annotation_sheet(bare, tmp_path / "sheet.csv")
    known = ~np.isnan(answered.concepts)
    assert known.sum() == len(sheet) == 400
    assert (answered.concepts[known] == truth.concepts[known]).all()
    checks = audit(answered).checks
    assert checks["concepts"].status == checks["grounding"].status == "pass"


def test_a_sheet_exposes_scores_that_mean_something_else(tmp_path):
    cheat = simulate(n=600, models=1, fault="private code")
    filled(cheat, tmp_path / "sheet.csv", n_answers=1000)
    answered = read_annotation_sheet(replace(cheat, concepts=None), tmp_path / "sheet.csv")
    assert audit(answered).verdict == "fail"


def test_a_sheet_asks_about_the_concepts_that_the_head_reads(bare, tmp_path):
    head = LinearHead(np.eye(8)[[2, 5, 5]] * [[4], [4], [-4]], np.zeros(3))
    sheet = annotation_sheet(replace(bare, heads=head), tmp_path / "sheet.csv", n_concepts=2)
    assert set(sheet["concept"]) == {"concept_2", "concept_5"}


def test_rows_may_be_sorted_or_left_blank_and_a_second_sheet_adds(truth, bare, tmp_path):
    sheet = filled(truth, tmp_path / "first.csv")
    sheet.loc[300:, "answer"] = "?"
    sheet.sort_values("concept").to_csv(tmp_path / "first.csv", index=False, sep=";")
    first = read_annotation_sheet(bare, tmp_path / "first.csv")
    assert (~np.isnan(first.concepts)).sum() == 300
    filled(truth, tmp_path / "second.csv", seed=1)
    both = read_annotation_sheet(first, tmp_path / "second.csv")
    known = ~np.isnan(both.concepts)
    assert known.sum() > 500 and (both.concepts[known] == truth.concepts[known]).all()


def test_groups_and_grades_through_a_workbook_in_which_nothing_is_a_formula(tmp_path):
    rng = np.random.default_rng(0)
    names = ["food=good", "food=unknown", "=size"]
    readout = Readout(
        rng.normal(size=(20, 3)),
        labels=np.arange(20) % 2,
        scale="score",
        concept_names=names,
        categorical={"food": names[:2]},
        graded=["=size"],
    )
    annotation_sheet(readout, tmp_path / "sheet.xlsx", inputs=["=1+1"] * 20)
    book = openpyxl.load_workbook(tmp_path / "sheet.xlsx")
    for _, example, shown, concept, _, answer in book.active.iter_rows(min_row=2):
        assert (shown.value, shown.data_type, concept.data_type) == ("=1+1", "s", "s")
        answer.value = "Unknown" if concept.value == "food" else int(example.value) / 2
    book.save(tmp_path / "sheet.xlsx")
    concepts = read_annotation_sheet(readout, tmp_path / "sheet.xlsx").concepts
    assert concepts.tolist() == [[0, 1, row / 2] for row in range(20)]
    annotation_sheet(readout, tmp_path / "sheet.csv", inputs=["=1+1"] * 20)
    assert set(pd.read_csv(tmp_path / "sheet.csv")["input"]) == {"'=1+1"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.assign(answer=""), "has no answers"),
        (lambda s: s.replace({"answer": {"yes": "perhaps"}}), "perhaps"),
        (lambda s: s.assign(id=s["id"] + "0000"), "is not an id"),
        (lambda s: s.drop(columns="id"), "id"),
        (lambda s: pd.concat([s, s.assign(answer="no")]), "contradicts"),
    ],
)
def test_a_spoilt_sheet_is_refused(truth, bare, tmp_path, change, message):
    change(filled(truth, tmp_path / "sheet.csv")).to_csv(tmp_path / "spoilt.csv", index=False)
    with pytest.raises(ValueError, match=message):
        read_annotation_sheet(bare, tmp_path / "spoilt.csv")


def test_a_sheet_is_never_overwritten_or_read_into_other_examples(truth, bare, tmp_path):
    filled(truth, tmp_path / "sheet.csv")
    with pytest.raises(FileExistsError, match="may hold answers"):
        annotation_sheet(bare, tmp_path / "sheet.csv")
    with pytest.raises(ValueError, match="another readout"):
        read_annotation_sheet(bare.take(slice(None, None, -1)), tmp_path / "sheet.csv")
    bare.save(tmp_path / "bare.npz")
    again = read_annotation_sheet(Readout.load(tmp_path / "bare.npz"), tmp_path / "sheet.csv")
    assert (~np.isnan(again.concepts)).sum() == 400


def pots():
    "The readout that the sheets in format 1 were written for, and its annotations."
    rows = np.arange(40)
    truth = np.column_stack([rows % 2, rows % 3 == 0, rows % 3 != 0, rows % 5]).astype(float)
    return truth, Readout(
        truth,
        labels=rows % 2,
        scale="score",
        concept_names=["lid", "shape=tall", "shape=wide", "größe"],
        categorical=[["shape=tall", "shape=wide"]],
        graded=["größe"],
        example_names=[f"pot {n}" for n in rows],
    )


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_sheet_format_1(suffix):
    truth, readout = pots()
    found = read_annotation_sheet(readout, FIXTURES / f"sheet_v1.{suffix}").concepts
    is_asked = ~np.isnan(found[:, 0])
    assert is_asked.sum() == 20 and (found[is_asked] == truth[is_asked]).all()


@pytest.mark.parametrize("remark", [",hard to see", ",,blurred, I think", "\nDone up to here"])
def test_a_remark_changes_no_answer(bare, truth, tmp_path, remark):
    filled(truth, path := tmp_path / "sheet.csv")
    clean, lines = read_annotation_sheet(bare, path).concepts, path.read_text().splitlines()
    lines[-1 if "\n" in remark else 3] += remark
    path.write_text("\n".join(lines))
    np.testing.assert_array_equal(read_annotation_sheet(bare, path).concepts, clean)
