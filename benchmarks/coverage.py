"""How well the default error bars cover fields that are hidden behind means: ``python -m benchmarks.coverage``.

The rival is the one best guess: a Matérn-3/2 with ARD and a learned noise, fitted with ``uncertainty=False``.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpytorch_affine as ga

from .fields import Case, cases


def noisy_weeks() -> Iterator[Case]:
    """The flow of the getting-started page, under 30 seeds. It is scored on totals of four weeks."""
    days = np.arange(140)
    flow = 20 + 5 * np.sin(days / 11)
    for seed in range(30):
        readings = np.random.default_rng(seed).normal(flow, 0.5).reshape(-1, 7).mean(-1)
        yield Case("totals", f"seed {seed}", flow, days // 7, readings, noisy=True)


def scores(case: Case, is_rival: bool) -> np.ndarray:
    """The coverage of the 95% intervals, the RMS error, the mean log density of the truth, and the seconds."""
    axes = [np.arange(length, dtype=float) for length in case.truth.shape]
    cells = ga.Grid(*axes) if len(axes) > 1 else axes[0]
    query = ga.maps.total(cells, cells // 28) if case.kind == "totals" else ga.AffineMap(cells)
    start = time.process_time()
    kernel = ScaleKernel(MaternKernel(1.5, ard_num_dims=len(axes))) if is_rival else None
    model = ga.ExactAffineGP(ga.maps.average(cells, case.zones), case.targets, kernel=kernel)
    ga.fit(model, uncertainty=not is_rival, progress=False)
    posterior = model(query)
    deviations = posterior.stddev.numpy()
    seconds, errors = time.process_time() - start, (posterior.mean - query.apply(case.truth)).numpy()
    densities = -((errors / deviations) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * deviations)
    return np.array([np.mean(abs(errors) < 1.96 * deviations), np.sqrt(np.mean(errors**2)), densities.mean(), seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["raster", "series", "smooth", "totals"])
    kinds, results = parser.parse_args().kinds, defaultdict(list)
    for case in (*cases(), *noisy_weeks()):
        if case.kind in kinds:
            ours, rival = scores(case, is_rival=False), scores(case, is_rival=True)
            results[case.kind + ", noisy" * (case.kind == "smooth" and case.noisy)].append([ours, rival])
            print(case.kind, case.name, len(case.targets), "noisy" * case.noisy, *ours.round(3), "|", *rival.round(3))
    print("| Fields | Fits | Mean coverage | Fits under 80% | Worst | Log score | Error | Time |")
    for kind, pairs in results.items():
        (covered, errors, densities, seconds), (theirs, their_errors, their_densities, their_seconds) = np.transpose(
            pairs, (1, 2, 0)
        )
        print(
            f"| {kind} | {len(pairs)} | {covered.mean():.1%} ({theirs.mean():.1%}) "
            f"| {np.mean(covered < 0.8):.0%} ({np.mean(theirs < 0.8):.0%}) | {covered.min():.0%} ({theirs.min():.0%}) "
            f"| {np.median(densities - their_densities):+.2f} | {np.median(errors / their_errors):.2f}× "
            f"| {np.median(seconds / their_seconds):.1f}× |"
        )


if __name__ == "__main__":
    main()
