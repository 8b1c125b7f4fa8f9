import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from cbm_sanity import LinearHead, Readout
from cbm_sanity.checks.simulate import simulate

R = simulate(n=60, k=5, models=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": R.probs * 9 - 4}, "apply a sigmoid"),
        ({"probs": np.where(R.probs > 0.99, np.nan, R.probs)}, "probs has NaN"),
        ({"probs": R.probs.transpose(0, 2, 1)}, "transposed"),
        ({"probs": R.probs.transpose(1, 0, 2)}, "transposed"),
        ({"concepts": R.concepts.T, "concept_names": None}, "transposed"),
        ({"probs": R.probs[:, :50]}, "numbers of examples differ"),
        ({"labels": R.labels[:50]}, "50 labels for 60"),
        ({"labels": R.labels + 1}, "does not fit a head with 3 classes"),
        ({"labels": np.eye(3)[R.labels]}, "one-hot"),
        ({"heads": R.heads[:1]}, "1 heads for 2 models"),
        ({"heads": [LinearHead(np.ones((3, 4)), np.ones(3))] * 2}, "cannot take 5 concept"),
        ({"heads": [LogisticRegression()] * 2}, "not fitted"),
    ],
)
def test_each_slip_has_its_own_message(change, message):
    with pytest.raises(ValueError, match=message):
        replace(R, **change)


@pytest.mark.parametrize(
    "classes", [np.array(["c", "a", "b"]), np.array([7, 3, 5]), np.array([1, 0, 0])]
)
@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVC, RandomForestClassifier])
def test_sklearn_heads_keep_their_predictions(kind, classes):
    labels = classes[R.labels]
    head = kind().fit(R.probs[0], labels)
    readout = Readout(R.probs[0], head, concepts=R.concepts, labels=labels)
    assert readout.accuracy(0, R.probs[0]) == head.score(R.probs[0], labels)


def test_torch_heads_are_copied_and_run_without_dropout():
    head = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.Linear(5, 3))
    probs = torch.tensor(R.probs[0], dtype=torch.float32, requires_grad=True)
    readout, expected = (
        Readout([probs], [head], concepts=R.concepts, labels=R.labels),
        head[1](probs),
    )
    torch.nn.init.zeros_(head[1].weight)
    np.testing.assert_allclose(readout.logits(0, R.probs[0]), expected.detach(), atol=1e-6)
    assert head.training


def test_saving_never_pickles_or_leaves_half_a_file(tmp_path):
    path, custom = tmp_path / "r.npz", replace(R, heads=[lambda probs: probs[:, :3]] * 2)
    with pytest.raises(ValueError, match="heads=False"):
        custom.save(path)
    assert not path.exists()
    custom.save(path, heads=False)
    assert Readout.load(path).heads == ()
    np.savez(path, meta=np.array({"version": 1}, dtype=object))
    with pytest.raises(ValueError, match="not a readout"):
        Readout.load(path)
    np.savez(path, meta=json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        Readout.load(path)
