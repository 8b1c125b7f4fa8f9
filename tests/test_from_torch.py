"Running detectors over loaders: every example once, with its own annotations."

from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset
from worlds import world

from cbm_sanity import Readout

R = world(n=80)
X, C, Y = torch.tensor(R.probs[0]).float(), torch.tensor(R.concepts), torch.tensor(R.labels)
PAIRS = TensorDataset(X, Y)


class Hybrid(nn.Module):
    "A detector that gives logits and a context."

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.9), nn.Linear(6, 8))

    def forward(self, inputs):
        return self.layers(inputs).split([6, 2], dim=1)


def test_from_torch_with_a_loader_that_shuffles():
    torch.manual_seed(0)
    detectors, heads = [Hybrid(), Hybrid()], [nn.Linear(8, 80), nn.Linear(8, 80)]
    inputs = torch.tensor(R.probs[0]).float()
    data = TensorDataset(inputs, torch.tensor(R.concepts), torch.arange(80))
    readout = Readout.from_torch(detectors, heads, DataLoader(data, 32, True), scale="logit")
    assert detectors[1].training and np.array_equal(readout.concepts, R.concepts[readout.labels])
    expected = heads[1](detectors[1].layers[1](inputs[readout.labels.tolist()])).detach()
    assert np.allclose(readout.logits(1, readout.probs[1]), expected, atol=1e-5)


def test_from_torch_reads_lists_as_torch_batches_them():
    rows = [(torch.tensor([i / 4, 1.0]), [i % 2, 1], [1, 0, i % 2]) for i in range(5)]
    readout = Readout.from_torch(nn.Identity(), None, DataLoader(rows, 3), task="multilabel")
    assert readout.concepts.tolist() == [row[1] for row in rows]
    assert readout.labels.tolist() == [row[2] for row in rows]
    bare = Readout.from_torch(nn.Identity(), None, DataLoader([(row[0], "a") for row in rows], 3))
    assert bare.class_names == ("a",) and np.isnan(bare.concepts).all()


def test_from_torch_joins_a_list_with_a_score_for_each_concept():
    batches = [(list(torch.eye(3).split(1, dim=1)), [0, 1, 0])]
    assert np.array_equal(Readout.from_torch(nn.Identity(), None, batches).probs[0], np.eye(3))


def test_from_torch_moves_the_inputs_to_the_detectors_device():
    class Elsewhere(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1, device="meta"))

        def forward(self, inputs):
            return torch.full((2, 1), float(inputs["pair"][0].is_meta), dtype=torch.bfloat16)

    batches = [({"pair": [torch.zeros(2), torch.zeros(2)]}, torch.tensor([0, 1]))]
    assert Readout.from_torch(Elsewhere(), None, batches).probs.tolist() == [[[1], [1]]]


@pytest.mark.parametrize(
    ("detector", "batches", "message"),
    [
        (nn.Identity(), [], "no batches"),
        (nn.Identity(), [{"x": torch.zeros(2, 2)}], "loader must give"),
        (
            nn.Identity(),
            [({"logits": torch.zeros(2, 2)}, [0, 1])],
            "Got a dict where a tensor belongs",
        ),
        (nn.Identity(), [(torch.full((2, 2), -3.0), [0, 1])], "scale='logit'"),
        (
            nn.Identity(),
            [(torch.eye(2), [0, 1], torch.eye(2))],
            r"seems to give \(inputs, labels, concepts\)",
        ),
        (torch.sigmoid, [(torch.zeros(2, 2), [0, 1])], "must be torch modules"),
    ],
)
def test_from_torch_names_what_is_wrong(detector, batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Readout.from_torch(detector, None, batches)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 32, "shuffle": True},
        {"batch_size": 32, "shuffle": True, "drop_last": True},
        {"batch_size": 100, "drop_last": True},
        {"batch_sampler": data.BatchSampler(data.RandomSampler(PAIRS), 32, drop_last=True)},
    ],
)
def test_a_training_loader_gives_every_row_in_its_data_sets_order(options):
    loader = DataLoader(PAIRS, **options)
    readout = Readout.from_torch(nn.Identity(), None, loader, concepts=C, groups=range(80))
    assert np.array_equal(readout.probs[0], X) and np.array_equal(readout.labels, Y)
    assert np.array_equal(readout.concepts, C) and not readout.notes


