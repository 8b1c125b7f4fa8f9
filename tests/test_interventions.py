from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from cbm_sanity import LinearHead, Readout
from cbm_sanity import interventions as iv
from cbm_sanity.interventions.runner import STRATEGIES

seeds = st.integers(0, 10**6)


def random_readout(seed, n=12, k=5, classes=3, missing=0.0, threshold=False):
    rng = np.random.default_rng(seed)
    head = LinearHead(
        3 * rng.normal(size=(classes, k)), rng.normal(size=classes), threshold=threshold
    )
    concepts = np.where(rng.random((n, k)) < missing, np.nan, rng.integers(2, size=(n, k)))
    probs = rng.choice([0, 0.1, 0.5, 1, *rng.random(6)], (n, k))
    return Readout(probs, head, concepts=concepts, labels=rng.integers(classes, size=n))


def brute_force(readout, k, exact, threshold):
    head, mask = readout.heads[0], np.zeros(readout.concepts.shape, bool)
    sizes = [k] if exact else range(1, k + 1)
    for row, p in enumerate(readout.probs[0]):
        hard, best, winner = (p > 0.5) * 1.0, -1, ()
        for subset in (list(s) for size in sizes for s in combinations(range(len(p)), size)):
            score = 0
            for values in product([0, 1], repeat=len(subset)):
                other = hard.copy()
                other[subset] = values
                chance = np.where(values, p[subset], 1 - p[subset]).prod()
                score += chance * (head(other).argmax() != head(hard).argmax())
            if score > best + 1e-12:
                best, winner = score, subset
        mask[row, winner] = best >= threshold - 1e-12
    return mask


@given(seeds, st.integers(1, 4), st.booleans(), st.sampled_from([0, 0.2, 0.5]))
def test_kflip_chooses_what_brute_force_chooses(seed, k, exact, threshold):
    readout = random_readout(seed)
    result = iv.intervene(readout, k=k, strategy=iv.KFlip(exact=exact), score_threshold=threshold)
    assert np.array_equal(result.mask, brute_force(readout, k, exact, threshold))


@pytest.mark.parametrize("k", [3, 20])
def test_kflip_prunes_past_its_limit_and_says_so(k):
    readout = random_readout(0, k=112)
    with pytest.warns(UserWarning, match="pruned"):
        result = iv.intervene(readout, k=k, strategy="exactly_k", score_threshold=0)
    assert (result.mask.sum(axis=1) == k).all() and "pruned" in result.sentence


def test_score_takes_the_inversion_that_moves_the_label_most():
    head = LinearHead([[1, 4, 0]], [-2])
    readout = Readout(
        [[0, 0.1, 0], [0, 0.5, 0], [0.5, 0.5, 0]], head, concepts=np.eye(3), labels=[0, 0, 1]
    )
    assert iv.intervene(readout, strategy="score").mask.tolist() == [
        [0, 1, 0],
        [1, 0, 0],
        [0, 0, 0],
    ]


@given(
    seeds, st.sampled_from(list(STRATEGIES)), st.integers(0, 6), st.integers(0, 30), st.floats(0, 1)
)
def test_budgets_hold_and_only_known_answers_are_used(seed, strategy, k, concepts, share):
    readout = random_readout(seed, missing=0.3)
    budgets = {"k": k, "concept_budget": concepts, "instance_budget": share}
    result = iv.intervene(readout, strategy=strategy, validation=readout, **budgets)
    counts = result.mask.sum(axis=1)
    assert (
        counts.max() <= k and counts.sum() <= concepts and (counts > 0).sum() <= 12 * share + 1e-6
    )
    assert np.array_equal(result.answered, result.mask & ~np.isnan(readout.concepts))
    expected = np.where(result.answered, readout.concepts, readout.probs[0])
    assert np.array_equal(result.concepts_after, expected)
    assert np.allclose(result.beliefs_after, softmax(readout.heads[0](expected), axis=1))


@given(seeds, st.integers(1, 5))
def test_a_group_that_was_asked_about_has_at_most_one_member(seed, k):
    readout = random_readout(seed)
    readout = replace(readout, exclusive=[readout.concept_names[:3]])
    result = iv.intervene(readout, k=k, strategy="random", answerer=iv.Expert(0.5, seed))
    touched = result.mask[:, :3].any(axis=1)
    assert ((result.concepts_after[touched, :3] > 0.5).sum(axis=1) <= 1).all()
    assert np.array_equal(result.concepts_after[~touched, :3], readout.probs[0, ~touched, :3])


def test_the_expert_is_as_accurate_as_stated():
    readout = random_readout(0, n=4000)
    result = iv.intervene(readout, k="max", strategy="random", answerer=iv.Expert(0.8))
    assert (result.concepts_after == readout.concepts).mean() == pytest.approx(0.8, abs=0.01)


