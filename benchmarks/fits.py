"""How often ``fit`` ends within one nat of a dense 30-start search: ``python -m benchmarks.fits``."""

import argparse
import json
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from gpytorch import kernels

import gpytorch_affine as ga

KINDS = ("cycle", "clusters", "outlier", "trend", "surface", "two scales", "multitask", "mixing")
STARTS = 30


class Problem(NamedTuple):
    kind: str
    points: np.ndarray  # (N, D)
    size: int  # Each row is the mean of this many consecutive points.
    targets: np.ndarray  # (rows, outputs)

    @property
    def terms(self) -> int:
        return 2 if self.kind in ("two scales", "mixing") else 1


def draw_problem(seed: int) -> Problem:
    """Every third problem of a kind has aggregates, and every fifth has over 150 values. Units are random."""
    rng, kind, turn = np.random.default_rng(seed), KINDS[seed % len(KINDS)], seed // len(KINDS)
    size, outputs = (
        1 if turn % 3 else 3 if turn % 5 else 2,
        int(rng.integers(2, 4)) if kind in ("multitask", "mixing") else 1,
    )
    rows = int(rng.integers(156, 180) if turn % 5 == 0 else rng.integers(25 * outputs**0.5, 100)) // outputs
    dimension = 2 if kind == "surface" or (kind in ("clusters", "outlier") and rng.random() < 0.3) else 1
    centres = rng.random((rows, dimension))
    if dimension == 1 and rng.random() < 0.5:
        centres = np.linspace(0, 1, rows)[:, None]
    spacing = rows ** (-1 / dimension)
    points = np.repeat(centres, size, 0) + (size > 1) * spacing * (rng.random((rows * size, dimension)) - 0.5)

    def between(low, high, shape=None):
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    def field(length):
        """A draw from a Matérn-5/2, by random features."""
        frequencies = rng.normal(size=(dimension, 200)) / np.sqrt(rng.chisquare(5, 200) / 5)
        return np.cos(points / length @ frequencies + rng.uniform(0, 2 * np.pi, 200)).sum(-1) / 10

    def cycle():
        return np.sin(2 * np.pi * points[:, 0] / (between(5, 25) / rows) + rng.uniform(0, 2 * np.pi))

    if kind == "cycle":
        values = cycle() + rng.choice([0, 0.5, 2]) * field(0.3)
    elif kind == "trend":
        values = between(1, 30) * points[:, 0] ** rng.integers(1, 3) + (cycle() if rng.random() < 0.5 else field(0.05))
    elif kind == "surface":
        values = field(between(0.08, 3, 2)) + rng.choice([0, 1.5]) * cycle()
    elif kind == "two scales":
        values = between(0.5, 10) * field(between(0.15, 0.5)) + field(between(1.5, 5) * spacing)
    elif outputs > 1:
        values = np.c_[field(between(0.1, 0.4)), field(between(1.5, 5) * spacing)] @ rng.normal(size=(2, outputs))
    else:
        values = field(between(1.5 * spacing, 0.4))
    if kind == "clusters":
        places = between(3, 1e4) * rng.random((int(rng.integers(2, 6)), dimension))
        cluster = np.repeat(rng.integers(len(places), size=rows), size)
        points, values = points + places[cluster], values + rng.choice([0, 2]) * rng.normal(size=len(places))[cluster]
    if kind == "outlier":
        points[: size * int(rng.integers(1, 3)), 0] += between(30, 1e6)
    targets = values.reshape(rows, size, outputs).mean(1) + between(0.02, 0.7, outputs) * rng.normal(
        size=(rows, outputs)
    )
    targets = (targets + 10 * rng.normal(size=outputs)) * between(1e-5, 1e5, outputs)
    return Problem(kind, (points + 10 * rng.normal(size=dimension)) * between(1e-4, 1e5, dimension), size, targets)


