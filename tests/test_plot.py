"""What the plots draw, read back from their artists."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from matplotlib import dates
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.sparse.linalg import aslinearoperator

import gpytorch_affine as ga

from .oracle import matern

LINE = np.linspace(0, 6, 13)
CELLS = ga.Grid(np.arange(6)[::-1] + 0.5)


def model_of(observed, targets, kernel=None):
    return ga.ExactAffineGP(observed, targets, kernel=kernel or matern(), noise=0.1)


def curve(model, points=LINE, **options):
    return ga.plot.curve(model, points, ax=Figure().subplots(), **options)


def field(posterior, grid, **options):
    return ga.plot.field(posterior, grid, axes=Figure().subplots(1, 2), **options)


def drawn(ax):
    """Each observation's lower end, upper end and level."""
    segments = [each for lines in ax.collections if isinstance(lines, LineCollection) for each in lines.get_segments()]
    spans = [(x0, x1, y) for (x0, y), (x1, _) in segments]
    return sorted(spans + [(x, x, y) for line in ax.lines[1:] for x, y in line.get_xydata()])


def test_the_curve_is_the_posterior_in_any_mode_and_order():
    model = model_of([1.0, 2.0], [3.0, 5.0])
    ax = curve(model, LINE[::-1], level=0.6826894921)
    assert model.training
    posterior = model.eval()(LINE)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[LINE, posterior.mean.detach()])
    band = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(band[1:14, 1], (posterior.mean - posterior.stddev).detach())


@pytest.mark.parametrize(
    "observed, targets, expected",
    [
        (2 * ga.maps.boxes([0, 1], [3, 2]) + 1, [5, 9], [(0, 3, 2), (1, 2, 4)]),
        (ga.maps.total(CELLS, [0, 0, 1, 1, 1, 0]), [6, np.nan], [(0, 1, 2), (4, 6, 2)]),
        (ga.maps.average([4, 0, 1, 2], [0, 1, 0, 0]), [6, 7], [(0, 0, 7), (1, 4, 6)]),
        (ga.AffineMap([0, 1, 2], aslinearoperator(np.array([[1.0, 3, 0], [1, 0, -1]]))), [8, 1], [(0, 1, 2)]),
        (ga.maps.difference(CELLS), np.ones(5), []),
        (
            [ga.maps.pool(CELLS, 3), ga.AffineMap(CELLS)[0], ga.maps.boxes([1], [2]), ga.AffineMap([4.0])],
            [[1, 2], [3], [4], [5]],
            [(0, 3, 2), (1, 2, 4), (3, 6, 1), (4, 4, 5), (5.5, 5.5, 3)],
        ),
    ],
)
def test_rows_are_drawn_over_their_supports(observed, targets, expected):
    np.testing.assert_allclose(drawn(curve(model_of(observed, targets))), expected, atol=1e-12)


def test_only_the_chosen_output_is_drawn():
    kernel = ga.AffineKernel(matern(), ga.Mixing([[1.0], [2.0]]))
    first, second = (ga.AffineMap([3.0], output=output) for output in (0, 1))
    both = model_of([1.0, 2.0], [[1, 2], [3, np.nan]], kernel)
    assert drawn(curve(both, output=1)) == [(1, 1, 2)]
    several = model_of([both.observed, first, second, first + second], [both.train_targets, [5], [6], [7]], kernel)
    assert drawn(curve(several, output=0)) == [(1, 1, 1), (2, 2, 3), (3, 3, 5)]
    with pytest.raises(ValueError, match="output="):
        curve(both)


def test_dates_are_drawn_as_dates_and_names_as_text():
    days = pd.date_range("2024-01-01", periods=4)
    grid = ga.Grid.from_xarray(xr.Dataset(coords={r"$\nonsense$": days}), time_unit="hours")
    for points in (grid, days, grid.points):
        ax = curve(model_of(ga.maps.pool(grid, 2), [1, 2]), points)
        np.testing.assert_array_equal(ax.lines[0].get_xdata(), days)
        assert drawn(ax)[0] == (dates.date2num(days[0]) - 0.5, dates.date2num(days[1]) + 0.5, 1)
    assert ax.get_xlabel() == r"$\nonsense$"
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize("dims", [("y", "x"), ("x", "y")])
@pytest.mark.parametrize("y", [[0, 1, 3], [3, 1, 0]])
def test_a_field_has_x_to_the_right_and_y_up(dims, y):
    grid = ga.Grid.from_xarray(xr.Dataset(coords={"y": y, "x": [10, 11]}), dims)
    posterior = model_of(grid.points_at({"x": 11, "y": [3, 0]}), [5, -5]).eval()(grid)
    axes = field(posterior, grid)
    mesh = axes[0].collections[0]
    row, column = np.unravel_index(mesh.get_array().argmax(), (3, 2))
    assert mesh.get_coordinates()[row : row + 2, column : column + 2].mean((0, 1)).tolist() == [11, 3]
    assert axes[1].collections[0].get_array()[row, column] == pytest.approx(posterior.stddev.min().item())
    assert (axes[0].get_xlim(), axes[0].get_ylim(), axes[0].get_xlabel()) == ((9.5, 11.5), (-0.5, 4), "x")


