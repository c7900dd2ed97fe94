"""boxes, pool, convolve, difference and rays against NumPy, SciPy and closed forms."""

import numpy as np
import pytest
import scipy.signal
import torch

import gpytorch_affine as ga

from .oracle import assert_close

SHAPES = [(12,), (12, 8), (6, 4, 8)]


def uneven_grid(shape):
    return ga.Grid(*((-1) ** axis * (0.5 + torch.rand(length)).cumsum(0) for axis, length in enumerate(shape)))


def check_values(m, values, expected):
    """Through products, the transpose and the explicit entries."""
    assert m.shape == expected.shape
    assert_close(m.apply(values), expected.ravel().copy())
    assert_close(m.matrix.to_dense() @ torch.as_tensor(values).flatten(), expected.ravel().copy())
    assert ga.check_adjoint(m.matrix) < 1e-12


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("stride", [1, 2])
def test_convolve_pool_and_difference(shape, stride):
    grid, values, psf = uneven_grid(shape), torch.randn(shape).numpy(), torch.randn((3, 2, 4)[: len(shape)]).numpy()
    every = (slice(None, None, stride),) * len(shape)
    check_values(ga.maps.convolve(grid, psf, stride), values, scipy.signal.convolve(values, psf, "valid")[every])
    blocks = values.reshape([part for length in shape for part in (length // 2, 2)])
    pooled = blocks.mean(tuple(range(1, blocks.ndim, 2)))
    check_values(ga.maps.pool(grid, 2), values, pooled)
    check_values(ga.maps.difference(grid, -1), values, np.diff(values) / np.diff(grid.axes[-1].numpy()))
    slopes = np.diff(pooled) / np.diff(grid.axes[-1].view(-1, 2).mean(-1).numpy())
    check_values(ga.maps.difference(ga.maps.pool(grid, 2), -1), values, slopes)


def test_maps_on_lattices_chain():
    grid, values = ga.Grid(np.arange(10), np.arange(14)), torch.randn(10, 14)
    blur = ga.maps.convolve(grid, torch.randn(3, 3))
    expected = blur.apply(values).view(4, 2, 6, 2).mean((1, 3)).flatten()
    pooling = ga.maps.pool(blur.grid, 2)
    assert blur.grid == ga.Grid(np.arange(1, 9), np.arange(1, 13))
    for chained in (ga.maps.pool(blur, 2), pooling @ blur, pooling.matrix @ blur):
        assert_close(chained.apply(values), expected)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_boxes_integrate_polynomials_and_differentiate_their_bounds(dimension):
    lower = torch.rand(4, dimension, requires_grad=True)
    upper = lower.detach() + torch.rand(4, dimension)
    means = ga.maps.boxes(lower, upper, nodes=2)
    actual, expected = means.apply((means.points**3).prod(-1)), ((upper**4 - lower**4) / (upper - lower) / 4).prod(-1)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.sum(), lower)[0] for each in (actual, expected)))


@pytest.mark.parametrize("shape", SHAPES)
def test_rays_match_a_fine_sum_along_each_segment(shape):
    grid, values = uneven_grid(shape), torch.randn(shape)
    low, high = grid.points.amin(0), grid.points.amax(0)
    start, end = (low - 1.5 + (high - low + 3) * torch.rand(30, len(shape)) for _ in range(2))
    end[0, 1:], end[1] = start[0, 1:], start[1]
    samples = start[:, None] + ((torch.arange(40_000) + 0.5) / 40_000)[:, None] * (end - start)[:, None]
    cells, inside = [], True
    for axis, positions in zip(grid.axes, samples.unbind(-1), strict=True):
        cells.append((positions[..., None] - axis).abs().argmin(-1))
        edges = sorted([1.5 * axis[0] - 0.5 * axis[1], 1.5 * axis[-1] - 0.5 * axis[-2]])
        inside = inside & (positions > edges[0]) & (positions < edges[1])
    expected = (values[tuple(cells)] * inside).mean(-1) * (end - start).norm(dim=-1)
    assert_close(ga.maps.rays(grid, start, end).apply(values), expected, 1e-3)