def model_of(problem: Problem) -> ga.ExactAffineGP:
    """Matérn-3/2 kernels as their constructors leave them, a constant mean, and learned noise for each output."""
    kind, points, size, targets = problem
    observed = points if size == 1 else ga.maps.average(points, np.arange(len(points)) // size)
    outputs, materns = targets.shape[1], [kernels.MaternKernel(1.5) for _ in range(problem.terms)]
    kernel = None
    if kind == "two scales":
        kernel = kernels.ScaleKernel(materns[0]) + kernels.ScaleKernel(materns[1])
    elif kind == "multitask":
        kernel = kernels.MultitaskKernel(materns[0], outputs)
    elif kind == "mixing":
        kernel = ga.AffineKernel(materns, ga.Mixing(torch.nn.Parameter(torch.randn(outputs, 2))))
    return ga.ExactAffineGP(observed, targets.squeeze(), kernel=kernel)


def best_of_many(problem: Problem) -> float:
    """The highest log likelihood from random starts, in NumPy, for S = Σ_q B_q ⊗ A K_q Aᵀ + diag(noise) ⊗ I."""
    kind, points, size, targets = problem
    (rows, outputs), dimension, terms = targets.shape, points.shape[1], problem.terms
    values = ((targets - targets.mean(0)) / targets.std(0)).T.ravel()
    squares = (points.T[:, :, None] - points.T[:, None, :]) ** 2
    design = np.repeat(np.eye(outputs), rows, 0)
    # Log lengthscales, log noises, each term's weights, and the log variances that a MultitaskKernel adds to B.
    splits = np.cumsum([terms * dimension, outputs, terms * outputs])

    def averaged(matrix):
        return (
            matrix if size == 1 else sum(matrix[i::size, j::size] for i in range(size) for j in range(size)) / size**2
        )

    def loss(theta):
        lengths, noises, weights, own = np.split(theta, splits)
        lengths, weights = np.exp(lengths).reshape(terms, -1), weights.reshape(terms, -1)
        distances = [np.sqrt(np.tensordot(3 / each**2, squares, 1)) for each in lengths]
        decays = [np.exp(-np.minimum(each, 40)) for each in distances]
        grams = [averaged((1 + r) * decay) for r, decay in zip(distances, decays, strict=True)]
        mixes = [np.outer(w, w) + (np.diag(np.exp(own)) if len(own) else 0) for w in weights]
        marginal = sum(map(np.kron, mixes, grams)) + np.diag(np.repeat(np.exp(noises), rows))
        factor, failed = scipy.linalg.lapack.dpotrf(marginal, lower=True)
        if failed:
            return 1e10, np.zeros_like(theta)
        inverse = scipy.linalg.lapack.dpotri(factor, lower=True)[0]
        inverse = inverse + np.tril(inverse, -1).T
        residuals = values - design @ np.linalg.solve(design.T @ inverse @ design, design.T @ inverse @ values)
        solved = scipy.linalg.cho_solve((factor, True), residuals, check_finite=False)
        slope = (inverse - np.outer(solved, solved)) / 2
        blocks = slope.reshape(outputs, rows, outputs, rows).swapaxes(1, 2).copy()
        by_mix = [np.tensordot(blocks, gram) for gram in grams]
        by_length = [
            (np.tensordot(mix, blocks) * averaged(decay * square)).sum() * 3 / length**2
            for mix, decay, each in zip(mixes, decays, lengths, strict=True)
            for square, length in zip(squares, each, strict=True)
        ]
        by_noise = slope.diagonal().reshape(outputs, rows).sum(1) * np.exp(noises)
        by_weight = [2 * each @ w for each, w in zip(by_mix, weights, strict=True)]
        by_own = by_mix[0].diagonal()[: len(own)] * np.exp(own)
        value = residuals @ solved / 2 + np.log(factor.diagonal()).sum()
        return value, np.concatenate([by_length, by_noise, *by_weight, by_own])

    gaps = [np.diff(np.unique(axis)) for axis in points[::size].T]
    shortest, longest = np.log([np.median(each) / 2 for each in gaps]), np.log([2 * each.sum() for each in gaps])
    extra, rng, lowest = outputs * (kind == "multitask"), np.random.default_rng(0), np.inf
    bounds = [*zip(shortest - 7, longest + 8, strict=True)] * terms + [(-20, 5)] * outputs
    bounds += [(-1e3, 1e3)] * (terms * outputs) + [(-25, 12)] * extra
    for _ in range(STARTS):
        lengths = rng.uniform(shortest, longest, (terms, dimension)).ravel()
        start = [*lengths, *rng.uniform(-7, 0, outputs), *rng.normal(size=terms * outputs), *rng.uniform(-4, 0, extra)]
        options = {"maxiter": 200, "ftol": 1e-6, "maxcor": 20}
        lowest = min(lowest, scipy.optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).fun)
    return -lowest - rows * np.log(targets.std(0) * np.sqrt(2 * np.pi)).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=2000, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="the number of problems")
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the dense search's results")
    options = parser.parse_args()
    known = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    records = defaultdict(list)
    for seed in range(options.first, options.first + options.count):
        problem = draw_problem(seed)
        if problem.kind not in options.kinds:
            continue
        if str(seed) not in known:
            known[str(seed)] = best_of_many(problem)
            if options.cache:
                options.cache.write_text(json.dumps(known))
        torch.manual_seed(seed)
        model, start = model_of(problem), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = ga.fit(model, progress=False)
        short = known[str(seed)] - result.log_likelihood
        for kind in (problem.kind, "all"):
            records[kind].append((short < 1, short, result.converged, result.evaluations, time.process_time() - start))
        if short >= 1:
            print(f"Seed {seed} ({problem.kind}, {problem.targets.shape}): {short:.1f} nats short", flush=True)
    print("| Kind | Problems | Within 1 nat | Worst, nats | Converged | Mean evaluations | Mean CPU time |")
    print("| --- " * 7 + "|")
    for kind in (*options.kinds, "all"):
        hits, shorts, converged, evaluations, seconds = np.array(records[kind]).T
        print(
            f"| {kind} | {len(hits)} | {hits.sum():.0f} | {shorts.max():.1f} | {converged.sum():.0f} "
            f"| {evaluations.mean():.0f} | {seconds.mean():.2f} s |"
        )


if __name__ == "__main__":
    main()
