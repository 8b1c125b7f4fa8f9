from dataclasses import replace
from itertools import permutations

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from cbm_sanity import (
    LinearHead,
    Readout,
    audit,
    concept_tests,
    decompose_uncertainty,
    head_tests,
    leakage_test,
    swap_test,
)
from cbm_sanity.checks import explain_example, leakage_scores
from cbm_sanity.checks.simulate import simulate
from cbm_sanity.checks.swap import SwapResult

SEEDS = st.integers(0, 10**6)


def random_readout(seed, n=12, k=3, m=3, threshold=False, scale=3):
    "Coarse probabilities, so that ties, 0, 0.5 and 1 all occur, and some missing annotations."
    rng = np.random.default_rng(seed)
    heads = [
        LinearHead(rng.normal(0, scale, (4, k)), rng.normal(size=4), threshold=threshold)
        for _ in range(m)
    ]
    concepts = rng.choice([0, 1, np.nan], (n, k), p=[0.45, 0.45, 0.1])
    return Readout(
        rng.integers(5, size=(m, n, k)) / 4,
        heads,
        concepts=concepts,
        labels=rng.integers(4, size=n),
    )


def test_swap_figures_from_a_matrix_worked_by_hand():
    accuracy = np.array([[1.0, 0.4, 0.3], [0.5, 0.8, 0.6], [0.9, 0.2, 0.6]])
    result = SwapResult(accuracy, np.ones(3), np.ones(3), 0.5, ("a", "b", "c"))
    drops = [0.4, 0.3, 0.5, 0.0, 0.1, 0.6]
    assert result.matched == pytest.approx(0.8) and result.std["matched"] == pytest.approx(0.2)
    assert result.table.query("not matched")["drop"].tolist() == pytest.approx(drops)
    assert result.retention == pytest.approx((0.5 + 0.5 + 0.5 + 1 + 0.9 + 0.25) / 6)
    # Without a, b or c the mean drop is 0.3, 0.2 or 0.45, so the pseudo-values are:
    pseudo = 3 * np.mean(drops) - 2 * np.array([0.3, 0.2, 0.45])
    assert result.drop_interval == pytest.approx(stats.ttest_1samp(pseudo, 0).confidence_interval())


def test_the_drop_interval_covers_when_seeds_are_the_units():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        accuracy = 0.5 + rng.normal(0, 0.05, (5, 1)) + rng.normal(0, 0.02, (5, 5))
        np.fill_diagonal(accuracy, 0.8 + rng.normal(0, 0.01, 5))
        low, high = SwapResult(accuracy, np.ones(5), np.ones(5), 0.5, tuple("abcde")).drop_interval
        covered += low <= 0.3 <= high
    assert covered / 400 >= 0.93


@given(SEEDS)
def test_swapping_copies_of_one_model_costs_nothing(seed):
    r = random_readout(seed)
    result = swap_test(replace(r, probs=r.probs[[0, 0, 0]], heads=r.heads[:1] * 3))
    observed = ~np.isnan(r.concepts)
    assert result.drop == 0
    assert result.agreement == pytest.approx(((r.probs[0] > 0.5) == r.concepts)[observed].mean())


@given(SEEDS)
def test_concept_scores_match_sklearn_and_brute_force(seed):
    r = random_readout(seed, n=7, m=1)
    for k, row in concept_tests(r).table.iterrows():
        rows = ~np.isnan(r.concepts[:, k])
        truth, scores = r.concepts[rows, k], r.probs[0, rows, k]
        if len(set(truth)) < 2:
            assert row["status"] == "untestable" and not row["reliable"]
            continue
        assert row["balanced_accuracy"] == pytest.approx(
            metrics.balanced_accuracy_score(truth, scores > 0.5)
        )
        assert row["f1"] == pytest.approx(metrics.f1_score(truth, scores > 0.5))
        assert row["auroc"] == pytest.approx(metrics.roc_auc_score(truth, scores))
        assert row["average_precision"] == pytest.approx(
            metrics.average_precision_score(truth, scores)
        )
        every = np.array(list(permutations(scores > 0.5)))
        null = (every[:, truth == 1].mean(axis=1) + (~every[:, truth == 0]).mean(axis=1)) / 2
        assert row["p_value"] == pytest.approx((null >= row["balanced_accuracy"] - 1e-9).mean())
        assert row["p_adjusted"] >= row["p_value"]


@pytest.mark.parametrize("on", ["true", "detector"])
def test_head_nulls_match_plain_loops(on):
    r, rng = random_readout(1, n=40, m=2), np.random.default_rng(0)
    result = head_tests(r, n_permutations=2000, on=on)
    for m in range(2):
        inputs = r.true_concepts(m) if on == "true" else r.probs[m]
        every = [r.accuracy(m, inputs[:, order]) for order in permutations(range(3))]
        assert set(result.permuted[:, m]) == set(every)
        assert result.permuted[:, m].mean() == pytest.approx(np.mean(every), abs=0.01)
        plain = [r.accuracy(m, rng.permuted(inputs, axis=0)) for _ in range(2000)]
        assert stats.ks_2samp(plain, result.shuffled[:, m]).statistic < 0.06


@given(SEEDS, st.booleans(), st.sampled_from([1, 10, 300]))
def test_uncertainty_matches_the_definitions_on_both_paths(seed, threshold, scale):
    r = random_readout(seed, threshold=threshold, scale=scale)

    def epistemic(probs):
        beliefs = softmax(r.heads[1](probs), axis=2)
        return stats.entropy(beliefs.mean(axis=0), axis=1) - stats.entropy(beliefs, axis=2).mean(
            axis=0
        )

    frozen = [np.where(np.arange(3) == k, r.probs.mean(axis=0), r.probs) for k in range(3)]
    expected = np.column_stack([epistemic(r.probs) - epistemic(probs) for probs in frozen])
    for readout in (r, replace(r, heads=[head.__call__ for head in r.heads])):
        result = decompose_uncertainty(readout, head=1)
        np.testing.assert_allclose(result.attribution, expected, atol=1e-9)
        np.testing.assert_allclose(result.label_epistemic, epistemic(r.probs), atol=1e-9)
        np.testing.assert_allclose(
            result.symbol_total, stats.bernoulli(r.probs.mean(axis=0)).entropy(), atol=1e-12
        )


def test_every_result_shows_itself_and_keeps_names_as_text():
    matplotlib.use("agg")
    names = ["<script>", r"$\oops$", "a|b", "d", "e"]
    r = replace(simulate(n=200, k=5, shift=6), concept_names=names, class_names=names[:3])
    checks = [
        swap_test,
        concept_tests,
        head_tests,
        decompose_uncertainty,
        leakage_test,
        leakage_scores,
        audit,
    ]
    for result in [
        *(check(r) for check in checks),
        explain_example(decompose_uncertainty(r), concept=0),
    ]:
        assert len(result.table) and repr(result) and "<script>" not in result._repr_markdown_()
        ax = result.plot()
        ax.figure.canvas.draw()
        assert result.plot(ax) is ax