def test_rays_along_faces_and_through_corners_count_once():
    lengths = ga.maps.rays(ga.Grid([0, 1, 2], [2, 1, 0]), [[0.5, -9], [-9, -9]], [[0.5, 9], [9, 9]]).apply(np.ones(9))
    assert_close(lengths, [3, 3 * 2**0.5])


GRID = ga.Grid(np.arange(4), np.arange(6))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ga.maps.pool(GRID, 4), ValueError, "does not divide"),
        (lambda: ga.maps.pool(GRID, 1.5), ValueError, "whole number"),
        (lambda: ga.maps.pool(GRID.points, 2), TypeError, "expected a Grid"),
        (lambda: ga.maps.convolve(GRID, np.ones(3)), ValueError, "one dimension for each axis"),
        (lambda: ga.maps.convolve(GRID, np.ones((5, 5))), ValueError, "no longer"),
        (lambda: ga.maps.convolve(GRID, [[np.nan]]), ValueError, "psf is NaN"),
        (lambda: ga.maps.convolve(GRID, [[1]], stride=0), ValueError, "at least 1"),
        (lambda: ga.maps.difference(GRID, 2), ValueError, "axis is 2"),
        (lambda: ga.maps.boxes([0, 2], [1, 1]), ValueError, r"below lower at index \[1, 0\]"),
        (lambda: ga.maps.boxes([0, 2], [1]), ValueError, "shapes"),
        (lambda: ga.maps.boxes(np.zeros((9, 9)), np.ones((9, 9)), 20), ValueError, "fewer nodes"),
        (lambda: ga.maps.rays(GRID, np.zeros((2, 3)), np.ones((2, 3))), ValueError, r"expected \(R, 2\)"),
        (lambda: ga.maps.rays(GRID, np.zeros((2, 2)), np.ones((3, 2))), ValueError, "2 starts and 3 ends"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("axis", [0.1 * np.arange(7), 50.07 - 0.01 * np.arange(7), 0.1 * np.arange(7) ** 1.5])
def test_a_ray_on_a_face_is_shared_and_counts_in_full_on_the_border(axis, dtype):
    faces = np.r_[1.5 * axis[0] - 0.5 * axis[1], (axis[1:] + axis[:-1]) / 2, 1.5 * axis[-1] - 0.5 * axis[-2]]
    shares = (np.eye(7)[[0, *range(7)]] + np.eye(7)[[*range(7), 6]]) / 2
    places = np.stack(np.meshgrid(faces, faces, indexing="ij"), -1).reshape(-1, 2).astype(dtype)
    start, end = (np.insert(np.nextafter(places, way), 1, way, 1) for way in (dtype(-99), dtype(99)))
    solid = ga.maps.rays(ga.Grid(axis.astype(dtype), [0, 2], axis.astype(dtype)), start, end)
    assert_close(solid.matrix.to_dense(), np.einsum("ai,j,bk->abijk", shares, [2, 2], shares).reshape(64, -1), 1e-6)
    flat = ga.maps.rays(ga.Grid([0, 2], axis), start[:8, 1:], end[:8, 1:])
    assert_close(flat.matrix.to_dense(), np.tile(2 * shares, 2), 1e-6)


def test_a_ray_through_corners_reads_no_cell_that_it_only_touches():
    diagonal = ga.maps.rays(ga.Grid(0.1 * np.arange(30), 0.3 * np.arange(30)), [[-0.05, -0.15]], [[2.95, 8.85]])
    assert torch.equal(diagonal.matrix.to_dense().view(30, 30) > 0, torch.eye(30) > 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda grid: ga.maps.rays(grid, [[0, 0]], [[9, 9]]),
        lambda grid: ga.maps.average(grid, np.broadcast_to(0, grid.shape)),
        lambda grid: ga.maps.pool(grid, 2),
        lambda grid: ga.maps.convolve(grid, np.ones((3, 3))),
        ga.maps.difference,
    ],
)
def test_builders_keep_to_the_memory_limit(build):
    with ga.settings.memory_limit(2**20), pytest.raises(ValueError, match="memory limit"):
        build(ga.Grid(np.arange(1000), np.arange(1000)))
