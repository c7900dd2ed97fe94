"""Maps that are computed from parameters at each use."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern, regression

LINE = ga.Grid(np.linspace(0, 3, 46))


def gaussian(log_width):
    return (-((torch.arange(-3, 4) / log_width.exp()) ** 2) / 2).softmax(0)


def blur(grid, log_width):
    return ga.maps.convolve(grid, gaussian(log_width))


def dense_camera(log_width):
    blurred = torch.stack([nn.functional.pad(gaussian(log_width), (i, 39 - i)) for i in range(40)])
    return blurred.view(20, 2, 46).mean(1)


def camera_model(log_width, targets):
    camera = ga.maps.pool(ga.AffineMap.computed(blur, grid=LINE, log_width=log_width), 2)
    return ga.ExactAffineGP(camera, targets, kernel=matern(), mean=constant(0), noise=0.01)


def test_values_and_gradients_follow_the_parameter():
    log_width, targets = nn.Parameter(torch.tensor(0.0)), torch.randn(20)
    model = camera_model(log_width, targets)
    for value in (0.3, -0.4):
        log_width.data.fill_(value)
        density, mean, _ = regression(matern(), 0, LINE.points, dense_camera(log_width), targets, 0.01, LINE.points)
        ours = model.likelihood(model.train()(model.observed)).log_prob(targets)
        assert_close(*(torch.autograd.grad(each, log_width)[0] for each in (ours, density)))
        assert_close(model.eval()(LINE).mean, mean)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_parameter_and_a_state_dict_restores_it(duplicate):
    log_width = nn.Parameter(torch.tensor(0.5))
    model = camera_model(log_width, torch.randn(20)).eval()
    before, other = model(LINE).mean, duplicate(model)
    log_width.data.fill_(-1)
    assert not torch.allclose(model(LINE).mean, before)
    assert_close(other(LINE).mean, before)
    model.load_state_dict(other.state_dict())
    assert_close(model(LINE).mean, before)


def test_fit_learns_a_width():
    signal = ga.ExactAffineGP(LINE, torch.zeros(46), kernel=matern())(LINE).rsample().detach() + torch.randn(46)
    log_width = nn.Parameter(torch.tensor(0.0))
    blurred = ga.AffineMap.computed(blur, grid=LINE, log_width=log_width)
    targets = blur(LINE, torch.tensor(0.4)).apply(signal) + 0.01 * torch.randn(40)
    ga.fit(
        ga.ExactAffineGP([LINE, blurred], [signal, targets], kernel=matern(), noise=1e-4),
        uncertainty=False,
        progress=False,
    )
    assert abs(log_width.item() - 0.4) < 0.03


def test_a_module_is_an_input_and_labels_and_routes_are_kept():
    net, points = nn.Linear(1, 1), torch.rand(4, 1)
    zones = ga.AffineMap.computed(lambda net: ga.maps.total(points, list("abab"), net(points).exp()), net=net)
    assert zones.labels.tolist() == ["a", "b"]
    assert set(zones.parameters()) == set(net.parameters())
    assert_close(zones.apply(torch.ones(4)), net(points).exp().view(2, 2).sum(0))
    long = ga.AffineMap.computed(blur, grid=ga.Grid(np.arange(2000)), log_width=nn.Parameter(torch.tensor(0.0)))
    assert ga.ExactAffineGP(long, torch.zeros(len(long))).routes().covariance == ("fft",)


def test_bad_functions_and_inputs_are_explained():
    size = nn.Parameter(torch.tensor(2.0))
    growing = ga.AffineMap.computed(lambda size: ga.AffineMap(torch.arange(size.item())), size=size)
    size.data.fill_(3)
    with pytest.raises(ValueError, match="as at its first call"):
        growing.apply([1, 2, 3])
    with pytest.raises(TypeError, match="returned a Tensor"):
        ga.AffineMap.computed(gaussian, log_width=size)
    with pytest.raises(TypeError, match="ParameterList"):
        ga.AffineMap.computed(lambda sizes: ga.AffineMap(LINE), sizes=[size])
    with pytest.raises(ValueError, match="Rename"):
        ga.AffineMap.computed(lambda half: ga.AffineMap(LINE), half=size)
