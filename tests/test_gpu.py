import pytest
import torch

from cbm_sanity import swap_test
from cbm_sanity.data import shapes
from cbm_sanity.training import train
from cbm_sanity.training.recipe import REGIME_OPTIONS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("regime", REGIME_OPTIONS)
def test_every_regime_learns_on_cuda(regime):
    ensemble = train(shapes(), regime=regime, seeds="0,1")
    assert ensemble.device.type == "cuda" and ensemble._feed.values.is_cuda
    convolution = ensemble.models[0].detector[0][1]
    assert convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert swap_test(ensemble.readout()).swapped > 0.95


def test_paper_preset_on_cuda(tiny):
    ensemble = train(tiny, preset="paper", pretrained=False, epochs=1, seeds="0,1")
    assert ensemble.readout().probs.shape == (2, 32, 10)


@pytest.mark.parametrize("family", ["cem", "probcbm", "ecbm"])
def test_every_family_learns_on_cuda(family):
    assert swap_test(train(shapes(), family=family, seeds="0,1").readout()).matched > 0.95
