"""Fast summation against the exact routes. `python -m benchmarks.summation` draws its time against the points."""

import argparse
from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch import kernels
from scipy.spatial import KDTree

import gpytorch_affine as ga

from .grids import our_posterior
from .harness import Workload, in_fresh_process
from .polygons import AXIS, inputs
from .scattered import Cauchy

NOISE = 0.01


class Subclass(kernels.MaternKernel):
    pass


def points_of(layout, count, dimension):
    if layout == "clustered":  # Thirty clusters, of widths from 0.003 to 0.16.
        centres, widths = torch.rand(30, dimension), 10 ** (1.7 * torch.rand(30, 1) - 2.5)
        labels = torch.randint(30, (count,))
        return centres[labels] + widths[labels] * torch.randn(count, dimension)
    if layout == "on a sphere":
        return torch.nn.functional.normalize(torch.randn(count, 3), dim=-1) / 2
    if layout in ("grid", "uneven grid"):
        axis = torch.linspace(0, 1, round(count ** (1 / dimension)))
        return ga.Grid(*[axis] * (dimension - 1), axis if layout == "grid" else axis**1.5)
    return torch.rand(count, dimension)


def model_of(count, rows, layout="uniform", dimension=2, base=kernels.MaternKernel, batch=()):
    """Means over the Voronoi zones of some of the points, or over random groups if the layout is "mingled"."""
    support = points_of(layout, count, dimension)
    points = getattr(support, "points", support).cpu()
    zones = KDTree(points[torch.randperm(len(points), device="cpu")[:rows]]).query(points)[1]
    observed = ga.maps.average(support, np.arange(count) % rows if layout == "mingled" else zones)
    kernel = base(nu=1.5, ard_num_dims=dimension, batch_shape=torch.Size(batch))
    kernel.lengthscale = torch.tensor([0.2, 0.26, 0.16][:dimension])
    targets = observed.apply((5 * observed.points).sin().sum(-1)) + NOISE**0.5 * torch.randn(len(observed))
    likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=NOISE)
    return ga.ExactAffineGP(observed, targets, kernel=kernels.ScaleKernel(kernel), likelihood=likelihood)


def step_by(route, *size, **options):
    model = model_of(*size, **options)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def run():
        with ga.settings.covariance_route(route):
            value = objective(model(model.observed), model.train_targets).sum()
            return value, torch.cat([grad.flatten() for grad in torch.autograd.grad(value, list(model.parameters()))])

    return run


def steps(count, rows, layout, exact, target, dimension=2, note="", **options):
    name = f"Summation: {count:,} points in {dimension}-D, {layout}, in {rows:,} rows{note}, step"
    sides = (route and partial(step_by, route, count, rows, layout, dimension, **options) for route in ("auto", exact))
    return Workload(name, target, *sides)


def against_even(work, ours, even):
    """The rival is the even, stock case. It is another problem, so that no answers are compared."""
    return Workload(f"Summation, against the even case: {work}", "0.2×", partial(timed, ours), partial(timed, even))


def timed(build):
    run = build()
    return lambda: run() and [np.ones(1)]


def on_query(axis_of):
    axis = axis_of(torch.linspace(0, 1, 256))
    return our_posterior(model_of(256**2, 300, "grid"), ga.Grid(axis, axis))


def shifted(axis):
    return axis + 0.3 / len(axis)


def finer(axis):
    return torch.linspace(0.25, 0.75, len(axis))


def whole_fit():
    """A field with a power-law spectrum, averaged over polygons."""
    frequencies = np.fft.fftfreq(2 * len(AXIS))
    amplitudes = (frequencies[:, None] ** 2 + frequencies**2 + len(AXIS) ** -2.0) ** -1.25
    white = np.random.default_rng(0).normal(size=amplitudes.shape)
    field = np.fft.ifft2(np.fft.fft2(white) * amplitudes).real[: len(AXIS), : len(AXIS)]
    observed = ga.maps.polygons(grid := ga.Grid(AXIS, AXIS), inputs(3000)[0])

    def run():
        model = ga.ExactAffineGP(observed, observed.apply(field / field.std()))
        ga.fit(model, progress=False)
        return our_posterior(model, grid)()

    return run


EVEN_STEP, EVEN_QUERY = partial(step_by, "auto", 256**2, 300, "grid"), partial(on_query, torch.clone)
WORKLOADS = [
    *(steps(80_000, 500, layout, "radial", "12×") for layout in ("uniform", "clustered", "mingled")),
    *(steps(10**6, 5000, layout, None, "10 s, 3 GB") for layout in ("uniform", "clustered")),
    *(steps(200_000, 1000, layout, "radial", "10×", 3) for layout in ("uniform", "clustered", "on a sphere")),
    steps(200_000, 1000, "uniform", "tiles", "20×", note=", a user's own kernel", base=Cauchy),
    steps(810**2, 500, "grid", "fft", "4×"),
    Workload("Summation: fit, mean and variances, 1024² cells in 3,000 polygons", "180 s, 4 GB", whole_fit),
    against_even("shifted query", partial(on_query, shifted), EVEN_QUERY),
    against_even("finer query", partial(on_query, finer), EVEN_QUERY),
    against_even("uneven query", partial(on_query, torch.square), EVEN_QUERY),
    against_even("uneven axis", partial(step_by, "auto", 256**2, 300, "uneven grid"), EVEN_STEP),
    against_even("batch of three kernels", partial(EVEN_STEP, batch=(3,)), EVEN_STEP),
    against_even("subclass", partial(EVEN_STEP, base=Subclass), EVEN_STEP),
]


@torch.no_grad()
def sampled_error(count, layout):
    """The largest error of the posterior mean of three rows, in deviations of the noise, by GPyTorch's own kernel."""
    model = model_of(count, count // 200, layout).eval()
    observed, rows = model.observed, torch.arange(3)
    mean = model(observed).mean
    weights = observed.matrix.mT @ ((model.train_targets - mean) / NOISE)
    matrix = observed[rows].matrix.to_dense()
    used = matrix.any(0)
    chunks = zip(observed.points.split(10_000), weights.split(10_000), strict=True)
    field = sum(model.covar_module(observed.points[used], points).to_dense() @ part for points, part in chunks)
    return float((matrix[:, used] @ field + model.mean_module.constant - mean[rows]).abs().max() / NOISE**0.5)


def main():
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser(prog="python -m benchmarks.summation", description=__doc__)
    parser.add_argument("--output", default="summation.png", help="where the plot goes")
    torch.set_default_dtype(torch.float64)
    output, counts = parser.parse_args().output, [10_000, 30_000, 100_000, 300_000, 1_000_000]
    _, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    curves = ("radial", "uniform", counts[:3]), ("auto", "uniform", counts), ("auto", "clustered", counts)
    for route, layout, sizes in curves:
        results = [in_fresh_process(partial(step_by, route, n, n // 200, layout), "cpu") for n in sizes]
        label = "tiles" if route == "radial" else f"summation, {layout} points"
        axes.loglog(sizes, [each.seconds for each in results], "o-", label=label)
        print(label, *(f"{n:,}: {each}" for n, each in zip(sizes, results, strict=True)), sep="\n  ", flush=True)
    threads = torch.get_num_threads()
    axes.set(xlabel="Points, in rows of 200", ylabel=f"Seconds for a step, on {threads} thread{'s' * (threads > 1)}")
    axes.legend(frameon=False)
    axes.figure.savefig(output, dpi=120)
    print(f"Error on sampled rows at {counts[-1]:,} points: {sampled_error(counts[-1], 'clustered'):.0e} of the noise")


if __name__ == "__main__":
    main()
