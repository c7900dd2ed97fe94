"""Whole jobs with many rows, against held-out truth: `python -m benchmarks.rows [words]`.

A job is a default `fit`, then means and standard deviations. With the word "direct", it is compared with direct solves.
"""

import argparse
import time
from functools import partial

import numpy as np
import skimage.data
import skimage.transform
import torch
from scipy.spatial import KDTree

import gpytorch_affine as ga

from .fields import sample
from .harness import in_fresh_process

NOISE = 0.1


def waves(dimension, length, count=1000):
    """The frequencies, phases and amplitudes of a Matérn-3/2 field of cosines, with as many in each octave."""
    rng = np.random.default_rng(1)
    radii, directions = np.geomspace(0.1, 1000, count), rng.normal(size=(dimension, count))
    powers = radii**dimension * (3 + radii**2) ** (-1.5 - dimension / 2)
    frequencies = directions / np.linalg.norm(directions, axis=0) * radii / length
    return map(torch.tensor, (frequencies, rng.uniform(0, 2 * np.pi, count), np.sqrt(2 * powers / powers.sum())))


def field(points, length=0.1, widths=None):
    """Its values, or its means over intervals of these widths about the points."""
    frequencies, phases, amplitudes = waves(points.shape[1], length)

    def some(rows):
        values = torch.addmm(phases, points[rows], frequencies).cos_()
        return (values if widths is None else values * (widths[rows] * frequencies / 2 / np.pi).sinc()) @ amplitudes

    result = torch.empty(len(points))  # Small results kept between large temporaries would fragment the heap.
    for rows in torch.arange(len(points)).split(200):
        result[rows] = some(rows)
    return result


def noisy(values, deviation=NOISE):
    return values + deviation * torch.randn_like(values)


def stations(count, dimension=2):
    points, query = torch.rand(2, count, dimension)
    return points, noisy(field(points)), query, field(query)


def elevations():
    heights = torch.tensor(np.load(sample("jacksboro_fault_dem.npz"))["elevation"]).double()
    points, order = ga.Grid(*map(np.arange, heights.shape)).points.double(), torch.randperm(heights.numel())
    seen, hidden = order[:100_000], order[100_000:]
    return points[seen], noisy(heights.flatten()[seen], 2.0), points[hidden], heights.flatten()[hidden]


