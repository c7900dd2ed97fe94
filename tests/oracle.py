"""Dense float64 Gaussian algebra, written from the formulas and sharing no code with the package."""

import math
import multiprocessing
import textwrap
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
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
    first, second = (x if kernel.active_dims is None else x[..., kernel.active_dims] for x in (first, second))
    r = distances(first, second, kernel.lengthscale / math.sqrt(2 * kernel.nu))
    return (1 if kernel.nu == 0.5 else 1 + r if kernel.nu == 1.5 else 1 + r + r**2 / 3) * torch.exp(-r)


def distances(first, second, unit):
    """Norms of differences. For many pairs `cdist` is four times as fast, though it has no second derivative."""
    if first.shape[-2] * second.shape[-2] < 100_000:
        return ((first[..., :, None, :] - second[..., None, :, :]) / unit[..., None, :]).norm(dim=-1)
    between = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    if unit.shape[-1] == 1:
        return between(first.double(), second.double()) / unit
    origin = first.detach()[..., :1, :].double()
    return between((first - origin) / unit, (second - origin) / unit)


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
    own = gram(kernel, points)
    is_same = not (query.requires_grad or points.requires_grad) and torch.equal(query, points)
    prior, cross = (own, own) if is_same else (gram(kernel, query), gram(kernel, query, points))
    marginal = matrix @ own @ matrix.mT + noise_matrix(noise, len(matrix))
    residuals = targets - level * matrix.sum(-1)
    sums, cross = torch.ones(len(query), dtype=torch.float64), cross @ matrix.mT
    if query_matrix is not None:
        sums, prior, cross = query_matrix.sum(-1), query_matrix @ prior @ query_matrix.mT, query_matrix @ cross
    return log_density(marginal, residuals), *conditional(level * sums, prior, cross, marginal, residuals)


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
    context = multiprocessing.get_context("forkserver")  # It imports once, and has run nothing.
    context.set_forkserver_preload(["gpytorch_affine"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_value_after, header + textwrap.dedent(program), f"{read} - _base").result() / 1000


def _value_after(program, expression):
    exec(program, names := {})
    return eval(expression, names)


@contextmanager
def without_overheads():
    """Plans as if calls cost nothing, so that small problems take the routes and solvers of large ones."""
    with (
        mock.patch.object(cost, "_CPU", cost._CPU._replace(call=0.0)),
        mock.patch("gpytorch_affine._planning.routes._PLANNING", 0),
        mock.patch("gpytorch_affine._planning.plan._NEGLIGIBLE", 0),
    ):
        yield
