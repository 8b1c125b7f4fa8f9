"A readout proves that it is the model, or refuses with the cause."

import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn.utils import prune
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


UNSEEN = R.probs[1]


def assert_is_the_module(readout, module, *context):
    inputs = [torch.tensor(values).float() for values in (UNSEEN, *context)]
    expected = module(*inputs).detach()
    np.testing.assert_allclose(readout.logits(0, UNSEEN), expected, atol=1e-4)


def pruned_and_loaded():
    trained, loaded = (prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.3) for _ in range(2))
    loaded.load_state_dict(trained.state_dict())
    return loaded


def hooked(register, hook):
    module = nn.Linear(6, 3)
    getattr(module, register)(hook)
    return module


def with_attribute(module, **attributes):
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    "make",
    [
        pruned_and_loaded,
        lambda: nn.Sequential(pruned_and_loaded(), nn.Tanh(), nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
        lambda: hooked("register_forward_hook", lambda _, inputs, outputs: -outputs),
        lambda: hooked("register_forward_pre_hook", lambda _, inputs: inputs[0].relu()),
        lambda: with_attribute(nn.Linear(6, 3), forward=lambda scores: 2 * scores[:, :3]),
        lambda: with_attribute(nn.Sequential(nn.Linear(6, 3), nn.ELU()), lock=threading.Lock()),
    ],
)
def test_a_module_gives_its_own_outputs_and_later_training_changes_nothing(make):
    torch.manual_seed(0)
    module = make()
    readout = proved(None, heads=module)
    assert module.training
    assert_is_the_module(readout, module)
    before = readout.logits(0, UNSEEN)
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    assert np.array_equal(readout.logits(0, UNSEEN), before)


def test_a_pruned_layer_keeps_its_weights_and_can_be_saved(tmp_path):
    module = pruned_and_loaded()
    proved(None, heads=module).save(tmp_path / "r.npz")
    again = Readout.load(tmp_path / "r.npz")
    assert_is_the_module(again, module)
    assert (again.linear_head(0).weight == 0).sum() == 5


@pytest.mark.parametrize(
    "wrap", [torch.compile, nn.DataParallel, lambda module: nn.DataParallel(torch.compile(module))]
)
def test_a_wrapped_head_with_two_inputs(wrap):
    module, context = nn.Bilinear(6, 2, 3), LOGITS[:, :2] ** 2
    assert_is_the_module(proved(None, heads=wrap(module), context=context), module, context)


def test_an_exported_head():
    module, any_rows = nn.Linear(6, 3), [{0: torch.export.Dim("n")}]
    exported = torch.export.export(module, (torch.ones(4, 6),), dynamic_shapes=any_rows)
    assert_is_the_module(proved(None, heads=exported.module()), module)


def test_a_head_in_16_bits_reads_only_its_scores_and_can_be_saved(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3)).bfloat16()
    readout = proved(module(torch.tensor(LOGITS).bfloat16()), heads=module)
    readout.save(tmp_path / "r.npz")
    again = Readout.load(tmp_path / "r.npz")
    assert not readout.reads_more(0)
    assert np.allclose(again.logits(0, UNSEEN), readout.logits(0, UNSEEN), atol=0.03)


class AlwaysDrops(nn.Linear):
    def forward(self, scores):
        return super().forward(nn.functional.dropout(scores, 0.1))


IN_TRAINING = nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 3)).double()


@pytest.mark.parametrize(
    "changes",
    [
        {"heads": lambda scores: IN_TRAINING(torch.tensor(scores))},
        {"heads": lambda scores, more: IN_TRAINING(torch.tensor(scores + more)), "context": UNSEEN},
        {"heads": AlwaysDrops(6, 3)},
        {"heads": DummyClassifier(strategy="stratified").fit(LOGITS, R.labels)},
    ],
)
def test_a_head_that_answers_at_random_is_refused(changes):
    with pytest.raises(ValueError, match="called twice"):
        proved(None, **changes)


RARE = (LOGITS @ WEIGHTS[0] > 20) ^ (np.arange(300) % 11 == 0)
FOUR = CLASSES[R.labels] + np.where((R.labels == 0) & (LOGITS[:, 3] > 0), "s", "")
VOTERS = [("a", LogisticRegression()), ("b", DecisionTreeClassifier(max_depth=2)), ("c", SVC())]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("estimator", "labels"),
    [
        (TunedThresholdClassifierCV(LogisticRegression(C=1e-3), cv=2), RARE),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.45), RARE),
        (SVC(decision_function_shape="ovo"), R.labels),
        (SVC(decision_function_shape="ovo"), FOUR),
        (SVC(probability=True, class_weight="balanced", random_state=0), RARE),
        (VotingClassifier(VOTERS), FOUR),
        (LogisticRegression(), FOUR),
        (SGDClassifier(loss="modified_huber", random_state=0), R.labels),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_estimator_gives_its_own_predictions(estimator, labels):
    estimator.fit(LOGITS, labels)
    if hasattr(estimator, "sparsify"):
        estimator.sparsify()
    readout = Readout(LOGITS, estimator, labels=labels, scale="logit")
    for scores in (LOGITS, UNSEEN):
        assert np.array_equal(
            estimator.classes_[readout.predict(0, scores)], estimator.predict(scores)
        )


def test_a_sparsified_estimator_can_be_saved(tmp_path):
    estimator = SGDClassifier(random_state=0).fit(LOGITS, R.labels).sparsify()
    proved(None, heads=estimator).save(tmp_path / "r.npz")
    again = Readout.load(tmp_path / "r.npz")
    assert np.array_equal(again.predict(0, UNSEEN), estimator.predict(UNSEEN))


@pytest.mark.parametrize("wrap", [lambda forest: forest, MultiOutputClassifier])
def test_labels_that_never_varied_in_training(wrap):
    labels = np.column_stack([RARE, np.zeros(300), np.ones(300)]).astype(int)
    forest = wrap(RandomForestClassifier(5, random_state=0)).fit(LOGITS, labels)
    readout = Readout(LOGITS, forest, labels=labels, scale="logit", task="multilabel")
    assert np.array_equal(readout.predict(0, UNSEEN), forest.predict(UNSEEN))
    assert np.allclose(readout.beliefs(0, UNSEEN)[:, 0], forest.predict_proba(UNSEEN)[0][:, 1])


def test_an_estimator_that_takes_only_hard_concepts():
    head = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(R.concepts, R.labels)
    readout = Readout(R.concepts, head, labels=R.labels)
    assert np.allclose(readout.beliefs(0, R.concepts), head.predict_proba(R.concepts))
