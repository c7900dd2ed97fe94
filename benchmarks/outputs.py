"""Several outputs in a stock ExactGP."""

from functools import partial

import gpytorch
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .harness import Workload, step
from .scattered import StockGP


class MultitaskGP(StockGP):
    def forward(self, inputs):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(inputs), self.kernel(inputs))


def model_step(model, *compared):
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def loss():
        with gpytorch.settings.max_cholesky_size(10**6 if isinstance(model.kernel, kernels.LCMKernel) else 800):
            return objective(model(*model.train_inputs), model.train_targets)

    return step(loss, model.likelihood, *compared)


def mixture(count, outputs, bases, stock=False):
    points, targets, weight = torch.rand(count, 2), torch.randn(count, outputs), torch.randn(outputs, 3)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(outputs, has_global_noise=False)
    likelihood.task_noises = 0.1 + torch.rand(outputs)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), outputs)
    # Stored by latent, so that its gradient is in the order of LCMKernel's.
    weights = torch.nn.ParameterList([weight.T.clone()])
    if stock:
        kernel = kernels.LCMKernel(bases, outputs, rank=1)
        tasks = [term.task_covar_module for term in kernel.covar_module_list]
        for task, column in zip(tasks, weight.T, strict=True):
            task.covar_factor.data, task.raw_var.data = column[:, None].clone(), torch.full((outputs,), -50.0)
        weights = torch.nn.ParameterList([task.covar_factor for task in tasks])
    else:
        mixing = ga.Mixing(weight)
        mixing.weight = weights[0].T
        kernel = ga.AffineKernel(bases if len(bases) > 1 else bases[0], mixing)
    return model_step(MultitaskGP(points, targets, mean, kernel, likelihood), weights, *bases)


def different_kernels(count, outputs, stock):
    return mixture(count, outputs, [kernels.RBFKernel(), kernels.MaternKernel(1.5), kernels.MaternKernel(2.5)], stock)


def shared_kernel():
    return mixture(2000, 50, [kernels.MaternKernel()])


def single_output():
    kernel = ga.AffineKernel(kernels.ScaleKernel(kernels.MaternKernel()), ga.Pointwise())
    parts = gpytorch.means.ZeroMean(), kernel, gpytorch.likelihoods.GaussianLikelihood()
    return model_step(StockGP(torch.rand(2000, 2), torch.randn(2000), *parts), kernel)


WORKLOADS = [
    *(
        Workload(
            f"Mixing: {n} points, {p} outputs, 3 kernels",
            "100×",
            *(partial(different_kernels, n, p, s) for s in (False, True)),
        )
        for n, p in ((300, 20), (220, 21))
    ),
    Workload("Mixing: 2,000 points, 50 outputs, 3 latents on one kernel", "3 of the next row", shared_kernel),
    Workload("Mixing: 2,000 points, one output, for comparison", "", single_output),
]
