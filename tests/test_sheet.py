"Annotation sheets: their files, their estimates, and the widget's logic."

from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import FIXTURES

from cbm_sanity import LinearHead, Readout, audit
from cbm_sanity.checks import annotate, annotation_sheet, ask_model, read_annotation_sheet
from cbm_sanity.checks.answers import measure_confirmed, measure_seen
from cbm_sanity.checks.questions import Claims, concept_chances, draw_questions
from cbm_sanity.checks.simulate import cub_sized, simulate
from cbm_sanity.checks.subject import Subject
from cbm_sanity.checks.verdict.rules import RULES


@pytest.fixture(scope="module")
def truth():
    return simulate(n=600, models=1)


@pytest.fixture(scope="module")
def bare(truth):
    return replace(truth, concepts=None)


def filled(truth, path, asked=None, **options):
    "Write a sheet for the readout without its annotations, and answer it from them."
    sheet = annotation_sheet(asked or replace(truth, concepts=None), path, **options)
    cells = sheet["example"].astype(int), sheet["concept"].map(truth.concept_names.index)
    sheet["answer"] = np.where(truth.concepts[cells] == 1, "yes", "no")
    sheet.to_csv(path, index=False)
    return sheet


def sampled(truth, n=400, seed=0):
    "The same without a file: the readout with answers in place of its annotations."
    subject = Subject(truth)
    records = draw_questions(subject, n, concept_chances(subject), np.random.default_rng(seed))
    records["sheet"], records["is_open"] = 1, False
    records["answer"] = truth.concepts[records["row"], records["column"]]
    return replace(truth, concepts=None, answers=records)


def checks(readout):
    subject = Subject(readout)
    return [RULES[name].run(subject) for name in ("concepts", "grounding")]


def statuses(readout):
    return [check.status for check in checks(readout)]


def test_a_sheet_settles_two_checks_and_reaches_the_report(truth, bare, tmp_path):
    filled(truth, tmp_path / "sheet.csv")
    answered = read_annotation_sheet(bare, tmp_path / "sheet.csv")
    assert np.isnan(answered.concepts).all() and len(answered.answers) == 400
    result = audit(answered)
    assert result.checks["concepts"].status == result.checks["grounding"].status == "pass"
    assert result.verdict == "untestable" and "side_channel" in result.unanswered
    assert "Nothing can tell" not in repr(result)
    result.to_json(tmp_path / "audit.json")
    result.to_html(tmp_path / "audit.html")
    assert "400 answers" in (tmp_path / "audit.html").read_text("utf-8")


def test_many_answers_give_what_all_annotations_do():
    truth = simulate(n=300, models=1, flips=0.1)
    claims = Claims(Subject(truth), 0)
    cited, low = np.transpose([claims.citations(k) for k in range(8)], (1, 2, 0))
    exact = ((cited * truth.concepts).sum() + 1 - (low * truth.concepts).sum()) / 2
    subject = Subject(sampled(truth, 6000), annotation_error=0.1)
    assert measure_confirmed(subject).models[0].value == pytest.approx(exact, abs=0.012)
    assert measure_seen(subject).models[0].value == pytest.approx(1, abs=0.1)


def test_a_lookup_fails_with_a_weak_classifier_or_a_trace_of_a_detector(truth):
    assert statuses(sampled(simulate(n=600, models=1, fault="lookup")))[1] == "fail"
    means = pd.DataFrame(truth.concepts).groupby(truth.labels).transform("mean").to_numpy()
    ranks_perfectly = replace(truth, probs=0.02 * truth.concepts + 0.98 * means)
    assert statuses(sampled(ranks_perfectly, 800))[1] == "fail"


def test_wrong_answers_about_class_level_concepts_convict_nobody():
    honest = cub_sized(n=1000)
    honest = replace(honest, probs=honest.probs[:1], heads=honest.heads[:1], model_names=None)
    flips = np.random.default_rng(0).random(honest.concepts.shape) < 0.05
    noisy = replace(honest, concepts=np.abs(honest.concepts - flips))
    assert statuses(sampled(noisy)) == ["pass", "untestable"]


def test_synonyms_do_not_explain_each_other_away():
    rng, labels = np.random.default_rng(0), np.arange(1000) % 20
    concepts = rng.random((1000, 6)) < rng.uniform(0.1, 0.9, (20, 6))[labels]
    scores = np.tile(rng.normal(concepts, 0.4), 5) + rng.normal(0, 0.3, (1000, 30))
    head = LinearHead(rng.normal(size=(20, 30)), np.zeros(20))
    readout = Readout(scores, head, concepts=np.tile(concepts, 5), labels=labels, scale="score")
    assert statuses(sampled(readout, 1200)) == ["pass", "pass"]


