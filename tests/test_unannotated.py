"Readouts without annotations: effective concepts."

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbm_sanity import Readout
from cbm_sanity.checks import effective_concepts
from cbm_sanity.checks.effective import pruned
from cbm_sanity.checks.simulate import simulate


@pytest.fixture(scope="module")
def truth():
    return simulate(n=600, models=1)


@pytest.fixture(scope="module")
def bare(truth):
    return replace(truth, concepts=None)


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
