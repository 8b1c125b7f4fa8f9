"Readout files: networks, contexts and scales, with no pickle and no torch."

import io
import json
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import FIXTURES
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, MinMaxScaler
from torch import nn
from tqdm import tqdm
from worlds import NAMES, world

from cbm_sanity import Readout
from cbm_sanity.readout import file

R = world("logit", n=100)
CONTEXT = np.random.default_rng(0).normal(size=(100, 2))


def saved_and_loaded(readout, folder):
    readout.save(folder / "r.npz")
    return Readout.load(folder / "r.npz")


def assert_same_head(readout, folder):
    again = saved_and_loaded(readout, folder)
    unseen = np.random.default_rng(1).normal(0, 3, readout.probs[0].shape)
    assert np.allclose(again.beliefs(0, unseen), readout.beliefs(0, unseen), atol=1e-5)


def with_head(head, **changes):
    return Readout(
        **{"probs": R.probs[0], "heads": head, "labels": R.labels, "scale": "logit"} | changes
    )


@pytest.mark.parametrize(
    "middle",
    [
        *(nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.PReLU(), nn.ReLU6(), nn.Hardtanh()),
        *(nn.ELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus()),
        *(
            nn.Hardswish(),
            nn.Tanh(),
            nn.Sigmoid(),
            nn.Dropout(),
            nn.LayerNorm(8),
            nn.BatchNorm1d(8),
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)], ids=["logits", "softmax"])
def test_torch_networks(middle, ending, tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 8), middle, nn.Tanh(), nn.Linear(8, 3, bias=False), ending)
    for parameter in middle.parameters():
        nn.init.normal_(parameter)
    network(torch.randn(20, 6) + 3)  # so that batch normalisation has statistics
    assert_same_head(with_head(network), tmp_path)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.concepts, self.rest = nn.Linear(6, 3), nn.Linear(2, 3)

    def forward(self, scores, context):
        return self.concepts(scores) + self.rest(context)


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 5), nn.Linear(5, 3)

    def forward(self, scores, context):
        return self.second(self.first(torch.cat([scores, context], dim=1)).relu())


@pytest.mark.parametrize("make", [Residual, Hybrid, lambda: nn.Linear(8, 3)])
def test_torch_heads_with_a_context(make, tmp_path):
    torch.manual_seed(0)
    assert_same_head(with_head(make(), context=CONTEXT), tmp_path)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("kind", "labels", "task"),
    [
        (MLPClassifier, R.labels, "classification"),
        (MLPClassifier, R.labels % 2, "classification"),
        (MLPClassifier, R.concepts[:, :3], "multilabel"),
        (MLPRegressor, R.probs[1, :, 0], "regression"),
    ],
)
def test_scikit_learn_networks(kind, labels, task, tmp_path):
    table = pd.DataFrame(R.probs[0], columns=NAMES)
    network = kind(hidden_layer_sizes=(7, 5), activation="tanh", max_iter=5, random_state=0)
    network.fit(table[NAMES[::-1]], labels)
    assert_same_head(with_head(network, probs=table, labels=labels, task=task), tmp_path)


def test_scikit_learn_linear_models(tmp_path):
    ridge = RidgeClassifier().fit(np.hstack([R.probs[0], CONTEXT]), R.labels % 2)
    assert_same_head(with_head(ridge, labels=R.labels % 2, context=CONTEXT), tmp_path)
    for task in ("classification", "multilabel", "regression"):
        assert_same_head(world("logit", task, n=50), tmp_path)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    "estimator",
    [
        OneVsRestClassifier(LogisticRegression()),
        make_pipeline(MinMaxScaler(), "passthrough", PCA(4), MLPClassifier(5, max_iter=5)),
        GridSearchCV(MLPClassifier(5, max_iter=5), {"alpha": [0.1]}, cv=2),
    ],
)
def test_scikit_learn_wrappers(estimator, tmp_path):
    table = pd.DataFrame(R.probs[0], columns=NAMES)
    assert_same_head(with_head(estimator.fit(table[NAMES[::-1]], R.labels), probs=table), tmp_path)


def test_a_threshold_is_not_lost_where_the_scores_are_hard(tmp_path):
    head = make_pipeline(Binarizer(threshold=0.5), LogisticRegression()).fit(R.concepts, R.labels)
    with pytest.raises(ValueError, match="heads=False"):
        Readout(R.concepts, head, concepts=R.concepts, labels=R.labels).save(tmp_path / "r.npz")


def test_other_heads_are_refused_and_not_guessed(tmp_path):
    class Skip(nn.Sequential):
        def forward(self, scores):
            return super().forward(scores) + scores[:, :3]

    torch.manual_seed(0)
    skip = Skip(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))
    for head in (skip, RandomForestClassifier(3).fit(R.probs[0], R.labels)):
        with pytest.raises(ValueError, match="heads=False"):
            with_head(head).save(tmp_path / "r.npz")
    assert not list(tmp_path.iterdir())


