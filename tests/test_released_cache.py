"""A cache that version 0.1.0 wrote stays valid.

That version ran `FINISHED` into `fixtures/cache_v1`, and was stopped in `STOPPED` after 3 epochs.
`HEAD` is what it made of `STOPPED` when it was left to finish.
"""

import shutil

import numpy as np
import pytest
from conftest import FIXTURES

from cbm_sanity.data import ConceptDataset
from cbm_sanity.training import loop, train

INPUTS = (np.arange(48)[:, None] * [5, 7, 11] % 13 - 6) / 4
CONCEPTS = INPUTS[:, :2] > 0
DATA = ConceptDataset(
    INPUTS, CONCEPTS, CONCEPTS.sum(axis=1), split=np.repeat(["train", "val", "test"], [32, 8, 8])
)
FINISHED = {"regime": "reliability", "beta": 0, "together": True, "epochs": 2}
STOPPED = {"regime": "independent", "patience": 3, "epochs": 8}
HEAD = [0.16614, -0.35487, -0.06249, -0.42303, -0.50925, -0.58254]


def small(**options):
    return train(DATA, device="cpu", seeds=1, **options)


@pytest.fixture
def epochs_written(cache, monkeypatch):
    shutil.copytree(FIXTURES / "cache_v1", cache)
    written, write = [], loop.write_entry
    monkeypatch.setattr(loop, "write_entry", lambda *a: written.append(a[2]["done"]) or write(*a))
    return written


def test_finished_models_are_found(cache, epochs_written):
    before = set(cache.rglob("*.safetensors"))
    small(**FINISHED).readout()
    assert not epochs_written and set(cache.rglob("*.safetensors")) == before


def test_a_stopped_run_goes_on_with_its_optimiser_and_its_best_epoch(epochs_written):
    (model,) = small(**STOPPED).models
    assert epochs_written[0] == 4
    assert np.allclose(model.weight.detach().flatten(), HEAD, atol=1e-4)
