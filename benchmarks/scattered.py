"""Scattered points: groups, pointwise transforms and many predictions."""

from functools import partial

import gpytorch
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .harness import Workload, log_density, step


class Cauchy(kernels.Kernel):
    """A kernel as a user would write one."""

    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag, square_dist=True))


KERNELS = {
    "RBF": lambda d: kernels.RBFKernel(),
    "RBF, ARD": lambda d: kernels.RBFKernel(ard_num_dims=d),
    "Matérn-1/2": lambda d: kernels.MaternKernel(0.5),
    "Matérn-3/2": lambda d: kernels.MaternKernel(1.5),
    "Matérn-5/2": lambda d: kernels.MaternKernel(2.5),
    "Matérn-1/2, ARD": lambda d: kernels.MaternKernel(0.5, ard_num_dims=d),
    "Matérn-3/2, ARD": lambda d: kernels.MaternKernel(1.5, ard_num_dims=d),
    "Matérn-5/2, ARD": lambda d: kernels.MaternKernel(2.5, ard_num_dims=d),
    "rational quadratic": lambda d: kernels.RQKernel(),
    "RBF + Matérn": lambda d: kernels.RBFKernel() + kernels.MaternKernel(1.5),
    "RBF × Matérn": lambda d: kernels.RBFKernel() * kernels.MaternKernel(1.5),
    "a user's own": lambda d: Cauchy(),
}


def grouped_data(name, count, dimension, rows=500):
    points, groups = torch.rand(count, dimension), torch.randint(rows, (count,))
    modules = kernels.ScaleKernel(KERNELS[name](dimension)), gpytorch.means.ConstantMean()
    return points, groups, torch.randn(rows), *modules, gpytorch.likelihoods.GaussianLikelihood()


def our_groups(*size):
    points, groups, targets, kernel, mean, likelihood = grouped_data(*size)
    observed = ga.maps.average(points, groups)
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=mean, likelihood=likelihood)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    return step(lambda: objective(model(observed), targets), kernel, mean, likelihood)


def dense_groups(*size):
    points, groups, targets, kernel, mean, likelihood = grouped_data(*size)
    rows, counts = len(targets), torch.bincount(groups)

    def loss():
        half = points.new_zeros(rows, len(points)).index_add(0, groups, kernel(points).to_dense())
        covariance = points.new_zeros(rows, rows).index_add(1, groups, half) / counts / counts[:, None]
        return log_density(
            covariance + likelihood.noise * torch.eye(rows, device=points.device), targets - mean.constant
        )

    return step(loss, kernel, mean, likelihood)


class StockGP(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets, mean, kernel, likelihood):
        super().__init__(inputs, targets, likelihood)
        self.mean, self.kernel = mean, kernel

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


def pointwise(transformed):
    """Both sides have the same density: ours sees the targets as 2 y + 1, with 4 times the noise."""
    points, targets = torch.rand(4000, 2), torch.randn(4000)
    mean, kernel = gpytorch.means.ConstantMean(), kernels.ScaleKernel(kernels.RBFKernel())
    likelihood, scale = gpytorch.likelihoods.GaussianLikelihood(), 2.0 if transformed else 1.0
    likelihood.noise = torch.tensor(0.1 * scale**2)
    if transformed:
        transform = ga.Pointwise(scale, 1.0)
        mean, kernel, targets = ga.AffineMean(mean, transform), ga.AffineKernel(kernel, transform), 2 * targets + 1
    model = StockGP(points, targets, mean, kernel, likelihood)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def loss():
        with gpytorch.settings.max_cholesky_size(800 if transformed else 10**6):
            return objective(model(points), targets) + torch.tensor(scale).log()

    run = step(loss, model)
    return lambda: (lambda value, grad: (value, grad[1:]))(*run())  # The raw noise differs between the sides.


def predictions(count):
    points, groups, targets, kernel, mean, likelihood = grouped_data("Matérn-3/2", 8000, 2)
    model = ga.ExactAffineGP(ga.maps.average(points, groups), targets, kernel=kernel, mean=mean, likelihood=likelihood)
    query = torch.rand(count, 2)

    def run():
        posterior = model.train().eval()(query)
        return posterior.mean, posterior.variance

    return run


def groups(name, count=8000, dimension=2):
    target = "25×" if name.split(",")[0].split("-")[0] in ("RBF", "Matérn") else "8×"
    sides = (partial(side, name, count, dimension) for side in (our_groups, dense_groups))
    return Workload(f"Groups: {count:,} points in {dimension}-D, {name}", f"{target}, 10× less memory", *sides)


WORKLOADS = [
    *map(groups, KERNELS),
    groups("RBF", 10_000, 3),
    groups("Matérn-3/2, ARD", 10_000, 3),
    groups("RBF, ARD", 8000, 10),
    Workload("Groups: 80,000 points in 2-D, Matérn-3/2", "", partial(our_groups, "Matérn-3/2", 80_000, 2)),
    Workload("Pointwise: 4,000 points", "2.5×", partial(pointwise, True), partial(pointwise, False)),
    *(
        Workload(f"Mean and variance: {n:,} points", "no points × points", partial(predictions, n))
        for n in (10**4, 10**5)
    ),
]