def test_every_field_survives(tmp_path):
    readout = world("score", kind="categorical", n=30)
    readout = replace(
        readout,
        groups=[f"patient {i // 2}" for i in range(30)],
        corrections=readout.scaling.levels,
        graded=["large"],
        example_concepts=readout.concepts[::-1],
        example_names=range(30),
        notes=["Two rows were left out."],
        head_output="logits",
        slices={"site": ["north", None, ""] * 10, "age": [61, None] * 15, "none": [None] * 30},
    )
    again = saved_and_loaded(readout, tmp_path)
    for name in {field.name for field in fields(Readout) if field.init} - {"heads", "slices"}:
        np.testing.assert_equal(getattr(again, name), getattr(readout, name), name)
    np.testing.assert_equal(dict(again.slices), dict(readout.slices))


def test_saving_expands_the_home_folder_and_counts_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bar = tqdm(file=io.StringIO())
    monkeypatch.setattr(file, "progress", lambda **options: bar)
    R.save("~/r.npz")
    assert (tmp_path / "r.npz").exists() and np.array_equal(Readout.load("~/r.npz").probs, R.probs)
    assert bar.n > R.probs.nbytes + R.concepts.nbytes


def test_the_command_judges_a_network_without_torch(tmp_path):
    torch.manual_seed(0)
    honest, ignoring = nn.Linear(9, 3), nn.Linear(9, 3)
    readout = world("logit")
    answers = readout.logits(0, readout.probs[0])
    with torch.no_grad():
        honest.weight.zero_()[:, :6] = torch.tensor(
            np.linalg.lstsq(readout.probs[0], answers - answers.mean(1, keepdims=True))[0].T
        )
        ignoring.weight.zero_()[:, 6:] = torch.eye(3)
    code = (
        "import sys; from cbm_sanity.cli.main import main\n"
        "try: main()\n"
        "finally: print('torch' in sys.modules)"
    )
    for head, status in [(honest, 0), (ignoring, 1)]:
        network = nn.Sequential(head, nn.Softmax(1))
        replace(readout, heads=[network] * 2, context=answers).save(tmp_path / "r.npz")
        words = [sys.executable, "-c", code, "audit", tmp_path / "r.npz"]
        run = subprocess.run(words, capture_output=True, text=True)
        assert (run.returncode, run.stdout.split()[-1]) == (status, "False"), (
            run.stdout + run.stderr
        )


def test_readout_format_2():
    "The head is relu(red − blue + context) + 2 × size, for a number."
    readout = Readout.load(FIXTURES / "readout_v2.npz")
    assert (readout.scale, readout.task, readout.graded) == ("score", "regression", ("size",))
    assert readout.categorical == {"colour": ("red", "blue")} and readout.notes == ("Invented.",)
    assert readout.groups.tolist() == ["a", "a", "b"] and readout.example_concepts[0, 0] == 0
    assert readout.predict(0, readout.probs[0]).tolist() == [5, 4, 8]
    assert readout.true_concepts(0)[:, :2].tolist() == [[3, -3], [-3, 3], [1, 0]]
    assert readout.slices == {}


def test_readout_format_3():
    readout = Readout.load(FIXTURES / "readout_v3.npz")
    assert readout.predict(0, readout.probs[0]).tolist() == [1, 0, 0]
    assert readout.slices["hospital"].tolist() == ["north", None, "Zürich"]
    np.testing.assert_equal(readout.slices["age"], [61, 47, np.nan])
    assert readout.answers[["row", "answer", "p_example"]].tolist() == [(2, 1, 0.25), (0, 0, 0.5)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, meta: arrays.pop("head0_bias0"),
        lambda arrays, meta: arrays.update(head0_weight0=np.ones((2, 9))),
        lambda arrays, meta: arrays.update(head0_weight0=np.array([["a"]])),
        lambda arrays, meta: arrays.pop("context"),
        lambda arrays, meta: meta["heads"][0]["layers"].append("exec"),
        lambda arrays, meta: meta["heads"][0]["layers"].append("leaky_relu"),
        lambda arrays, meta: meta["heads"][0]["layers"].append(3),
        lambda arrays, meta: meta.update(scale="decibel"),
        lambda arrays, meta: meta.update(categorical=3),
        lambda arrays, meta: meta.update(heads=None),
    ],
)
def test_a_damaged_file_is_named(damage, tmp_path):
    arrays = dict(np.load(FIXTURES / "readout_v2.npz"))
    meta = json.loads(str(arrays["meta"]))
    damage(arrays, meta)
    np.savez(tmp_path / "broken.npz", **arrays | {"meta": json.dumps(meta)})
    with pytest.raises(ValueError, match=r"broken\.npz"):
        Readout.load(tmp_path / "broken.npz")
