"""The contract that every family with concepts meets."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import FIXTURES
from torch import nn
from torch.nn import functional as F

from cbm_sanity import Readout, audit, decompose_uncertainty, swap_test
from cbm_sanity.data import shapes, sudoku, with_missing
from cbm_sanity.families.family import Family
from cbm_sanity.families.registry import FAMILIES
from cbm_sanity.interventions import align, intervene, selective_classification
from cbm_sanity.models.recipe import Phase
from cbm_sanity.models.regimes import concept_loss
from cbm_sanity.readout.heads import NetworkHead
from cbm_sanity.training import Model, load_model, train


class Toy(Model):
    "A family that the package has never heard of. Its head also reads some free units."

    def __init__(self, network, n_concepts, n_classes, *, free_units):
        super().__init__(network(n_concepts * (1 + free_units)))
        self.n_concepts = n_concepts
        self.classifier = nn.Linear(n_concepts * (1 + free_units), n_classes)

    def split(self, code):
        "The concept logits (n × K), and all the free units (n × K·free_units)."
        by_concept = code.unflatten(1, (self.n_concepts, -1))
        return by_concept[:, :, 0], by_concept[:, :, 1:].flatten(1).sigmoid()

    def probabilities(self, code):
        return self.split(code)[0].sigmoid()

    def context(self, code):
        return self.split(code)[1].numpy(force=True)

    def head(self, code):
        layer = self.classifier.weight.numpy(force=True), self.classifier.bias.numpy(force=True)
        return NetworkHead((layer,))


def toy_loss(model, batch, recipe):
    logits, free = model.split(batch.code)
    class_logits = model.classifier(torch.cat([logits.sigmoid(), free], dim=1))
    on_concepts = concept_loss(model, batch._replace(code=logits), recipe)
    return F.cross_entropy(class_logits, batch.labels) + recipe.lam * on_concepts


TOY = Family(
    "Toy",
    Toy,
    lambda recipe: [Phase(toy_loss, recipe.epochs)],
    regimes=("joint",),
    why="it is a toy",
    options={"free_units": 2},
)
WITH_CONCEPTS = [name for name in FAMILIES if name != "dnn"]
every_family = pytest.mark.parametrize("family", [*WITH_CONCEPTS, "toy"])


@pytest.fixture(autouse=True)
def the_one_entry(monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", TOY)


def outputs(readout):
    return np.array([readout.logits(m, probs) for m, probs in enumerate(readout.probs)])


@every_family
def test_shapes_determinism_and_missing_annotations(family, tiny, monkeypatch, tmp_path):
    holed = with_missing(tiny, p=0.4)
    first = train(holed, family=family, seeds="0,1", epochs=2, device="cpu").readout()
    assert first.probs.shape == (2, 32, 10) and outputs(first).shape == (2, 32, 5)
    assert np.isfinite(outputs(first)).all() and not np.allclose(*first.probs)
    monkeypatch.setenv("CBM_SANITY_CACHE", str(tmp_path / "other"))
    again = train(holed, family=family, seeds=1, epochs=2, device="cpu").readout()
    assert np.array_equal(outputs(again)[0], outputs(first)[1])
    rows = np.array([7, 3, 3])
    assert np.allclose(
        first.logits(1, first.probs[1, rows], rows), outputs(first)[1, rows], atol=1e-3
    )


@every_family
def test_save_and_load(family, tiny, tmp_path):
    ensemble = train(tiny, family=family, seeds="0,1", epochs=2, device="cpu")
    readout = ensemble.readout()
    readout.save(tmp_path / "r.npz")
    assert np.array_equal(outputs(Readout.load(tmp_path / "r.npz")), outputs(readout))
    with torch.no_grad():
        probs, logits = load_model(ensemble.checkpoints[0])(next(iter(tiny.test.loader()))[0])
    assert np.allclose(probs, readout.probs[0], atol=1e-4)
    assert np.allclose(logits, outputs(readout)[0], atol=1e-3)


@every_family
def test_corrected_concepts_give_the_label(family):
    readout = train(shapes(), family=family, seeds=0).readout()
    result = intervene(readout, k="max", strategy="uncertain")
    assert result.accuracy_before >= 0.98 and result.accuracy_after >= 0.98


@every_family
def test_every_check_and_intervention_runs(family):
    data = sudoku(data_type="tabular", block_size=2, n_boards=150).drop_concepts("block_valid_1")
    ensemble = train(data, family=family, seeds="0,1", epochs=2)
    test, val = ensemble.readout(), ensemble.readout("val")
    assert not [check for check in audit(test).checks.values() if "error" in check.figures]
    assert np.isfinite(decompose_uncertainty(test).attribution).all()
    assert intervene(test, k=2, strategy="exactly_k", score_threshold=0).mask.sum() == 60
    assert selective_classification(test, validation=val, target_accuracy=0).coverage == 1
    assert (align(test, {"row_valid_1": -1}, training=data.train).weights["after"][11] <= 0).all()


def test_a_new_family_has_its_options_and_a_file_that_opens_without_it(tiny, tmp_path):
    with pytest.raises(ValueError, match="toy has no independent regime: it is a toy"):
        train(tiny, family="toy", regime="independent")
    ensemble = train(tiny, family="toy", free_units=3, seeds="0,1", epochs=2, device="cpu")
    with torch.no_grad():
        model = ensemble.models[1]
        pictures = next(iter(tiny.test.loader()))[0]
        logits, free = model.split(model.detector(pictures))
        expected = model.classifier(torch.cat([logits.sigmoid(), free], dim=1))
    assert model.classifier.in_features == 10 * (1 + 3)
    assert np.allclose(ensemble.predict()[1], expected.softmax(dim=1), atol=1e-5)

    ensemble.readout().save(tmp_path / "toy.npz")
    script = (
        "import sys, numpy, cbm_sanity; readout = cbm_sanity.Readout.load('toy.npz');"
        "numpy.save('logits.npy', readout.logits(1, readout.probs[1]));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert np.allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-4)


def test_an_ecbm_drops_its_input_label_energy_only_where_it_is_corrected(tiny):
    model = train(tiny, family="ecbm", seeds=0, epochs=1, device="cpu").models[0]
    with torch.no_grad():
        code = 1000 * torch.randn(4, 80, generator=torch.Generator().manual_seed(0))
        probs, head = model.probabilities(code).numpy(), model.head(code)
    assert probs.max() > 0.99999  # a sure detector is no correction
    probs[:2, 0] = [0, 1]
    blind, kept = replace(head, direct=0 * head.direct), replace(head, corrected_weight=1)
    assert np.array_equal(head(probs), np.vstack([blind(probs)[:2], kept(probs)[2:]]))
    assert not np.isclose(blind(probs), kept(probs)).all(axis=1).any()


def test_an_ecbm_readout_of_the_first_release_answers_as_it_did():
    head = Readout.load(FIXTURES / "readout_v1_ecbm.npz").heads[0]
    truth = np.ones((len(head.direct), len(head.weight)))
    from_concepts = np.maximum(truth @ head.weight + head.bias, 0) @ head.classes.T
    assert np.allclose(head(truth), head.direct + from_concepts, atol=1e-5)


def test_the_audit_catches_a_head_that_ignores_the_probabilities():
    honest = train(shapes(), family="cem", seeds="0,1").readout()
    deaf = [
        replace(head, base=head(probs), change=0 * head.change)
        for head, probs in zip(honest.heads, honest.probs, strict=True)
    ]
    planted = replace(honest, heads=deaf)
    assert swap_test(planted).retention == 1 and swap_test(planted).matched > 0.98
    checks = audit(planted).checks
    assert checks["bypass"].status == "fail" and checks["bypass"].effect.value > 0.7
    assert checks["swap"].status == checks["oracle"].status == "untestable"
    assert audit(honest).checks["bypass"].effect.high < checks["bypass"].effect.low


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "cem", "regime": "independent"}, "only the label teaches"),
        ({"family": "probcbm", "regime": "joint"}, "Valid: sequential, independent"),
        ({"family": "ecbm", "threshold": True}, "No gradient"),
        ({"family": "cem", "emb_size": 0}, "emb_size must be"),
        ({"family": "cem", "detector": torch.nn.Flatten}, "as backbone"),
        ({"emb_size": 4}, "Unknown training option"),
        ({"family": "probcbm", "regime": "independent", "training_intervention_prob": 0.5}, "only"),
    ],
)
def test_meaningless_combinations_are_refused(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        train(tiny, **options)
