"""Every way in which a check comes to `warn`, each on a small case with the default thresholds.

Most cases are counted out and not drawn, so that their effects are known in advance.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from cbm_sanity import LinearHead, Readout, audit, edit_test
from cbm_sanity.checks.concept_table import concept_rows
from cbm_sanity.checks.report.answers import answers
from cbm_sanity.checks.rules import RULES, THRESHOLDS


def run(name, readout):
    return RULES[name](readout, THRESHOLDS, seed=0)


def assert_warns(check, reason, advice):
    assert check.status == "warn", check.reason
    assert reason in check.reason and advice in check.advice


def bits(n, k):
    "N × K of 0 and 1, in which all patterns take turns."
    return np.arange(n)[:, None] >> np.arange(k) & 1


# concepts


def test_concepts_with_a_weak_one():
    truth = bits(800, 2)
    scores = np.where(np.arange(800)[:, None] < [0, 280], 1 - truth, truth)  # an AUROC of 0.65
    result = audit(Readout(scores, concepts=truth, labels=truth[:, 0]))
    assert_warns(result.checks["concepts"], "Weak: concept_1.", "that cite concept_1")
    assert concept_rows(result)["concept_1"][0][:3] == ("weak", "warn", "AUROC 0.65")


def test_concepts_at_chance_on_too_few_examples_to_be_sure():
    truth = bits(40, 2)
    readout = Readout(truth[:, [0, 0]], concepts=truth, labels=truth[:, 0])
    check = run("concepts", readout)
    assert_warns(check, "Weak: concept_1.", "that cite concept_1")
    assert check.table["value"].tolist() == [1, 0.5]


# grounding


def seeing(n, *n_wrong):
    "The first concept is the class. Each other is independent of it, and wrong in so many rows."
    truth = bits(n, 1 + len(n_wrong))
    scores = np.where(np.arange(n)[:, None] < [0, *n_wrong], 1 - truth, truth)
    head = LinearHead([[40] + [0] * len(n_wrong)], [-20])
    return Readout(scores, head, concepts=truth, labels=truth[:, 0])


def test_grounding_with_a_small_lead():
    check = run("grounding", seeing(4000, 1840))
    assert_warns(check, "a lead of 0.04", "say little beyond the class")


def test_grounding_with_a_lead_in_doubt():
    check = run("grounding", seeing(100, 40))
    assert_warns(check, "a lead of 0.10", "Annotate more examples")
    assert check.effect.low < THRESHOLDS["grounding_fail"]


def test_grounding_where_the_class_beliefs_hold_all_that_the_scores_do():
    truth = bits(400, 2)
    scores = np.where(np.arange(400)[:, None] < 40, 1 - truth, truth)[:, 1:]
    readout = Readout(scores, LinearHead([[2]], [-1]), concepts=truth[:, 1:], labels=truth[:, 0])
    check = run("grounding", readout)
    assert_warns(check, "AUROC is 0.90, against 0.90", "say little beyond the class")
    assert check.effect.high < THRESHOLDS["grounding_fail"]


def test_grounding_with_one_concept_near_chance():
    result = audit(seeing(800, 0, 400))
    check = result.checks["grounding"]
    assert_warns(check, "Near chance within classes: concept_2.", "Do not read concept_2 as seen")
    assert answers(result)[1].words.startswith("Seen on the whole")


# swap and oracle


def crossed(n, n_lost):
    "Each of two models keeps the label in its own column. The other column is wrong in some rows."
    labels = np.arange(n) % 2
    scores = np.column_stack([labels, np.where(np.arange(n) < n_lost, 1 - labels, labels)])
    heads = [LinearHead([[2, 0]], [-1]), LinearHead([[0, 2]], [-1])]
    return Readout([scores, scores[:, ::-1]], heads, concepts=scores, labels=labels)


@pytest.mark.parametrize(
    ("name", "reason", "advice"),
    [
        ("swap", "the heads keep 92%", "do not share one meaning"),
        ("oracle", "has 92%", "does not read the concepts by their meaning"),
    ],
)
def test_a_small_but_sure_loss(name, reason, advice):
    check = run(name, crossed(4000, 160))
    assert_warns(check, reason, advice)
    assert check.effect.threshold < check.effect.low < check.effect.high < 1


@pytest.mark.parametrize(("name", "reason"), [("swap", "keep 90%"), ("oracle", "has 95%")])
def test_a_loss_in_doubt(name, reason):
    assert_warns(run(name, crossed(40, 2)), reason, "No loss is sure, and none is ruled out")


def test_oracle_with_a_loss_that_only_a_starved_probe_excuses():
    labels = np.arange(150) % 30
    truth = np.eye(30)[np.where(np.arange(150) < 30, (labels + 1) % 30, labels)]
    head = LinearHead(np.eye(30), np.zeros(30))
    check = run("oracle", Readout(np.eye(30)[labels], head, concepts=truth, labels=labels))
    assert_warns(check, "80.0% there, and 100.0% on its detector's", "Annotate more examples")


# identity


def partly_counting(n, share):
    "The label is the first concept. In this share of the rows the second agrees, and so survives."
    labels = np.arange(n) % 2
    truth = np.column_stack([labels, np.where(np.arange(n) < n * share, labels, 1 - labels)])
    return Readout(truth, LinearHead([[2, 0]], [-1]), concepts=truth, labels=labels)


def test_identity_with_much_that_survives():
    check = run("identity", partly_counting(1000, 0.8))
    assert_warns(check, "With its concepts permuted", "reacts to how many concepts fire")
    assert check.effect.value == pytest.approx(0.8, abs=0.02)


def test_identity_with_counting_not_ruled_out():
    check = run("identity", partly_counting(20, 0.7))
    assert_warns(check, "With its concepts permuted", "A head that only counts is not ruled out")
    assert check.effect.value < THRESHOLDS["identity_warn"]


def test_identity_where_the_label_is_a_count():
    truth = bits(400, 3)
    head = LinearHead([[1, 1, 1]], [-1.5])
    counting = Readout(truth, head, concepts=truth, labels=truth.sum(axis=1) >= 2)
    assert_warns(run("identity", counting), "The label itself is a count", "how many concepts")
    assert run("identity", replace(counting, concepts=None)).status == "fail"


def test_identity_with_a_partial_bypass():
    labels = np.arange(1000) % 2
    truth = np.column_stack([labels, 1 - labels])
    context = np.where(np.arange(1000) < 400, 2 * labels - 1, 0)[:, None]

    def head(scores, context):
        return scores[:, :1] - scores[:, 1:] + 10 * context

    result = audit(Readout(truth, head, context=context, concepts=truth, labels=labels))
    check = result.checks["identity"]
    assert_warns(check, "With another example's concepts", "takes the label from its context")
    assert answers(result)[3].status == "warn"


# side_channel


def smuggling(n, n_smuggled):
    "The concept is a coin. In some rows, its score also tells the label, and the head listens."
    truth, labels = bits(n, 2)[:, 1:], np.arange(n) % 2
    hint = np.where(np.arange(n) < n_smuggled, 2 * labels - 1, 0)[:, None]
    scores = 0.1 + 0.8 * truth + 0.01 * hint

    def head(scores):
        return np.round(100 * scores + 5) % 10 - 5.5

    return Readout(scores, head, concepts=truth, labels=labels)


def test_side_channel_that_the_head_does_not_use():
    deaf = replace(smuggling(400, 400), heads=LinearHead([[2]], [-1]))
    result = audit(deaf)
    check = result.checks["side_channel"]
    assert_warns(check, "the scores of concept_0 follow the label", "a fact about the data")
    assert concept_rows(result)["concept_0"][2].word == "carries"
    assert answers(result)[3].words.startswith("A little.")


def test_side_channel_with_an_excess_that_is_not_surely_material():
    check = run("side_channel", smuggling(400, 12))
    assert_warns(check, "excess over what the concepts allow is 3.0%", "its concepts do not name")
    assert 0 < check.effect.low < THRESHOLDS["side_channel_gain"] < check.effect.value


def test_side_channel_that_the_reference_has_too():
    leaky = smuggling(400, 400)
    assert run("side_channel", leaky).status == "fail"
    check = audit(leaky, reference=leaky).checks["side_channel"]
    assert_warns(check, "the concepts and the reference allow is 0.0%", "a fact about the data")


# The edit test


def flipped(n, *n_wrong):
    "Each concept is flipped in n examples. Its detector errs on so many, before and after alike."
    k = len(n_wrong)
    rows = np.repeat(np.arange(n), k)
    start = np.tile(rows[:, None] % 2, k)
    is_wrong = rows[:, None] < np.array(n_wrong)

    def read(concepts):
        scores = expit(4 * (concepts ^ is_wrong) - 2)
        return Readout(scores, concepts=concepts, labels=start[:, 0], groups=rows)

    return read(start), read(start ^ np.tile(np.eye(k, dtype=int), (n, 1)))


def covered(own, other):
    "Two present concepts are hidden in turn. A score falls by `own` or `other`."
    hidden = np.tile(np.eye(2, dtype=bool), (30, 1))
    about = {"labels": np.zeros(60, int), "groups": np.arange(60) // 2}
    before = Readout(np.full(hidden.shape, 0.9), concepts=np.ones(hidden.shape), **about)
    scores = 0.9 - np.where(hidden, own, other)
    return before, Readout(scores, concepts=np.where(hidden, np.nan, 1), **about)


def test_edits_that_are_followed_too_seldom_though_no_concept_surely_is():
    result = edit_test(*flipped(40, 10))
    assert_warns(result.check, "follows 75%", "The detectors miss many edits")
    assert not result.missed


def test_edits_with_one_weak_concept_among_good_ones():
    result = edit_test(*flipped(100, 0, 0, 40))
    assert_warns(result.check, "Missed: concept_2.", "The detectors miss many edits")
    assert result.followed > THRESHOLDS["edits_followed"] and not result.guessed


@pytest.mark.parametrize(
    ("own", "other", "reason", "advice"),
    [
        (0, 0, "The scores do not fall significantly.", "hardly fall"),
        (0.5, 0.3, "The locality is 0.40", "read from something other than their concept"),
        (0.05, 0, "The locality is 1.00", "hardly fall"),
    ],
)
def test_edits_that_hide_parts(own, other, reason, advice):
    assert_warns(edit_test(*covered(own, other)).check, reason, advice)


def test_edits_that_warn_make_grounding_warn():
    readout = seeing(400, 0)
    assert run("grounding", readout).status == "pass"
    result = audit(readout, edited=flipped(100, 0, 40))
    assert_warns(result.checks["grounding"], "Missed: concept_1.", "The detectors miss many edits")
    assert concept_rows(result)["concept_1"][1].word == "in doubt"


# The audit


def test_stand_ins_can_only_warn():
    truth = bits(400, 2)
    headless = Readout(truth[:, ::-1], concepts=truth, labels=truth[:, 0])
    assert run("oracle", headless).status == "fail"
    assert_warns(audit(headless).checks["oracle"], "this describes stand-ins", "Pass your own")


def test_a_check_that_stops_makes_the_verdict_warn():
    readout = seeing(400, 0)

    def head(scores):
        if len(scores) == 400 and not np.array_equal(scores, readout.probs[0]):
            raise RuntimeError("a fragile head")
        return readout.heads[0](scores)

    result = audit(replace(readout, heads=head))
    assert "warn" not in set(result.table["status"]) and result.verdict == "warn"
    assert "a fragile head" in result.checks["identity"].reason
