import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbm_sanity.data import (
    ConceptDataset,
    sample,
    with_concept_noise,
    with_label_noise,
    with_missing,
)
from cbm_sanity.training import train


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    return ConceptDataset(
        np.arange(n)[:, None], rng.random((n, 2)) < [0.3, 0.5], rng.choice(3, n, p=[0.6, 0.3, 0.1])
    )


@given(
    st.integers(0, 999),
    st.integers(5, 60),
    st.sampled_from([10, 0.1, 0.25]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 0.4, 0.7]),
)
def test_each_request_is_honoured_or_refused(seed, n_train, test_size, stratify, grouped, fraction):
    data = table(200, seed)
    groups = np.random.default_rng(seed).integers(120, size=200) if grouped else None
    wanted = [{"concepts": {"concept_0": 1}, "min_fraction": fraction}] * bool(fraction)
    sizes = {"train_size": n_train, "test_size": test_size, "val_size": 20}
    try:
        result = sample(
            data,
            **sizes,
            stratify=stratify or None,
            groups=groups,
            sampling_constraints=wanted,
            seed=seed,
        )
    except ValueError as error:
        assert "cannot be met" in str(error) and (fraction or grouped)
        return
    slack = np.bincount(groups).max() if grouped else 1
    assert (len(result.train), len(result.val)) == (n_train, 20)
    assert (
        len(result.test) == 10
        if test_size == 10
        else abs(len(result.test) - 200 * test_size) < slack
    )
    assert result.train.concepts[:, 0].sum() >= math.floor(fraction * n_train)
    for part in (result.train, result.val, result.test) if stratify else ():
        shares = np.bincount(data.labels, minlength=3) / 200
        assert (
            abs(np.bincount(part.labels, minlength=3) - shares * len(part)) < slack + grouped
        ).all()
    for group in np.unique(groups) if grouped else ():
        assert len(set(result.split[groups == group]) - {""}) <= 1


def test_fault_rates_mean_what_their_names_say():
    data = table(20_000)
    is_on = data.concepts == 1
    lost = np.isnan(
        with_missing(data, mechanism="mnar", missing_if_present=0.8, missing_if_absent=0.1).concepts
    )
    flipped = with_concept_noise(data, p01=0.3, p10=0.05).concepts != data.concepts
    rates = [mask[side].mean() for mask in (lost, flipped) for side in (is_on, ~is_on)]
    assert rates == pytest.approx([0.8, 0.1, 0.05, 0.3], abs=0.012)
    rotated = with_label_noise(data, flip_matrix=np.roll(np.eye(3), 1, axis=1))
    assert (rotated.labels == (data.labels + 1) % 3).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        with_missing(data, p=20)


def test_faults_survive_a_new_split_and_readouts_keep_the_truth():
    data = sample(table(200))
    faulty = with_label_noise(
        with_missing(with_concept_noise(data, p=0.3), p=0.3), p=0.3, splits="train"
    )
    again = sample(faulty, seed=1)
    assert np.array_equal(again.concepts, faulty.concepts, equal_nan=True)
    assert np.array_equal(faulty.test.labels, data.test.labels)
    readout = train(again, seeds=0, epochs=1).readout()
    assert np.array_equal(readout.concepts, data.concepts[again.rows("test")])
    assert np.array_equal(readout.labels, data.labels[again.rows("test")])


def test_the_datas_own_groups_stay_in_one_split():
    items = np.arange(200) // 4
    data = ConceptDataset(np.zeros((200, 1)), np.zeros((200, 1)), items % 2, groups=items)

    def most_splits_of_an_item(split):
        return max(len(set(split[items == item])) for item in items)

    assert most_splits_of_an_item(sample(data).split) == 1
    assert most_splits_of_an_item(sample(data, groups=False).split) > 1