def test_calibration_draws_the_sorted_residuals_without_gaps():
    model = model_of(LINE, torch.randn(13).index_fill(0, torch.tensor(4), torch.nan))
    ax = ga.plot.calibration(model, ax=Figure().subplots())
    residuals = model.leave_one_out().standardised.sort().values[:12]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), residuals)
    assert f"{100 * (residuals.abs() < 1.96).double().mean():.3g}% of 12" in ax.get_title()


def test_bad_input_gets_a_message():
    grid = ga.Grid([0, 1], [0, 1])
    model = model_of(grid, torch.randn(4, 2), ga.AffineKernel(matern(), ga.Mixing([[1.0], [2.0]]))).eval()
    assert len(field(model(grid), grid, output=1)) == 2
    for call, message in [
        (lambda: field(model(grid), grid), "output="),
        (lambda: field(model(grid), CELLS), "two axes"),
        (lambda: field(model, grid), "expected a distribution"),
        (lambda: ga.plot.field(model(grid), grid, axes=Figure().subplots()), "expected 2"),
        (lambda: curve(model), "plot.field"),
        (lambda: ga.plot.calibration(model, level=95), "between 0 and 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_optional_packages_are_imported_only_in_functions():
    optional = {"geopandas", "matplotlib", "pandas", "pyproj", "shapely", "xarray"}
    for path in Path(ga.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body if path.name != "demo.py" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
                assert name.split(".")[0] not in optional, path


def test_counts_are_drawn_as_log_rates_and_rates_as_a_field():
    grid = ga.Grid(range(3), range(4))
    model = ga.PoissonAffineGP(ga.maps.total([0, 1], [0, 0], 50.0), [9])
    assert ga.plot.curve(model, [0, 1]).collections[-1].get_segments()[0][0, 1] == pytest.approx(np.log(0.095))
    rate = ga.PoissonAffineGP(ga.maps.total(grid, np.arange(12) // 6), [3, 9]).eval().rate(grid)
    assert np.allclose(ga.plot.field(rate, grid)[0].collections[0].get_array().ravel(), rate.mean)
    assert grid.to_xarray(rate)["std"].shape == (3, 4)


def test_field_slices_masks_and_limits_a_volume():
    days = pd.date_range("2024", periods=3)
    data = xr.DataArray(torch.randn(3, 4, 2).numpy(), {"time": days, "x": np.arange(4), "y": [5, 6]})
    grid, land = ga.Grid.from_xarray(data), data[0].drop_vars("time").T > 0
    posterior = model_of(grid, data).eval()(grid)
    options = {"mask": land, "vmin": -1, "vmax": (2, 3), "at": {"time": "2024-01-02"}}
    mean, deviation = (
        ax.collections[0] for ax in ga.plot.field(posterior, grid, axes=Figure().subplots(1, 2), **options)
    )
    assert np.array_equal(mean.get_array().filled(9), np.where(land, posterior.mean.view(3, 4, 2)[1].T, 9))
    assert mean.get_clim() == (-1, 2) and deviation.get_clim() == (deviation.get_array().min(), 3)
    for wrong, message in [({}, "`at`"), ({"at": {"z": 1}}, "axis 'z'"), ({"at": {1: 40}}, "within")]:
        with pytest.raises(ValueError, match=message):
            ga.plot.field(posterior, grid, **wrong)


def test_field_draws_three_outputs_in_colour():
    grid = ga.Grid(np.arange(2), np.arange(4))
    posterior = ga.ExactAffineGP(grid, torch.rand(2, 4, 3)).eval()(grid)
    ax, _ = ga.plot.field(posterior, grid, axes=Figure().subplots(1, 2), output="rgb", vmin=-1, vmax=2)
    assert np.allclose(ax.collections[0].get_array()[..., :3], (posterior.mean.view(2, 4, 3) + 1) / 3)
