"""Default models of blurred, projected and Fourier-sampled photographs and scans: ``python -m benchmarks.images``.

Errors are RMS, on a scale where the truth runs from 0 to 1. Times are CPU seconds, for the fit, the mean and the
variances. Each rival's setting is the best for the truth, which no user could know.
"""

import sys
import time

import numpy as np
import scipy.signal
from matplotlib import cbook
from skimage import data, morphology, restoration, transform

import gpytorch_affine as ga

NOISE = 0.01
PSF = morphology.disk(2) / morphology.disk(2).sum()


def shrunk(image, factor):
    return transform.downscale_local_mean(image, (factor, factor, 1)[: image.ndim])


def scan(factor):
    """Matplotlib's MRI slice, zero outside the inscribed circle."""
    with cbook.get_sample_data("s1045.ima.gz") as file:
        image = shrunk(np.frombuffer(file.read(), ">u2").reshape(256, 256).astype(float), factor)
    y, x = np.indices(image.shape) - len(image) // 2
    return image / image.max() * (np.hypot(y, x) < len(image) // 2 - 1)


def grid_of(image):
    return ga.Grid(np.arange(image.shape[0]), np.arange(image.shape[1]))


def noisy(values, deviation):
    return np.random.default_rng(0).normal(values, deviation)


def blurred(scene):
    """The scene without its margin, and a noisy blur of the same shape, into which the margin leaks."""
    psf = PSF.reshape(PSF.shape + (1,) * (scene.ndim - 2))
    return scene[2:-2, 2:-2], noisy(scipy.signal.convolve(scene, psf, "valid"), NOISE)


def wiener(images):
    """Estimates under a range of balances. Mirrored edges spare them the ringing of a periodic image."""
    padded = [np.pad(image, 12, "symmetric") for image in images]
    for balance in np.logspace(-3.5, 0, 15):
        yield np.stack([restoration.wiener(each, PSF, balance, clip=False)[12:-12, 12:-12] for each in padded])


def report(name, observed, targets, grid, truth, rival, estimates):
    start = time.process_time()
    model = ga.ExactAffineGP(observed, targets)
    result = ga.fit(model, progress=False)
    posterior = model(grid)
    errors, deviations = posterior.mean.numpy().ravel() - truth.ravel(), posterior.stddev.numpy().ravel()
    middle = time.process_time()
    theirs = [np.sqrt(np.mean((estimate - truth) ** 2)) for estimate in estimates]
    each = (time.process_time() - middle) / len(theirs)
    print(
        f"| {name} | {np.sqrt(np.mean(errors**2)):.4f} | {np.mean(abs(errors) < 1.96 * deviations):.0%} |",
        f"{middle - start:.1f} s{'' if result.converged else ', not converged'} | {rival} | {min(theirs):.4f} |",
        f"{1000 * each:.1f} ms |",
        flush=True,
    )


def deblurring():
    for name, scene in (("camera", data.camera()[60:268, 150:358]), ("coins", data.coins()[:208, :208])):
        truth, image = blurred(shrunk(scene / 255, 4))
        blur = ga.maps.convolve(grid_of(image), PSF, mode="same")
        report(f"Deblur {name}, 48²", blur, image, blur.grid, truth, "Wiener", wiener([image]))


def tomography():
    """Back-projection takes the field to be zero outside the inscribed circle. Both are told, and scored inside it."""
    truth, angles = scan(6), np.arange(0, 180, 15)
    sinogram, cells = noisy(transform.radon(truth, angles), 0.1), ga.AffineMap(grid_of(truth))
    inside = np.hypot(*(np.indices(truth.shape) - len(truth) // 2)) <= len(truth) // 2
    scanner = ga.maps.radon(cells.grid, angles) @ (inside.ravel() * cells)
    estimates = (transform.iradon(sinogram, angles, filter_name=name)[inside] for name in ("ramp", "cosine", "hann"))
    rival = "Filtered back-projection"
    report("Radon, 43² from 12 angles", scanner, sinogram, cells[inside], truth[inside], rival, estimates)


def fourier():
    truth = scan(8)
    frequencies = np.fft.fftfreq(len(truth), 1 / len(truth))
    mask = np.broadcast_to(((frequencies > -2) & (frequencies < 9))[:, None], truth.shape)
    spectrum, grid = np.fft.fft2(truth, norm="ortho"), grid_of(truth)
    real, imaginary = noisy([spectrum.real, spectrum.imag], NOISE)
    matrix = np.kron(*[np.fft.fft(np.eye(len(truth)), norm="ortho")] * 2)[mask.ravel()]
    weights = mask * np.where(frequencies < 2, 1, 2)[:, None]  # A line without its mirror image stands for both.
    estimates = (np.fft.ifft2((real + 1j * imaginary) * each, norm="ortho").real for each in (mask, weights))
    name = f"Fourier, 32² from {mask[:, 0].sum()} lines"
    report(name, ga.AffineMap(grid, matrix), (real + 1j * imaginary)[mask], grid, truth, "Conjugate filling", estimates)


def colour():
    truth, image = blurred(shrunk(data.astronaut()[40:220, 130:310] / 255, 5))
    blur = ga.maps.convolve(grid_of(image), PSF, mode="same")
    estimates = (np.moveaxis(each, 0, -1) for each in wiener(np.moveaxis(image, -1, 0)))
    report("Deblur in colour, 32²", blur, image, blur.grid, truth, "Wiener", estimates)


def stack():
    truth, images = (np.moveaxis(each, -1, 0) for each in blurred(np.moveaxis(data.lfw_subset()[:100], 0, -1)))
    blur = ga.maps.convolve(grid_of(images[0]), PSF, mode="same")
    report("Deblur 1 face, 21²", blur, images[0], blur.grid, truth[0], "Wiener", wiener(images[:1]))
    report("Deblur 100 faces, 21²", blur, images, blur.grid, truth, "Wiener", wiener(images))


if __name__ == "__main__":
    print("| Job | Error | Coverage | Time | Rival | Its error | Its time |")
    for job in (stack, colour, fourier, tomography, deblurring):
        if job.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            job()
