"""transform and condition."""

from unittest import mock

import numpy as np
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal

import gpytorch_affine as ga

from .oracle import assert_close, assert_posterior, assert_same_gradients, conditional, log_density, noise_matrix


def random_gaussian(size, *batch):
    root = torch.randn(*batch, size, size) / size**0.5
    return MultivariateNormal(torch.randn(*batch, size), root @ root.mT + 0.3 * torch.eye(size))


def dense_condition(x, matrix, targets, offset=0.0, noise=0.0):
    covariance = x.covariance_matrix
    marginal = matrix @ covariance @ matrix.T + noise_matrix(noise, len(matrix))
    return conditional(x.mean, covariance, covariance @ matrix.T, marginal, targets - offset - x.mean @ matrix.T)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("scale", [-2.0, 1e-7, [1.0, 0.0, -3.0, 2.0], np.arange(8).reshape(2, 4)], ids=str)
def test_transform(scale, batch):
    x, tensor = random_gaussian(4, *batch), torch.as_tensor(scale).double()
    matrix = tensor if tensor.dim() == 2 else torch.diag(tensor.expand(4))
    y = ga.transform(x, scale, offset=3)
    assert_close(y.mean, x.mean @ matrix.T + 3)
    assert_close(y.covariance_matrix, matrix @ x.covariance_matrix @ matrix.T)
    assert_close(y.variance, y.covariance_matrix.diagonal(dim1=-2, dim2=-1))


@pytest.mark.parametrize("interleaved", [True, False])
def test_multitask_posterior_returns_to_original_units(interleaved):
    flat, scales, shifts = random_gaussian(10), torch.tensor([100, -0.01]), torch.tensor([1e4, 3])
    order = torch.arange(10) if interleaved else torch.arange(10).view(5, 2).T.flatten()
    x = MultitaskMultivariateNormal(flat.mean.view(5, 2), flat.covariance_matrix[order][:, order], False, interleaved)
    y, factors = ga.transform(x, scales, shifts), scales.repeat(5)
    covariance = factors[:, None] * flat.covariance_matrix * factors
    assert y.mean.shape == y.variance.shape == y.rsample().shape == (5, 2)
    assert_posterior(y, flat.mean * factors + shifts.repeat(5), covariance)
    value = y.rsample()
    assert_close(y.log_prob(value), log_density(covariance, (value - y.mean).flatten()))
    assert_close(ga.transform(x, torch.eye(10)[1:2]).mean, x.mean[0, 1:])


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("rows", [3, 6, 20])
@pytest.mark.parametrize("noise", ["number", "vector", "matrix"])
def test_condition_and_its_gradients(rows, noise, batch):
    x, matrix = random_gaussian(6, *batch), torch.randn(rows, 6, requires_grad=True)
    targets, offset, level = (torch.rand(shape, requires_grad=True) for shape in (rows, rows, ()))
    shapes = {"number": 1, "vector": 1 + torch.rand(rows), "matrix": random_gaussian(rows).covariance_matrix}
    noise = level * shapes[noise]
    posterior = ga.condition(x, matrix, targets, offset=offset, noise=noise)
    mean, covariance = dense_condition(x, matrix, targets, offset, noise)
    inputs = [matrix, targets, offset, level]
    assert_same_gradients(posterior.mean, mean, inputs)
    assert_same_gradients(posterior.variance, covariance.diagonal(dim1=-2, dim2=-1), inputs)
    assert_same_gradients(posterior.covariance_matrix, covariance, inputs)


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_conditioning_commutes_with_an_invertible_transform(noise):
    x, wanted, seen, targets = random_gaussian(7), torch.randn(2, 4), torch.randn(3, 3), torch.randn(3)
    both = ga.transform(x, torch.block_diag(wanted, seen), offset=1.0)
    transformed_first = ga.condition(both, torch.eye(5)[2:], targets, noise=noise)[:2]
    inverse = seen.inverse()
    conditioned = ga.condition(x, torch.eye(7)[4:], inverse @ (targets - 1), noise=noise * inverse @ inverse.T)
    conditioned_first = ga.transform(conditioned[:4], wanted, offset=1.0)
    assert_posterior(transformed_first, conditioned_first.mean, conditioned_first.covariance_matrix)


