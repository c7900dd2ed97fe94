"""``AffineMean``."""

from collections.abc import Sequence

from gpytorch.means import Mean
from torch import Tensor

from .._matrices.base import broadcast_batches, expanded, joined_along
from ..maps._functionals import Functionals
from .mixing import Mixing, as_base, each_base
from .terms import each_mean, mean_outputs, mixed_mean, prior_mean
from .transform import Transform


class AffineMean(Mean):
    """The mean A μ + b of a transformed prior.

    Args:
        base: μ, the mean of f. For a ``Mixing``, a list with one for each latent, or one shared by all.
        transform: A ``Pointwise``, ``Block`` or ``Mixing``: the same object as in the ``AffineKernel``.

    >>> import gpytorch, torch
    >>> from gpytorch_affine import Pointwise
    >>> AffineMean(gpytorch.means.ZeroMean(), Pointwise(shift=3.0))(torch.zeros(2, 1))
    tensor([3., 3.])
    """

    def __init__(self, base: Mean | Sequence[Mean], transform: Transform) -> None:
        super().__init__()
        self.base_mean = as_base("AffineMean", base, Mean, transform)
        self.transform = transform
        mean_outputs(self)

    def forward(self, x: Tensor) -> Tensor:
        base, transform = self.base_mean, self.transform
        if isinstance(transform, Mixing):
            pieces = [prior_mean(self, Functionals.at(x))]
        else:
            pieces = [prior_mean(base, rows) for rows in transform.rows_at(x)]
        mean, outputs = joined_along(-1, pieces).to(dtype=x.dtype), mean_outputs(self)
        mean = expanded(mean, broadcast_batches(mean.shape[:-1], x.shape[:-2]) + mean.shape[-1:])
        return mean if outputs is None else mean.unflatten(-1, (x.shape[-2], outputs))


@mean_outputs.register(AffineMean)
def _(mean: AffineMean) -> int | None:
    return mean.transform.outputs(max(mean_outputs(base) or 0 for base in each_base(mean.base_mean)) or None)


@prior_mean.register(AffineMean)
def _(mean: AffineMean, rows: Functionals) -> Tensor:
    mixing = mean.transform
    if not isinstance(mixing, Mixing):
        return prior_mean(mean.base_mean, mixing.pull_back(rows))

    def every_output(plain: Functionals) -> Tensor:
        latents = each_mean(each_base(mean.base_mean), plain)
        latents = latents.expand(*latents.shape[:-1], mixing.weight.shape[1])
        return latents @ mixing.weight.to(latents).mT + plain.row_sums.unsqueeze(-1) * mixing.shift.to(latents)

    return mixed_mean(rows, len(mixing.weight), every_output)
