"""Complex maps and targets, against NumPy's complex arithmetic and the same rows written as real ones."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.sparse
import torch
from gpytorch.means import ZeroMean
from scipy.sparse.linalg import aslinearoperator

import gpytorch_affine as ga

from .oracle import assert_close, gram, matern

GRID = ga.Grid(np.arange(4.0), np.arange(5.0))


def normal(*shape):
    return torch.randn(shape, dtype=torch.complex128).numpy()


def assert_same(actual, expected):
    assert_close(*(torch.view_as_real(torch.as_tensor(each).flatten()) for each in (actual, expected)))


FORMS = [
    np.asarray,
    torch.as_tensor,
    scipy.sparse.csr_array,
    lambda a: torch.as_tensor(a).to_sparse(),
    aslinearoperator,
]


@pytest.mark.parametrize("form", FORMS)
def test_posterior_is_that_of_real_and_imaginary_rows(form):
    matrix, offset, targets, noise, kernel = normal(6, 20), normal(6), normal(6), torch.rand(6), matern()
    targets[2] = np.nan
    model = ga.ExactAffineGP(
        ga.AffineMap(GRID, form(matrix), offset), targets, kernel=kernel, mean=ZeroMean(), noise=noise
    )
    kept = ~np.isnan(targets)
    rows, values = (torch.as_tensor(np.concatenate([a[kept].real, a[kept].imag])) for a in (matrix, targets - offset))
    prior = gram(kernel, GRID.points)
    gain = torch.linalg.solve(rows @ prior @ rows.T + noise[kept].repeat(2).diag(), rows @ prior).T
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each.eval()(GRID).mean, gain @ values)
    assert_close(model(GRID).covariance_matrix, prior - gain @ rows @ prior)
    asked = model(ga.AffineMap(GRID, matrix)).mean
    assert_same(torch.complex(*asked.chunk(2)), matrix @ (gain @ values).detach().numpy())


def test_algebra_is_complex_arithmetic():
    first, second, real, scale, values = normal(6, 20), normal(3, 6), normal(6, 20).real, normal(6), normal(20).real
    m, plain, y, z = ga.AffineMap(GRID, first), ga.AffineMap(GRID, real), first @ values, real @ values
    cases = [
        (second @ m, second @ y),
        (second.real @ m, second.real @ y),
        (m.then(aslinearoperator(second.real)), second.real @ y),
        (m.then(aslinearoperator(second)), second @ y),
        (second @ plain, second @ z),
        (scale * m / 2 - 1j, scale * y / 2 - 1j),
        (plain - m / scale, z - y / scale),
        (plain / scale.tolist(), z / scale),
        (plain + 1j * m.imag + 2j, z + 1j * y.imag + 2j),
        (m[[4, 1]], y[[4, 1]]),
        (ga.stack([m[:2], plain]), np.append(y[:2], z)),
    ]
    for actual, expected in cases:
        assert len(actual) == len(expected)
        assert_same(actual.apply(values), expected)


def test_a_complex_psf_keeps_the_grid_and_labels_are_matched():
    psf, image = normal(3, 2), normal(4, 5).real
    blur, blurred = ga.maps.convolve(GRID, psf), scipy.signal.convolve(image, psf, "valid")
    assert_same(blur.apply(image), blurred)
    assert_same(torch.complex(*ga.ExactAffineGP(blur, blurred).train_targets.chunk(2)), blurred)
    zones = (1 + 2j) * ga.maps.average([0.0, 1.0], ["a", "b"])
    assert ga.ExactAffineGP(zones, pd.Series({"b": 1 + 2j, "a": 3 + 4j})).train_targets.tolist() == [3, 1, 4, 2]


def test_outer_products_of_complex_maps():
    first, second, values = normal(2, 3), normal(4, 5), normal(3, 5).real
    for one, two in ((first, second), (first, second.real), (first.real, second)):
        product = ga.maps.outer(ga.AffineMap(ga.Grid(range(3)), one), ga.AffineMap(ga.Grid(range(5)), two))
        assert product.shape == (2, 4)
        assert_same(product.apply(values), expected := one @ values @ two.T)
        assert_same(torch.complex(*ga.ExactAffineGP(product, expected).train_targets.chunk(2)), expected)


def test_a_fit_recovers_a_signal_from_half_its_spectrum():
    steps = np.arange(32.0)
    truth, spectrum = 3 + np.sin(steps / 2.5), ga.AffineMap(ga.Grid(steps), np.fft.fft(np.eye(32)))[:9]
    model = ga.ExactAffineGP(spectrum, np.fft.fft(truth)[:9].astype(np.complex64), noise=0)
    assert ga.fit(model).converged
    assert (abs(model(steps).mean.numpy() - truth) < 4 * model(steps).stddev.numpy()).all()
    assert model(steps).stddev.max() < 0.2
    model.set_train_data(targets=np.fft.fft([truth, 2 * truth])[:, :9])
    assert_close(model(steps).mean.mean(-1), [truth.mean(), 2 * truth.mean()], 1e-5)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ga.AffineMap(GRID, normal(3, 7)), ValueError, "expected 20"),
        (lambda: ga.AffineMap(GRID, torch.nn.Parameter(torch.ones(1, 20) * 1j)), TypeError, "learned"),
        (lambda: ga.ExactAffineGP(GRID, torch.ones(20) * 1j), TypeError, "complex map"),
        (lambda: ga.ExactAffineGP(ga.AffineMap(GRID, normal(3, 20)), normal(4)), ValueError, r"expected \(3,\)"),
        (lambda: ga.maps.pool(1j * ga.AffineMap(GRID), 2), TypeError, "expected a Grid"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()
