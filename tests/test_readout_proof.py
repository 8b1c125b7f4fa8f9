"A readout proves that it is the model, or refuses with the cause."

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from worlds import WEIGHTS, world

from cbm_sanity import LinearHead, Readout

R = world("logit", n=300)
LOGITS, HEAD = R.probs[0], LinearHead(WEIGHTS, [0, 4, -4])
OUTPUTS = HEAD(LOGITS)
OWN, CLASSES = OUTPUTS.argmax(axis=1), np.array(["cat", "ant", "bee"])


def proved(predictions, **changes):
    given = {"probs": LOGITS, "heads": HEAD, "labels": R.labels, "class_names": CLASSES}
    return Readout(**given | {"scale": "logit"} | changes, predictions=predictions)


@pytest.mark.parametrize(
    "predictions",
    [OWN, [OWN], OWN[:, None] * 1.0, CLASSES[OWN], OUTPUTS, torch.tensor(OUTPUTS).softmax(1)],
)
def test_the_models_own_predictions_are_accepted_and_not_kept(predictions):
    readout = proved(predictions)
    assert np.array_equal(readout.predict(0, LOGITS), OWN)
    assert replace(readout, probs=-LOGITS).accuracy(0, -LOGITS) < 0.2


@pytest.mark.parametrize(
    ("predictions", "changes", "cause"),
    [
        (CLASSES[OWN], {"class_names": sorted(CLASSES)}, "another order: output 0 is cat"),
        (OWN, {"probs": expit(LOGITS), "scale": "probability"}, "pass the logits"),
        (HEAD(expit(LOGITS)), {}, "pass the scores' sigmoid"),
        (OWN[::-1], {}, "Pass the rows in one order"),
        (OWN, {"probs": LOGITS[:, ::-1]}, "concepts in its own order"),
        (np.where(np.arange(300) == OUTPUTS[:, 0].argmax(), 1, OWN), {}, "on 1 of 300"),
        (OWN + 1, {}, "does not fit the 3 outputs"),
        (OWN[:9], {}, "300 examples"),
    ],
)
def test_other_predictions_are_refused_with_their_cause(predictions, changes, cause):
    with pytest.raises(ValueError, match=cause):
        proved(predictions, **changes)


def test_predictions_are_matched_and_numbered_as_labels_are():
    ids = [f"bird {i}" for i in range(300)]
    scores, labels = pd.DataFrame(LOGITS, ids), pd.Series(R.labels * 2 + 1, ids)
    head = LogisticRegression().fit(LOGITS, labels)
    own = pd.Series(head.predict(LOGITS), ids)[::-1]
    readout = Readout([scores] * 2, [head] * 2, labels=labels, scale="logit", predictions=[own] * 2)
    assert readout.accuracy(1, LOGITS) == head.score(LOGITS, labels)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_rounding_is_no_difference_on_any_task(task):
    readout = world("logit", task)
    outputs = np.array([readout.logits(m, readout.probs[m]) for m in range(2)])
    replace(readout, probs=readout.probs.round(2), predictions=torch.tensor(outputs).bfloat16())
    with pytest.raises(ValueError, match="Head 0 differs"):
        replace(readout, predictions=outputs[::-1])
