"""Affine transforms y = A f + b of Gaussian-process priors, for GPyTorch."""

from . import design, maps, plot, settings
from ._fit.fit import ConvergenceWarning, FitResult, fit
from ._fit.merging import recover_merged
from ._gpytorch.hook import make_exact
from ._gpytorch.kernel import AffineKernel
from ._gpytorch.operator import AffineCovariance
from ._kernels.anisotropic import AnisotropicKernel
from ._matrices.convert import check_adjoint
from ._models.counts import PoissonAffineGP
from ._models.exact import ExactAffineGP, LeaveOneOut, Routes
from ._models.positive import PositiveAffineGP
from ._models.rates import Rate
from ._models.variational import VariationalAffineGP
from ._priors.block import Block
from ._priors.mean import AffineMean
from ._priors.mixing import Mixing
from ._priors.transform import Pointwise
from ._solvers.cg import NotConvergedError
from ._support.parallel import share_work
from ._vectors import condition, transform
from .maps._grid import Grid
from .maps._map import AffineMap, stack
from .maps._quadrature import QuadratureError
from .maps._results import to_pandas

__version__ = "0.6.0"

__all__ = [
    "AffineCovariance",
    "AffineKernel",
    "AffineMap",
    "AffineMean",
    "AnisotropicKernel",
    "Block",
    "ConvergenceWarning",
    "ExactAffineGP",
    "FitResult",
    "Grid",
    "LeaveOneOut",
    "Mixing",
    "NotConvergedError",
    "Pointwise",
    "PoissonAffineGP",
    "PositiveAffineGP",
    "QuadratureError",
    "Rate",
    "Routes",
    "VariationalAffineGP",
    "check_adjoint",
    "condition",
    "design",
    "fit",
    "make_exact",
    "maps",
    "plot",
    "recover_merged",
    "settings",
    "share_work",
    "stack",
    "to_pandas",
    "transform",
]
