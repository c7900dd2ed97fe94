"""Kernels keep their digits wherever the points lie, and those that are not covariances are refused."""

import numpy as np
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .oracle import assert_posterior, assert_same_gradients, conditional, constant, gram, matern


class Subclass(kernels.RBFKernel):
    pass


class ByCdist(kernels.Kernel):
    def forward(self, x1, x2, diag=False, **params):
        return x1.new_ones(x1.shape[:-1]) if diag else torch.cdist(x1, x2).neg().exp()


KERNELS = {
    "rational quadratic": kernels.RQKernel,
    "periodic": lambda: kernels.PeriodicKernel().initialize(period_length=torch.tensor(4.0)),
    "piecewise polynomial": kernels.PiecewisePolynomialKernel,
    "product": lambda: matern() * kernels.CosineKernel(active_dims=[1]),
    "subclass": Subclass,
    "by cdist": ByCdist,
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("apart", [0, 2**18])
def test_a_far_origin_and_distant_clusters_cost_no_digits(name, apart):
    kernel, near = KERNELS[name](), torch.randint(2**12, (80, 2)) / 2**11  # Shifting these is exact.
    shift, targets = 2**22 + apart * (torch.arange(80) % 2)[:, None], torch.randn(50)
    joint = kernel((near + shift)[:, None, None] - (near + shift)[:, None], torch.zeros(1, 2)).to_dense()[..., 0, 0]
    expected = conditional(0, joint[50:, 50:], joint[50:, :50], joint[:50, :50] + 1e-2 * torch.eye(50), targets)
    model = ga.ExactAffineGP((near + shift)[:50], targets, kernel=kernel, mean=constant(0), noise=1e-2).eval()
    assert_posterior(model((near + shift)[50:]), *expected, 1e-6)


@pytest.mark.parametrize("dimension", [2, 7])
def test_a_square_root_of_distances_has_its_gradient_where_points_coincide(dimension):
    class Exponential(kernels.Kernel):
        has_lengthscale = True

        def forward(self, x1, x2, **params):
            return self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True).sqrt().neg().exp()

    own, stock, points = Exponential(), kernels.MaternKernel(0.5), torch.rand(200, dimension).requires_grad_()
    stock.raw_lengthscale = own.raw_lengthscale
    actual = ga.AffineCovariance(torch.eye(200), own(points)).to_dense()
    assert_same_gradients(actual, gram(stock, points), [points, own.raw_lengthscale])


@pytest.mark.parametrize(
    "kernel", [kernels.CosineKernel(), kernels.RBFKernel() * kernels.ScaleKernel(kernels.CosineKernel())]
)
def test_a_cosine_of_distance_in_a_plane_is_refused(kernel):
    with pytest.raises(ValueError, match="CosineKernel on 2 coordinates"):
        ga.ExactAffineGP(torch.rand(5, 2), torch.rand(5), kernel=kernel)(ga.Grid(np.arange(40), np.arange(40)))


def test_any_kernel_with_a_negative_eigenvalue_is_refused():
    class Box(kernels.Kernel):
        def forward(self, x1, x2, **params):
            return ((x1 - x2.mT).abs() < 0.3).to(x1)

    model = ga.ExactAffineGP(torch.rand(30), torch.rand(30), kernel=Box(), noise=0.01)
    for use in (lambda: model(torch.rand(30)).sample(), lambda: model.eval()([0.5])):
        with pytest.raises(ValueError, match="negative eigenvalue"):
            use()
