"""Dense float64 Gaussian algebra, written from the formulas and sharing no code with the package."""

import math
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from unittest import mock

import gpytorch
import torch
from gpytorch import kernels

from gpytorch_affine._support import cost


def gram(kernel, first, second=None):
    """A kernel's matrix. GPyTorch's own distances lose half their digits near zero, so Matérns are written out."""
    second = first if second is None else second
    kind = type(kernel)
    if kind is kernels.ScaleKernel:
        return kernel.outputscale[..., None, None] * gram(kernel.base_kernel, first, second)
    if kind in (kernels.AdditiveKernel, kernels.ProductKernel):
        parts = [gram(part, first, second) for part in kernel.kernels]
        return sum(parts) if kind is kernels.AdditiveKernel else math.prod(parts)
    if kind.__name__ == "AnisotropicKernel":  # Its M has tests of its own.
        first, second = (x if kernel.active_dims is None else x[..., kernel.active_dims] for x in (first, second))
        matrix = kernel.stretch(first.shape[-1]).mT
        order = slice(None) if kernel.base_kernel.active_dims is None else kernel.base_kernel.active_dims.argsort()
        return gram(kernel.base_kernel, (first @ matrix)[..., order], (second @ matrix)[..., order])
    if kind is not kernels.MaternKernel:
        return kernel(first, second).to_dense()
    differences = first[..., :, None, :] - second[..., None, :, :]
    if kernel.active_dims is not None:
        differences = differences[..., kernel.active_dims]
    r = math.sqrt(2 * kernel.nu) * (differences / kernel.lengthscale[..., None, :]).norm(dim=-1)
    return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[kernel.nu] * torch.exp(-r)


def noise_matrix(noise, rows):
    noise = torch.as_tensor(noise, dtype=torch.float64)
    return noise if noise.dim() == 2 else torch.diag(noise.expand(rows))


def log_density(covariance, residuals):
    quadratic = (residuals * torch.linalg.solve(covariance, residuals[..., None])[..., 0]).sum(-1)
    return -0.5 * (quadratic + torch.logdet(covariance) + residuals.shape[-1] * math.log(2 * math.pi))


def conditional(mean, covariance, cross, marginal, residuals):
    gain = torch.linalg.solve(marginal, cross.mT).mT
    return mean + (gain @ residuals[..., None])[..., 0], covariance - gain @ cross.mT


def regression(kernel, level, points, matrix, targets, noise, query, query_matrix=None):
    """The log likelihood, and the posterior mean and covariance, for a constant prior mean `level`."""
    query_matrix = torch.eye(len(query), dtype=torch.float64) if query_matrix is None else query_matrix
    marginal = matrix @ gram(kernel, points) @ matrix.mT + noise_matrix(noise, len(matrix))
    residuals = targets - level * matrix.sum(-1)
    prior = query_matrix @ gram(kernel, query) @ query_matrix.mT
    cross = query_matrix @ gram(kernel, query, points) @ matrix.mT
    posterior = conditional(level * query_matrix.sum(-1), prior, cross, marginal, residuals)
    return log_density(marginal, residuals), *posterior


def indicator(groups, average=False):
    matrix = (groups == groups.unique()[:, None]).double()
    return matrix / matrix.sum(-1, keepdim=True) if average else matrix


def assert_close(actual, expected, tolerance=1e-8):
    """Agreement relative to the largest expected value."""
    actual, expected = (torch.as_tensor(each).detach().double() for each in (actual, expected))
    size = float(expected.abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * (size or 1.0))


def assert_posterior(posterior, mean, covariance, tolerance=1e-8, full=True):
    """Means in posterior standard deviations, and variances relative to themselves."""
    variance = covariance.diagonal(dim1=-2, dim2=-1).detach()
    assert posterior.mean.numel() == mean.numel()
    assert ((posterior.mean.reshape(mean.shape) - mean).abs() / variance.sqrt()).max() < tolerance
    assert (posterior.variance.reshape(mean.shape) / variance - 1).abs().max() < tolerance
    if full:
        assert_close(posterior.covariance_matrix, covariance, tolerance)


def assert_same_gradients(actual, expected, inputs, tolerance=1e-8):
    """Equal values, and equal gradients of a random combination of them."""
    assert_close(actual, expected, tolerance)
    weights, inputs = torch.randn_like(expected), list(inputs)
    ours, theirs = (
        torch.autograd.grad((each * weights).sum(), inputs, retain_graph=True, materialize_grads=True)
        for each in (actual, expected)
    )
    size = max(float(grad.to_dense().abs().max()) for grad in theirs)
    for mine, reference in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.to_dense(), reference.to_dense(), rtol=0, atol=tolerance * size + 1e-13)


def matern(nu=1.5, lengthscale=0.3, outputscale=1.3, **options):
    kernel = kernels.ScaleKernel(kernels.MaternKernel(nu, **options)).double()
    kernel.base_kernel.lengthscale = torch.as_tensor(lengthscale, dtype=torch.float64)
    kernel.outputscale = torch.as_tensor(outputscale, dtype=torch.float64)
    return kernel


def constant(level):
    mean = gpytorch.means.ConstantMean().double()
    mean.constant = torch.as_tensor(level, dtype=torch.float64)
    return mean


class StockGP(gpytorch.models.ExactGP):
    """The model of GPyTorch's tutorials."""

    def __init__(self, inputs, targets, mean, kernel, noise=0.05):
        super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood().to(targets.dtype))
        self.likelihood.noise = torch.as_tensor(noise, dtype=targets.dtype)
        self.mean_module, self.covar_module = mean, kernel

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(inputs), self.covar_module(inputs))


def log_likelihood(model):
    """The total log marginal likelihood, through GPyTorch's objective."""
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.train().likelihood, model)
    return objective(model(*model.train_inputs), model.train_targets) * model.train_targets.numel()


def peak_megabytes(program):
    """The peak memory that this program adds to a fresh process. Imports differ too much between builds to count."""
    read = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    header = f"import torch, gpytorch, gpytorch_affine as ga\ntorch.set_default_dtype(torch.float64)\n_base = {read}\n"
    footer = f"\nprint({read} - _base)"
    done = subprocess.run([sys.executable, "-c", header + textwrap.dedent(program) + footer], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return int(done.stdout.split()[-1]) / 1000


@contextmanager
def without_overheads():
    """Plans as if calls cost nothing, so that small problems take the routes and solvers of large ones."""
    with (
        mock.patch.object(cost, "_CPU", cost._CPU._replace(call=0.0)),
        mock.patch("gpytorch_affine._planning.plan._PLANNING", 0),
        mock.patch("gpytorch_affine._planning.plan._NEGLIGIBLE", 0),
    ):
        yield
