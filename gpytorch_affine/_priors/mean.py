"""``AffineMean``."""

from gpytorch.means import Mean
from torch import Tensor

from .._matrices.base import broadcast_batches
from .._rows import Rows
from .moments import prior_mean
from .transform import Transform, check_parts


class AffineMean(Mean):
    """The mean A μ + b of a transformed prior.

    Args:
        base: μ, the mean of f.
        transform: A ``Pointwise`` or a ``Block``: the same object as in the ``AffineKernel``.

    >>> import gpytorch, torch
    >>> from gpytorch_affine import Pointwise
    >>> AffineMean(gpytorch.means.ZeroMean(), Pointwise(shift=3.0))(torch.zeros(2, 1))
    tensor([3., 3.])
    """

    def __init__(self, base: Mean, transform: Transform) -> None:
        super().__init__()
        check_parts("AffineMean", base, Mean, transform)
        self.base_mean = base
        self.transform = transform

    def forward(self, x: Tensor) -> Tensor:
        mean = prior_mean(self, Rows.at(x)).to(x.dtype)
        return mean.expand(*broadcast_batches(mean.shape[:-1], x.shape[:-2]), mean.shape[-1])


@prior_mean.register(AffineMean)
def _(mean: AffineMean, rows: Rows) -> Tensor:
    return prior_mean(mean.base_mean, mean.transform.pull_back(rows))
