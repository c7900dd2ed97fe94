"""What is known of GPyTorch's own kernels. It holds for these exact types, since a subclass may compute anything."""

from gpytorch import kernels

from .matern import AnyOrderMatern

COMBINERS = (kernels.ScaleKernel, kernels.ProductKernel, kernels.AdditiveKernel)
MATERNS = (kernels.MaternKernel, AnyOrderMatern)
# Functions of the one distance |(x − y) / lengthscale|.
OF_DISTANCE = (kernels.RBFKernel, *MATERNS, kernels.RQKernel, kernels.PiecewisePolynomialKernel)
# Products of one function of x − y for each axis.
SEPARABLE = (kernels.RBFKernel, kernels.PeriodicKernel, kernels.SpectralMixtureKernel, kernels.ConstantKernel)
# Functions of |x − y| along each axis.
STATIONARY = (*SEPARABLE, *OF_DISTANCE, kernels.CosineKernel)


def inner_kernels(kernel: kernels.Kernel) -> list[kernels.Kernel]:
    """The terms of a sum, the factors of a product, or the base of a kernel that wraps one."""
    return list(getattr(kernel, "kernels", None) or [kernel.base_kernel])
