"""Blurs of the grid's own shape and sinograms, against SciPy and scikit-image."""

import gpytorch
import numpy as np
import pytest
import scipy.signal
import torch
from skimage import transform

import gpytorch_affine as ga
from gpytorch_affine._covariances.algebra import terms_of
from gpytorch_affine._priors.terms import prior_covariance

from .oracle import assert_close, gram, matern


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("taps", [(3, 5), (4, 2), (1, 9)])
def test_same_convolution_is_scipys_and_reads_the_field_beyond_the_edge(taps, stride):
    grid, psf, scene = ga.Grid(5 - 0.5 * np.arange(6), np.arange(7)), torch.randn(taps).numpy(), torch.randn(26, 27)
    blur = ga.maps.convolve(grid, psf, stride, mode="same")
    assert blur.grid == ga.Grid(*(axis[::stride] for axis in grid.axes))
    y, x = blur.points.unbind(-1)
    expected = scipy.signal.convolve(scene, psf, "same")[10:16:stride, 10:17:stride]
    assert_close(blur.apply(scene[(20 - 2 * y).long(), (10 + x).long()]).view(blur.shape), expected.copy())


def test_same_convolution_of_a_filter_widens_the_field_under_it():
    grid, psf, scene = ga.Grid(np.arange(8), np.arange(12)), torch.randn(3, 3), torch.randn(12, 16)
    wide = ga.maps.convolve(ga.maps.pool(ga.Grid(np.arange(-2, 10), np.arange(-2, 14)), 2), psf)
    same = ga.maps.convolve(3 * ga.maps.pool(grid, 2) + 1, psf, mode="same")
    assert same.grid == wide.grid
    assert_close(same.apply(scene), 3 * wide.apply(scene) + psf.sum())


@pytest.mark.parametrize("shape", [(16, 16), (15, 15), (9, 14)])
def test_radon_is_scikit_images(shape):
    grid, angles = ga.Grid(7 - 0.5 * np.arange(shape[0]), 0.5 * np.arange(shape[1])), [0, 111.2, 42.5, 90, 333]
    image = np.pad(torch.rand(shape[0] - 2, shape[1] - 2), 1)
    expected = transform.radon(image, angles, circle=False)
    whole = ga.maps.radon(grid, angles, len(expected))
    assert_close(whole.apply(image).view(whole.shape), 0.5 * expected)
    y, x = np.indices(shape)
    image *= np.hypot(y - shape[0] // 2, x - shape[1] // 2) < min(shape) // 2 - 1
    disc = ga.maps.radon(grid, angles)
    assert_close(disc.apply(image).view(disc.shape), 0.5 * transform.radon(image, angles))


def test_radon_integrates_a_gaussian_on_oblong_cells_and_differentiates_its_angles():
    grid, angles = ga.Grid(np.arange(-40, 41) / 8, np.arange(-50, 51) / 10), torch.tensor([20.0, 75])
    offsets, (y, x) = torch.tensor([-0.33, 0.21, 1.0]), grid.points.unbind(-1)

    def sinogram(angles, offsets):
        return ga.maps.radon(grid, angles, offsets).apply(torch.exp(-((x - 1) ** 2) - y**2))

    expected = torch.pi**0.5 * torch.exp(-((offsets[:, None] - angles.deg2rad().cos()) ** 2))
    assert_close(sinogram(angles, offsets), expected.flatten(), 1e-2)
    assert torch.autograd.gradcheck(sinogram, (angles.requires_grad_(), offsets.requires_grad_()))


GRID = ga.Grid(np.arange(4), np.arange(6))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ga.maps.convolve(GRID, [[1]], mode="full"), ValueError, "mode is 'full'"),
        (lambda: ga.maps.convolve(ga.Grid([0], [0, 1]), np.ones((3, 3)), mode="same"), ValueError, "2 points"),
        (lambda: ga.maps.convolve(ga.maps.radon(GRID, [0, 9]), [[1, 1]], mode="same"), ValueError, "beyond"),
        (lambda: ga.maps.convolve(GRID, np.ones((3, 3)), mode="same").apply(np.ones((4, 6))), ValueError, "np.pad"),
        (lambda: ga.maps.radon(GRID.points, [0]), TypeError, "expected a Grid"),
        (lambda: ga.maps.radon(ga.Grid([0, 1, 3], [0, 1]), [0]), ValueError, "evenly spaced"),
        (lambda: ga.maps.radon(GRID, 30), ValueError, "angles has shape"),
        (lambda: ga.maps.radon(GRID, [0], 0), ValueError, "at least 1"),
        (lambda: ga.maps.radon(GRID, np.arange(9999), 999), ValueError, "memory limit"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with ga.settings.memory_limit(2**28), pytest.raises(error, match=message):
        build()


def test_the_terms_of_a_kernel_share_one_pass_over_many_rays():
    grid, kernel = ga.Grid(np.arange(40), np.arange(40)), matern(0.5, 4.0) + gpytorch.kernels.RBFKernel()
    observed = ga.maps.radon(grid, np.arange(0, 180, 3))
    matrix, vectors, rows = observed.matrix.to_dense(), torch.randn(len(observed), 2), observed.rows()
    covariance, dense = prior_covariance(kernel, rows, rows), matrix @ gram(kernel, grid.points) @ matrix.T
    assert len(terms_of(covariance)) == 1
    assert_close(covariance._matmul(vectors), dense @ vectors)
    assert_close(covariance.to_dense(), dense)
