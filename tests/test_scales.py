"Interventions, uncertainty and the audit, on every scale, kind of concept and task."

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit
from worlds import with_bypass, with_private_code, world

from cbm_sanity import (
    LinearHead,
    Readout,
    audit,
    concept_tests,
    decompose_uncertainty,
    head_tests,
    swap_test,
)
from cbm_sanity import interventions as iv
from cbm_sanity.checks.explorer import explorer
from cbm_sanity.checks.worked_example import explain_example
from cbm_sanity.interventions.runner import STRATEGIES

seeds = st.integers(0, 10**6)
KINDS = [
    ("logit", "classification", "binary"),
    ("score", "classification", "binary"),
    ("probability", "classification", "categorical"),
    ("score", "classification", "categorical"),
    ("score", "regression", "ordinal"),
    ("score", "regression", "continuous"),
    ("logit", "multilabel", "binary"),
]
COLOUR = {
    "concept_names": ["red", "green", "blue", "round"],
    "categorical": {"colour": ["red", "green", "blue"]},
}


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def honest(request):
    return world(*request.param, n=2000)


def statuses(readout):
    return {name: check.status for name, check in audit(readout).checks.items()}


def test_the_audit_tells_the_honest_model_from_two_cheats(honest):
    assert audit(honest).verdict == "pass"
    private, bypassed = statuses(with_private_code(honest)), statuses(with_bypass(honest))
    assert private["swap"] == private["oracle"] == private["concepts"] == "fail"
    assert bypassed["bypass"] == "fail" and "pass" not in (bypassed["swap"], bypassed["oracle"])


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_label_smuggled_in_the_scores_is_found(task):
    rng = np.random.default_rng(0)
    concepts, unnamed = rng.integers(2, size=(1500, 3)), rng.choice([-1, 1], 1500)
    sums = np.column_stack([concepts @ w + 2 * unnamed for w in ([2, -1, -1], [-1, 2, -1])]) + 0.5
    labels = (sums > 0) * 1 if task == "multilabel" else sums[:, 0]
    weight = np.array([[2, -1, -1], [-1, 2, -1]])[: 2 if task == "multilabel" else 1] / 8
    logits = 8 * concepts - 4 + rng.normal(0, 0.2, concepts.shape)

    def side_channel(scores, head):
        readout = Readout(scores, head, concepts=concepts, labels=labels, scale="logit", task=task)
        return statuses(readout)["side_channel"]

    def decoding(scores):
        return 4 * np.sign(scores) @ weight.T + 2 * (np.abs(scores[:, :1]) - 4) + 0.5

    hidden = logits + np.sign(logits) * np.outer(unnamed, [1, 0, 0])
    assert side_channel(logits, lambda scores: scores @ weight.T + 0.5) == "pass"
    assert side_channel(hidden, decoding) == "fail"


def test_a_closure_that_ignores_its_concepts_is_caught():
    readout = world()
    answers = readout.logits(0, readout.probs[0])
    found = statuses(replace(readout, heads=[lambda probs: answers] * 2))
    assert found["bypass"] == "fail" and "pass" not in (found["swap"], found["oracle"])


def test_every_concept_is_detected_whatever_its_kind(honest):
    figures = concept_tests(honest).figures
    assert (figures["tested"], figures["unreliable"]) == (6, 0)
    assert concept_tests(with_private_code(honest)).figures["unreliable"] >= 4
    assert honest.target.measure in swap_test(honest).sentence.replace("Accuracy", "accuracy")


def test_a_head_that_counts_is_found_when_each_score_has_its_own_range():
    concepts = np.random.default_rng(0).integers(2, size=(300, 3))
    offsets, spans = np.array([0, 5, 90]), np.array([1, 10, 0.1])
    counting = LinearHead([1 / spans], [-1.5 - (offsets / spans).sum()])
    truth = {"concepts": concepts, "labels": concepts.sum(axis=1) > 1}
    readout = Readout(offsets + spans * concepts, counting, scale="score", **truth)
    assert head_tests(readout, n_permutations=50).table["interchangeable"].all()


def test_chosen_questions_beat_random_ones_and_all_of_them_give_the_truth(honest):
    chosen, random = (iv.intervene(honest, k=1, strategy=s) for s in ("up_to_k", "random"))
    assert chosen.accuracy_after > random.accuracy_after > chosen.accuracy_before
    everything = iv.intervene(honest, k="max", strategy="random")
    assert np.array_equal(everything.concepts_after, honest.true_concepts(0))
    assert everything.accuracy_after == honest.accuracy(0, honest.true_concepts(0))
    assert everything.figures["asked"] == len(honest.labels) * len(everything.table)
    assert honest.target.measure in everything.sentence


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_keeps_to_its_budget_or_gives_its_reason(honest, strategy):
    small = honest.take(slice(60))
    options = {"k": 2, "concept_budget": 25, "strategy": strategy, "validation": small}
    has_chances = honest.scale != "score" and honest.task == "classification"
    if (strategy == "safeguards" and not has_chances) or (strategy == "uncertain" and small.graded):
        with pytest.raises(ValueError, match="needs"):
            iv.intervene(small, **options)
        return
    result = iv.intervene(small, **options)
    assert (
        0 < result.figures["asked"] <= 25 and small.schema.by_concept(result.mask).sum(1).max() <= 2
    )
    assert np.array_equal(result.concepts_after[~result.mask], small.probs[0][~result.mask])


