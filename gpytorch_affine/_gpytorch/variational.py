"""GPyTorch's variational strategies, in float64 and with no absolute jitter or floor."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from gpytorch import settings, variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._covariances.base import Covariance, WrappedOperator, to_float64
from .._inference.refinement import Moments, with_true_integrals
from .._inference.variational import Whitened, jittered_factor
from .._priors.block import Block
from .._priors.terms import covariance_terms, query_covariances
from .._support.cholesky import whiten
from ..maps._functionals import Functionals
from .distributions import gaussian, without_floor
from .lazy import LazyKernel
from .operator import with_output_dtype
from .private import VariationalStrategyBase, distribution_module, given_jitter
from .slips import check_columns
from .subclasses import mix_in


class _ScaleFree(VariationalStrategyBase):
    """Jitter is a share of each inducing value's variance, unless the user has set ``jitter_val``."""

    @property
    def variational_distribution(self) -> Any:
        return distribution_module(self)()  # GPyTorch's cache would outlive changes to the parameters.

    def _in_white_terms(self, prior_mean: Tensor, factor: Tensor, mean: Tensor, root: Tensor) -> Whitened:
        raise NotImplementedError

    def _whitened(self, prior_mean: Tensor, factor: Tensor, mean: Tensor, covariance: Any) -> Whitened:
        if mean.shape[-1] != prior_mean.shape[-1]:
            raise ValueError(
                f"The variational distribution has {mean.shape[-1]} values; expected {prior_mean.shape[-1]}, one for "
                "each inducing point and output. Build it with that number."
            )
        root = mean.unsqueeze(-1)[..., :0] if covariance is None else covariance.cholesky().to_dense()
        return self._in_white_terms(prior_mean.double(), factor, mean.double(), root.double())

    def _factor(self, covariance: LinearOperator, dtype: torch.dtype = torch.float64) -> Tensor:
        if given_jitter(self) is not None:
            return psd_safe_cholesky(_jittered(self, to_float64(covariance)).to_dense())
        return jittered_factor(to_float64(covariance).to_dense(), settings.variational_cholesky_jitter.value(dtype))[0]

    def _inducing_prior(self, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
        prior = self.model.forward(self.inducing_points)
        return prior.loc, self._factor(prior.lazy_covariance_matrix, dtype)

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: LinearOperator | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        check_columns(x, inducing_points)
        joint = self.model.forward(torch.cat([inducing_points, x.to(inducing_points)], -2), **kwargs)
        outputs = joint.num_tasks if isinstance(joint, MultitaskMultivariateNormal) else None
        count, covariance = inducing_points.shape[-2] * (outputs or 1), joint.lazy_covariance_matrix
        own, asked = slice(0, count), slice(count, None)
        factor = self._factor(covariance[..., own, own])
        whitened = self._whitened(joint.loc[..., own], factor, inducing_values, variational_inducing_covar)
        condition, cross = partial(whitened.posterior, joint.loc[..., asked].double()), covariance[..., asked, own]
        terms = cross.terms() if isinstance(cross, LazyKernel) and not self.training else None
        parts = terms and covariance_terms(terms, cross.rows(), Functionals.at(cross.x2))
        if parts and any(part.left.rows.has_boxes for part in parts):
            mean, posterior = with_true_integrals(
                parts, lambda parts, _: condition(*query_covariances(parts)), Moments.of, ["query"]
            )
        else:
            mean, posterior = condition(to_float64(covariance[..., asked, asked]), to_float64(cross))
        if isinstance(self, variational.VariationalStrategy):  # As in GPyTorch, where the unwhitened one adds none.
            posterior = _jittered(self, posterior)
        return gaussian(mean, posterior, joint.loc.dtype, outputs)

    @property
    def pseudo_points(self) -> tuple[LinearOperator, Tensor]:
        """The noise and centred targets at the inducing points that would give this posterior."""
        current = self.variational_distribution
        factor, mean, root = self._whitened(*self._inducing_prior(), current.mean, current.lazy_covariance_matrix)
        left, directions = torch.linalg.eigh(root @ root.mT)
        dtype, basis = current.mean.dtype, factor @ directions
        explained = (1 - left).clamp_min(torch.finfo(dtype).eps ** 0.5).unsqueeze(-1)
        noise = with_output_dtype(WrappedOperator(basis @ (left.unsqueeze(-1) / explained * basis.mT)), dtype)
        return noise, (basis @ (directions.mT @ mean.unsqueeze(-1) / explained)).to(dtype)


def _jittered(strategy: _ScaleFree, covariance: Covariance) -> Covariance:
    jitter = given_jitter(strategy)
    return to_float64(with_output_dtype(covariance, torch.float64).add_jitter(jitter)) if jitter else covariance


class AffineVariationalStrategy(_ScaleFree, variational.VariationalStrategy):
    def _in_white_terms(self, prior_mean: Tensor, factor: Tensor, mean: Tensor, root: Tensor) -> Whitened:
        return Whitened(factor, mean, root)

    def kl_divergence(self) -> Tensor:
        current = self.variational_distribution
        if not isinstance(current, MultivariateNormal):
            return super().kl_divergence()
        return divergence(current.mean, current.lazy_covariance_matrix.cholesky().to_dense())


class AffineUnwhitenedVariationalStrategy(_ScaleFree, variational.UnwhitenedVariationalStrategy):
    def _in_white_terms(self, prior_mean: Tensor, factor: Tensor, mean: Tensor, root: Tensor) -> Whitened:
        return Whitened(factor, whiten(factor, (mean - prior_mean).unsqueeze(-1)).squeeze(-1), whiten(factor, root))

    @property
    def prior_distribution(self) -> MultivariateNormal:
        mean, factor = self._inducing_prior()
        return MultivariateNormal(mean, CholLinearOperator(TriangularLinearOperator(factor.to(mean))))

    def __call__(self, x: Tensor, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        if not prior and not self.variational_params_initialized:
            self._start_at_the_prior()
        return super().__call__(x, prior=prior, **kwargs)

    @torch.no_grad()
    def _start_at_the_prior(self) -> None:
        """GPyTorch would disturb the mean by an absolute amount."""
        distribution = distribution_module(self)
        mean, factor = self._inducing_prior(distribution.dtype)
        spread, distribution.mean_init_std = distribution.mean_init_std, 0.0
        start = mean + spread * (factor @ torch.randn_like(factor[..., :1])).squeeze(-1)
        covariance = CholLinearOperator(TriangularLinearOperator(factor))
        distribution.initialize_variational_distribution(MultivariateNormal(start, covariance))
        distribution.mean_init_std = spread
        self.variational_params_initialized.fill_(1)


class _WithoutFloor(VariationalStrategyBase):
    def __call__(self, *args: Any, **kwargs: Any) -> MultivariateNormal:
        return without_floor(super().__call__(*args, **kwargs))


class _RelativeJitter(_WithoutFloor):
    """GPyTorch's own computation, with its default jitter in units of the inducing values' mean variance."""

    @VariationalStrategyBase.jitter_val.getter
    def jitter_val(self) -> float:
        if (jitter := given_jitter(self)) is not None:
            return jitter
        with torch.no_grad():
            variances = self.model.forward(self.inducing_points).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return settings.variational_cholesky_jitter.value(variances.dtype) * (float(variances.mean()) or 1.0)


_MIXINS = {
    variational.VariationalStrategy: AffineVariationalStrategy,
    variational.UnwhitenedVariationalStrategy: AffineUnwhitenedVariationalStrategy,
    variational.CiqVariationalStrategy: _RelativeJitter,
    variational.BatchDecoupledVariationalStrategy: _RelativeJitter,
    variational.LMCVariationalStrategy: _WithoutFloor,
    variational.IndependentMultitaskVariationalStrategy: _WithoutFloor,
}


def make_scale_free(model: Any) -> None:
    """Make each stock variational strategy in a model an instance of its subclass here."""
    defaults = [settings.variational_cholesky_jitter.value(dtype) for dtype in (torch.float32, torch.float64)]
    if all(any(isinstance(p, kind) for p in model.modules()) for kind in (variational.NNVariationalStrategy, Block)):
        raise ValueError(
            "Got an NNVariationalStrategy for a model with a Block, whose inputs number their rows and so have no "
            "neighbours; expected a VariationalStrategy. Use that, a VariationalAffineGP or an ExactAffineGP."
        )
    for part in model.modules():
        if type(part) is variational.LMCVariationalStrategy and part.jitter_val in defaults:
            part.jitter_val = 0.0  # It only inflates variances, since nothing here needs it to factorise.
        if type(part) in _MIXINS:
            mix_in(part, _MIXINS[type(part)])


def divergence(mean: Tensor, root: Tensor) -> Tensor:
    """The Kullback-Leibler divergence of N(mean, root rootᵀ) from N(0, I), for a triangular root."""
    logdet = root.diagonal(dim1=-2, dim2=-1).square().log().sum(-1)
    return (root.square().sum((-2, -1)) + mean.square().sum(-1) - mean.shape[-1] - logdet) / 2
