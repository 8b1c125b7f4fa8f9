"""The audit as a whole: what it needs, what it refuses, and what never changes a status."""

from dataclasses import replace

import numpy as np
import pytest

from cbm_sanity import LinearHead, Readout, accuracy_sources, audit, compare, grounding_test
from cbm_sanity.checks.doses import simulated
from cbm_sanity.checks.simulate import simulate

R = simulate(n=300, k=5, models=2)
BASE = simulated(n=1500)


def statuses(result):
    return {name: check.status for name, check in result.checks.items()}


def test_one_model_and_no_heads():
    one = simulate(n=1000, k=5, models=1)
    single = audit(replace(one, heads=None))
    about_heads = ["bypass", "above_chance", "class_order", "swap", "oracle", "identity"]
    expected = dict.fromkeys(single.checks, "pass") | dict.fromkeys(about_heads, "untestable")
    assert statuses(single) == expected
    assert single.verdict == "untestable" and "inconclusive" in single.sentence
    assert "No heads were given" in single.checks["oracle"].reason and "swap" in single.sentence
    private = replace(simulate(fault="private code"), heads=None)
    assert audit(private).checks["swap"].status == "fail"


def test_checks_that_cannot_run_never_pass():
    assert audit(R.take(slice(5))).verdict == "untestable"
    unannotated = audit(replace(R, concepts=None))
    assert {"oracle", "concepts", "side_channel", "grounding"} <= set(unannotated.unanswered)
    assert np.isnan(unannotated.sources.leakage) and unannotated.sources.bypass == 0


def test_an_error_is_raised_and_is_no_status():
    def fragile(probs):
        if np.isin(probs, (0, 1)).all():
            raise RuntimeError("a fragile head")
        return R.heads[0](probs)

    with pytest.raises(RuntimeError, match="a fragile head"):
        audit(replace(R, heads=[fragile] * 2))


def test_bad_arguments_name_their_remedy():
    with pytest.raises(TypeError, match=r"Readout.load\(path\)"):
        audit("x.npz")
    with pytest.raises(ValueError, match="Did you mean 'swap_warn'"):
        audit(R, thresholds={"swap": 1})
    with pytest.raises(ValueError, match="their own reference"):
        audit(R, reference=replace(R), label_blind=True)
    with pytest.raises(ValueError, match="other labels"):
        audit(R, reference=simulate(n=300, k=5, seed=1))
    with pytest.raises(ValueError, match="needs the models' heads"):
        accuracy_sources(replace(R, heads=None))


def test_thresholds_can_be_set():
    strict = audit(BASE.readout(), thresholds={"concepts_warn": 0.99, "concepts_fail": 0.95})
    assert strict.checks["concepts"].status == "fail"


def test_a_head_that_always_names_one_class_fails():
    truth, labels = np.arange(200)[:, None] % 2, np.arange(200) < 180
    result = audit(Readout(truth, LinearHead([[0]], [3]), concepts=truth, labels=labels))
    assert result.checks["above_chance"].status == "fail"
    assert result.checks["oracle"].status == "untestable"


def test_the_audit_the_comparison_and_the_tests_give_the_same_numbers():
    leaky = simulate(shift=4)
    result = audit(leaky)
    table = compare({"leaky": leaky, "honest": simulate()}, figures="side_channel,grounding").table
    compared = table.query("method == 'leaky'")["value"].tolist()
    assert compared == pytest.approx([accuracy_sources(leaky).leakage, grounding_test(leaky).seen])
    assert compared == pytest.approx([result.figures["leakage"], result.figures["seen"]])
    assert result.sources.table["value"].sum() == pytest.approx(result.sources.accuracy)
    assert repr(result).startswith(f"{result.sources.sentence}\n\n{result.grounding.sentence}")


def rebuilt(readout, scores, truth, weight, bias, **options):
    head = LinearHead(weight, bias)
    return Readout(scores, head, concepts=truth, labels=readout.labels, **options)


def reordered(readout, rng):
    head, order = readout.heads[0], rng.permutation(readout.probs.shape[2])
    columns = readout.probs[0][:, order], readout.concepts[:, order], head.weight[:, order]
    return rebuilt(readout, *columns, head.bias).take(rng.permutation(len(readout.labels)))


def negated(readout, rng):
    head, is_turned = readout.heads[0], rng.permutation(readout.probs.shape[2]) < 3
    scores, truth = (np.where(is_turned, 1 - x, x) for x in (readout.probs[0], readout.concepts))
    weight = np.where(is_turned, -head.weight, head.weight)
    return rebuilt(readout, scores, truth, weight, head.bias + head.weight @ is_turned)


def recoded(readout, rng, **options):
    head, k = readout.heads[0], rng.integers(readout.probs.shape[2])
    scores, truth = (np.c_[x, 1 - x[:, k]] for x in (readout.probs[0], readout.concepts))
    half = head.weight[:, k] / 2
    weight = np.c_[head.weight, -half]
    weight[:, k] = half
    pair = [[f"concept_{k}", f"concept_{truth.shape[1] - 1}"]]
    return rebuilt(readout, scores, truth, weight, head.bias + half, **dict.fromkeys(options, pair))


def counting_wrongly():
    truth = np.random.default_rng(0).integers(2, size=(1500, 8))
    counter = LinearHead(np.ones((1, 8)), [-3.5])
    return Readout(0.1 + 0.8 * truth, counter, concepts=truth, labels=truth[:, 0])


@pytest.mark.parametrize(
    "make",
    [
        BASE.readout,
        lambda: simulated(checklist=True, k=7).readout(),
        lambda: BASE.readout("lookup", 0.9),
        lambda: BASE.readout("label in the logits"),
        counting_wrongly,
    ],
)
def test_no_status_depends_on_how_the_concepts_are_written_down(make):
    readout, rng = make(), np.random.default_rng(0)
    variants = [reordered(readout, rng), negated(readout, rng), recoded(readout, rng)]
    variants.append(recoded(readout, rng, categorical=True))
    expected = statuses(audit(readout))
    assert [statuses(audit(variant)) for variant in variants] == [expected] * 4
