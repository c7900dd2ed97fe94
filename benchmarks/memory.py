"""The real peak of each call at the largest size that a memory limit accepts, as a multiple of that limit.

Run ``python -m benchmarks.memory [MiB] [part of a name ...]`` on Linux. It exits with 1 if any call, accepted or
refused, adds more than 1.25 times the limit.
"""

import math
import multiprocessing
import sys
from contextlib import ExitStack

import gpytorch
import numpy as np
import shapely
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .harness import watch_memory

ALLOWED = 1.25
_PATIENCE = 300  # Seconds for one call.


def points(count, dtype=torch.float64):
    return torch.rand(count, 2, dtype=dtype)


def square(cells):
    return ga.Grid(*[torch.linspace(0, 1, 8 * max(1, math.isqrt(cells) // 8), dtype=torch.float64)] * 2)


def short(kernel):
    kernel.lengthscale = 0.05
    return kernels.ScaleKernel(kernel).double()


def mixed(latents, outputs):
    mixing = ga.Mixing(torch.randn(outputs, latents, dtype=torch.float64))
    return ga.AffineKernel([short(kernels.MaternKernel()) for _ in range(latents)], mixing)


def shared(outputs):
    return ga.AffineKernel(short(kernels.MaternKernel()), ga.Mixing(torch.randn(outputs, outputs, dtype=torch.float64)))


def model(observed, outputs=(), dtype=torch.float64, **options):
    options = {"kernel": short(kernels.MaternKernel()), "noise": 0.1, **options}
    return ga.ExactAffineGP(observed, torch.randn(len(observed), *outputs, dtype=dtype), **options)


def repeated(count):
    observed = points(count // 2).repeat(2, 1)
    return ga.ExactAffineGP(observed, observed[:, 0], kernel=short(kernels.MaternKernel(0.5)), noise=0.0)


def tall(count):
    columns = torch.arange(6 * count) % count
    entries = torch.stack([torch.arange(6 * count) // 2, columns])
    matrix = torch.sparse_coo_tensor(entries, torch.rand(6 * count, dtype=torch.float64), check_invariants=True)
    return ga.AffineMap(points(count), matrix)


def batch_kernel():
    return kernels.ScaleKernel(kernels.MaternKernel(batch_shape=torch.Size([4]))).double()


# Each builds a model of about this many values.
MODELS = {
    "radial": lambda n: model(points(n)),
    "sum": lambda n: model(
        points(n), kernel=sum((short(kernels.RQKernel()) for _ in "ab"), short(kernels.RBFKernel()))
    ),
    "product": lambda n: model(points(n), kernel=short(kernels.RQKernel()) * short(kernels.MaternKernel())),
    "averages": lambda n: model(ga.maps.average(points(2 * n), torch.arange(2 * n) // 2)),
    "fft": lambda n: model(ga.maps.pool(square(4 * n), 2)),
    "kronecker": lambda n: model(ga.maps.pool(square(4 * n), 2), kernel=short(kernels.RBFKernel())),
    "native": lambda n: model(points(n), kernel=kernels.RFFKernel(50, num_dims=2).double()),
    "pivoted": repeated,
    "trend": lambda n: model(points(n), trend="linear"),
    "float32": lambda n: model(points(n, torch.float32), dtype=torch.float32, kernel=None),
    "batch": lambda n: model(points(n // 2), kernel=batch_kernel()),
    "outputs": lambda n: model(points(n // 2), (2,), kernel=mixed(2, 2)),
}


def step(gp):
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(gp.train().likelihood, gp)
    objective(gp(*gp.train_inputs), gp.train_targets).sum().backward()


def density(posterior):
    return posterior.log_prob(posterior.mean)


def dense(rows):
    factor = torch.randn(rows, 8, dtype=torch.float64)
    covariance = factor @ factor.mT
    covariance.diagonal().add_(1)
    return gpytorch.distributions.MultivariateNormal(factor[:, 0], ga.AffineCovariance(torch.eye(rows), covariance))


def variational(kind, inducing):
    return kind(points(2 * inducing), torch.ones(2 * inducing, dtype=torch.float64), inducing=points(inducing))


def rays(count):
    return square(256**2), points(count), points(count)


def cases():
    """Each case's name, how its memory grows with its size, its solver, what builds its input, and the call."""
    solved = {
        "step": step,
        "variance": lambda gp: gp.eval()(points(3000)).variance,
        "leave_one_out": lambda gp: gp.eval().leave_one_out(),
    }
    asked = {"covariance": lambda f: f.covariance_matrix, "rsample": lambda f: f.rsample(), "log_prob": density}
    for name, build in MODELS.items():
        for verb, call in solved.items():
            yield f"{name} {verb}", 2, "cholesky", build, call
        for verb, call in asked.items():
            on_grid, share = name in ("fft", "kronecker"), 2 if name in ("batch", "outputs") else 1

            def query(n, build=build, on_grid=on_grid, share=share):
                return build(1000 if on_grid else 100).eval(), square(n) if on_grid else points(n // share)

            yield f"{name} {verb}", 2, "cholesky", query, lambda pair, call=call: call(pair[0](pair[1]))
    radial, few = MODELS["radial"], lambda n: (MODELS["radial"](100).eval(), points(n))
    yield "fit", 2, "cholesky", radial, lambda gp: ga.fit(gp, max_steps=2, progress=False)
    yield "both large", 2, "cholesky", radial, lambda gp: gp.eval()(points(len(gp.train_targets))).covariance_matrix
    yield (
        "fantasy",
        2,
        "cholesky",
        radial,
        lambda gp: gp.eval().get_fantasy_model(points(9), torch.ones(9))(points(9)).mean,
    )
    yield (
        "components",
        2,
        "auto",
        lambda n: (MODELS["sum"](100).eval(), points(n // 3)),
        lambda p: p[0].components(p[1]).covariance_matrix,
    )
    yield "query gradient", 2, "auto", few, lambda p: p[0](p[1].requires_grad_()).rsample().sum().backward()
    yield (
        "select",
        1,
        "auto",
        lambda n: (radial(10).eval(), points(n // 24), 8),
        lambda p: ga.design.select(p[0], p[1], p[2], target=p[1][:2], noise=0.1),
    )
    yield "condition", 2, "cholesky", dense, lambda f: ga.condition(f, 1.0, f.mean, noise=0.1).variance
    for verb, call in solved.items():
        yield f"latent solver {verb}", 2, "latent", lambda n: model(tall(n)), call
        yield f"outputs solver {verb}", 2, "auto", lambda n: model(points(n // 2), (3,), kernel=shared(3)), call
    for name, kernel in {"cg": kernels.MaternKernel, "kronecker": kernels.RBFKernel}.items():

        def raster(n, kernel=kernel):
            return model(ga.maps.pool(square(n // 8), 4), kernel=short(kernel()), noise=10.0), square(n // 8)

        yield f"{name} solver step", 1, name, raster, lambda p: step(p[0])
        yield f"{name} solver mean", 1, name, raster, lambda p: p[0].eval()(p[1]).mean
        yield f"{name} solver rsample", 1, name, raster, lambda p: p[0].eval()(p[1]).rsample()
    yield "kronecker solver variance", 1, "kronecker", raster, lambda p: p[0].eval()(p[1]).variance
    yield "points variance", 1, "auto", lambda n: (radial(10).eval(), points(n // 8)), lambda p: p[0](p[1]).variance
    for name, kernel in {"fft": kernels.MaternKernel, "kronecker": kernels.RBFKernel}.items():

        def stations(n, kernel=kernel):
            return model(points(20), kernel=short(kernel())).eval()(square(72**2)), (n // 72**2,)

        yield f"{name} many draws", 1, "auto", stations, lambda p: p[0].sample(p[1])

        def off_grid(n, kernel=kernel):
            return model(ga.maps.pool(square(256**2), 16), kernel=short(kernel())).eval(), ga.stack(
                [square(256**2), points(n)]
            )

        yield f"{name} draws off the grid", 2, "auto", off_grid, lambda p: p[0](p[1]).sample()
    for kind in (ga.VariationalAffineGP, ga.PoissonAffineGP):
        yield (
            f"{kind.__name__} elbo",
            2,
            "auto",
            lambda n: n,
            lambda n, kind=kind: variational(kind, n).elbo().backward(),
        )
        yield (
            f"{kind.__name__} covariance",
            2,
            "auto",
            lambda n, kind=kind: (variational(kind, 50).eval(), points(n)),
            lambda p: p[0](p[1]).covariance_matrix,
        )
    yield "map points", 1, "auto", square, lambda grid: grid.points
    yield "map identity", 1, "auto", square, lambda grid: ga.AffineMap(grid).rows()
    yield "map pool", 1, "auto", square, lambda grid: ga.maps.pool(grid, 4)
    yield "map convolve", 1, "auto", square, lambda grid: ga.maps.convolve(grid, torch.rand(5, 5))
    yield "map difference", 1, "auto", square, ga.maps.difference
    yield "map matrix", 1, "auto", square, lambda grid: ga.maps.pool(grid, 4).matrix
    yield (
        "map average",
        1,
        "auto",
        lambda n: (square(n), np.arange(len(square(n))) % 100),
        lambda p: ga.maps.average(*p),
    )
    yield "map rays", 1, "auto", lambda n: rays(n // 256), lambda p: ga.maps.rays(*p)
    yield "map polygons", 1, "auto", square, lambda grid: ga.maps.polygons(grid, [shapely.box(0, 0, 1, 1)])
    yield "map boxes", 1, "auto", lambda n: points(n // 64), lambda low: ga.maps.boxes(low, low + 0.1, nodes=8)


def _attempt(solver, build, call, size, limit, results):
    torch.manual_seed(0)
    argument, added, accepted = build(size), watch_memory(torch.device("cpu")), True
    with ExitStack() as stack:
        stack.enter_context(ga.settings.memory_limit(limit))
        stack.enter_context(ga.settings.solver_route(solver))
        try:
            call(argument)
        except ValueError as error:
            if "memory limit" not in str(error):
                raise
            accepted = False
    results.put((accepted, added() / limit))


def attempt(*arguments):
    """Whether the call is accepted, and its peak over the limit, in a process of its own."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=_attempt, args=(*arguments, results))
    process.start()
    process.join(_PATIENCE)
    process.kill()
    return (True, math.nan) if results.empty() else results.get()


def largest_accepted(power, solver, build, call, limit):
    """The size, its peak, and the highest peak of a refusal. Sizes fall by 16% of the memory at a time."""
    values, refused = limit / 8, 0.0
    while True:
        size = int(values ** (1 / power) + 1e-6)
        accepted, peak = attempt(solver, build, call, size, limit)
        if accepted:
            return size, peak, refused
        values, refused = values / 2**0.25, max(refused, peak)


def main(megabytes="256", *names):
    torch.set_num_threads(1)  # A process with a pool of threads cannot fork.
    warm = MODELS["radial"](1200)  # Libraries take their own memory on first use.
    step(warm), warm.eval()(points(600)).rsample(), ga.fit(MODELS["radial"](20))
    worst = 0.0
    for name, *case in cases():
        if not names or any(part in name for part in names):
            size, peak, refused = largest_accepted(*case, int(megabytes) * 2**20)
            print(f"{name:34} size {size:>11,}  peak {peak:5.2f}  refusals {refused:5.2f}", flush=True)
            worst = max(worst, peak, refused) if peak == peak else math.inf
    return int(worst > ALLOWED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
