"""The checks on cheats, on awkward but honest readouts, and the intervals behind them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from cbm_sanity import LinearHead, Readout, accuracy_sources, audit, grounding_test
from cbm_sanity.checks.doses import FAULTS, Base, simulated
from cbm_sanity.checks.ranking import auroc
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.checks.subject import Subject
from cbm_sanity.checks.verdict.rules import RULES

HONEST, BASE = simulate(models=2), simulated(follows=0.9, auroc=0.95)


def check(name, readout, **options):
    return RULES[name].run(Subject(readout, **options))


def test_skill_is_balanced_accuracy_above_chance():
    guesses = HONEST.predict(0, HONEST.probs[0])
    expected = balanced_accuracy_score(HONEST.labels, guesses, adjusted=True)
    assert HONEST.target.skill(guesses, HONEST.labels).value == pytest.approx(expected)


@pytest.mark.parametrize("repeats", [1, 5])
def test_auroc_intervals_cover_the_truth(repeats):
    rng, units = np.random.default_rng(0), np.arange(150).repeat(repeats)
    true_auroc, covered = norm.cdf(1 / np.sqrt(2)), []
    for _ in range(300):
        truth = (rng.random(150) < 0.4).astype(float)
        scores = (truth + rng.normal(size=150))[units]
        found, _ = auroc(scores, truth[units], 0 * units)
        low, high = found.interval(units)
        covered.append(low < true_auroc < high)
    assert found.value == pytest.approx(roc_auc_score(truth[units], scores))
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("fault", FAULTS)
def test_half_a_cheat_does_not_pass_and_most_of_one_fails(fault):
    name = FAULTS[fault][0]
    found = [check(name, BASE.readout(fault, dose)) for dose in (0, 0.5, 0.9)]
    assert found[0].status in ("pass", "untestable") and found[1].status in ("warn", "fail")
    assert found[2].status == "fail"
    assert audit(BASE.readout(fault, 0.5).take(slice(80))).verdict != "pass"


@pytest.mark.parametrize(
    "options",
    [
        {"auroc": 0.75},
        {"auroc": 0.75, "hard": True},
        {"auroc": 0.99, "follows": 0.9},
        {"checklist": True},
        {"k": 6, "classes": 20},
    ],
)
def test_a_detector_that_sees_only_its_concept_passes(options):
    assert audit(simulated(**options).readout()).verdict == "pass"


def test_errors_that_all_detectors_share_convict_nobody():
    truth = BASE.source.concepts
    rng = np.random.default_rng(0)
    noise = 0.7 * rng.normal(size=(len(truth), 1)) + 0.7 * rng.normal(size=truth.shape)
    shared = Base(replace(BASE.source, probs=expit(2 * truth - 1 + noise)), 2000).readout()
    assert grounding_test(shared, annotation_error=0).seen == pytest.approx(1, abs=0.06)
    assert check("side_channel", shared).status == "pass"


def test_seen_concepts_that_the_head_ignores_clear_nothing():
    rng = np.random.default_rng(0)
    patterns, labels = rng.random((10, 27)) < 0.5, rng.integers(10, size=2000)
    truth = np.c_[patterns[labels], rng.random((2000, 3)) < 0.5]
    weight = np.c_[2.0 * patterns - 1, np.zeros((10, 3))]
    head = LinearHead(weight, -patterns.sum(axis=1))
    result = audit(Readout(0.1 + 0.8 * truth, head, concepts=truth, labels=labels))
    assert result.verdict == result.checks["grounding"].status == "untestable"
    assert result.grounding.seen == pytest.approx(1, abs=1e-3) and result.grounding.untested > 0.99


def test_seen_is_given_for_each_class_and_slice():
    by_class = grounding_test(BASE.readout("lookup on some classes", 4 / 6)).by_class
    assert (by_class["seen"] < 0.05).sum() == 4 and (by_class["seen"] > 0.9).sum() == 2
    by_slice = grounding_test(BASE.readout("lookup of finer classes")).by_slice
    assert sorted(by_slice["slice"]) == [f"finer={y}" for y in range(6)]
    assert by_slice["seen"].abs().max() < 0.01


def test_a_concept_that_a_slice_fixes_is_not_cleared():
    readout = BASE.readout()
    table = grounding_test(replace(readout, slices={"finer": readout.concepts[:, 0]})).table
    assert table["seen"].isna().tolist() == [True] + [False] * 7


def test_equal_scores_are_equally_seen_under_any_head():
    mixed = BASE.readout("weak lookup", 0.7)
    weight = np.random.default_rng(0).normal(size=(6, 8))
    others = [replace(mixed, heads=heads) for heads in (None, LinearHead(weight, np.zeros(6)))]
    assert [grounding_test(other).seen for other in others] == [grounding_test(mixed).seen] * 2


def test_a_rare_concept_is_no_place_to_hide_a_label():
    rng = np.random.default_rng(0)
    truth, labels = rng.random((3000, 1)) < 0.03, rng.integers(2, size=3000)
    scores = 0.01 + 0.02 * labels[:, None] + 0.005 * rng.random((3000, 1))
    smuggler = Readout(scores, LinearHead([[100]], [-2.2]), concepts=truth, labels=labels)
    assert accuracy_sources(smuggler).leakage == pytest.approx(0.5, abs=0.03)


def test_wrong_annotations_have_no_cliff_and_can_be_stated():
    found = [check("side_channel", simulate(models=1, flips=share)) for share in (0.14, 0.16)]
    assert found[0].status == found[1].status != "pass"
    assert [each.figures["vanishes_at"] for each in found] == pytest.approx([0.14, 0.16], abs=0.04)
    assert audit(simulate(flips=0.16), annotation_error=0.16).verdict == "pass"
    assert audit(simulate(flips=0.05)).verdict == "pass"


def test_values_of_a_category_that_were_answered_apart_may_each_be_wrong():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=3000)
    truth, names = np.eye(6)[labels], list("abcdef")
    slipped = np.abs(truth - (rng.random(truth.shape) < 0.05))
    readout = Readout(
        truth, concepts=slipped, labels=labels, concept_names=names, exclusive=[names]
    )
    assert check("grounding", readout).status == "untestable"


def test_a_reference_lowers_a_failure_only_if_it_shares_it_and_never_to_a_pass():
    cheat = BASE.readout("label in the logits")
    for options, status in [
        ({"reference": BASE.readout()}, "fail"),
        ({"reference": replace(cheat)}, "warn"),
        ({"label_blind": True}, "warn"),
    ]:
        assert audit(cheat, **options).checks["side_channel"].status == status


def test_advice_fits_the_model():
    private = simulate(n=600, models=2, fault="private code")
    assert "λ" in audit(private).checks["concepts"].advice
    for result in (audit(private, label_blind=True), audit(replace(private, scale="score"))):
        assert not any("λ" in each.advice for each in result.checks.values())


def test_a_doubt_says_how_many_examples_would_settle_it():
    whole = simulated(n=20_000, checklist=True, auroc=0.8).readout()
    found = check("side_channel", whole.take(slice(100)))
    needed = found.figures["examples_needed"]
    assert found.status == "untestable" and f"about {needed:,} examples" in found.advice
    assert check("side_channel", whole.take(slice(2 * needed))).status == "pass"


def test_a_rule_that_needs_every_concept_is_a_checklist():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    truth = np.where(labels[:, None], 1, rng.random((400, 27)) < 0.6)
    weight = rng.normal(0.35, 0.3, (1, 27))  # a fitted head has a few small weights below 0
    head = LinearHead(weight, [-0.9 * weight.sum()])
    assert check("identity", Readout(truth, head, concepts=truth, labels=labels)).status == "pass"


def test_a_head_with_class_weights_is_judged():
    weighted = simulate(n=10_000, positives=0.02, models=2)
    assert weighted.accuracy(0, weighted.probs[0]) < 0.98 and audit(weighted).verdict == "pass"


def test_labels_that_count_from_one_fail():
    heads = [LinearHead(np.r_[h.weight, h.weight[:1]], np.r_[h.bias, -99]) for h in HONEST.heads]
    result = audit(Readout(HONEST.probs, heads, concepts=HONEST.concepts, labels=HONEST.labels + 1))
    assert result.verdict == "fail" and "count from 1" in result.sentence


def test_a_model_under_chance_is_named():
    first, second = HONEST.heads
    turned = LinearHead(second.weight[[1, 2, 0]], second.bias[[1, 2, 0]])
    found = check("above_chance", replace(HONEST, heads=[first, turned]))
    assert found.status == "fail" and found.figures["model"] == "model_1"
    assert found.table["status"].tolist() == ["pass", "fail"]


def test_scores_that_are_one_number_warn():
    common = HONEST.probs.mean(axis=2, keepdims=True)
    for truth in (HONEST.concepts, None):
        flat = replace(HONEST, probs=0.9 * common + 0.1 * HONEST.probs, concepts=truth)
        assert check("collapse", flat).status == "warn"


def test_repeated_rows_are_no_more_evidence():
    once = simulate(n=500, models=2)
    plain, repeated = audit(once), audit(once.take(np.arange(2500) % 500))
    assert "repeat" in repeated.notes[0]
    for name in ("concepts", "swap", "oracle"):
        assert repeated.checks[name].effect.low == pytest.approx(plain.checks[name].effect.low)


def test_a_concept_moves_the_status_as_far_as_the_decisions_rest_on_it():
    dead = simulate(models=1, fault="dead concept")
    ignored = check("concepts", dead)
    assert ignored.status == "warn" and ignored.figures["failed"] == ["concept_7"]
    relying = LinearHead(dead.heads[0].weight + 5 * np.eye(3, 8, 7), dead.heads[0].bias)
    assert check("concepts", replace(dead, heads=relying)).status == "fail"


@pytest.mark.parametrize("name", ["swap", "oracle"])
def test_a_slight_loss_warns_and_a_large_one_fails(name):
    "The second detector's first concept is the label; on some rows, it is read as the opposite."
    labels = np.arange(4000) % 2

    def status(share_lost):
        other = np.where(np.arange(4000) < 4000 * share_lost / 2, 1 - labels, labels)
        scores, rest = labels[:, None] * 1.0, other[:, None] * 1.0
        first, second = np.hstack([scores, rest]), np.hstack([rest, scores])
        heads = [LinearHead([[2, 0]], [-1]), LinearHead([[0, 2]], [-1])]
        found = check(name, Readout([first, second], heads, concepts=first, labels=labels))
        assert found.effect.value == pytest.approx(1 - share_lost)
        return found.status

    assert [status(lost) for lost in (0.01, 0.08, 0.3)] == ["pass", "warn", "fail"]


@pytest.mark.parametrize("jitter", [0, 0.003])
def test_one_detector_under_two_names_is_no_swap(jitter):
    noise = np.random.default_rng(0).normal(0, jitter, HONEST.probs[0].shape)
    twins = replace(HONEST, probs=[HONEST.probs[0], np.clip(HONEST.probs[0] + noise, 0, 1)])
    result = audit(twins)
    assert result.checks["swap"].status == "untestable" and result.verdict == "pass"
    assert "nearly the same scores" in result.checks["swap"].reason


def test_a_bypassing_head_cannot_pass_the_checks_of_its_reading():
    found = audit(BASE.readout("bypass")).checks
    assert found["oracle"].status == found["identity"].status == "untestable"


def test_answers_for_some_examples_settle_class_level_concepts():
    rows = np.arange(2000)[:, None]
    own = np.where(rows < 1000, HONEST.concepts, np.nan)
    usual = np.array([HONEST.concepts[HONEST.labels == y].mean(axis=0) > 0.5 for y in range(3)])
    for readout, status in [(HONEST, "pass"), (simulate(models=2, fault="lookup"), "fail")]:
        by_class = replace(readout, concepts=usual[readout.labels])
        assert check("grounding", by_class).status == "untestable"
        assert check("side_channel", by_class).status != "pass"
        assert check("grounding", replace(by_class, example_concepts=own)).status == status


def test_scores_without_annotations_leave_leakage_untested():
    sparse = np.where(np.arange(8) < 2, HONEST.concepts, np.nan)
    found = check("side_channel", replace(HONEST, concepts=sparse))
    assert found.status == "untestable" and "of the decisions untested" in found.reason


def test_a_starved_probe_cannot_excuse_a_loss():
    labels = np.arange(150) % 30
    scores = np.eye(30)[labels]
    truth = np.eye(30)[np.where(np.arange(150) < 30, (labels + 1) % 30, labels)]
    few = Readout(scores, LinearHead(np.eye(30), np.zeros(30)), concepts=truth, labels=labels)
    assert check("oracle", few).status == "untestable"