def zones(count):
    points = torch.rand(count, 2)
    observed, truth = ga.maps.average(points, KDTree(points[: count // 20]).query(points)[1]), field(points)
    return observed, noisy(observed.apply(truth), 0.02), points, truth


def exposures(count):
    widths = 0.2 + 0.6 * torch.rand(count, 1)
    middles = (widths + torch.empty(count, 1).exponential_()).cumsum(0) - widths / 2
    query = (middles[-1] * torch.rand(1000, 1)).sort(0).values
    observed = ga.maps.boxes(middles - widths / 2, middles + widths / 2)
    return observed, noisy(field(middles, 20, widths)), query, field(query, 20), middles


def image(side, values):
    values = values.mean(-1) if values.ndim == 3 else values
    truth = skimage.transform.resize(values / values.max(), (side, side), anti_aliasing=True)
    return ga.Grid(np.arange(side), np.arange(side)), torch.tensor(truth).flatten()


def blur(side):
    grid, truth = image(side, skimage.data.camera() if side <= 512 else skimage.data.retina())
    disc = np.hypot(*np.mgrid[-3:4, -3:4]) <= 3
    observed = ga.maps.convolve(grid, disc / disc.sum())
    return observed, noisy(observed.apply(truth), 0.01), grid, truth


def tomography(angles):
    grid, truth = image(128, skimage.data.shepp_logan_phantom())
    observed = ga.maps.radon(grid, np.linspace(0, 180, angles, endpoint=False))
    return observed, noisy(observed.apply(truth), 0.2), grid, truth


def ours(observed, targets, query, *_):
    model = ga.ExactAffineGP(observed, targets)
    ga.fit(model, progress=False)
    fitted, posterior = time.perf_counter(), model(query)
    return posterior.mean.cpu().numpy(), posterior.stddev.cpu().numpy(), fitted


def gpboost(points, targets, query):
    import gpboost

    options = {"cov_function": "matern_ard", "cov_fct_shape": 1.5, "gp_approx": "vecchia", "num_neighbors": 20}
    model = gpboost.GPModel(gp_coords=points.numpy(), **options)
    model.fit(y=targets.numpy(), X=np.ones((len(points), 1)))
    fitted, at = time.perf_counter(), {"gp_coords_pred": query.numpy(), "X_pred": np.ones((len(query), 1))}
    result = model.predict(**at, predict_var=True, predict_response=False)
    return result["mu"], np.sqrt(result["var"]), fitted


def celerite(_, targets, query, middles):
    import celerite2
    import scipy.optimize

    def process(logs):
        sigma, rho, noise = np.exp(logs)
        kernel = celerite2.terms.Matern32Term(sigma=sigma, rho=rho)
        return celerite2.GaussianProcess(kernel, middles.numpy().ravel(), mean=float(targets.mean()), yerr=noise)

    best = scipy.optimize.minimize(lambda logs: -process(logs).log_likelihood(targets), [0, 2, -1], method="L-BFGS-B")
    fitted, (mean, variance) = time.perf_counter(), process(best.x).predict(targets, query.ravel(), return_var=True)
    return mean, np.sqrt(variance), fitted


JOBS = {
    "100,000 stations": (partial(stations, 100_000), gpboost),
    "100,000 elevations": (elevations, None),
    "1,000,000 stations": (partial(stations, 10**6), None),
    "1,000,000 points in 50,000 zones": (partial(zones, 10**6), None),
    "100,000 exposures": (partial(exposures, 100_000), celerite),
    "Deblur 256²": (partial(blur, 256), None),
    "Deblur 1024²": (partial(blur, 1024), None),
    "Tomography from 20 angles": (partial(tomography, 20), None),
    "Tomography from 180 angles": (partial(tomography, 180), None),
}


def scored(problem, method):
    observed, targets, query, truth, *more = problem()

    def run():
        start = time.perf_counter()
        mean, deviations, fitted = method(observed, targets, query, *more)
        errors = mean - truth.cpu().numpy()
        densities = -((errors / deviations) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * deviations)
        scores = np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * deviations), densities.mean()
        return [truth.new_tensor([fitted - start, *scores])]

    return run


@torch.no_grad()
def against_direct(dimension, count=10_000):
    points, targets, query, _ = stations(count, dimension)
    fitted = ga.ExactAffineGP(points, targets)
    reported, results = ga.fit(fitted, uncertainty=False, progress=False).log_likelihood, []
    for solver in ("cg", "cholesky"):
        with ga.settings.solver_route(solver):
            posterior = fitted.train().eval()(query[:3000])
            results.append((posterior.mean, posterior.stddev))
    (mean, deviations), (exact_mean, exact_deviations) = results
    with ga.settings.solver_route("cholesky"), torch.enable_grad():
        exact = fitted.likelihood(fitted.train()(fitted.observed)).log_prob(targets)
        slopes = torch.cat([each.flatten() for each in torch.autograd.grad(exact, list(fitted.parameters()))])
    means, ratios = ((mean - exact_mean) / exact_deviations).abs().max(), deviations / exact_deviations - 1
    rms = ratios.square().mean().sqrt()
    print(
        f"{dimension}-D: means {means:.0e}, deviations {rms:.2%}, worst {ratios.abs().max():.1%}"
        f", log likelihood {reported - exact:+.2f}, steepest slope of the direct one {slopes.abs().max():.1f}"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for dimension in (1, 2, 3) if "direct" in words else ():
        against_direct(dimension)
    print("| Job | By | Time, memory | Of that, fit | RMS error | Coverage | Log score |\n|" + " --- |" * 7)
    for name, (problem, rival) in JOBS.items():
        for method in filter(None, (ours, rival)) if any(word in name for word in words) else ():
            result = in_fresh_process(partial(scored, problem, method), "cpu")
            cells = "{:.3g} s | {:.4g} | {:.1%} | {:.3f}".format(*result.answer[0])
            print(f"| {name} | {method.__name__} | {result} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