@given(seeds, st.sampled_from(list(STRATEGIES)))
def test_logits_give_what_their_probabilities_give(seed, strategy):
    rng = np.random.default_rng(seed)
    probs, head = rng.uniform(0.01, 0.99, (12, 4)), LinearHead(rng.normal(0, 3, (3, 4)), [0, 0, 1])
    truth = {"concepts": rng.integers(2, size=(12, 4)), "labels": rng.integers(3, size=12)}
    plain = Readout(probs, head, **truth)
    on_logits = Readout(
        logit(probs), lambda z: head(expit(z)), scale="logit", corrections=(-40, 40), **truth
    )
    first, second = (
        iv.intervene(r, k=2, strategy=strategy, validation=r) for r in (plain, on_logits)
    )
    assert np.array_equal(first.mask, second.mask) and first.table.equals(second.table)
    assert np.allclose(first.beliefs_after, second.beliefs_after)
    assert np.allclose(iv.propagate(plain), iv.propagate(on_logits))


def test_abstaining_on_logits_and_categories():
    readout, validation = (
        world("logit", kind="categorical").take(slice(i, None, 2)) for i in (0, 1)
    )
    unaided, checked = (
        iv.selective_classification(readout, validation=validation, target_accuracy=0.99, k=k)
        for k in (0, "max")
    )
    assert checked.coverage > unaided.coverage and checked.selective_accuracy > 0.97
    assert checked.n_concepts == 4 and set(checked.n_checks) == {0, 4}


def test_an_answer_is_put_in_on_the_models_scale():
    readout = Readout(
        [[0.5, 7.0], [0.49, 9.0], [0.51, 8.0]],
        lambda scores: scores.sum(axis=1),
        concepts=[[1, 30], [0, 10], [np.nan, 20]],
        labels=[1.0, 2, 3],
        scale="score",
        task="regression",
        corrections=(0.485, 0.513),
    )
    after = iv.intervene(readout, k="max", strategy="random").concepts_after
    assert np.allclose(after, [[0.513, 8 + 2 / 3], [0.485, 8 - 2 / 3], [0.51, 8]])


@given(seeds, st.integers(1, 3))
def test_for_a_number_kflip_takes_the_subset_of_largest_variance(seed, k):
    rng = np.random.default_rng(seed)
    probs, weight = rng.random((8, 4)), rng.normal(size=(4, 3))

    def head(values):
        return np.tanh(values @ weight).sum(axis=-1)

    def variance(p, subset):
        outcomes = np.tile(p > 0.5, (2 ** len(subset), 1))
        outcomes[:, subset] = list(product([0, 1], repeat=len(subset)))
        chances = np.where(outcomes, p, 1 - p)[:, subset].prod(axis=1)
        return chances @ head(outcomes) ** 2 - (chances @ head(outcomes)) ** 2

    readout = Readout(probs, head, concepts=probs > 0.3, labels=np.arange(8), task="regression")
    for p, asked in zip(probs, iv.intervene(readout, k=k, strategy="exactly_k").mask, strict=True):
        best = max(variance(p, list(subset)) for subset in combinations(range(4), k))
        assert variance(p, np.flatnonzero(asked)) == pytest.approx(best)


def test_a_category_is_one_question_and_is_answered_as_a_whole():
    nan, probs = np.nan, [[0.5, 0.1, 0.4, 0.9]] * 3
    truth = [[0, 0, 1, 1], [nan, nan, 1, 1], [0, nan, nan, 1]]
    readout = Readout(
        probs, LinearHead([[0, 0, 4, 0]], [-2]), concepts=truth, labels=[1] * 3, **COLOUR
    )

    class OnlyRed(iv.Strategy):
        def propose(self, cases):
            return np.tile([True, False, False, False], (3, 1))

    for strategy in ("up_to_k", OnlyRed(), iv.Ordered("colour")):
        result = iv.intervene(readout, k=1, strategy=strategy)
        assert result.concepts_after.tolist() == [[0, 0, 1, 0.9], [0, 0, 1, 0.9], probs[0]]
        assert result.table.to_numpy().tolist() == [["colour", 3, 2, 2], ["round", 0, 0, 0]]


