"""What speeds up large models of A exp f: points that make up a lattice, and a search that begins on samples."""

import numpy as np
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._fit import linearised, samples
from gpytorch_affine._priors import lattices
from gpytorch_affine._priors.terms import pull_back

from .oracle import assert_close, matern
from .test_variational import frozen


def test_a_table_of_cells_is_read_as_its_grid(monkeypatch):
    rng, grid = np.random.default_rng(0), ga.Grid(np.arange(12.0), (np.arange(10) / 3**0.5).round(5))
    table = torch.cartesian_prod(*grid.given)[rng.permutation(120)[:90]]
    zones, totals, trend = (table[:, 0] // 2).long(), 1 + 9 * rng.random(6), rng.random(90)

    def answers():
        model = ga.PositiveAffineGP(ga.maps.total(table, zones), totals, noise=0, kernel=frozen(matern()), trend=trend)
        rates = [model.eval().rate(query) for query in (table, table[:3])]
        assert_close(model.observed.apply(rates[0].mean), torch.tensor(totals))
        (part,) = pull_back(model._terms(), model.observed.rows())[0].rows.parts
        return part.support, torch.cat([each for rate in rates for each in (rate.mean, rate.stddev)])

    _, expected = answers()
    monkeypatch.setattr(lattices, "_FEWEST_POINTS", 50)
    support, found = answers()
    assert isinstance(support, ga.Grid)
    assert_close(found, expected, 1e-4)
    assert expected.max() < 100 * totals.max()  # Six totals say next to nothing of the covariate's coefficient.


def test_a_search_on_samples_finds_the_same_peak(monkeypatch):
    rng, points = np.random.default_rng(0), np.arange(300.0)
    observed = ga.maps.total(points, points // 2)
    counts = rng.poisson(observed.apply(20 * np.exp(np.sin(points / 9))).numpy() * rng.lognormal(0, 0.3, 150))

    def fitted():
        model = ga.PoissonAffineGP(observed, counts, kernel=matern(), area_effect=True)
        return ga.fit(model, uncertainty=False)

    whole, sampled, on_sample = fitted(), [], linearised._LinearSample.log_likelihood
    for name, value in {"_LEAST_SECONDS": 0, "_FEWEST_ROWS": 50, "_MOST_ROWS": 50}.items():
        monkeypatch.setattr(samples, name, value)
    monkeypatch.setattr(linearised._LinearSample, "log_likelihood", lambda own: sampled.append(1) or on_sample(own))
    result = fitted()
    assert sampled and result.converged
    assert result.log_likelihood == pytest.approx(whole.log_likelihood, abs=0.3)


def test_slips_with_a_rate_are_named():
    rate = ga.PositiveAffineGP(ga.maps.total([0.0, 1.0, 2.0], [0, 0, 1]), [3.0, 1.0]).eval().rate([0.0, 1.0, 2.0])
    assert rate.icdf([[0.1], [0.9]]).shape == (2, 3)
    with pytest.raises(ValueError, match="first axis"):
        rate.icdf([0.1, 0.9])
    with pytest.raises(TypeError, match=r"sample\(\(5,\)\)"):
        rate.sample(5)
