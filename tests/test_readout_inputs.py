"What people hand to `Readout`: tables, torch modules, and heads of every ending."

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from worlds import NAMES, WEIGHTS, world

from cbm_sanity import LinearHead, Readout, audit, head_tests
from cbm_sanity.interventions import intervene, propagate

R = world(n=80)
IDS = [f"bird {i}" for i in range(80)]
SCORES, TRUTH = (pd.DataFrame(values, IDS, NAMES) for values in (R.probs[0], R.concepts))
LABELS = pd.Series(R.labels, IDS)
FITTED = LogisticRegression().fit(R.probs[0], R.labels)
HEAD = LinearHead(FITTED.coef_, FITTED.intercept_)


def assert_same_truth(readout):
    assert readout.concept_names == R.concept_names
    assert np.array_equal(readout.concepts, R.concepts) and np.array_equal(readout.labels, R.labels)


def test_tables_are_matched_by_name_and_index():
    second = pd.DataFrame(R.probs[1], IDS, NAMES).iloc[::-1, ::-1]
    readout = Readout(
        [SCORES, second],
        [HEAD, HEAD],
        concepts=TRUTH.sample(frac=1, random_state=0).iloc[:, ::-1],
        labels=LABELS.sort_values(),
        groups=pd.Series(range(80), IDS)[::-1],
    )
    assert_same_truth(readout)
    assert np.array_equal(readout.probs, R.probs) and readout.groups.tolist() == list(range(80))
    assert readout.example_names == tuple(IDS)
    assert readout.accuracy(1, readout.probs[1]) == FITTED.score(R.probs[1], R.labels)


def test_a_head_that_takes_another_tables_order_is_refused():
    backwards = LinearHead(HEAD.weight[:, ::-1], HEAD.bias)
    with pytest.raises(ValueError, match=r"Head 0 .* far better with red, green"):
        Readout(SCORES.iloc[:, ::-1], HEAD, concepts=TRUTH, labels=LABELS)
    with pytest.raises(ValueError, match=r"Head 1 .* far better with large, shiny"):
        Readout([SCORES, SCORES.iloc[:, ::-1]], [HEAD, backwards], labels=LABELS)


def test_a_shuffled_table_keeps_its_numbered_index():
    scores, truth = SCORES.reset_index(drop=True), TRUTH.reset_index(drop=True)
    readout = Readout(scores, concepts=truth[::-1], labels=pd.Series(R.labels)[::-1])
    assert_same_truth(readout)
    assert not readout.notes


@pytest.mark.parametrize("name", ["concepts", "labels", "groups"])
def test_scores_that_were_computed_after_a_shuffle_are_not_matched_by_number(name):
    old_numbers = np.random.default_rng(0).permutation(80)
    tables = {"concepts": TRUTH, "labels": LABELS.map("abc".__getitem__), "groups": pd.Series(IDS)}
    given = {"labels": R.labels, name: tables[name].set_axis(old_numbers)}
    with pytest.raises(ValueError, match=r"reset_index\(drop=True\)"):
        Readout(SCORES.reset_index(drop=True), **given)


@pytest.mark.parametrize("convert", [pl.from_pandas, lambda t: pl.from_pandas(t).lazy(), pa.table])
def test_any_data_frame_is_matched_by_name(convert):
    scores, truth = SCORES.reset_index(drop=True), TRUTH.reset_index(drop=True)
    readout = Readout(
        [convert(scores), convert(scores.iloc[:, ::-1])],
        concepts=convert(truth.iloc[:, ::-1]),
        labels=pl.Series(R.labels),
        slices=convert(truth[["red"]]),
    )
    assert_same_truth(readout)
    assert (readout.probs == R.probs[0]).all() and (readout.slices["red"] == truth["red"]).all()


def test_what_is_masked_is_missing():
    is_missing = np.random.default_rng(0).random(R.concepts.shape) < 0.3
    masked = np.ma.array(np.where(is_missing, 0, R.concepts).astype(int), mask=is_missing)
    for concepts in (masked, list(masked)):
        readout = Readout(R.probs, concepts=concepts, labels=R.labels)
        np.testing.assert_equal(readout.concepts, np.where(is_missing, np.nan, R.concepts))
    assert np.array_equal(R.corrected(0, masked), np.where(is_missing, R.probs[0], R.concepts))
    for name in ("labels", "groups"):
        with pytest.raises(ValueError, match="none missing"):
            Readout(R.probs, **{"labels": R.labels, name: np.ma.masked_equal(R.labels, 2)})