def test_conditioning_does_not_commute_with_a_singular_transform():
    x, seen = random_gaussian(7), torch.cat([torch.zeros(1, 4), torch.ones(1, 3)], 1)
    from_total = ga.condition(x, seen, [3.0])
    from_parts = ga.condition(x, torch.eye(7)[4:], [1.0, 1.0, 1.0])
    assert_posterior(from_total, *dense_condition(x, seen, torch.tensor([3.0])))
    assert (from_total.variance > from_parts.variance + 1e-4).all()


@pytest.mark.parametrize("matrix", [-3.0, [1e-8, 1.0, 1e8], [[1, 1, 0], [1, 1 + 1e-9, 0], [0, 0, 1]]], ids=str)
def test_an_invertible_exact_observation_factorises_nothing(matrix):
    x, truth, tensor = random_gaussian(3), torch.tensor([1.0, 2.0, 3.0]), torch.tensor(matrix)
    with mock.patch("torch.linalg.cholesky_ex", side_effect=AssertionError):
        posterior = ga.condition(x, matrix, tensor @ truth if tensor.dim() == 2 else tensor * truth)
        assert_close(posterior.mean, truth, 1e-6)
        assert not posterior.variance.any()


def test_transforming_a_fitted_posterior_factorises_nothing():
    model = ga.ExactAffineGP(torch.rand(30, 2), torch.randn(30)).eval()
    posterior, matrix = model(torch.rand(9, 2)), torch.randn(4, 9)
    with mock.patch("torch.linalg.cholesky_ex", side_effect=AssertionError):
        expected = matrix @ posterior.mean, matrix @ posterior.covariance_matrix @ matrix.T
        assert_posterior(ga.transform(posterior, matrix), *expected)


@pytest.mark.parametrize(("rows", "noise"), [(3, 0.25), (3000, 0.25), (3000, 1e-5)])
def test_bayesian_linear_regression(rows, noise):
    design, prior = torch.randn(rows, 5), MultivariateNormal(torch.zeros(5), 4 * torch.eye(5))
    targets = design @ torch.randn(5) + noise**0.5 * torch.randn(rows)
    covariance = torch.linalg.inv(design.T @ design / noise + torch.eye(5) / 4)
    posterior = ga.condition(prior, design, targets, noise=noise)
    assert_posterior(posterior, covariance @ design.T @ targets / noise, covariance, 1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_dependent_exact_rows(unit):
    x, parts = ga.transform(random_gaussian(6), unit), torch.randn(3, 6)
    matrix = torch.cat([parts, parts[:1] + parts[2:], torch.zeros(1, 6)])
    targets = matrix @ torch.randn(6) * unit
    posterior = ga.condition(x, matrix, targets)
    assert_posterior(posterior, *dense_condition(x, parts, targets[:3]))
    assert_close(posterior.rsample((5,)) @ matrix.T, targets.expand(5, 5))
    with pytest.raises(ValueError, match="rows 0, 2, 3 contradict"):
        ga.condition(x, matrix, targets + 1e-3 * unit * torch.eye(5)[3])
    with pytest.raises(ValueError, match="rows 4 contradict"):
        ga.condition(x, matrix, targets + 1e-3 * unit * torch.eye(5)[4])


def test_draws_above_800_values_have_their_full_variance():
    x = ga.transform(random_gaussian(1100), 2.0)
    posterior = ga.condition(x, torch.eye(1100)[:300], torch.zeros(300), noise=0.5)
    for distribution in (x, posterior):
        ratios = distribution.rsample((400,)).var(0) / distribution.variance
        assert abs(ratios.mean() - 1) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [1.0]}, r"targets has shape \(1,\); expected \(2,\)"),
        ({"targets": [1.0, np.inf]}, "infinite at index 1"),
        ({"offset": [1.0, 2.0, 3.0]}, "offset has shape"),
        ({"noise": [0.1, -0.1]}, "noise is negative at index 1"),
        ({"noise": [[1.0, 2.0], [2.0, 1.0]]}, "negative eigenvalue"),
        ({"noise": [[1.0, 0.0], [0.5, 1.0]]}, "not symmetric"),
        ({"noise": [1.0, 1.0, 1.0]}, "noise has shape"),
        ({"matrix": torch.ones(3, 2)}, "expected 3 columns"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ga.condition(random_gaussian(3), **{"matrix": torch.eye(2, 3), "targets": [1.0, 2.0], **options})
