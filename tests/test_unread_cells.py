"""Cells that nothing reads may hold NaN, and NaN that is read shows."""

import gpytorch
import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import nn

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern

GRID = ga.Grid(np.arange(6), np.arange(8))
CROSS = np.array([[0, 1, 0], [1, 1e-30, 2], [0, 1, 0]])
BAND = np.eye(48)[::5] - np.eye(48, k=1)[::5]


@pytest.mark.parametrize(
    "m",
    [
        ga.maps.pool(GRID, 2),
        ga.maps.convolve(GRID, CROSS),
        ga.maps.pool(ga.maps.convolve(GRID, nn.Parameter(torch.tensor(CROSS))), 2)[1:] + 1,
        ga.maps.difference(ga.Grid(np.arange(6) ** 2, np.arange(8))),
        ga.maps.average(GRID, np.arange(48) // 6, np.arange(48) > 0),
        ga.maps.rays(GRID, [[-0.5, -0.5], [0, 0], [3, 0]], [[5.5, 5.5], [0, 7], [3, 7]]),
        ga.stack([ga.AffineMap(GRID, BAND), ga.maps.pool(GRID, 2)]),
        ga.AffineMap(GRID, scipy.sparse.linalg.aslinearoperator(BAND)),
    ],
)
def test_apply_shows_only_the_nan_that_a_row_reads(m):
    values, matrix = torch.randn(2, 48), ga._matrices.algebra.explicit(m.matrix).to_dense().detach()
    gaps = torch.zeros(2, 48, dtype=torch.bool)
    gaps[0, [0, 19]], gaps[1, 1] = True, True
    expected = (values @ matrix.T + m.offset).masked_fill((gaps[:, None] & (matrix != 0)).any(-1), torch.nan)
    assert expected.isnan().any() and not expected.isnan().all()
    torch.testing.assert_close(m.apply(values.masked_fill(gaps, torch.nan)), expected, equal_nan=True)


class Covariate(gpytorch.means.Mean):
    """A learned multiple of a height, which has the value `sea` in the first two columns."""

    def __init__(self, sea):
        super().__init__()
        self.sea, self.slope = sea, nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.slope * torch.where(x[..., 1] < 1.5, self.sea, 2 + x.sum(-1).sin())


def priors(role, sea):
    function = Covariate(sea).requires_grad_(role != "trend")
    return {
        "trend": {"kernel": matern(), "trend": function},
        "mean": {"kernel": matern(), "mean": function},
        "shift": {"kernel": matern(), "mean": ga.AffineMean(constant(1), ga.Pointwise(shift=function))},
        "scale": {"kernel": ga.AffineKernel(matern(), ga.Pointwise(function)), "mean": constant(1)},
    }[role]


@pytest.mark.parametrize("side, route", [(8, "auto"), (8, "fft"), (34, "auto")])
@pytest.mark.parametrize("role", ["trend", "mean", "shift", "scale"])
def test_a_function_may_be_nan_where_only_gaps_read_it(role, side, route):
    grid = ga.Grid(np.arange(side), np.arange(side))
    targets, land = torch.randn(side // 2, side // 2), grid.points[:, 1] > 1.5
    targets[:, 0] = torch.nan
    gappy, filled = (ga.ExactAffineGP(ga.maps.pool(grid, 2), targets, **priors(role, sea)) for sea in (torch.nan, 5.0))
    with ga.settings.covariance_route(route):
        densities = [each.likelihood(each(each.observed)).log_prob(each.train_targets) for each in (gappy, filled)]
        assert_close(*densities)
        for density in densities:
            density.backward()
        for first, second in zip(gappy.parameters(), filled.parameters(), strict=True):
            torch.testing.assert_close(first.grad, second.grad)
        actual, expected = gappy.eval()(grid), filled.eval()(grid)
        assert actual.mean[~land].isnan().all()
        assert_close(actual.mean[land], expected.mean[land])
        assert_close(actual.variance[land], expected.variance[land])
        assert gappy(grid.points[land][:50]).rsample().isfinite().all()


@pytest.mark.parametrize("kind", [ga.VariationalAffineGP, ga.PoissonAffineGP])
@pytest.mark.parametrize("role", ["mean", "scale"])
def test_a_bound_is_the_same_whatever_gaps_read(kind, role):
    targets, inducing = torch.randint(9, (3, 4)).double(), GRID.points[GRID.points[:, 1] > 4]
    targets[:, 0] = torch.nan
    models = [kind(ga.maps.pool(GRID, 2), targets, inducing=inducing, **priors(role, sea)) for sea in (torch.nan, 5.0)]
    first, second = (torch.autograd.grad(model.elbo(), [*model.parameters()]) for model in models)
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("role", ["trend", "mean", "shift", "scale"])
def test_fit_is_the_same_whatever_gaps_read(role):
    targets = torch.randn(3, 4)
    targets[:, 0] = torch.nan
    models = [
        ga.ExactAffineGP(ga.maps.pool(GRID, 2), targets, noise=0.1, **priors(role, sea)) for sea in (torch.nan, 5.0)
    ]
    first, second = (ga.fit(model, uncertainty=False, progress=False).log_likelihood for model in models)
    assert first == pytest.approx(second, abs=0.01)


def test_a_trend_must_be_known_where_a_target_reads_it():
    with pytest.raises(ValueError, match="NaN or infinite in the row at index 0, 4, 8"):
        ga.ExactAffineGP(ga.maps.pool(GRID, 2), torch.randn(12), **priors("trend", torch.nan))
    model = ga.ExactAffineGP([[0, 2], [0, 3]], [1, 2], **priors("trend", torch.nan))
    with pytest.raises(ValueError, match="NaN or infinite in the row"):
        model.get_fantasy_model([[0, 0]], [1])