def test_slices_follow_their_rows():
    known = pd.DataFrame({"site": ["a", None] * 40, "age": range(80)}, IDS)
    known["smoker"] = pd.array([True, None, False, True] * 20, "boolean")
    readout = Readout(SCORES, labels=LABELS, slices=known[::-1]).take([2, 1])
    for kept in (readout, replace(readout), copy.deepcopy(readout)):
        expected = {"site": ["a", None], "age": [2, 1], "smoker": [0, np.nan]}
        np.testing.assert_equal({name: list(kept.slices[name]) for name in kept.slices}, expected)
    assert not readout.slices["age"].flags.writeable and R.slices == {}
    with pytest.raises(TypeError):
        readout.slices["age"] = [0, 0]
    for given in (known["age"][::-1], {"age": known["age"][::-1]}, {"age": range(80)}):
        assert replace(R, probs=[SCORES] * 2, slices=given).slices["age"].tolist() == [*range(80)]


def test_probabilities_that_are_called_logits_are_questioned():
    for probs in (R.probs, R.probs.round(), 100 * R.probs, np.log(R.probs)):
        with pytest.raises(ValueError, match="leave out scale"):
            replace(R, probs=probs, scale="logit")
    assert not replace(R, probs=R.probs - 3, scale="logit").decisions(0).any()
    colour = replace(R, probs=np.log(R.probs), scale="logit", categorical=[NAMES])
    assert (colour.decisions(0).sum(axis=1) == 1).all()
    logits = Readout(np.linspace(-1, 1, 80)[:, None], labels=R.labels, scale="logit")
    assert logits.take(slice(40, None)).probs.min() > 0


@pytest.mark.parametrize(
    "rounded",
    [
        lambda p: torch.tensor(p).bfloat16(),
        lambda p: torch.tensor(p).bfloat16().float().numpy(),
        lambda p: p.astype(np.float16),
        lambda p: p.round(2),
        lambda p: p.round(3).astype(np.float32),
    ],
)
def test_a_rounded_softmax_is_still_one_concept(rounded):
    given = {"labels": R.labels, "concept_names": NAMES, "exclusive": [NAMES]}
    assert len(Readout(rounded(softmax(3 * R.probs[0], axis=1)), **given).categorical) == 1
    assert not Readout(rounded(R.probs[0]), **given).categorical


def test_a_context_is_matched_by_its_index_and_its_heads_columns():
    context = pd.DataFrame(R.probs[1, :, :2], IDS, ["u", "v"])
    table = SCORES.join(context)
    orders = [["v", *NAMES[::-1], "u"], [*NAMES, "u", "v"]]
    heads = [LogisticRegression(C=100).fit(table[order], R.labels) for order in orders]
    for given in (context[::-1], [context.iloc[::-1, ::-1], context]):
        readout = Readout([SCORES] * 2, heads, context=given, labels=LABELS)
        for m, order in enumerate(orders):
            assert np.allclose(readout.beliefs(m, R.probs[0]), heads[m].predict_proba(table[order]))
    with pytest.raises(ValueError, match="other columns as context"):
        Readout(SCORES, heads[0], labels=LABELS)


def test_several_labels_follow_class_names():
    labels, names = TRUTH[["red", "blue"]], ["blue", "red"]
    readout = Readout(SCORES, labels=labels, class_names=names, task="multilabel")
    assert np.array_equal(readout.labels, labels[names])


@pytest.mark.parametrize(
    ("names", "values", "categorical"),
    [
        (["size=big", "size=small"], ["small", None, "big"], None),
        (["size::1", "size::2"], [2, np.nan, 1], None),
        (["big", "small"], pd.Categorical(["small", None, "big"]), {"size": ["big", "small"]}),
    ],
)
def test_one_column_may_name_a_categorys_value(names, values, categorical):
    scores = pd.DataFrame([[0.9, 0.2, 0.8]] * 3, columns=["round", *names])
    truth = pd.DataFrame({"size": values, "round": [1, 0, 1]})
    readout = Readout(scores, concepts=truth, labels=[0, 1, 0], categorical=categorical)
    np.testing.assert_equal(readout.concepts, [[1, 0, 1], [0, np.nan, np.nan], [1, 1, 0]])
    assert readout.whole_concepts == {"round": [0], "size": [1, 2]}
    with pytest.raises(ValueError, match="annotated as huge"):
        replace(readout, concepts=truth.assign(size="huge"))