def test_own_strategies_are_prepared_and_held_to_the_budget():
    class FirstFew(iv.Strategy):
        def prepare(self, validation):
            self.count = len(validation.probs)

        def propose(self, cases):
            return np.tile(np.arange(5) < self.count, (len(cases.probs), 1))

    readout, validation = random_readout(0), random_readout(1, n=2)
    assert iv.intervene(readout, k=2, strategy=FirstFew(), validation=validation).mask.sum() == 24
    with pytest.raises(ValueError, match="2 concepts of one example, and the budget is 1"):
        iv.intervene(readout, k=1, strategy=FirstFew(), validation=validation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": -1}, "must be"),
        ({"instance_budget": 1.5}, "as a share"),
        ({"strategy": "kflip"}, "Valid: up_to_k"),
        ({"strategy": "random", "score_threshold": 0.3}, "has no score"),
        ({"strategy": "ordered"}, "Pass validation"),
        ({"validation": random_readout(0, k=4)}, "other concept_names"),
        ({"answerer": lambda readout, mask: mask / 2}, "must be 0, 1"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        iv.intervene(random_readout(0), **options)


@pytest.mark.parametrize(("k", "tolerance"), [(12, 1e-9), (13, 0.03)])
def test_propagation_through_an_and(k, tolerance):
    probs = np.random.default_rng(0).uniform(0.85, 1, (20, k))
    head = LinearHead([[80] * k], [40 - 80 * k])
    readout = Readout(probs, head, concepts=np.ones((20, k)), labels=[1] * 20)
    assert iv.propagate(readout, n_draws=4096)[:, 1] == pytest.approx(
        probs.prod(axis=1), abs=tolerance
    )


@given(seeds, st.sampled_from([2, 3]), st.floats(0.3, 1))
def test_the_threshold_keeps_the_most_validation_cases_that_reach_the_target(seed, classes, target):
    rng = np.random.default_rng(seed)
    beliefs, labels = rng.dirichlet([1] * classes, 30), rng.integers(classes, size=30)
    result = iv.abstain(beliefs, labels, validation=(beliefs, labels), target_accuracy=target)
    right, confidence = result.predictions == labels, beliefs.max(axis=1)
    shares = [
        (confidence >= t).mean()
        for t in confidence
        if right[confidence >= t].mean() >= target - 1e-12
    ]
    assert result.coverage == max(shares, default=0)
    if classes == 2:
        assert right.sum() == max(
            ((beliefs[:, 1] > t) == labels).sum() for t in [0, *beliefs[:, 1]]
        )
    flipped = iv.abstain(
        beliefs, labels[::-1], validation=(beliefs, labels), target_accuracy=target
    )
    assert flipped.threshold == result.threshold


def test_alignment_matches_logistic_regression_where_the_signs_agree():
    rng = np.random.default_rng(0)
    concepts = rng.integers(2, size=(800, 3))
    labels = (concepts @ [2, -2, 1] + rng.logistic(size=800) > 0) * 1
    readout = Readout(concepts, LinearHead([[0, 0, 0]], [0]), concepts=concepts, labels=labels)
    for signs, columns in [
        ({"concept_0": 1, "concept_1": -1}, [0, 1, 2]),
        ({"concept_1": 1}, [0, 2]),
    ]:
        expected = np.zeros(3)
        expected[columns] = (
            LogisticRegression(C=np.inf, tol=1e-8).fit(concepts[:, columns], labels).coef_[0]
        )
        weights = iv.align(readout, signs, training=readout).weights["after"][3:]
        assert np.allclose(weights, expected, atol=1e-3)


@given(seeds, st.sampled_from([1, -1]))
def test_an_aligned_class_is_monotonic_in_its_concept(seed, sign):
    readout = random_readout(seed, n=60, missing=0.1)
    head = iv.align(readout, {"concept_2": ("class_1", sign)}, training=readout).aligned.heads[0]
    low, high = (
        softmax(head(np.where(np.arange(5) == 2, v, readout.probs[0])), axis=1) for v in (0, 1)
    )
    assert (sign * (high - low)[:, 1] >= -1e-12).all()
    with pytest.raises(ValueError, match="name one"):
        iv.align(readout, {"concept_2": sign}, training=readout)


def test_a_sign_on_one_member_of_a_category_binds():
    colours = np.tile(np.eye(3), (40, 1))
    labels = (colours[:, 0] == 0) ^ (np.arange(120) % 10 == 0)  # red speaks against the class
    names = {"concept_names": "rgb", "categorical": {"colour": ["r", "g", "b"]}}
    readout = Readout(
        colours, LinearHead([[-4, 0, 0]], [2]), concepts=colours, labels=labels, **names
    )
    for sign in (1, -1):
        aligned = iv.align(readout, {"r": sign}, training=readout).aligned
        red, *others = aligned.beliefs(0, np.eye(3))[:, 1]
        assert all(sign * (red - other) > -1e-4 for other in others)
    assert red < 0.2