def test_random_scores_fail_among_4700_concepts():
    rng = np.random.default_rng(0)
    scores, concepts = rng.normal(size=(200, 4700)), rng.random((200, 4700)) < 0.2
    head = LinearHead(rng.normal(size=(4, 4700)), np.zeros(4))
    readout = Readout(scores, head, concepts=concepts, labels=np.arange(200) % 4, scale="score")
    assert RULES["concepts"].run(Subject(sampled(readout, 600))).status == "fail"


def test_answers_work_beside_class_level_annotations():
    lookup = simulate(n=600, models=1, fault="lookup")
    votes = pd.DataFrame(lookup.concepts).groupby(lookup.labels).transform("mean").round()
    by_class = replace(lookup, concepts=votes.to_numpy())
    assert statuses(by_class)[1] == "untestable"
    both = replace(by_class, answers=sampled(lookup).answers)
    assert (
        statuses(both)[1] == "fail"
        and audit(both, label_blind=True).checks["grounding"].status == "warn"
    )


def test_a_few_concepts_clear_no_model(truth, bare, tmp_path):
    sheet = filled(truth, tmp_path / "sheet.csv", n_concepts=2)
    found, _ = checks(read_annotation_sheet(bare, tmp_path / "sheet.csv"))
    assert sheet["concept"].nunique() == 2 and found.effect.low > 0.9
    assert found.status == "untestable" and "decisions untested" in found.reason


def test_a_doubt_says_how_many_more_answers():
    _, found = checks(sampled(simulate(n=600, models=1, flips=0.2), 160))
    assert found.status == "untestable" and "more questions" in found.advice


def test_answers_survive_saving_and_taking(truth, tmp_path):
    answered = sampled(truth, 1200)
    answered.save(tmp_path / "answered.npz")
    again = Readout.load(tmp_path / "answered.npz")
    assert again.answers.tobytes() == answered.answers.tobytes()
    backwards = again.take(slice(None, None, -1))
    assert checks(backwards)[1].effect.low == pytest.approx(checks(answered)[1].effect.low, 1e-4)
    rows = np.flatnonzero(truth.labels != 0)
    part = again.take(rows)
    assert (
        part.answers["answer"] == truth.concepts[rows[part.answers["row"]], part.answers["column"]]
    ).all()
    assert statuses(part) == ["pass", "pass"]
    with pytest.raises(ValueError, match="other examples"):
        Readout(truth.probs[:, :9], labels=truth.labels[:9], answers=answered.answers)


def test_rounds_add_up_and_nothing_counts_twice(truth, bare, tmp_path):
    sheet = filled(truth, path := tmp_path / "first.csv")
    part = sheet.assign(answer=sheet["answer"].where(sheet.index < 300, ""))
    part.sort_values("concept").to_csv(tmp_path / "part.csv", index=False, sep=";")
    begun = read_annotation_sheet(bare, tmp_path / "part.csv")
    assert "100 rows are blank" in checks(begun)[1].reason
    first = read_annotation_sheet(begun, path)
    assert checks(first)[1].reason == checks(read_annotation_sheet(bare, path))[1].reason
    filled(truth, tmp_path / "second.csv", first)
    both = read_annotation_sheet(first, tmp_path / "second.csv")
    assert len(set(both.answers["draw"])) == 200 and checks(both)[1].figures["answers"] == 800
    as_one = both.answers.copy()
    as_one["sheet"] = 1
    assert checks(both)[1].effect.low < checks(replace(both, answers=as_one))[1].effect.low


@pytest.mark.parametrize("kind", ["perfect", "contrary", "random", "constant", "silent"])
def test_a_model_narrows_the_intervals_or_does_no_harm(kind, tmp_path):
    truth = simulate(n=600, models=1, flips=0.1)
    known, bare = truth.concepts, replace(truth, concepts=None)
    guesses = {
        "perfect": known,
        "contrary": 1 - known,
        "random": np.random.default_rng(0).random(known.shape),
        "constant": np.ones(known.shape),
        "silent": np.full(known.shape, np.nan),
    }
    guessed = ask_model(bare, lambda readout, mask: guesses[kind], n_answers=2000)
    assert statuses(guessed) == ["untestable"] * 2
    filled(truth, path := tmp_path / "sheet.csv", guessed, n_answers=300)
    helped, alone = (checks(read_annotation_sheet(each, path)) for each in (guessed, bare))
    for a, b in zip(helped, alone, strict=True):
        assert a.effect.high - a.effect.low <= b.effect.high - b.effect.low + 1e-9
        assert abs(a.effect.value - b.effect.value) < b.effect.high - b.effect.low
    assert (helped[0].figures["saved"] > 300) == (kind in ("perfect", "contrary"))


