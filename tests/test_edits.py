import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from cbm_sanity import LinearHead, Readout, audit, edit_test
from cbm_sanity.cli.main import main
from cbm_sanity.data import ConceptDataset, Edit, cebab, cub, edited, robots, with_agreement
from cbm_sanity.data.cub import part_of
from cbm_sanity.report.answers import concept_rows

NAMES = ["a", "b", "<c>"]
HEAD = LinearHead([[0, 0, 0], [4, 0, 0]], [0, -2])


def flipped(reads=(0, 1, 2), *, n=60, noise=0.5, seed=0):
    "Three edits of each example. Concepts a and b agree before them; score k reads `reads[k]`."
    rng = np.random.default_rng(seed)
    start = rng.integers(2, size=(n, 2))[:, [0, 0, 1]]
    errors, rows = noise * rng.normal(size=(n, 3)), np.repeat(np.arange(n), 3)

    def read(concepts):
        scores = expit(6 * concepts[:, list(reads)] - 3 + errors[rows])
        about = {"labels": concepts[:, 0], "concept_names": NAMES, "groups": rows}
        return Readout(scores, HEAD, concepts=concepts, **about)

    return read(start[rows]), read(start[rows] ^ np.tile(np.eye(3, dtype=int), (n, 1)))


def covered(own, other, n=40):
    "Each example has three present concepts, which are hidden in turn."
    hidden, rng = np.tile(np.eye(3, dtype=bool), (n, 1)), np.random.default_rng(0)
    about = {"labels": np.zeros(3 * n, int), "groups": np.arange(3 * n) // 3}
    scores = 0.9 - np.where(hidden, own, other) + rng.uniform(-0.05, 0.05, hidden.shape)
    before = Readout(np.full(hidden.shape, 0.9), concepts=np.ones(hidden.shape), **about)
    return before, Readout(scores, concepts=np.where(hidden, np.nan, 1), **about)


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_figures_equal_a_count_by_loops(seed, n_models):
    rng = np.random.default_rng(seed)
    scores = rng.random((2, n_models, 12, 3))
    old, new = rng.choice([0, 1, np.nan], (2, 12, 3), p=[0.45, 0.45, 0.1])
    old[0], new[0] = [0, 1, 1], [1, 1, 1]
    pair = [
        Readout(s, concepts=c, labels=np.zeros(12, int))
        for s, c in zip(scores, (old, new), strict=True)
    ]
    hits, moves = [], {}
    for m, i, j in np.ndindex(n_models, 12, 3):
        if abs(old[i, j] - new[i, j]) == 1:
            hits.append(list(scores[:, m, i, j] > 0.5) == [old[i, j], new[i, j]])
        elif (abs(old[i] - new[i]) == 1).any() or np.isnan(old[i, j]) or not np.isnan(new[i, j]):
            continue
        for k in np.flatnonzero(old[i] == new[i]):
            moves.setdefault((j, k), []).append(np.ptp(scores[:, m, i, k]))
    result = edit_test(*pair)
    assert result.followed == pytest.approx(np.mean(hits))
    assert result.spillover.notna().sum().sum() == len(moves)
    for cell, distances in moves.items():
        assert result.spillover.iloc[cell] == pytest.approx(np.mean(distances), abs=1e-6)


def test_a_detector_passes_and_a_stand_in_is_named():
    honest, cheat = edit_test(*flipped()), edit_test(*flipped((1, 1, 2)))
    assert (honest.status, honest.followed, honest.label_followed) == ("pass", 1, 1)
    assert (cheat.status, cheat.guessed, cheat.stand_ins) == ("fail", ["a"], {"a": "b"})
    assert cheat.label_followed == 0


def test_a_weak_detector_warns_and_never_fails():
    assert {edit_test(*flipped(noise=4, seed=seed)).status for seed in range(20)} == {"warn"}


def test_intervals_cover_the_true_share():
    truth = 0.6827  # both sides are right if the noise is within one standard deviation
    found = [edit_test(*flipped(n=30, noise=3, seed=seed)).figures for seed in range(100)]
    assert 90 <= sum(f["followed_low"] <= truth <= f["followed_high"] for f in found) < 100


def test_repeating_the_pairs_does_not_narrow_the_interval():
    pair = flipped(noise=3)
    again = [replace(side.take(np.tile(np.arange(180), 4)), groups=None) for side in pair]
    assert edit_test(*again).figures == pytest.approx(edit_test(*pair).figures, nan_ok=True)


@pytest.mark.parametrize("scale", ["logit", "score"])
def test_other_scales_give_the_same_finding(scale):
    pair = [replace(r, probs=logit(r.probs), scale=scale, heads=None) for r in flipped((1, 1, 2))]
    result = edit_test(*pair)
    assert result.stand_ins == {"a": "b"} and result.followed == pytest.approx(2 / 3)
    assert np.isnan(result.label_followed)


@pytest.mark.parametrize(
    ("own", "other", "status"),
    [(0.4, 0.04, "pass"), (0.113, 0.107, "fail"), (0.03, 0, "warn"), (0, 0, "warn")],
)
def test_a_hidden_part_is_judged_against_another(own, other, status):
    result = edit_test(*covered(own, other))
    assert result.status == status and np.isnan(result.followed)
    assert (result.figures["own"], result.figures["other"]) == pytest.approx((own, other), abs=0.01)
    result.plot()


def test_few_examples_are_untestable():
    assert edit_test(*flipped((1, 1, 2), n=8)).status == "untestable"


def test_readouts_that_are_not_pairs_are_refused():
    before, after = flipped()
    for other, message in [
        (after.take([0, 1]), "one row before"),
        (replace(after, concept_names=NAMES[::-1]), "differ in concept_names"),
        (before, "nothing says what was edited"),
    ]:
        with pytest.raises(ValueError, match=message):
            edit_test(before, other)
    with pytest.raises(ValueError, match="edits_followed"):
        edit_test(before, after, thresholds={"followed": 0.5})


def test_edits_give_class_level_data_a_verdict(tmp_path):
    for reads, status in [((0, 1, 2), "pass"), ((1, 1, 2), "fail")]:
        before, after = flipped(reads)
        labels = (2 * before.concepts[:, 0] + before.concepts[:, 2]).astype(int)
        by_class = replace(before, labels=labels, heads=None, class_names=None)
        assert audit(by_class).checks["grounding"].status == "untestable"
        result = audit(by_class, edited=(before, after))
        assert {row.name: row.status for row in concept_rows(result)}["a"] == status
        assert result.checks["grounding"].status == status
    result.to_html(tmp_path / "report.html")
    assert "b stands in for a" in (tmp_path / "report.html").read_text()


def run(monkeypatch, *words):
    monkeypatch.setattr("sys.argv", ["cbm-sanity", *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code


def test_the_command_takes_readouts_and_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, side in zip(("before", "after"), flipped((1, 1, 2)), strict=True):
        side.save(f"{name}.npz")
        pd.DataFrame(side.probs[0], columns=NAMES).to_csv(f"{name}.csv", index=False)
        truth = pd.DataFrame(side.concepts, columns=NAMES).assign(label=side.labels)
        truth.to_csv(f"true_{name}.csv", index=False)
    tables = ["before.csv", "after.csv", "--truth", "true_before.csv", "--truth", "true_after.csv"]
    for words in [
        ["edits", "before.npz", "after.npz", "--json", "out.json"],
        ["edits", *tables],
        ["audit", "before.npz", "--edited", "after.npz"],
    ]:
        assert run(monkeypatch, *words) == 1
        assert "b stands in for a" in " ".join(capsys.readouterr().out.split())
    assert json.loads((tmp_path / "out.json").read_text())["concepts"][0]["stand_in"] == "b"
    assert run(monkeypatch, "edits", *tables[:4]) == 2
    assert run(monkeypatch, "edits", "before.npz", "after.npz", "--json", "after.npz") == 2


def test_a_shape_is_redrawn_with_all_else_equal(tiny):
    pairs = edited(tiny.take(np.arange(len(tiny))[::-1]).drop_concepts(["size_small"]))
    before, after = pairs.before, pairs.after
    assert len(pairs) == 6 * 32
    colours = [name.startswith("color") for name in after.concept_names]
    repainted = (before.concepts != after.concepts)[:, colours].any(axis=1)
    old, new = ((side.inputs[repainted] < 255).any(axis=3) for side in (before, after))
    assert repainted.sum() == 2 * 32 and (old == new).all()


def test_an_edited_robot_is_one_of_the_catalogue_in_its_own_colours():
    data = robots(renders_per_robot=1, render_images=False)
    pairs = edited(data, "train", n_examples=1)
    schemes = np.full(len(data), data.inputs.schemes[pairs.rows[0]])
    repainted = replace(data.inputs, schemes=schemes)
    for concepts, picture in zip(pairs.after.concepts, pairs.after.inputs, strict=True):
        alike = np.flatnonzero((data.concepts == concepts).all(axis=1))
        assert any(np.array_equal(repainted[row], picture) for row in alike)


def test_a_faulty_editor_is_refused(tiny):
    def data(editor):
        about = {"concept_names": ["a", "b"], "split": ["train", "test"], "editor": editor}
        return ConceptDataset(np.eye(2), np.eye(2), [0, 1], **about)

    for editor, message in [
        (None, "has no edits"),
        (lambda row: [Edit([1, 2, 3], {"a": 1})], "has shape"),
        (lambda row: [Edit([1, 2], {"z": 1})], "concept in an edit"),
        (lambda row: [[1, 2]], "Return Edit objects"),
        (lambda row: [], "No edit changes"),
    ]:
        with pytest.raises(ValueError, match=message):
            edited(data(editor))
    with pytest.raises(ValueError, match="cannot make them agree"):
        with_agreement(tiny, "size_small", "size_large", 0.9)


def test_cebab_pairs_differ_in_one_aspect(real_data):
    pairs = edited(cebab(real_data / "cebab"), n_examples=50)
    assert ((abs(pairs.after.concepts - pairs.before.concepts) == 1).sum(axis=1) == 2).all()
    assert all(a != b for a, b in zip(pairs.before.inputs, pairs.after.inputs, strict=True))


def test_a_birds_parts_are_hidden_at_equal_area(real_data):
    pairs = edited(cub(real_data / "cub30"), n_examples=1)
    whole = np.asarray(pairs.before.inputs[0])
    sides = set()
    for row in range(len(pairs)):
        ys, xs = np.nonzero((np.asarray(pairs.after.inputs[row]) != whole).any(axis=2))
        sides |= {np.ptp(ys), np.ptp(xs)}
    hidden = np.array(pairs.after.concept_names)[np.isnan(pairs.after.concepts).any(axis=0)]
    assert len(pairs) > 2 and len(sides) == 1 and all(map(part_of, hidden))


def test_progress_counts_the_models_and_the_edited_concepts(monkeypatch):
    totals = []

    def counted(items, **options):
        totals.append(len(items))
        return items

    monkeypatch.setattr("cbm_sanity.common.display.tqdm", counted)
    old = np.tile(np.eye(4), (10, 1))
    new = abs(old - np.tile(np.eye(4)[:2], (20, 1)))
    edit_test(*(Readout([c] * 3, concepts=c, labels=c[:, 0]) for c in (old, new)))
    assert totals == [3, 2]
