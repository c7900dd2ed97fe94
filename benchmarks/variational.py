"""Minibatch steps and whole fits of a variational model."""

from functools import partial

import gpytorch
import torch
from gpytorch import kernels, variational

import gpytorch_affine as ga

from .harness import Workload, step

BATCH, POINTS_IN_A_ROW, INDUCING = 256, 20, 256


def clustered(rows):
    """Rows that each average some nearby points, their noisy values, and inducing points."""
    points = (torch.rand(rows, 1, 2) + 0.02 * torch.randn(rows, POINTS_IN_A_ROW, 2)).flatten(0, 1)
    observed = ga.maps.average(points, torch.arange(len(points)) // POINTS_IN_A_ROW)
    targets = observed.apply((7 * points).sin().prod(-1)) + 0.1 * torch.randn(rows)
    return points, observed, targets, torch.rand(INDUCING, 2)


def modules():
    kernel = kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=2))
    kernel.base_kernel.lengthscale = 0.1
    return kernel, gpytorch.means.ConstantMean(), gpytorch.likelihoods.GaussianLikelihood()


class StockSVGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, mean, kernel):
        distribution = variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(variational.VariationalStrategy(self, inducing, distribution, jitter_val=1e-9))
        self.variational_strategy.variational_params_initialized.fill_(1)
        self.mean, self.kernel = mean, kernel

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


def elbo_step(side, rows):
    points, observed, targets, inducing = clustered(rows)
    (kernel, mean, likelihood), batch = modules(), torch.randperm(rows)[:BATCH]
    if side == "ready":
        model = ga.VariationalAffineGP(
            observed, targets, kernel=kernel, mean=mean, likelihood=likelihood, inducing=inducing
        )
    elif side == "own":
        block = ga.Block(observed)
        model, inputs = (
            StockSVGP(block.inputs(inducing), ga.AffineMean(mean, block), ga.AffineKernel(kernel, block)),
            block.inputs(observed),
        )
    else:
        model = StockSVGP(inducing, mean, kernel)
    distribution = model.variational_strategy._variational_distribution
    distribution.variational_mean.data.normal_()
    distribution.chol_variational_covar.data.mul_(0.5)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=rows)

    def by_hand():
        latent = model(points.view(rows, POINTS_IN_A_ROW, 2)[batch].flatten(0, 1), diag=False)
        blocks = latent.covariance_matrix.view(BATCH, POINTS_IN_A_ROW, BATCH, POINTS_IN_A_ROW)
        return gpytorch.distributions.MultivariateNormal(latent.mean.view(BATCH, -1).mean(-1), blocks.mean((1, 3)))

    output = {"ready": lambda: model(observed[batch]), "own": lambda: model(inputs[batch]), "stock": by_hand}[side]
    run = step(lambda: elbo(output(), targets[batch]), kernel, mean, likelihood, model.variational_strategy)
    # A Block's inducing inputs have one more column, so the comparison is of the hyperparameters' gradients.
    return lambda: (lambda value, grad: (value, grad[:5]))(*run())


def whole_fit(rows):
    _, observed, targets, _ = clustered(rows)
    return lambda: [ga.fit(ga.VariationalAffineGP(observed, targets), progress=False).log_likelihood]


WORKLOADS = [
    *(
        Workload(
            f"ELBO step, {name}: 256 of 5,000 rows",
            "10×",
            partial(elbo_step, side, 5000),
            partial(elbo_step, "stock", 5000),
        )
        for side, name in (("ready", "VariationalAffineGP"), ("own", "your own SVGP"))
    ),
    Workload(
        "ELBO step, VariationalAffineGP: 256 of 50,000 rows", "within 20% of 5,000", partial(elbo_step, "ready", 50_000)
    ),
    Workload("Variational fit: 1,000,000 points in 50,000 rows", "2 GB", partial(whole_fit, 50_000)),
]