def test_annotations_may_cover_only_some_concepts():
    readout = Readout(SCORES, concepts=TRUTH[["round", "red"]], labels=LABELS)
    assert (~np.isnan(readout.concepts)).all(axis=0).tolist() == [1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"concepts": TRUTH.rename(columns={"red": "Red"})}, "differ in Red, red"),
        ({"labels": LABELS.rename({"bird 0": "bird zero"})}, "rows of labels"),
        ({"concept_names": NAMES[::-1]}, "another order"),
        (
            {"heads": LogisticRegression().fit(SCORES.rename(columns={"red": "r"}), R.labels)},
            "r, red",
        ),
        ({"heads": HEAD, "head_output": "probabilities"}, "returns no probabilities"),
        ({"heads": lambda p: 9 * p[:, :3], "head_output": "probabilities"}, "no probabilities"),
        ({"heads": replace(HEAD, threshold=True), "scale": "logit"}, "these are logits"),
        ({"slices": {"site": ["a"]}}, "one value for each of the 80"),
        ({"predictions": R.labels}, "Pass the heads too"),
        ({"context": np.zeros((80, 2))}, "Pass the heads too"),
        ({"heads": HEAD, "context": np.zeros((79, 2))}, "context has shape"),
        ({"heads": lambda p: p, "context": np.zeros((80, 2))}, "and a context"),
        ({"heads": FITTED.predict}, "not the class itself"),
        ({"heads": nn.GRU(6, 3)}, "returns a tuple"),
        ({"corrections": (1, 2, 3)}, "corrections must be"),
        ({"categorical": {"round": NAMES[:3]}}, "both a column and a category"),
        ({"categorical": [NAMES[:3]], "graded": ["red"]}, "both graded and in a group"),
        ({"concepts": TRUTH * 3}, "name it in graded"),
        ({"labels": LABELS / 2}, "task='regression'"),
        ({"labels": LABELS.astype("Int64").mask(LABELS == 2)}, "none missing"),
    ],
)
def test_what_cannot_be_matched_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Readout(**{"probs": SCORES, "concepts": TRUTH, "labels": LABELS} | change)


@pytest.mark.parametrize("scores", [SCORES, SCORES.iloc[:, ::-1], SCORES.to_numpy()])
def test_heads_that_know_their_columns_get_them_in_their_order(scores):
    rolled = NAMES[2:] + NAMES[:2]
    tree = DecisionTreeClassifier(random_state=0).fit(SCORES[rolled], R.labels)
    named_weights = LinearHead(pd.DataFrame(HEAD.weight, columns=NAMES)[rolled], HEAD.bias)
    for head, expected in [
        (tree, R.labels),
        (LogisticRegression().fit(SCORES[rolled], R.labels), FITTED.predict(R.probs[0])),
        (named_weights, FITTED.predict(R.probs[0])),
    ]:
        readout = Readout(
            scores,
            head,
            concepts=TRUTH,
            labels=LABELS,
            concept_names=list(getattr(scores, "columns", NAMES)),
        )
        assert np.array_equal(readout.predict(0, readout.probs[0]), expected)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "Float32", "object"])
def test_pandas_missing_values(dtype):
    truth = TRUTH.astype(dtype)
    truth.iloc[3, 2] = pd.NA
    readout = Readout(SCORES.astype("Float64"), HEAD, concepts=truth, labels=LABELS.astype("Int64"))
    assert np.argwhere(readout.concepts != R.concepts).tolist() == [[3, 2]]
    assert readout.true_concepts(0)[3, 2] == R.probs[0, 3, 2]


@pytest.mark.parametrize(
    "labels",
    [
        R.labels[:, None],
        LABELS.to_frame(),
        torch.tensor(R.labels)[:, None].float(),
        LABELS.astype("category"),
        LABELS.map("abc".__getitem__).astype("string").to_frame(),
    ],
)
def test_labels_in_other_shapes(labels):
    assert_same_truth(Readout(SCORES, concepts=TRUTH, labels=labels))


def test_rounding_past_one_is_put_back():
    assert Readout([[1.0000001, -1e-9]], labels=[0]).probs.tolist() == [[[1, 0]]]


