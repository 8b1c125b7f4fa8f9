"Tasks: their balanced accuracy, and that a new one takes only a class."

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import torch
from conftest import ROOT
from sklearn import metrics
from sklearn.linear_model import LinearRegression
from worlds import with_private_code, world

from cbm_sanity import (
    Readout,
    audit,
    concept_tests,
    data,
    decompose_uncertainty,
    head_tests,
    swap_test,
)
from cbm_sanity.common.arrays import read_only
from cbm_sanity.common.estimates import mean_of
from cbm_sanity.interventions import intervene
from cbm_sanity.readout.tasks import TASKS, Task


def mean_over_labels(labels, predictions):
    return np.mean([*map(metrics.balanced_accuracy_score, labels.T, predictions.T)])


@pytest.mark.parametrize(
    ("task", "metric", "chance"),
    [
        ("classification", metrics.balanced_accuracy_score, 1 / 3),
        ("multilabel", mean_over_labels, 0.5),
        ("regression", metrics.r2_score, 0),
    ],
)
def test_balanced_accuracy_is_scikit_learns(task, metric, chance):
    readout = world(task=task, n=200)
    target, labels, predictions = (
        readout.target,
        readout.labels,
        readout.predict(0, readout.probs[1]),
    )
    expected = metric(labels, predictions)
    assert target.balanced(predictions, labels).value == pytest.approx(expected)
    assert target.chance(labels) == chance
    assert target.skill(predictions, labels).value == pytest.approx(
        (expected - chance) / (1 - chance)
    )
    assert target.skill(predictions[:1], labels[:1]).value == 0


class Grade(Task):
    "A grade from 0 to 2, as one output that is rounded."

    name, measure = "grade", "accuracy"

    def check_labels(self, labels):
        return read_only(labels, int)

    def beliefs(self, outputs):
        return outputs.astype(float)

    def predict(self, outputs):
        return outputs[:, 0].round().clip(0, 2).astype(int)

    decide = predict

    def balanced(self, predictions, labels):
        return mean_of((predictions == labels) / np.bincount(labels)[labels]) * len(labels) / 3

    def chance(self, labels):
        return 1 / 3

    def strata(self, labels):
        return labels

    def merit(self, outputs, labels):
        return -np.abs(outputs[:, 0] - labels)


def test_a_new_task_takes_one_class_and_one_entry(monkeypatch, tmp_path):
    monkeypatch.setitem(TASKS, "grade", Grade())
    scores, truth = world(n=300).probs, world(n=300).concepts
    grades = truth[:, :2].sum(axis=1)
    fitted, module = LinearRegression().fit(truth, grades), torch.nn.Linear(6, 1, bias=False)
    module.weight.data = torch.tensor([[1.0, 1, 0, 0, 0, 0]])
    own = scores[:, :, :2].sum(axis=2).round()
    given = {"concepts": truth, "labels": grades, "task": "grade", "predictions": own}
    Readout(scores, [fitted, module], **given).save(tmp_path / "r.npz")
    readout = Readout.load(tmp_path / "r.npz")

    assert repr(readout) == "Readout(2 models, 300 examples, 6 concepts, grade)"
    assert readout.target.skill(readout.labels, readout.labels).value == pytest.approx(1)
    swap = swap_test(readout)
    assert swap.matched == pytest.approx((own == grades).mean()) and swap.oracle_head == 1
    assert swap_test(with_private_code(readout)).retention < 0.6 < swap.retention
    assert concept_tests(readout).figures["balanced_accuracy"] > 0.9
    assert intervene(readout, k=6, strategy="random").accuracy_after == 1
    assert audit(with_private_code(readout)).checks["swap"].status == "fail"
    for for_classes in (head_tests, decompose_uncertainty):
        with pytest.raises(ValueError, match="this task is grade"):
            for_classes(readout)


def test_the_how_to_on_other_concepts_and_tasks_runs(real_data, monkeypatch):
    "`nbdev_test` skips the page, since it needs CEBaB. An eighth of that is enough here."
    reviews = data.cebab(real_data / "cebab")
    monkeypatch.setattr(data, "cebab", lambda folder: reviews.take(np.arange(0, len(reviews), 8)))
    cells, names = nbformat.read(ROOT / "nbs/howto/concepts.ipynb", 4).cells, {}
    exec("\n".join(cell.source for cell in cells if cell.cell_type == "code"), names)
    plt.close("all")
    assert names["ordinal"].graded == tuple(names["aspects"])
