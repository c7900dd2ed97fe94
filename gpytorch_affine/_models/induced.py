"""What the variational models share."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.means import Mean
from gpytorch.models import ApproximateGP
from gpytorch.utils.memoize import clear_cache_hook
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor

from .._gpytorch.private import distribution_module
from .._gpytorch.variational import AffineVariationalStrategy
from .._matrices.base import multiply
from .._matrices.sparse import Sparse, explicit
from .._support.modules import frozen
from .._support.training import training_parts
from ..maps._functionals import Functionals, check_frames
from ..maps._labels import row_positions
from ..maps._map import AffineMap
from .base import AffineModel, check_unbatched
from .bound import Bound, Expectation
from .inducing import Inducing, inducing_points
from .posterior import ModelPosterior

_SAMPLED_ROWS = 32
_SAME_ROWS = 1e-6  # A state may have been rounded to float32.


class _Strategy(AffineVariationalStrategy):
    """Holds q(u), and says what u is. A state holds the buffers for that only where ``fit`` has set them."""

    is_automatic = False  # Whether the inducing values are left to `fit`, or to a `state_dict`.

    @property
    def rows(self) -> Tensor | None:
        """The positions of the observed rows that are the inducing values, if the inducing points are not."""
        return self._buffers.get("inducing_rows")

    @property
    def omits_fine_scale(self) -> bool:
        """Whether the inducing values are those of the default kernel's Matérn alone."""
        return self._buffers.get("is_matern_only") is not None

    def omit_fine_scale(self, omits: bool) -> None:
        self._buffers["is_matern_only"] = torch.tensor(True, device=self.inducing_points.device) if omits else None

    def assign(self, points: Tensor, mean: Tensor, root: Tensor, rows: Tensor | None = None) -> None:
        """Take any number of inducing points or rows, and q(u). The parameters stay the objects of optimisers."""
        self._buffers["inducing_rows"] = None if rows is None else rows.to(self.inducing_points.device, copy=True)
        self._buffers["row_moments"] = None if rows is None else self.model._row_moments()
        distribution = distribution_module(self)
        parameters = self.inducing_points, distribution.variational_mean, distribution.chol_variational_covar
        for parameter, values in zip(parameters, (points, mean, root), strict=True):
            values = values.detach().to(parameter, copy=True)
            parameter.data = values.new_empty(0, dtype=torch.cfloat)  # A new dtype makes autograd forget the shape.
            parameter.data, parameter.grad = values, None
        distribution.num_inducing_points = len(mean)
        clear_cache_hook(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        points, rows = (state_dict.get(prefix + name) for name in ("inducing_points", "inducing_rows"))
        mean, own = state_dict.get(f"{prefix}_variational_distribution.variational_mean"), self.inducing_points
        if points is not None and mean is not None and points.shape[1:] == own.shape[1:]:
            self.omit_fine_scale(f"{prefix}is_matern_only" in state_dict)
            if self.is_automatic and (len(points) != len(own) or rows is not None or self.rows is not None):
                self.assign(points, mean, mean.diag(), rows)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Strategy:
        """Inducing points stay float64, as a map's points do: rounding coordinates would move the posterior."""
        points = self.inducing_points.data
        super()._apply(fn, recurse)
        self.inducing_points.data, self.inducing_points.grad = points.to(self.inducing_points.device), None
        return self

    def kl_divergence(self) -> Tensor:
        divergence = super().kl_divergence()
        if divergence.requires_grad and not self.training and gpytorch.settings.detach_test_caches.on():
            divergence.register_hook(_refuse_training)
        return divergence


def _refuse_training(grad: Tensor) -> None:
    raise RuntimeError("In eval mode, predictions have no gradients to the parameters. Call `model.train()` first.")


class InducedModel(AffineModel, ApproximateGP):
    """A model whose posterior comes from a Gaussian distribution of whitened inducing values."""

    _has_closed_form, _is_linear = False, True

    def __init__(
        self,
        observed: AffineMap,
        targets: Tensor,
        likelihood: Any,
        kernel: Kernel | None,
        mean: Mean | None,
        inducing: Any,
        learn_inducing_locations: bool,
    ) -> None:
        check_unbatched(kernel, mean)
        if kernel is not None and any(isinstance(part, InducingPointKernel) for part in kernel.modules()):
            raise ValueError("Got an InducingPointKernel; expected its base kernel, with its points as `inducing`.")
        super().__init__(None)
        self.likelihood = likelihood
        self._set_up(observed, targets, kernel, mean)
        self._induce(inducing, learn_inducing_locations)

    def _induce(self, inducing: Any, learn_inducing_locations: bool) -> None:
        """Give the model its inducing points, and their q(u)."""
        targets = self.train_targets
        points = inducing_points(inducing, self._rows(self.observed), self.observed.layout).double()
        with torch.no_grad():
            count = Inducing(self._prior(), Functionals.at(points)).factor.shape[-1]
        distribution = CholeskyVariationalDistribution(count).to(targets)
        self.variational_strategy = _Strategy(self, points, distribution, learn_inducing_locations)
        self.variational_strategy.is_automatic = inducing is None
        self.variational_strategy.to(targets.device).variational_params_initialized.fill_(1)  # It starts as the prior.

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        strategy = self.variational_strategy
        if inputs is None or strategy is None or strategy.rows is None:
            return super().set_train_data(inputs, targets, strict)
        belief = self._belief_at_points()  # The rows that q(u) is of are about to go.
        super().set_train_data(inputs, targets, strict)
        strategy.assign(strategy.inducing_points, *belief)

    @torch.no_grad()
    def _row_moments(self) -> Tensor:
        """A X, for the observed points X, by which a state knows its rows."""
        return reduce(torch.add, (multiply(part.matrix, part.points) for part in self._rows(self.observed).parts))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state.get(f"{prefix}variational_strategy.row_moments")) is not None:
            own = self._row_moments()
            is_learned = bool(list(self.observed.parameters()))  # Such a map has yet to get its parameters.
            tolerance = torch.inf if is_learned else _SAME_ROWS * own.norm()
            if stored.shape != own.shape or (stored.to(own) - own).norm() > tolerance:
                raise ValueError(
                    f"Got the state of a model of {len(stored):,} other rows, which are its inducing values; expected "
                    f"that of these {len(own):,}. Build the model on the map that was fitted, load the state, and then "
                    "call `set_train_data(..., strict=False)`."
                )
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    @torch.no_grad()
    def _belief_at_points(self) -> tuple[Tensor, Tensor]:
        """The q(u) of the inducing points that the present one implies."""
        prior, known = self._conditioned(detached=True)
        return known.belief_for(Inducing(prior, Functionals.at(self.variational_strategy.inducing_points)))

    def __call__(self, query: Any, prior: bool = False) -> MultivariateNormal:
        rows = self._rows(query).trimmed()
        if prior or gpytorch.settings.prior_mode.on():
            return self._prior_of(rows, query)
        return self._posterior_of(rows, query)

    def elbo(self, rows: Any = None) -> Tensor:
        """The evidence lower bound for all of the data, with the priors' log densities. It has gradients in any mode.

        Args:
            rows: Positions in ``observed``, a slice or a mask, to estimate it without bias from that minibatch.

        >>> from gpytorch_affine import VariationalAffineGP
        >>> model = VariationalAffineGP([0.0, 1.0], [3.0, 5.0])
        >>> torch.allclose(model.elbo(), (model.elbo([0]) + model.elbo([1])) / 2)
        True
        """
        count = len(self.observed)
        positions = row_positions(slice(None) if rows is None else rows, self.observed).to(self.train_targets.device)
        if count and not len(positions):
            raise ValueError("elbo got no rows; expected at least one, or None for all.")
        bound = Bound(self, positions, count / max(1, len(positions)))
        return (bound.value(*self._belief()) + self._log_prior()).to(self.train_targets.dtype)

    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"A {type(self).__name__} cannot add rows in closed form. Use an ExactAffineGP, or call "
            "`set_train_data(..., strict=False)` and `fit`, which starts from the current parameters."
        )

    def _rows(self, query: Any) -> Functionals:
        rows = super()._rows(query)
        if query is not self.observed and any(getattr(term.support, "frame", None) for term in rows.parts):
            check_frames(rows, self.observed.rows())  # The inducing points have no names or units to check against.
        return rows

    def _expectation(self, posterior: ModelPosterior, positions: Tensor) -> Expectation:
        """These rows' expected log likelihood, as a function of the whitened inducing values' moments m and S.

        With Φ the features, the rows have mean μ + Φ m and variances diag(K − Φ Φᵀ + Φ S Φᵀ).
        """
        level, features, unexplained = self._projected(posterior, positions)

        def expectation(mean: Tensor, covariance: Tensor) -> Tensor:
            variances = unexplained + (features @ covariance * features).sum(-1)
            return self._expected_log_likelihoods(positions, level + features @ mean, variances).sum()

        return expectation

    def _projected(self, posterior: ModelPosterior, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """μ, Φ and diag(K − Φ Φᵀ) for these rows."""
        rows = self._linear_rows(posterior, positions)
        level, features = posterior.prior.mean_of(rows), posterior.conditioned.features(rows)
        return (
            level,
            features,
            (posterior.prior.covariance_of(rows)._diagonal() - features.square().sum(-1)).clamp_min(0),
        )

    def _linear_rows(self, posterior: ModelPosterior | None, positions: Tensor) -> Functionals:
        """The linear functionals of f that the likelihood of these rows depends on. Within ``fit``, of no posterior."""
        return self._batch(positions)

    def _expected_log_likelihoods(self, positions: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """E log p(y | g) for each value, where g ~ N(mean, variance) are the ``_linear_rows``. Gaps give 0."""
        raise NotImplementedError

    def _importance(self) -> Tensor:
        """Each row's weight in a sample that should stand for all: 0 if it is a gap."""
        return (~self.train_targets.isnan()).view(len(self.observed), -1).any(-1).double()

    def _features_for_each_row(self) -> float:
        """How many covariances with the inducing values an ``_expectation`` holds for each of its rows."""
        return max(1, self.train_targets.shape[1:].numel())

    def _points_in_each_row(self) -> float:
        rows = self._rows(self.observed)
        sample = rows.select(torch.arange(0, len(rows), max(1, len(rows) // _SAMPLED_ROWS), device=rows.offset.device))
        matrices = [explicit(term.matrix) for term in sample.parts]
        entries = sum(len(each.pattern.rows) if isinstance(each, Sparse) else each.shape.numel() for each in matrices)
        return max(1.0, entries / max(1, len(sample)))

    def _batch(self, positions: Tensor) -> Functionals:
        rows = self._rows(self.observed)
        is_all = len(positions) == len(rows) and bool((positions.diff() == 1).all())
        return rows if is_all else rows.select(positions).trimmed()

    def _belief(self, detached: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and lower triangular root of the whitened inducing values."""
        module = distribution_module(self.variational_strategy)
        distribution = (frozen(module) if detached else module)()
        return distribution.mean.double(), distribution.lazy_covariance_matrix.cholesky().to_dense().double()

    def _members(self) -> list[tuple[float, Self]]:
        is_in_loop = self.training and self.mode_origin != "loaded"  # A training loop optimises its own bound.
        return [(1.0, self)] if is_in_loop else super()._members()

    def _conditioned(self, detached: bool) -> ModelPosterior:
        if not detached and (parts := training_parts(self.covar_module)):
            raise TypeError(
                f"The kernel holds a {type(parts[0]).__name__} in training mode, which would treat the inducing points "
                "and the rows differently. Use an ExactAffineGP or your own ApproximateGP, or keep it in eval mode."
            )
        strategy = self.variational_strategy
        rows = Functionals.at(strategy.inducing_points.clone()) if strategy.rows is None else self._batch(strategy.rows)
        prior = self._frozen_prior(rows) if detached else self._prior()
        return ModelPosterior(
            prior, Inducing(prior, rows, self._belief(detached), held=1 if strategy.omits_fine_scale else None)
        )

    @property
    def _predicts_with_gradients(self) -> bool:
        return self.training or super()._predicts_with_gradients
