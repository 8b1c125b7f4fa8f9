"Every way in which the edit test comes to `warn`, on cases that are counted out and not drawn."

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from cbm_sanity import Readout, audit, edit_test
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.report.answers import concept_rows


def assert_warns(check, reason, advice):
    assert check.status == "warn", check.reason
    assert reason in check.reason and advice in check.advice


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
    assert result.followed > result.thresholds["edits_followed"] and not result.guessed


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
    readout = replace(simulate(models=1, k=2), concept_names=None)
    assert audit(readout).checks["grounding"].status == "pass"
    result = audit(readout, edited=flipped(100, 0, 40))
    assert_warns(result.checks["grounding"], "Missed: concept_1.", "The detectors miss many edits")
    assert concept_rows(result)[0][:3] == ("concept_1", "warn", "doubtful")
