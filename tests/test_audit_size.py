"""Large readouts: limits, sampling, shortcuts, and running out of memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from cbm_sanity import LinearHead, Readout, accuracy_sources, audit, leakage_test
from cbm_sanity.checks import preparation, probes
from cbm_sanity.checks.doses import simulated
from cbm_sanity.checks.simulate import cub_sized, simulate
from cbm_sanity.checks.subject import Subject

SHORTAGES = [
    MemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
    RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    OSError(12, "Cannot allocate memory"),
]


@pytest.mark.parametrize("error", SHORTAGES)
@pytest.mark.parametrize("calls_that_work", [0, 1, 4])
def test_running_out_of_memory_is_never_a_finding(error, calls_that_work):
    readout, calls = simulate(n=200, models=1), []

    def head(scores):
        calls.append(len(scores))
        if len(calls) == calls_that_work + 1:
            raise error
        return readout.heads[0](scores)

    with pytest.raises((MemoryError, type(error))):
        audit(replace(readout, heads=head))
    assert len(calls) == calls_that_work + 1


def test_too_many_scores_are_refused_before_they_are_copied():
    huge = np.broadcast_to(np.float16(0.5), (10**6, 10**6))
    for probs in (huge, [huge, huge]):
        with pytest.raises(ValueError, match="over 2 billion"):
            Readout(probs, labels=np.zeros(10**6, int))


@pytest.mark.parametrize(
    "shape, top_label, message",
    [((101, 2, 1), 1, "100 models"), ((2, 50_001), 1, "50,000 c"), ((2, 1), 25_000, "25,000 cl")],
)
def test_the_audits_limits(shape, top_label, message):
    with pytest.raises(ValueError, match=f"at most {message}"):
        audit(Readout(np.zeros(shape), labels=[0, 1], class_names=range(top_label + 1)))


def test_a_sampled_audit_says_so_and_never_copies_the_whole(monkeypatch):
    monkeypatch.setattr(preparation, "MAX_CELLS", 10**6)
    monkeypatch.setattr(preparation, "MIN_ROWS", 1000)
    rng = np.random.default_rng(0)
    scores = rng.random((10_000, 1000), np.float32)
    head = LinearHead(rng.normal(size=(5, 1000)).astype(np.float32), np.zeros(5, np.float32))
    readout = Readout(scores - 0.5, head, labels=head(scores - 0.5).argmax(axis=1), scale="score")
    tracemalloc.start()
    result = audit(readout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * scores.nbytes and result.checks["above_chance"].status == "pass"
    assert "sample of 1,000 of the 10,000 examples" in result.to_dict()["notes"][0]


@pytest.mark.parametrize("fault", [None, "label in the logits", "bypass"])
def test_fewer_draws_give_the_same_statuses(fault, monkeypatch):
    readout = simulated().readout(fault)
    full = audit(readout).checks
    monkeypatch.setattr(Subject, "n_draws", 2)
    fewer = audit(readout).checks
    assert [c.status for c in fewer.values()] == [c.status for c in full.values()]


def test_leakage_of_many_concepts_needs_little_memory():
    rng = np.random.default_rng(0)
    truth = (rng.random((2000, 1500)) < 0.3).astype(np.float32)
    scores = truth + rng.standard_normal(truth.shape, np.float32)
    head = LinearHead(rng.standard_normal((5, 1500), np.float32), np.zeros(5, np.float32))
    labels = head(scores).argmax(axis=1)
    readout = Readout(scores, head, concepts=truth, labels=labels, scale="score")
    tracemalloc.start()
    leakage = accuracy_sources(readout).leakage
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * (scores.nbytes + truth.nbytes) and leakage > 0.3


def test_only_a_test_without_evidence_stops_early():
    honest, leaky = (simulate(n=600, k=16, shift=shift) for shift in (0, 4))
    assert len(leakage_test(honest, quick=True)._evidence.null) == 99
    quick, full = leakage_test(leaky, quick=True), leakage_test(leaky)
    assert quick.table.equals(full.table)
    assert quick.gain_interval[0] < full.gain < quick.gain_interval[1]
    assert np.ptp(quick.gain_interval) > 1.5 * np.ptp(full.gain_interval)


def test_the_discriminant_does_as_well_as_the_fitted_probe(monkeypatch):
    readout = cub_sized(n=1200, flips=0.15)

    def accuracy():
        return (probes.held_out_predictions(readout, readout.concepts) == readout.labels).mean()

    fitted = accuracy()
    monkeypatch.setattr(probes, "MAX_FITTED_WEIGHTS", 0)
    assert fitted > 0.5 and accuracy() > fitted - 0.03
