"""Adding rows, and choosing them, against building the posterior again."""

from functools import partial

import gpytorch
import torch

import gpytorch_affine as ga

from .harness import Workload
from .scattered import StockGP


def rows_of(size, count):
    corners = torch.rand(count, 1, 2)
    return ga.maps.average(
        (corners + 0.02 * torch.rand(count, size, 2)).flatten(0, 1), torch.arange(count * size) // size
    )


def prior():
    kernel, likelihood = gpytorch.kernels.MaternKernel(1.5), gpytorch.likelihoods.GaussianLikelihood()
    kernel.lengthscale, likelihood.noise = 0.1, 0.01
    return {"mean": gpytorch.means.ZeroMean(), "kernel": kernel, "likelihood": likelihood}


def moments(posterior):
    return posterior.mean, posterior.variance


def added_rows(size, own, rebuild):
    """Both sides end with a prediction at ten points."""
    old, new, targets, query = rows_of(size, 3000), rows_of(size, 10), torch.randn(3010), torch.rand(10, 2)
    both, modules = ga.stack([old, new]), prior()
    if own:
        block = ga.Block(old, new)
        modules.update(mean=ga.AffineMean(modules["mean"], block), kernel=ga.AffineKernel(modules["kernel"], block))
        old, new, query = map(block.inputs, (old, new, query))
        both = torch.cat([old, new])
    build = partial(StockGP if own else ga.ExactAffineGP, **modules)
    if rebuild:
        return torch.no_grad()(lambda: moments(build(both, targets).eval()(query)))
    model = build(old, targets[:3000]).eval()
    model(query)
    return torch.no_grad()(lambda: moments(model.get_fantasy_model(new, targets[3000:])(query)))


def design(rows, size, rebuild):
    """The rival builds five posteriors of the target and the candidates, as a loop of one's own does for five picks.

    Both sides return the target's variance before any pick.
    """
    observed, targets, candidates = rows_of(size, rows), torch.randn(rows), rows_of(size, 5000)
    target, modules = ga.Grid(torch.linspace(0, 1, 32), torch.linspace(0, 1, 32)), prior()

    def rebuilt():
        return ga.ExactAffineGP(observed, targets, **modules).eval()

    if rebuild:
        return lambda: [[rebuilt()([target, candidates]).variance for _ in range(5)][-1][: len(target)]]
    model = rebuilt()
    variance = model(target).variance

    def run():
        ga.design.select(model, candidates, 50, target=target, noise=0.01)
        return [variance]

    return run


WORKLOADS = [
    *(
        Workload(
            f"Add 10 rows to 3,000 of {size} point{'s' * (size > 1)}{', your own model' * own}",
            "20×",
            *(partial(added_rows, size, own, rebuild) for rebuild in (False, True)),
        )
        for size, own in ((1, False), (5, False), (20, False), (5, True))
    ),
    *(
        Workload(
            f"Select 50 of 5,000, given {rows:,} rows of {size} point{'s' * (size > 1)}",
            "1× five posteriors",
            *(partial(design, rows, size, rebuild) for rebuild in (False, True)),
        )
        for rows, size in ((200, 1), (3000, 1), (1000, 5))
    ),
]