class Stream(data.IterableDataset):
    def __iter__(self):
        return (PAIRS[row] for row in torch.randperm(80))

    def __len__(self):
        return 80


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(PAIRS, 32, sampler=data.SubsetRandomSampler(range(80))),
        lambda: DataLoader(Stream(), 32),
        lambda: ((x, y) for x, y in DataLoader(PAIRS, 32, shuffle=True)),
    ],
)
@pytest.mark.parametrize("beside", [{"concepts": C}, {"groups": range(80)}, {"slices": {"y": Y}}])
def test_arrays_beside_a_loader_of_unknown_order_are_refused(make, beside):
    assert len(Readout.from_torch(nn.Identity(), None, make()).labels) == 80
    with pytest.raises(ValueError, match="may shuffle"):
        Readout.from_torch(nn.Identity(), None, make(), **beside)


def test_examples_that_a_loader_leaves_out_are_counted():
    dropping = DataLoader(Stream(), 32, drop_last=True)
    notes = Readout.from_torch(nn.Identity(), None, dropping, notes="Mine.").notes
    assert notes == ("Mine.", "The loader gave 64 of its data set's 80 examples.")
    repeating = Readout.from_torch(nn.Identity(), None, DataLoader(PAIRS, 2, sampler=[5, 3, 5]))
    assert np.array_equal(repeating.probs[0], X[[5, 3]]) and "2 of" in repeating.notes[0]


class Whole(nn.Module):
    "A whole model, which arranges its class logits and its concept scores as it is told."

    def __init__(self, arrange):
        super().__init__()
        self.head, self.arrange = nn.Linear(6, 3), arrange

    def forward(self, inputs):
        return self.arrange(self.head(inputs[:, :6]), inputs)


Batch = namedtuple("Batch", "x y c")


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize(
    ("arrange", "batch"),
    [
        (lambda y, c: (y, c), (X, C, Y)),
        (lambda y, c: (y, c), (X, Y)),
        (lambda y, c: (c, y), (X, C, Y)),
        (lambda y, c: (c, c, y), (X, C, Y)),
        (lambda y, c: (c, None, y), (X, C, Y)),
        (lambda y, c: [y, *c.split(1, dim=1)], (X, C, Y)),
        (lambda y, c: {"classes": y, "concepts": c}, (X, C, Y)),
        (lambda y, c: y, (X, C, Y)),
        (lambda y, c: c, (X, [Y, C])),
        (lambda y, c: c, Batch(X, Y, list(C.T))),
        (lambda y, c: c, {"x": X, "y": Y}),
        (lambda y, c: c, (UserDict(input_ids=X), C, Y)),
    ],
)
def test_any_other_arrangement_is_refused_by_naming_layout(arrange, batch, has_head):
    model = Whole(arrange)
    with pytest.raises(ValueError, match="pass layout="):
        Readout.from_torch(model, model.head if has_head else None, [batch], scale="score")


def test_a_layout_names_every_part():
    def layout(model, batch):
        classes, concepts = model(batch.pop("x"))
        known = {"slices": {"site": batch["site"]}, "example_names": batch["id"]}
        truth = {"concepts": batch["c"], "labels": batch["y"], "groups": batch["y"]}
        return {"probs": concepts, "predictions": classes, **truth, **known}

    rows = [
        {"x": X[i], "y": Y[i], "c": C[i].tolist(), "id": f"bird {i}", "site": "ab"[i % 2]}
        for i in range(80)
    ]
    torch.manual_seed(0)
    models = [Whole(lambda y, c: (y, c)) for _ in range(2)]
    loader, heads = DataLoader(rows, 32, shuffle=True), [model.head for model in models]
    readout = Readout.from_torch(models, heads, loader, layout=layout)
    assert np.array_equal(readout.probs, [X, X]) and np.array_equal(readout.concepts, C)
    assert readout.example_names[3] == "bird 3" and readout.slices["site"][3] == "b"
    with pytest.raises(ValueError, match="Head 0 differs from its model's predictions"):
        Readout.from_torch(models, heads[::-1], loader, layout=layout)
    with pytest.raises(ValueError, match="Did you mean 'labels'"):
        Readout.from_torch(models, heads, loader, layout=lambda *_: {"probs": X, "label": Y})
    with pytest.raises(ValueError, match="labels"):
        Readout.from_torch(models, heads, loader, layout=lambda *_: {"probs": X})