def test_grades_through_a_workbook_in_which_nothing_is_a_formula(tmp_path):
    sizes = np.random.default_rng(0).normal(size=(100, 1))
    readout = Readout(
        sizes, labels=np.arange(100) % 2, scale="score", concept_names=["=size"], graded=["=size"]
    )
    annotation_sheet(readout, tmp_path / "sheet.xlsx", inputs=["=1+1"] * 100)
    book = openpyxl.load_workbook(tmp_path / "sheet.xlsx")
    for _, example, shown, concept, _, answer in book.active.iter_rows(min_row=2):
        assert (shown.value, shown.data_type, concept.data_type) == ("=1+1", "s", "s")
        answer.value = 20 + 5 * sizes[int(example.value), 0]
    book.save(tmp_path / "sheet.xlsx")
    assert statuses(read_annotation_sheet(readout, tmp_path / "sheet.xlsx")) == ["pass", "pass"]
    annotation_sheet(readout, tmp_path / "sheet.csv", inputs=["=1+1"] * 100)
    assert set(pd.read_csv(tmp_path / "sheet.csv")["input"]) == {"'=1+1"}


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_other_tasks(truth, task):
    labels = truth.concepts[:, :2] if task == "multilabel" else truth.concepts[:, :3].sum(axis=1)
    readout = Readout(truth.probs, concepts=truth.concepts, labels=labels, task=task)
    found = checks(sampled(readout))
    assert found[0].status == "pass" and found[1].effect.low < 1 < found[1].effect.high


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.assign(answer=""), "has no answers"),
        (lambda s: s.replace({"answer": {"yes": "perhaps"}}), "perhaps"),
        (lambda s: s.assign(id=s["id"] + "0000"), "is not an id"),
        (lambda s: s.assign(id=s["id"].str.replace("-1-", "-2-")), "is not an id"),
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
    assert len(again.answers) == 400


def pots():
    "The readout that the sheets in tests/fixtures were written for, and its annotations."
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


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_sheet_format_2(suffix):
    truth, readout = pots()
    found = read_annotation_sheet(readout, FIXTURES / f"sheet_v2.{suffix}").answers
    assert len(found) == 40 and (found["answer"] == truth[found["row"], found["column"]]).all()
    assert np.bincount(np.unique(found["draw"], return_inverse=True)[1]).tolist() == [4] * 10
    assert sum(dict(found[["column", "p_concept"]].tolist()).values()) == pytest.approx(1)


@pytest.mark.parametrize("remark", [",hard to see", ",,blurred, I think", "\nDone up to here"])
def test_a_remark_changes_no_answer(bare, truth, tmp_path, remark):
    filled(truth, path := tmp_path / "sheet.csv")
    clean, lines = read_annotation_sheet(bare, path).answers, path.read_text().splitlines()
    lines[-1 if "\n" in remark else 3] += remark
    path.write_text("\n".join(lines))
    assert read_annotation_sheet(bare, path).answers.tobytes() == clean.tobytes()


def type_keys(widget, keys):
    widget.children[2].children[-1].value += keys
    return widget.children[3].children[1].value


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_the_widget_saves_undoes_and_resumes(bare, tmp_path, name):
    path, texts = tmp_path / name, [f"<b>text {row}" for row in range(600)]
    widget = annotate(bare, path, inputs=texts, n_answers=40)
    assert "&lt;b&gt;text" in widget.children[0].value
    assert type_keys(widget, "yx?nnu").startswith("3 of")
    resumed = annotate(bare, path, inputs=texts)
    assert resumed.children[0].value == widget.children[0].value
    records = read_annotation_sheet(bare, path).answers
    np.testing.assert_equal(records["answer"][:4], [1, np.nan, 0, np.nan])
    assert records["is_open"][:4].tolist() == [False] * 3 + [True]
    type_keys(resumed, "u" + "y" * 40)
    assert "All done" in resumed.children[1].value
    assert read_annotation_sheet(bare, path).answers["answer"][2] == 1


def test_the_widget_keeps_a_sheet_as_it_was_saved_and_says_when_it_cannot(bare, tmp_path):
    sheet = annotation_sheet(bare, path := tmp_path / "sheet.csv", n_answers=40)
    sheet.assign(remark="größer; I think").to_csv(path, index=False, sep=";", encoding="cp1252")
    widget = annotate(bare, path, inputs=["a text"] * 600)
    type_keys(widget, "n")
    saved = pd.read_csv(path, sep=";", encoding="cp1252")
    assert saved["answer"][0] == "no" and set(saved["remark"]) == {"größer; I think"}
    path.write_text("id,answer\n")
    assert "Not saved" in type_keys(widget, "y")
    path.unlink()
    assert "Not saved" in type_keys(widget, "y")
