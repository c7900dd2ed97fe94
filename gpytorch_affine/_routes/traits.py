"""Which stock kernels are stationary or separable. Exact types decide: ``Kernel.is_stationary`` errs both ways."""

from gpytorch import kernels
from gpytorch.kernels import Kernel

# Each depends only on the size of the difference along each axis.
_SEPARABLE = (kernels.RBFKernel, kernels.PeriodicKernel, kernels.SpectralMixtureKernel, kernels.ConstantKernel)
_STATIONARY = (
    *_SEPARABLE,
    kernels.MaternKernel,
    kernels.RQKernel,
    kernels.CosineKernel,
    kernels.PiecewisePolynomialKernel,
)


def is_stationary(kernel: Kernel) -> bool:
    """Whether k(x, y) depends only on |x − y| along each axis."""
    if type(kernel) in (kernels.ScaleKernel, kernels.ProductKernel, kernels.AdditiveKernel):
        return all(map(is_stationary, _parts(kernel)))
    return type(kernel) in _STATIONARY


def is_separable(kernel: Kernel, outermost: bool = True) -> bool:
    """Whether k is stationary and a product of one function for each axis."""
    if type(kernel) in _SEPARABLE or (
        not outermost and kernel.active_dims is not None and len(kernel.active_dims) == 1
    ):
        return is_stationary(kernel)
    is_product = type(kernel) in (kernels.ScaleKernel, kernels.ProductKernel)
    return is_product and all(is_separable(part, outermost=False) for part in _parts(kernel))


def check_is_covariance(kernel: Kernel, dimension: int) -> None:
    """Raise if a stock kernel is not positive definite on this many coordinates, after its own ``active_dims``."""
    if type(kernel) is kernels.CosineKernel and dimension > 1:
        raise ValueError(
            f"Got a CosineKernel on {dimension} coordinates, where cos |x − y| is not a covariance; expected one. Give "
            "it `active_dims`, multiply one for each axis, or use a PeriodicKernel or SpectralMixtureKernel."
        )
    if type(kernel) is kernels.ScaleKernel:
        check_is_covariance(kernel.base_kernel, dimension)
    for part in kernel.kernels if isinstance(kernel, kernels.ProductKernel | kernels.AdditiveKernel) else ():
        check_is_covariance(part, dimension if part.active_dims is None else part.active_dims.numel())


def _parts(kernel: Kernel) -> list[Kernel]:
    return [kernel.base_kernel] if type(kernel) is kernels.ScaleKernel else list(kernel.kernels)
