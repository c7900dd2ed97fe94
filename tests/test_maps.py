"""Grids, maps, their algebra, and groups."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_affine as ga
from gpytorch_affine._matrices.sparse import Sparse

from .oracle import assert_close, assert_same_gradients, gram, matern
from .test_operator import MATRICES, sparse_values


def test_grid_points_vary_fastest_along_the_last_axis():
    grid = ga.Grid(np.arange(3)[::-1], [0.5, 1.5])
    assert grid.shape == (3, 2)
    assert grid.points.tolist() == [[2, 0.5], [2, 1.5], [1, 0.5], [1, 1.5], [0, 0.5], [0, 1.5]]


OPERATIONS = ["multiply", "sparse", "scale", "shift", "add", "subtract", "rows", "stack"]


@pytest.mark.filterwarnings("ignore:Sparse")
@given(st.lists(st.sampled_from(OPERATIONS), max_size=4), st.integers(0, 10**6))
def test_map_algebra_matches_dense_algebra(operations, seed):
    """Every map is mirrored by a dense matrix on all points: a grid's, followed by two scattered sets."""
    torch.manual_seed(seed)
    supports = [ga.Grid([0.0, 0.4, 0.8], [1.0, 0.5]), torch.rand(6, 2), torch.rand(6, 2)]
    learned = torch.nn.Parameter(torch.tensor(1.5))

    def leaf(rows):
        which, values = int(torch.randint(3, ())), sparse_values(rows, 6)
        convert = list(MATRICES.values())[torch.randint(len(MATRICES), ())]
        return (
            ga.AffineMap(supports[which], convert(values), 1),
            values @ torch.eye(18)[6 * which :][:6],
            torch.ones(rows),
        )

    m, a, b = leaf(4)
    for operation in operations:
        other, c, d = leaf(len(m))
        mix, scale, rows = sparse_values(5, len(m)), torch.randn(len(m)), torch.randint(len(m), (3,))
        m, a, b = {
            "multiply": lambda: (mix.numpy() @ m, mix @ a, mix @ b),  # noqa: B023
            "sparse": lambda: (scipy.sparse.csr_array(mix.numpy()) @ m, mix @ a, mix @ b),  # noqa: B023
            "scale": lambda: (scale * m * learned, learned * scale[:, None] * a, learned * scale * b),  # noqa: B023
            "shift": lambda: (2 - m / 4, -a / 4, 2 - b / 4),  # noqa: B023
            "add": lambda: (m + other, a + c, b + d),  # noqa: B023
            "subtract": lambda: (m - other, a - c, b - d),  # noqa: B023
            "rows": lambda: (m[rows], a[rows], b[rows]),  # noqa: B023
            "stack": lambda: (ga.stack([m, other]), torch.cat([a, c]), torch.cat([b, d])),  # noqa: B023
        }[operation]()

    points, kernel = torch.cat([supports[0].points, *supports[1:]]), matern()
    assert len(m) == len(a)
    assert_close(m.apply(m.points.prod(-1).cos()), a @ points.prod(-1).cos() + b)
    prior = ga.ExactAffineGP(points, torch.zeros(18), kernel=kernel)(m)
    expected, inputs = a @ gram(kernel, points) @ a.T, [learned, *kernel.parameters()]
    assert_close(prior.mean, b)
    assert_close(prior.variance, expected.diagonal())
    assert_same_gradients(prior.covariance_matrix + 0 * learned, expected, inputs)


def test_derived_maps_follow_parameters_and_ignore_later_changes_to_arrays():
    matrix, weights = torch.nn.Parameter(torch.ones(1, 2)), np.ones((2, 1))
    derived, fixed = (weights @ ga.AffineMap([0, 1], matrix))[1], ga.AffineMap([0], weights)
    matrix.data.mul_(3), weights.fill(7)
    assert derived.apply([1, 1]).tolist() == [6]
    assert fixed.apply([1]).tolist() == [1, 1]
    assert list(derived.parameters()) == [matrix]


