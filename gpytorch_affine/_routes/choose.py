"""The one place that decides how A K Bᵀ is formed for a kernel that is not a sum, a multiple or a transform."""

from collections.abc import Sequence

from gpytorch.kernels import Kernel
from torch import Tensor

from .. import settings
from .._operators.affine import transformed
from .._operators.covariance import Covariance, Sum
from .._rows import Rows, Term, joined
from . import native
from .kernel_matrix import Formula, KernelMatrix
from .radial import Radial, smoothness
from .tiles import AnyKernel


def route_covariance(kernel: Kernel, left: Rows, right: Rows) -> Covariance:
    """A K Bᵀ by the first route that applies. ``active_dims`` has been applied to the rows already.

    1. ``native``: the kernel has a structure of its own (SGPR, KISS-GP, RFF, linear).
    2. ``radial``: it is exactly ``RBFKernel`` or ``MaternKernel``.
    3. ``tiles``: any kernel.

    ``settings.covariance_route`` overrides the order, but not what is valid.
    """
    if kernel.ard_num_dims not in (None, left.dimension):
        raise ValueError(
            f"The {type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but the points have "
            f"{left.dimension} coordinates; expected the same number. Change ard_num_dims, or set active_dims."
        )
    wanted = settings.covariance_route.value()
    if native.is_stateful(kernel) or (native.has_structure(kernel) and wanted in ("auto", "native")):
        first = joined(left.terms)
        return native.native_covariance(kernel, first, first if right is left else joined(right.terms))
    return Sum.of(*(_tiled(kernel, first, second, wanted) for first in left.terms for second in right.terms))


def _tiled(kernel: Kernel, left: Term, right: Term, wanted: str) -> Covariance:
    nu = smoothness(kernel)
    formula: Formula
    tensors: Sequence[Tensor]
    if nu is not None and wanted in ("auto", "radial"):
        formula, tensors = Radial(nu, kernel.batch_shape), [kernel.lengthscale.double().clone()]
    elif wanted in ("auto", "tiles"):
        formula, tensors = AnyKernel.of(kernel, left.points)
    else:
        raise ValueError(
            f"The {wanted!r} route does not apply to a {type(kernel).__name__} on these points. "
            "Use settings.covariance_route('auto'), or 'tiles', which applies to every kernel."
        )
    matrix = KernelMatrix(left.points, right.points, *tensors, formula=formula, symmetric=left is right)
    return transformed(left.matrix, matrix, right.matrix)