@pytest.mark.parametrize("kind", ["categorical", "ordinal"])
def test_the_experts_mistakes_are_other_values_of_the_concept(kind):
    readout = world("score", kind=kind, n=4000)
    answers = iv.Expert(0.7)(readout, np.ones((4000, 6), bool))
    assert readout.schema.by_concept(answers != readout.concepts).mean(axis=0) == pytest.approx(
        0.3, abs=0.03
    )
    assert set(answers.flat) == set(readout.concepts.flat)
    assert kind == "ordinal" or (answers[:, :3].sum(axis=1) == 1).all()


@pytest.mark.parametrize(("n_idle", "tolerance"), [(0, 1e-9), (12, 0.03)])
def test_a_category_propagates_as_one_die(n_idle, tolerance):
    probs = [[0.5, 0.2, 0.3, 0.8] + [0.5] * n_idle]
    red_or_green_and_round = LinearHead([[80, 80, 0, 80] + [0] * n_idle], [-120])
    names = COLOUR | {"concept_names": [*COLOUR["concept_names"], *range(n_idle)]}
    readout = Readout(probs, red_or_green_and_round, labels=[1], **names)
    assert iv.propagate(readout, n_draws=4096)[0, 1] == pytest.approx(0.7 * 0.8, abs=tolerance)


def test_a_number_propagates_to_its_mean():
    readout = Readout([[0.5, 0.2]], lambda c: 30 * c.prod(axis=1), labels=[0], task="regression")
    assert iv.propagate(readout).item() == pytest.approx(3)


def test_a_category_is_one_symbol():
    logits = np.log([[[0.7, 0.2, 0.1, 9]], [[0.1, 0.2, 0.7, 9]]])
    heads = [LinearHead([[1, 0, -1, 0]], [0])] * 2
    result = decompose_uncertainty(Readout(logits, heads, labels=[1], scale="logit", **COLOUR))
    epistemic = stats.entropy([0.4, 0.2, 0.4]) - stats.entropy([0.7, 0.2, 0.1])
    assert np.allclose(result.symbol_epistemic, [[epistemic, 0]])
    assert np.allclose(result.attribution, [[np.log(2) - stats.entropy([7, 1]), 0]])
    assert result.table["concept"].tolist() == ["colour", "round"]
    assert "probabilities from 0.10 to 0.70" in explain_example(result, concept="green").sentence
    assert "from 0.10 to 0.70" in explorer(result).children[1].value


@pytest.mark.parametrize("size", [1, 100])
def test_the_fast_attribution_holds_for_logits_of_any_size(size):
    rng = np.random.default_rng(0)
    logits = (size * rng.normal(size=(3, 20, 4))).astype(np.float32)
    head = LinearHead(rng.normal(size=(3, 4)).astype(np.float32), np.zeros(3, np.float32))
    fast, plain = (
        decompose_uncertainty(Readout(logits, [h] * 3, labels=[2] * 20, scale="logit"))
        for h in (head, lambda scores: head(scores))
    )
    assert np.allclose(fast.attribution, plain.attribution, atol=1e-5)


@pytest.mark.parametrize("scale", ["logit", "score"])
def test_an_aligned_head_is_the_same_head_on_any_scale(scale):
    plain, scaled = (world(name, seed=1) for name in ("probability", scale))
    signs = {"round": (1, -1)}  # against the data, so that it binds
    expected, found = (iv.align(r, signs, training=r).aligned for r in (plain, with_bypass(scaled)))
    assert found.context is None and found.scale == scale
    beliefs = [r.beliefs(1, r.true_concepts(1)) for r in (expected, found)]
    assert np.allclose(*beliefs, atol=1e-6)


def test_alignment_on_ordinal_concepts_and_a_vain_constraint():
    ordinal, categorical = world("score", kind="ordinal"), world(kind="categorical")
    result = iv.align(ordinal, {"round": (1, 1)}, training=ordinal)
    assert result.aligned_accuracy > result.original_accuracy - 0.01
    with pytest.raises(ValueError, match="on colour name several classes"):
        iv.align(categorical, {"red": (1, 1), "green": (0, 1)}, training=categorical)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (("score",), "needs probabilities"),
        (("score", "classification", "ordinal"), "ordinal or continuous"),
        (("logit", "multilabel"), "this task is multilabel"),
    ],
)
def test_what_needs_probabilities_or_classes_says_so(kind, reason):
    readout = world(*kind, n=40)
    with pytest.raises(ValueError, match=reason):
        decompose_uncertainty(readout)
    with pytest.raises(ValueError, match=reason):
        iv.selective_classification(readout, validation=readout)
    with pytest.raises(ValueError, match=reason):
        iv.propagate(readout) if readout.scale == "score" else iv.align(
            readout, {}, training=readout
        )
