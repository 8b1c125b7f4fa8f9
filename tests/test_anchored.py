"""The options of the anchored regime, against losses and gradients worked out in NumPy."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax
from torch import nn

from cbm_sanity.models.cbm import CBM
from cbm_sanity.models.recipe import Batch, ResolvedRecipe
from cbm_sanity.models.regimes import anchored_loss, scale_gradient
from cbm_sanity.training import train

# One example of class 1, whose third annotation is missing. It is repeated to average over draws.
WEIGHT, BIAS = np.array([[1.0, -2, 1.2], [-1.5, 2, 3]]), np.array([0.3, -0.2])
LOGITS, ANNOTATIONS, LABEL = np.array([-1.0, 0.4, 1.5]), np.array([1, 0, np.nan]), 1
PROBS = expit(LOGITS)
TRUTH = np.array([1, 0, PROBS[2]])
PATTERNS = np.array(list(itertools.product([0, 1], repeat=3)))
MANY = 100_000


def by_hand(concepts):
    "The cross-entropy on these concepts, and its gradient for the bias, the weight and them."
    log_beliefs = log_softmax(WEIGHT @ concepts + BIAS)
    error = np.exp(log_beliefs) - np.eye(2)[LABEL]
    return {
        "loss": -log_beliefs[LABEL],
        "bias": error,
        "weight": np.outer(error, concepts),
        "concepts": error @ WEIGHT,
    }


def run(n, **options):
    "The loss on n copies with λ = 0, and its gradients. `concepts` has a row for each copy."
    model = CBM(nn.Identity(), 3, 2).double()
    model.load_state_dict({"weight": torch.tensor(WEIGHT[None]), "bias": torch.tensor(BIAS[None])})
    logits = torch.tensor(LOGITS).repeat(n, 1).requires_grad_()
    annotations = torch.tensor(ANNOTATIONS).repeat(n, 1)
    batch = Batch(logits, annotations, torch.full((n,), LABEL), torch.arange(n))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loss = anchored_loss(model, batch, ResolvedRecipe(**options))
    loss.backward()
    return {
        "loss": loss.item(),
        "bias": model.bias.grad[0].numpy(),
        "weight": model.weight.grad[0].numpy(),
        "concepts": n * logits.grad.numpy() / (PROBS * (1 - PROBS)),
    }


def chances(rates):
    "The chance of each pattern, if its places are 1 independently at these rates."
    return np.where(PATTERNS, rates, 1 - rates).prod(axis=1)


def shares(found, candidates):
    "The share of the rows of `found` that equals each candidate. Every row must equal one."
    is_equal = np.isclose(found[:, None], np.array(candidates)).all(axis=2)
    assert (is_equal.sum(axis=1) == 1).all()
    return is_equal.mean(axis=0)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_head_feedback_scales_the_heads_gradient_and_nothing_else(share):
    found, on_truth, on_detected = run(1, head_feedback=share), by_hand(TRUTH), by_hand(PROBS)
    assert np.isclose(found["loss"], on_truth["loss"] + on_detected["loss"])
    assert np.allclose(found["concepts"], on_detected["concepts"])
    for part in ("weight", "bias"):
        assert np.allclose(found[part], on_truth[part] + share * on_detected[part])


def test_scale_gradient_keeps_every_bit_of_the_value():
    values = torch.linspace(-3, 3, 1001)
    assert all(torch.equal(scale_gradient(values, share), values) for share in (0, 0.3, 0.7, 1))


@pytest.mark.parametrize("rate", [0.3, 1])
def test_each_concept_is_corrected_by_itself_at_the_intervention_rate(rate):
    found = run(MANY, intervention_rate=rate)
    outcomes = [by_hand(np.where(is_corrected, TRUTH, PROBS)) for is_corrected in PATTERNS]
    expected = chances(np.full(3, rate))
    # A corrected concept passes nothing back to the detector.
    gradients = np.array([outcome["concepts"] for outcome in outcomes]) * (1 - PATTERNS)
    assert np.allclose(shares(found["concepts"], gradients), expected, atol=0.01)
    mean_loss = expected @ [outcome["loss"] for outcome in outcomes]
    assert np.isclose(found["loss"], by_hand(TRUTH)["loss"] + mean_loss, atol=0.02)


def test_sampling_draws_with_the_detected_probability_and_passes_the_gradient_through():
    found = run(MANY, sampling=True)
    outcomes = [by_hand(drawn) for drawn in PATTERNS]
    gradients = [outcome["concepts"] for outcome in outcomes]
    assert np.allclose(shares(found["concepts"], gradients), chances(PROBS), atol=0.01)
    mean_loss = chances(PROBS) @ [outcome["loss"] for outcome in outcomes]
    assert np.isclose(found["loss"], by_hand(TRUTH)["loss"] + mean_loss, atol=0.02)


def test_the_options_reach_the_loss_through_train(tiny):
    def trained(**options):
        return train(tiny, regime="anchored", seeds=0, epochs=2, device="cpu", **options).models[0]

    def first_layer(model):
        return next(model.detector.parameters())

    plain = trained()
    assert not torch.equal(trained(head_feedback=0.5).weight, plain.weight)
    # These two change what the detector learns. The head learns from the truth as before.
    for model in (trained(intervention_rate=0.5), trained(sampling=True)):
        assert not torch.equal(first_layer(model), first_layer(plain))
        assert torch.equal(model.weight, plain.weight)
    # With every concept corrected and no concept loss, nothing is left to teach the detector.
    untaught = [trained(intervention_rate=1, lam=0, lr=lr) for lr in (0, 0.1)]
    assert torch.equal(*map(first_layer, untaught))
