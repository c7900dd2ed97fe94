"""Inverse problems on grids."""

from functools import partial

import gpytorch
import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import skimage.data
import torch
from gpytorch import kernels
from linear_operator.operators import KroneckerProductLinearOperator
from scipy.spatial import KDTree

import gpytorch_affine as ga

from .harness import Workload, step

LENGTHSCALES, OUTPUTSCALE, NOISE = np.array([20.0, 35.0]), 1.5, 0.01


def log_scale():
    return gpytorch.constraints.Positive(torch.exp, torch.log)


def model_for(observed, targets, base, lengthscale, outputscale=OUTPUTSCALE, noise=NOISE):
    """A zero-mean model whose raw parameters are logarithms, as the rivals' are."""
    base = base(ard_num_dims=2, lengthscale_constraint=log_scale())
    kernel = kernels.ScaleKernel(base, outputscale_constraint=log_scale())
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=log_scale())
    base.lengthscale, kernel.outputscale, likelihood.noise = map(torch.tensor, (lengthscale, outputscale, noise))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=gpytorch.means.ZeroMean(), likelihood=likelihood)
    return model.to(torch.get_default_device())


def our_step(model):
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return step(lambda: objective(model(model.observed), model.train_targets), model.covar_module, model.likelihood)


def our_posterior(model, grid, variance=True):
    def run():
        field = model.train().eval()(grid)
        return (field.mean, field.variance) if variance else (field.mean,)

    return run


def zone_data(shape, count):
    random, cells = np.random.default_rng(0), np.indices(shape).reshape(2, -1).T
    return KDTree(cells[random.choice(len(cells), count, replace=False)]).query(cells)[1], random.normal(size=count)


def our_zones(shape, count, predict):
    grid, (labels, targets) = ga.Grid(*map(np.arange, shape)), zone_data(shape, count)
    model = model_for(ga.maps.average(grid, labels), targets, partial(kernels.MaternKernel, 1.5), LENGTHSCALES)
    return our_posterior(model, grid) if predict else our_step(model)


def matern_spectra(shape, lengthscales, outputscale):
    """The spectra of a Matérn-3/2 on the doubled grid, and of its derivatives to the log lengthscales."""
    lags = np.meshgrid(*(np.minimum(np.arange(2 * n), 2 * n - np.arange(2 * n)) for n in shape), indexing="ij")
    squares = [3 * (lag / lengthscale) ** 2 for lag, lengthscale in zip(lags, lengthscales, strict=True)]
    r = np.sqrt(sum(squares))
    return [scipy.fft.rfft2(outputscale * factor * np.exp(-r), workers=2).real for factor in (1 + r, *squares)]


def transform(fields, shape):
    return scipy.fft.rfft2(fields.reshape(-1, *shape), [2 * n for n in shape], workers=2)


def transform_back(spectra, shape):
    return scipy.fft.irfft2(spectra, workers=2)[:, : shape[0], : shape[1]].reshape(len(spectra), -1)


def scipy_zones(shape, count, predict):
    """Whole-grid FFTs. The rows' spectra do not depend on the kernel, so they are computed once, untimed."""
    labels, targets = zone_data(shape, count)
    matrix = scipy.sparse.csr_array((1 / np.bincount(labels)[labels], (labels, np.arange(len(labels)))))
    chunks = [slice(start, start + 10) for start in range(0, count, 10)]
    rows = [transform(matrix[chunk].toarray(), shape) for chunk in chunks]

    def run():
        spectrum, *derivatives = matern_spectra(shape, LENGTHSCALES, OUTPUTSCALE)
        cross = np.concatenate([transform_back(each * spectrum, shape) for each in rows])
        signal = np.stack([matrix @ field for field in cross])
        factor = scipy.linalg.cholesky(signal + NOISE * np.eye(count), lower=True)
        weights = scipy.linalg.cho_solve((factor, True), targets)
        if predict:
            mean = weights @ cross
            white = scipy.linalg.blas.dtrsm(1.0, factor, cross.T, side=1, lower=1, trans_a=1, overwrite_b=1)
            return mean, OUTPUTSCALE - np.einsum("ij,ij->i", white, white)
        value = -0.5 * (targets @ weights + count * np.log(2 * np.pi)) - np.log(factor.diagonal()).sum()
        grad = 0.5 * (np.outer(weights, weights) - scipy.linalg.cho_solve((factor, True), np.eye(count)))
        # One more transform for each row gives the gradient to the spectrum, which serves all lengthscales.
        pulled = sum(
            np.einsum("ijk,ijk->jk", transform(grad[chunk] @ matrix, shape).view(float), each.view(float))
            for chunk, each in zip(chunks, rows, strict=True)
        )
        pulled = pulled[:, ::2] + pulled[:, 1::2]
        pulled[:, 1:-1] *= 2
        by_length = [(pulled * each).sum() / (4 * len(labels)) for each in derivatives]
        return value / count, np.array([(grad * signal).sum(), *by_length, NOISE * grad.trace()]) / count

    return run