@pytest.mark.parametrize(
    ("ending", "n_outputs"),
    [(nn.Sigmoid(), 1), (nn.Sequential(nn.Sigmoid(), nn.Flatten(0)), 1), (nn.Softmax(1), 3)],
)
def test_a_head_that_ends_in_probabilities_is_recognised(ending, n_outputs):
    torch.manual_seed(0)
    linear, labels = nn.Linear(6, n_outputs), R.labels % 2
    plain, squashed = (
        Readout(SCORES, h, labels=labels) for h in (linear, nn.Sequential(linear, ending))
    )
    assert np.allclose(plain.beliefs(0, R.probs[0]), squashed.beliefs(0, R.probs[0]), atol=1e-5)


def test_a_sigmoid_for_each_class_is_recognised():
    readout = Readout(SCORES, lambda p: expit(HEAD(p)), labels=LABELS)
    each = expit(HEAD(R.probs[0]))
    assert np.allclose(readout.beliefs(0, R.probs[0]), each / each.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("scale", ["logit", "score"])
def test_a_function_around_a_torch_module_gets_the_scores_precision(scale):
    module, honest = nn.Linear(6, 3), world("logit", n=200)
    module.weight.data = torch.tensor(WEIGHTS).float()
    module.bias.data.zero_()
    heads = [lambda scores: module(torch.tensor(scores))] * 2
    readout = replace(honest, probs=honest.probs.astype(np.float32), heads=heads, scale=scale)
    assert audit(readout).checks["oracle"].status == "pass"
    assert head_tests(readout, n_permutations=3).observed.min() > 0.8
    result = intervene(readout, k=3, strategy="score")
    assert result.accuracy_after > result.accuracy_before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_that_are_scripted_or_take_an_option():
    class WithOption(nn.Linear):
        def forward(self, inputs, with_hidden=False):
            return (super().forward(inputs), inputs) if with_hidden else super().forward(inputs)

    torch.manual_seed(0)
    module, table = WithOption(6, 3), R.probs[0].astype(np.float32)
    scripted = torch.jit.trace(module, torch.tensor(table))
    expected = module(torch.tensor(table)).detach()
    for head in (module, scripted):
        plain = Readout(table, head, labels=R.labels)
        hybrid = Readout(table[:, :4], head, context=table[:, 4:], labels=R.labels)
        for readout in (plain, hybrid):
            assert np.allclose(readout.logits(0, readout.probs[0]), expected, atol=1e-6)


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    readout = Readout([[0.55], [0.7]], lambda p: 4 * p - 2, labels=[1, 1])
    assert np.allclose(readout.beliefs(0, readout.probs[0])[:, 1], expit([0.2, 0.8]))
    both = Readout([[0.9, 0.5]], lambda p: p.prod(axis=1), labels=[0])
    assert both.accuracy(0, both.probs[0]) == 1
    assert replace(both, head_output="logits").accuracy(0, both.probs[0]) == 0


def test_a_context_and_a_closure_over_it_are_the_same_head():
    context = np.random.default_rng(0).normal(size=(80, 3))
    truth = {"concepts": R.concepts, "labels": R.labels}
    given = Readout(R.probs[0], lambda p, z: HEAD(p) + z, context=context, **truth)
    closed = Readout(R.probs[0], lambda p: softmax(HEAD(p) + context, axis=1), **truth)
    assert given.reads_more(0) and closed.reads_more(0) and not R.reads_more(0)
    for rows in (slice(None), [70, 3, 9]):
        first, second = given.take(rows), closed.take(rows)
        assert np.allclose(propagate(first), propagate(second))
        assert np.array_equal(intervene(first, k=2).mask, intervene(second, k=2).mask)


def test_softmax_groups_are_found_and_sure_sigmoids_are_not():
    names = {"concept_names": ["colour=red", "colour=blue"], "labels": [0, 1]}
    names["exclusive"] = [names["concept_names"]]
    assert list(Readout([[0.7, 0.3], [0, 1]], **names).schema.whole_concepts) == ["colour"]
    assert not Readout([[0.7, 0.3], [0, 1]], categorical={}, **names).schema.categories
    assert not Readout([[1 - 1e-5, 2e-5], [0, 1]], **names).schema.categories


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_masked_and_sparse_annotations():
    truth = torch.tensor([[1.0, 0], [0, 1]])

    def annotations(given):
        return Readout(truth, concepts=given, labels=[0, 1]).concepts

    masked = torch.masked.masked_tensor(truth, torch.tensor([[True, False], [True, True]]))
    assert np.array_equal(annotations(masked), [[1, np.nan], [0, 1]], equal_nan=True)
    for given in (truth.to_sparse(), sparse.csr_array(truth.numpy())):
        assert np.array_equal(annotations(given), truth)