@pytest.mark.parametrize(
    ("groups", "labels"),
    [
        (torch.tensor([7, 2, -1, 7]), [2, 7]),
        (np.array([7.0, 2.0, np.nan, 7.0], np.float32), [2, 7]),
        (np.ma.array([7, 2, 255, 7], np.uint8, mask=[0, 0, 1, 0]), [2, 7]),
        ([7, 2, None, 7], [2, 7]),
        (["b", "a", np.nan, "b"], ["a", "b"]),
        (pd.Series([7, 2, None, 7], dtype="Int64"), [2, 7]),
        (pd.Series(["b", "a", None, "b"], dtype="string"), ["a", "b"]),
        (pd.Categorical(["b", "a", None, "b"], categories=["c", "b", "a"]), ["a", "b"]),
        (pd.PeriodIndex(["2021", "2020", None, "2021"], freq="Y"), list(pd.PeriodIndex(["2020", "2021"], freq="Y"))),
    ],
)
def test_labels_as_users_hold_them(groups, labels):
    points, values, weights = pd.DataFrame({"x": [0, 1, 2, 3]}), [1.0, 10.0, 100.0, 5.0], [1, 2, np.nan, 3]
    assert ga.maps.total(points, groups).labels.tolist() == labels
    assert ga.maps.total(points, groups).apply(values).tolist() == [10, 6]
    assert ga.maps.average(points, groups, weights).apply(values).tolist() == [10, 4]
    assert ga.maps.average(points, groups)[-1].labels.tolist() == labels[1:]


def test_groups_and_values_may_be_rasters():
    zones = ga.maps.average(ga.Grid([0, 1], [0, 1, 2]), [[0, 0, 1], [1, 1, 1]])
    assert zones.apply(np.arange(12).reshape(2, 2, 3)).tolist() == [[0.5, 3.5], [6.5, 9.5]]


GRID = ga.Grid([0, 1], [0, 1, 2])
LINE = ga.AffineMap([0.0, 1.0])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ga.Grid([0, 2, 1]), ValueError, "out of order at index 1"),
        (lambda: ga.Grid(np.zeros((2, 2))), ValueError, "not a meshgrid"),
        (lambda: ga.AffineMap([0.0], np.ones((1, 1), "m8[D]")), TypeError, "Choose a unit"),
        (lambda: ga.AffineMap([[0, 1], [2]]), ValueError, "unequal length"),
        (lambda: ga.AffineMap([0, np.nan]), ValueError, "points is NaN or infinite at index 1"),
        (lambda: ga.AffineMap([0, 1, 2], np.ones((3, 2))), ValueError, "expected 3 columns.*Transpose"),
        (lambda: ga.AffineMap([0, 1], offset=[1, 2, 3]), ValueError, "offset has shape"),
        (lambda: LINE + LINE[0], ValueError, "2 and 1 rows"),
        (lambda: LINE * LINE, TypeError, "not affine"),
        (lambda: LINE / 0, ValueError, "infinite"),
        (lambda: LINE[2], IndexError, "out of range"),
        (lambda: LINE.apply([1, 2, 3]), ValueError, "values has shape"),
        (lambda: ga.stack([LINE, GRID]), ValueError, r"\[1, 2\] coordinates"),
        (lambda: ga.stack([]), ValueError, "at least one"),
        (lambda: ga.maps.total(GRID, np.zeros((3, 2))), ValueError, "transpose"),
        (lambda: ga.maps.total([0, 1], [1, "a"]), TypeError, "mixes labels"),
        (lambda: ga.maps.total([0, 1], [0, 0], [1, np.nan]), ValueError, "weights is NaN"),
        (lambda: ga.maps.average([0, 1], ["a", "b"], [1, 0]), ValueError, "group 'b' add up to 0"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_scales_and_shifts_are_matched_by_label():
    totals, series = ga.maps.total([0, 1], ["a", "b"]), pd.Series({"b": 1.0, "a": 2.0})
    for combined, expected in (
        (totals * series, [6, 5]),
        (series * totals, [6, 5]),
        (series - totals / series, [0.5, -4]),
    ):
        assert combined.apply([3.0, 5.0]).tolist() == expected


def test_transposed_products_follow_values_that_change_in_place():
    matrix, vectors = Sparse.diagonal_of(torch.ones(3)), torch.ones(3, 1)
    assert matrix._t_matmul(vectors).sum() == 3
    matrix.values.mul_(2)
    assert matrix._t_matmul(vectors).sum() == 6
