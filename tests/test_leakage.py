from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from cbm_sanity import LinearHead, Readout, leakage_test
from cbm_sanity.checks.leakage.scores import _held_out, oracle_impurity, purity_matrix
from cbm_sanity.checks.simulate import cub_sized, simulate


@pytest.mark.parametrize(
    ("k", "missing", "method"), [(8, 0, "permutation"), (30, 0, "residual"), (12, 0.3, "residual")]
)
def test_a_planted_channel_is_found_and_its_carrier_named(k, missing, method):
    result = leakage_test(simulate(n=3000, k=k, shift=3, missing=missing, models=1))
    assert result.method == method and result.p_value == 0.001
    assert result.carriers[0] == "concept_0" and result.gain_interval[0] > 0


@pytest.mark.parametrize("k", [8, 30])
def test_nonlinear_scores_are_no_side_channel(k):
    hard = {"correlated": True, "nonlinear": True, "entangled": True, "models": 1}
    alarms = sum(
        leakage_test(simulate(k=k, seed=s, **hard), n_draws=199).p_value <= 0.05 for s in range(20)
    )
    assert alarms <= 3  # at a true rate of 5%, more has a chance of 1.6%


def test_noiseless_functions_of_the_concepts_are_no_side_channel():
    r = simulate(k=6, models=1)
    probs = expit(np.sin(7 * r.concepts @ np.random.default_rng(0).normal(size=(6, 6))))
    assert leakage_test(replace(r, probs=probs)).p_value == 1


def test_it_cannot_tell_when_the_concepts_determine_the_label():
    many = simulate(k=30, models=1)
    for r in (cub_sized(n=1500), replace(many, labels=many.concepts[:, 0] * many.concepts[:, 1])):
        result = leakage_test(r)
        assert not result.testable and np.isnan(result.p_value) and "cannot tell" in result.sentence


def test_head_use_separates_carrying_from_using():
    rng = np.random.default_rng(0)
    concepts, labels = rng.integers(2, size=(1000, 2)), rng.integers(2, size=1000)
    probs = np.column_stack([0.1 + 0.7 * concepts[:, 0], 0.1 + 0.7 * concepts[:, 1] + 0.1 * labels])
    ignores = LinearHead([[1, 0]], [-0.5])

    def reads(p):
        return np.isclose(p[:, 1:], [0.2, 0.9]).any(axis=1) - 0.5

    using, carrying = (
        leakage_test(Readout(probs, h, concepts=concepts, labels=labels)) for h in (reads, ignores)
    )
    assert using.gain == carrying.gain == pytest.approx(0.5, abs=0.05)
    assert using.head_use == pytest.approx(0.5, abs=0.03) and carrying.head_use == pytest.approx(0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ois_agrees_with_a_network_per_pair():
    rng = np.random.default_rng(0)
    concepts = rng.integers(2, size=(3000, 3)).astype(float)
    scores = expit(
        (2 * concepts - 1) @ [[2, 0.8, 0], [0, 2, 0], [1, 0, 2]] + rng.normal(size=(3000, 3))
    )
    held = _held_out(3000, 0)

    def by_networks(inputs):
        def auroc(i, j):
            network = MLPClassifier((32,), batch_size=512, learning_rate_init=0.01, random_state=0)
            network.fit(inputs[~held][:, [i]], concepts[~held, j])
            return roc_auc_score(
                concepts[held, j], network.predict_proba(inputs[held][:, [i]])[:, 1]
            )

        return np.array([[auroc(i, j) for j in range(3)] for i in range(3)])

    published = 2 * np.linalg.norm(by_networks(scores) - by_networks(concepts)) / 3
    ours = oracle_impurity(purity_matrix(scores, concepts), purity_matrix(concepts, concepts))
    assert published > 0.15 and ours == pytest.approx(published, abs=0.02)