def our_pooling(shape, predict):
    grid, targets = ga.Grid(*map(np.arange, shape)), torch.randn(shape[0] // 4, shape[1] // 4)
    model = model_for(ga.maps.pool(grid, 4), targets, kernels.RBFKernel, LENGTHSCALES)
    return our_posterior(model, grid) if predict else our_step(model)


def stock_pooling(shape):
    targets = torch.randn(shape[0] // 4, shape[1] // 4).flatten()
    logs = torch.nn.ParameterList([torch.tensor([OUTPUTSCALE, *LENGTHSCALES, NOISE]).log()])
    squares = [(torch.arange(n)[:, None] - torch.arange(n)).double().square() for n in shape]

    def loss():
        scale, *lengthscales, noise = logs[0].exp()
        first, second = (
            torch.exp(each * (-0.5 / length**2)).view(len(each) // 4, 4, -1, 4).mean((1, 3))
            for each, length in zip(squares, lengthscales, strict=True)
        )
        covariance = KroneckerProductLinearOperator(scale * first, second).add_diagonal(noise)
        return gpytorch.distributions.MultivariateNormal(0 * targets, covariance).log_prob(targets) / len(targets)

    return step(loss, logs)


BLUR = {"lengthscale": [12.0, 12.0], "outputscale": 0.08, "noise": 1e-4}


def blur_data(shape, missing=0.0, radius=4):
    image = np.kron(skimage.data.camera() / 255 - 0.5, np.ones([max(2, max(shape) // 512)] * 2))
    step_size = len(image) // max(shape)
    psf = np.hypot(*np.indices([2 * radius + 1] * 2) - radius) <= radius
    grid, random = ga.Grid(*map(np.arange, shape)), np.random.default_rng(0)
    observed = ga.maps.convolve(grid, psf / psf.sum())
    observed = observed[random.random(len(observed)) >= missing] if missing else observed
    blurred = observed.apply(image[::step_size, ::step_size][: shape[0], : shape[1]]).numpy()
    return grid, psf / psf.sum(), observed, blurred + BLUR["noise"] ** 0.5 * random.normal(size=len(blurred))


def our_deblurring(shape, missing=0.0, call="mean", radius=4):
    grid, _, observed, targets = blur_data(shape, missing, radius)
    model = model_for(observed, targets, partial(kernels.MaternKernel, 1.5), **BLUR)
    return our_step(model) if call == "step" else our_posterior(model, grid, variance=call == "variance")


def plain_deblurring(shape, radius=4):
    """SciPy's CG to the same tolerance, with blur, kernel and blur merged into one FFT product."""
    _, psf, observed, targets = blur_data(shape, radius=radius)
    blur, seen = scipy.fft.rfft2(psf, [2 * n for n in shape]), tuple(slice(2 * radius, n) for n in shape)

    def convolve(values, spectrum):
        padded = np.zeros([2 * n for n in shape])
        padded[seen] = values.reshape(observed.shape)
        return scipy.fft.irfft2(scipy.fft.rfft2(padded, workers=2) * spectrum, workers=2)

    def run():
        spectrum = matern_spectra(shape, BLUR["lengthscale"], BLUR["outputscale"])[0]
        merged = spectrum * np.abs(blur) ** 2
        product = scipy.sparse.linalg.LinearOperator(
            (len(targets),) * 2, lambda v: convolve(v, merged)[seen].ravel() + BLUR["noise"] * v
        )
        weights, _ = scipy.sparse.linalg.cg(product, targets, rtol=ga.settings.cg_tolerance.value())
        return (convolve(weights, spectrum * blur.conj())[: shape[0], : shape[1]],)

    return run


def loosely(side):
    return ga.settings.cg_tolerance(1e-6)(side((256, 256), radius=3))


def tall(rows):
    places = torch.stack([torch.arange(rows).repeat(3), torch.randint(100, (3 * rows,))])
    matrix = torch.sparse_coo_tensor(places, torch.randn(3 * rows), check_invariants=False)
    model = model_for(
        ga.AffineMap(100 * torch.rand(100, 2), matrix), torch.randn(rows), kernels.MaternKernel, LENGTHSCALES
    )
    return our_step(model)


def zones(shape, count, predict, target, rival=True):
    name = f"Zones: {shape[0]} × {shape[1]} in {count:,}, {'mean and variances' if predict else 'step'}"
    ours, theirs = (partial(side, shape, count, predict) for side in (our_zones, scipy_zones))
    return Workload(name, target, ours, theirs if rival else None)


WORKLOADS = [
    *(zones(shape, 500, False, "3×, under 0.5 GB") for shape in ((256, 256), (180, 360))),
    *(zones(shape, 500, True, "2×") for shape in ((256, 256), (360, 180))),
    zones((810, 810), 500, False, "", rival=False),
    *(
        Workload(f"Pooling: {a} × {b}, step", "1×", partial(our_pooling, (a, b), False), partial(stock_pooling, (a, b)))
        for a, b in ((1024, 1024), (640, 1600))
    ),
    Workload("Pooling: 1024 × 1024, mean and variances", "under 1 GB", partial(our_pooling, (1024, 1024), True)),
    *(
        Workload(
            f"Deblurring: {a} × {b}, mean", "15×", partial(our_deblurring, (a, b)), partial(plain_deblurring, (a, b))
        )
        for a, b in ((256, 256), (200, 330))
    ),
    Workload(
        "Deblurring: 256 × 256, radius 3, mean to 1e-6",
        "20×",
        *(partial(loosely, side) for side in (our_deblurring, plain_deblurring)),
    ),
    Workload("Deblurring: 1024 × 1024, mean", "under 2 GB", partial(our_deblurring, (1024, 1024))),
    Workload("Deblurring: 256 × 256, 20% missing, mean", "", partial(our_deblurring, (256, 256), 0.2)),
    Workload("Deblurring: 256 × 256, step", "", partial(our_deblurring, (256, 256), call="step")),
    Workload("Deblurring: 256 × 256, mean and variances", "", partial(our_deblurring, (256, 256), call="variance")),
    *(
        Workload(f"Tall: {rows:,} rows on 100 values, step", "under 1 GB", partial(tall, rows))
        for rows in (50_000, 500_000)
    ),
]
