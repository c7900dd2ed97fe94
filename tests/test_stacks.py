"""Stacks of images that share one factorisation, and colour."""

import numpy as np
import pytest
import torch
import xarray as xr
from gpytorch.means import ZeroMean

import gpytorch_affine as ga

from .oracle import assert_close, gram, matern

GRID = ga.Grid(np.arange(6.0), np.arange(8.0))
CAMERA = ga.maps.pool(GRID, 2)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_a_stack_is_its_items_one_by_one(solver):
    stack, kernel = torch.randn(5, 3, 4), matern()
    stack[:, 1, 2] = torch.nan
    options = {"kernel": kernel, "noise": 0.1, "trend": "linear"}
    model, singles = ga.ExactAffineGP(CAMERA, stack, **options), [ga.ExactAffineGP(CAMERA, s, **options) for s in stack]
    actual, *each = (m.likelihood(m(CAMERA)).log_prob(m.train_targets).sum() for m in (model, *singles))
    assert_close(actual, sum(each))
    assert_close(*(torch.autograd.grad(value, list(kernel.parameters())[-1])[0] for value in (actual, sum(each))))
    with ga.settings.solver_route(solver):
        posterior = model.eval()(GRID)
        assert_close(posterior.mean[3], singles[3].eval()(GRID).mean, 1e-3)
        assert_close(posterior.variance[3], singles[3](GRID).variance, 1e-3)
    assert_close(model.leave_one_out().mean[3].nan_to_num(), singles[3].leave_one_out().mean.nan_to_num())


def test_a_stack_is_factorised_once_and_drawn_independently(factorised):
    model = ga.ExactAffineGP(CAMERA, list(torch.randn(2, 3, 4).numpy()), kernel=matern(), noise=0.1).eval()
    posterior = model(GRID)
    assert posterior.variance.shape == (2, 48)
    assert factorised == [12]
    expected = torch.block_diag(*posterior.covariance_matrix)
    assert_close(posterior.sample((6000,)).flatten(1).T.cov(), expected, 0.1)


def test_a_labelled_stack_is_fitted_and_replaced():
    truth = (torch.linalg.cholesky(gram(matern(), GRID.points)).detach() @ torch.randn(48, 9)).T
    coordinates = {"frame": np.arange(9), "y": CAMERA.grid.axes[0].numpy(), "x": CAMERA.grid.axes[1].numpy()}
    frames = xr.DataArray(CAMERA.apply(truth).view(9, 3, 4).numpy(), coordinates)
    model = ga.ExactAffineGP(CAMERA, frames.transpose("frame", "x", "y"), noise=0)
    assert ga.fit(model).converged
    posterior = model(GRID)
    assert 0.5 < ((posterior.mean - truth) / posterior.stddev).std() < 1.3
    model.set_train_data(targets=frames[4:6])
    assert_close(model(GRID).mean, posterior.mean[4:6])
    model.set_train_data(targets=frames[4])
    assert_close(model(GRID).stddev, posterior.stddev[4])


def test_colour_mixes_copies_of_the_default_field():
    image = torch.randn(3, 4, 3) @ torch.rand(3, 3)
    model = ga.ExactAffineGP(CAMERA, image, mean=ZeroMean(), noise=0.1)
    kernel = model.covar_module
    kernel.raw_fine_variance.fill_(-1.0)
    field = kernel.outputscale * gram(kernel.base_kernel, GRID.points) + gram(kernel.fine_kernel, GRID.points) / np.e
    prior, rows = (
        torch.kron(field, kernel.weights @ kernel.weights.T),
        torch.kron(CAMERA.matrix.to_dense().contiguous(), torch.eye(3)),
    )
    marginal = rows @ prior @ rows.T + 0.1 * torch.eye(36)
    expected = torch.distributions.MultivariateNormal(torch.zeros(36), marginal).log_prob(image.flatten())
    with ga.settings.solver_route("outputs"):
        actual, posterior = model.likelihood(model(CAMERA)).log_prob(model.train_targets), model.eval()(GRID)
        gain = torch.linalg.solve(marginal, rows @ prior).T
        assert_close(posterior.mean.flatten(), gain @ image.flatten())
        assert_close(posterior.variance.flatten(), (prior - gain @ rows @ prior).diagonal())
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, kernel.raw_shares)[0] for value in (actual, expected)))


def test_a_colour_fit_does_not_depend_on_a_channels_unit():
    image = (GRID.points @ torch.rand(2, 3) / 2).sin() + 0.05 * torch.randn(48, 3)
    targets, units = CAMERA.apply(image.T).T.view(3, 4, 3), torch.tensor([1.0, 255, 0.01])
    bands = xr.DataArray(
        (targets * units).movedim(-1, 0).numpy(), {"y": [0.5, 2.5, 4.5], "x": np.arange(0.5, 8, 2)}, ("band", "y", "x")
    )
    first, second = (ga.ExactAffineGP(CAMERA, each, noise=0) for each in (targets, bands))
    assert ga.fit(first, uncertainty=False).converged and ga.fit(second, uncertainty=False).converged
    assert_close(second(GRID).mean / units, first(GRID).mean, 1e-2)
    assert_close(second(GRID).stddev / units, first(GRID).stddev, 5e-2)


def test_gaps_must_be_shared():
    with pytest.raises(ValueError, match="gaps differ within the stack"):
        ga.ExactAffineGP(np.arange(3), np.array([[1, np.nan, 2], [1, 2, 3]]))
