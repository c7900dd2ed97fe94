"""``VariationalAffineGP``."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from .._gpytorch.private import GaussianLikelihoodBase
from ..maps._functionals import Functionals
from ..maps._map import AffineMap
from .base import checked_data
from .data import output_columns
from .expectations import check_likelihood, data_sets, on_latent_scale
from .induced import InducedModel
from .likelihood import ByRow, is_plain_gaussian, log_likelihood_terms, noise_of


class VariationalAffineGP(InducedModel):
    """A sparse variational model of targets with any scalar likelihood on A f(points) + b.

    Call it on a map, a grid or points for their posterior. ``model(observed[rows])`` is a minibatch for GPyTorch's
    ``VariationalELBO``, and ``model.elbo(rows)`` is that bound for all of the data, with gaps left out.

    Args:
        observed: What was measured, as for ``ExactAffineGP``.
        targets: One value for each row, or (rows, outputs). NaN is a gap.
        kernel: The covariance of f. The default is a Matérn with a lengthscale for each coordinate.
        mean: The mean of f. The default is a learned constant for each output.
        noise: None learns one variance for each output. A number or a vector is known, and must be positive.
        likelihood: A GPyTorch likelihood, such as Student-t or Bernoulli, in place of ``noise``. It may hold arrays
            with an entry for each row, such as numbers of trials.
        inducing: Points of f, or how many to spread over the observed ones. With None, ``fit`` takes as many as
            the data need.
        learn_inducing_locations: Whether the inducing points are parameters.

    >>> from gpytorch_affine import fit
    >>> model = VariationalAffineGP(AffineMap([0.0, 1.0], [[1.0, 1.0]]), [4.0], noise=0.01)
    >>> result = fit(model)
    >>> round(model([0.0]).mean.item(), 3)
    2.0
    """

    def __init__(
        self,
        observed: Any,
        targets: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        noise: Any = None,
        likelihood: Any = None,
        inducing: Any = None,
        learn_inducing_locations: bool = True,
    ) -> None:
        self._columns = output_columns(targets)
        observed, targets, likelihood = checked_data(observed, targets, kernel, mean, noise, likelihood)
        super().__init__(observed, targets, likelihood, kernel, mean, inducing, learn_inducing_locations)

    @property
    def _has_closed_form(self) -> bool:  # type: ignore[override]
        return all(is_plain_gaussian(part) for part, _ in data_sets(self.likelihood, self.train_targets))

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        self._shared = check_likelihood(self.likelihood, targets)
        if isinstance(self.likelihood, ByRow):
            self.likelihood.shared = self._shared

    def pseudo_observations(self) -> tuple[Functionals, Tensor]:
        return self._rows(self.observed), on_latent_scale(self.likelihood, self.train_targets, self._shared)

    def _expected_log_likelihoods(self, positions: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        shape, values = self.train_targets.shape, self.train_targets[positions]
        return log_likelihood_terms(self.likelihood, shape, positions, values, mean, variance, shared=self._shared)

    def _importance(self) -> Tensor:
        """Each data set counts alike, and half of that goes by precision, if its noise is known row by row."""
        shares = []
        for likelihood, values in data_sets(self.likelihood, self.train_targets):
            weights = [(~values.isnan()).double().flatten()]
            if isinstance(likelihood, GaussianLikelihoodBase):
                weights.append(weights[0] / noise_of(likelihood, values.shape).diagonal().detach())
            shares.append(torch.stack([each / each.sum().clamp_min(1e-300) for each in weights]).mean(0))
        return torch.cat(shares).view(len(self.observed), -1).sum(-1)
