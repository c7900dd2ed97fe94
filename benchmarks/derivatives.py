"""Values and gradients in 3-D, against GPyTorch's kernels: `python -m benchmarks.derivatives [points]`."""

import sys
import time

import gpytorch
import torch
from gpytorch import kernels

import gpytorch_affine as ga

PAIRS = (kernels.RBFKernel, kernels.RBFKernelGrad), (kernels.MaternKernel, kernels.Matern52KernelGrad)


class GradientGP(gpytorch.models.ExactGP):
    """The model of GPyTorch's tutorial on derivatives."""

    def __init__(self, points, targets, kernel):
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(targets.shape[1], has_task_noise=False)
        super().__init__(points, targets, likelihood.initialize(noise=0.01))
        self.covar_module = kernel

    def forward(self, points):
        mean = points.new_zeros(len(points), points.shape[1] + 1)
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.covar_module(points))


def scaled(kind):
    return kernels.ScaleKernel(kind(ard_num_dims=3).initialize(lengthscale=torch.tensor([0.3, 0.4, 0.5])))


def fastest(job):
    """The least CPU time of two runs, and the result."""
    seconds = []
    for _ in range(2):
        start, result = time.process_time(), job()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def jobs(model, inputs, targets):
    def matrix():
        with torch.no_grad():
            return model(inputs).covariance_matrix

    def step():
        loss = model.likelihood(model(inputs)).log_prob(targets)
        gradient = torch.autograd.grad(loss, model.covar_module.base_kernel.raw_lengthscale)[0]
        return torch.cat([loss.detach().view(1), gradient.flatten()])

    return matrix, step


def main(count=1000):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    points = torch.rand(count, 3)
    targets = torch.cat([(3 * points).sin().sum(-1, keepdim=True), 3 * (3 * points).cos()], -1)
    jets = ga.stack([points, *(ga.maps.derivative(points, order) for order in torch.eye(3))])
    interleaved = torch.arange(4 * count).view(4, count).mT.flatten()
    for ours, theirs in PAIRS:
        flat, zero = targets.mT.flatten(), gpytorch.means.ZeroMean()
        model = ga.ExactAffineGP(jets, flat, kernel=scaled(ours), mean=zero, noise=0.01)
        both = jobs(model, jets, flat), jobs(GradientGP(points, targets, scaled(theirs)), points, targets)
        for name, own, other in zip(("Covariance matrix", "Likelihood and gradient"), *both, strict=True):
            seconds, found = fastest(own)
            with gpytorch.settings.max_cholesky_size(4 * count):  # Its default solves are not exact.
                rival, expected = fastest(other)
            found = found[interleaved][:, interleaved] if found.dim() == 2 else found
            error = (found - expected).abs().max() / expected.abs().max()
            cells = theirs.__name__, name, f"{seconds:.2f} s", f"{rival:.2f} s", f"{rival / seconds:.1f}×"
            print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
