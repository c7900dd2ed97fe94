"""``ExactAffineGP``."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

from .. import settings
from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance
from .._inference.posterior import MeanAndCovariance, Posterior, agree
from .._matrices.base import Index, generic_vector
from .._planning.plan import Solvers, plan
from .._priors.terms import covariance_terms, kernel_outputs, total_covariance
from .._priors.trend import check_defined, check_identified, trend_basis
from .._solvers.base import Job, System
from .._support.arrays import as_targets
from .._support.autograd import outside_inference_mode
from .._support.modules import frozen, holds_user_code
from ..maps._functionals import Functionals
from ..maps._map import AffineMap, as_map
from .base import AffineModel, checked_data, checked_outputs
from .data import as_data_sets, output_columns
from .fantasy import likelihood_of_new_rows, with_rows
from .likelihood import KnownNoiseLikelihood, Part, check_noise, noise_of, parts_of
from .posterior import ModelPosterior
from .stacks import channel_count, is_stack


class Routes(NamedTuple):
    """How a model computes: the routes that form A K Bᵀ, and the solver for S."""

    covariance: tuple[str, ...]
    solver: str


class LeaveOneOut(NamedTuple):
    """Each target's prediction from all the others, noise included, in the targets' shape. Gaps hold NaN."""

    mean: Tensor
    variance: Tensor
    residuals: Tensor

    @property
    def standardised(self) -> Tensor:
        """The residuals in standard deviations. They are standard normal if the error bars are honest."""
        return self.residuals / self.variance.sqrt()


class ExactAffineGP(AffineModel, ExactGP):
    """Exact regression on targets = A f(points) + b + noise.

    Call it on a map, a grid or points. In training mode that gives their prior, and in eval mode their posterior.
    A new model that has loaded a ``state_dict`` gives the posterior, except to a loop that calls it on its own rows.
    Results are float32 if the targets are, and all arithmetic is float64.

    Args:
        observed: What was measured: an ``AffineMap``, a ``Grid`` or points. For several data sets, pass lists here
            and as ``targets`` and ``noise``.
        targets: One value for each row, or (rows, outputs). NaN is a gap. A pandas object is matched to a labelled
            map by label. A first axis more is a stack of images or series, which share the hyperparameters and one
            factorisation. A raster may end in an axis of colour channels, and a complex map has complex targets.
        kernel: The covariance of f, in the data's units. The default is a Matérn with a lengthscale for each
            coordinate, whose smoothness ``fit`` learns, and to which it may add variation finer than the rows.
        mean: The mean of f. The default is a learned constant for each output, or zero if there is a trend.
        noise: None learns one variance for each output. A number, a vector or a matrix is the known (co)variance;
            0 is exact.
        likelihood: A Gaussian likelihood of your own, in place of ``noise``.
        trend: "constant", "linear", covariates (an array, DataArray, Dataset or DataFrame on the observed grid or
            points), or a function from (N, D) points to (N, p) basis values. Its coefficients are integrated out
            under a flat prior, for each output.

    >>> total = AffineMap([0.0, 1.0], [[1.0, 1.0]])
    >>> ExactAffineGP(total, [4.0], noise=0).eval()([0.0]).mean
    tensor([2.], dtype=torch.float64)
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
        trend: Any = None,
    ) -> None:
        self._columns = output_columns(targets)
        stack = targets if is_stack(observed, targets, checked_outputs(kernel, mean)) else None
        targets = targets if stack is None else stack[0]
        channels = channel_count(observed, targets) if kernel is None else None
        observed, targets, likelihood = checked_data(observed, targets, kernel, mean, noise, likelihood, channels)
        likelihood.to(targets.device)
        check_noise(likelihood, targets.shape)
        super().__init__(None, None, likelihood)
        self._set_up(observed, targets, kernel, mean, trend)
        if stack is not None:
            self.train_targets, self._is_stack = self._stacked(self.observed, stack), True

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observed map, the targets or both. With ``strict``, the number of rows must not change.

        The targets may be a stack of any length.
        """
        observed, given = (
            self.observed if inputs is None else inputs,
            self.train_targets if targets is None else targets,
        )
        stack = self._stacked(observed, given) if is_stack(observed, given, kernel_outputs(self.covar_module)) else None
        super().set_train_data(inputs, targets if stack is None else stack[0], strict)
        self.train_targets, self._is_stack = self.train_targets if stack is None else stack, stack is not None

    def _stacked(self, observed: Any, stack: Any) -> Tensor:
        """The targets of each image or series, matched to the rows, as (B, rows, ...)."""
        rows, outputs = as_map(observed, self.observed.layout), kernel_outputs(self.covar_module)
        sets = as_data_sets([rows] * len(stack), list(stack), None, None, outputs, None, self._columns)
        targets = torch.stack([each.targets for each in sets]).to(self.train_targets)
        if not (targets.isnan() == targets[0].isnan()).all():
            raise ValueError(
                "The gaps differ within the stack; expected the same in each item, since they share one factorisation. "
                "Make a row NaN in all of them, or give each item to `set_train_data` in turn."
            )
        return targets

    @property
    def train_inputs(self) -> tuple[AffineMap]:
        return (self.observed,)

    @train_inputs.setter
    def train_inputs(self, inputs: None) -> None:
        if inputs is not None:  # ExactGP's constructor sets None.
            raise TypeError("Cannot assign train_inputs; use `set_train_data(observed, targets, strict=False)`.")

    def __call__(self, query: Any) -> MultivariateNormal:
        if gpytorch.settings.prior_mode.on() or self.train_targets.isnan().all() or self._is_training_on(query):
            return self.forward(query)
        return self._posterior_of(self._rows(query), query)

    def _is_training_on(self, query: Any) -> bool:
        if self.mode_origin != "loaded" or not self.training:
            return self.training
        if resumes := self._may_resume_training(query):
            warnings.warn(
                "A freshly loaded model was called on its observed rows, and gives their prior, as a training loop "
                "needs. Call `model.eval()` for their posterior, or `model.train()` to go on training.",
                stacklevel=3,
            )
        return resumes

    def _may_resume_training(self, query: Any) -> bool:
        """Whether a call to a freshly loaded model may be a loop's: it is on the observed rows, or a minibatch of them.

        Without gradients, a call on parameters that ``fit`` left is a prediction.
        """
        if not torch.is_grad_enabled() and self.ensemble.applies_to(self):
            return False
        if isinstance(query, AffineMap) and next(iter(self.observed.origins)) in query.origins:
            return True
        return agree(*(_sampled(self._rows(each)) for each in (self.observed, query)))

    @torch.no_grad()
    def leave_one_out(self, groups: Any = None) -> LeaveOneOut:
        """Each observed value's prediction from all the others, without fitting again.

        It is exact, except for single values on the ``cg`` route, where each variance and residual has a sampling error
        of about twice ``settings.sampling_tolerance``.

        Args:
            groups: A label for each observed row. Rows with the same label are left out together, with all outputs.

        >>> model = ExactAffineGP([0.0, 1.0], [3.0, 5.0], trend="constant")
        >>> model.leave_one_out().mean.round(decimals=6).tolist()
        [5.0, 3.0]
        >>> model = ExactAffineGP([0.0, 0.0, 1.0], [3.0, 3.0, 5.0], trend="constant")
        >>> model.leave_one_out(groups=["a", "a", "b"]).mean.round(decimals=6).tolist()
        [5.0, 5.0, 3.0]
        """
        posterior, groups = self._posterior(), self._flat_groups(groups)

        def left_out(member: ModelPosterior) -> MeanAndCovariance:
            residuals, variances = member.conditioned.leave_one_out(groups)
            return residuals, Diagonal(variances)

        residuals, covariance = posterior.moments(left_out)
        return self._compared(residuals, covariance, posterior.members[0].conditioned.observations.present)

    def _compared(self, residuals: Tensor, covariance: Covariance, present: Index) -> LeaveOneOut:
        """Predictions in the targets' shape, from the flat residuals of the ``present`` ones."""
        targets, shape = self.train_targets, self._shape_of(self.observed)

        def in_place(values: Tensor) -> Tensor:
            result = targets.new_full((*values.shape[:-1], shape.numel()), torch.nan)
            result[..., present] = values.to(result)
            return result.unflatten(-1, shape)

        return LeaveOneOut(targets - in_place(residuals), in_place(covariance.diagonal()), in_place(residuals))

    @torch.no_grad()
    def routes(self, query: Any = None) -> Routes:
        """The routes and solver of the likelihood, or of the posterior mean at ``query``. Nothing is solved.

        So only after a prediction do the likelihood's routes show whether fast summation gave way to an exact one.

        >>> ExactAffineGP([0.0, 1.0], [3.0, 5.0]).routes()
        Routes(covariance=('radial',), solver='cholesky')
        """
        rows, noise = self._rows(self.observed), noise_of(self.likelihood, self._shape_of(self.observed))
        solvers = Solvers(System.of(self._prior().covariance_of(rows), noise))
        system = solvers.without_gaps(self._flat_targets().unsqueeze(-1))[0].system
        solver, offer = plan(system, Job("likelihood" if query is None else "mean"), settings.solver_route.value())
        signal = system.signal.approximated(0.0) if self._was_solved_exactly(bool(offer.dense)) else system.signal
        shown = signal.when_formed() if offer.dense else signal
        if query is not None:
            shown = total_covariance(covariance_terms(self._terms(), self._rows(query), rows))
        return Routes(tuple(sorted(shown.routes())), solver.name)

    def _was_solved_exactly(self, formed: bool) -> bool:
        """Whether the model holds a current posterior whose S, ``formed`` or in products, was not approximated."""
        if self.prediction_strategy is None or not self.prediction_strategy.is_of(self):
            return False
        solver = self.prediction_strategy.posterior.members[0].conditioned.observations.solver
        return solver.is_iterative != formed and solver.operator.error(formed) is None

    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None) -> Self:
        """A new model, in eval mode, with these rows added. It reuses this one's factorisation, and leaves it as it is.

        Args:
            inputs: The new rows: a map, a grid or points.
            targets: Their values. A tensor with leading dimensions gives a batch of models, one for each.
            noise: Their known (co)variance. None takes the model's own, if it has one that applies to any row.

        >>> model = ExactAffineGP(AffineMap([0.0, 1.0], [[1.0, 1.0]]), [4.0], noise=0)
        >>> round(model.get_fantasy_model([0.0], [1.0])([1.0]).mean.item(), 6)
        3.0
        """
        self._check_times(inputs)
        new = as_map(inputs, self.observed.layout)
        new.layout.check_sphere(self._sphere)
        shape, outputs = self._shape_of(new), kernel_outputs(self.covar_module)
        batched = isinstance(targets, Tensor) and targets.dim() > len(shape) and targets.shape[-len(shape) :] == shape
        first = targets[(0,) * (targets.dim() - len(shape))] if batched else targets
        (data,) = as_data_sets([new], [first], [noise], None, outputs, self.observed.layout, self._columns)
        if self.trend is not None:
            basis = trend_basis(self.trend, new.rows(self.train_targets.device), outputs)
            check_defined(self.trend, basis, ~data.targets.isnan().flatten())
        part = None if noise is None else (KnownNoiseLikelihood(data.noise, data.targets), shape)
        return self._with_rows(new, as_targets(targets, "targets") if batched else data.targets, part)

    @outside_inference_mode
    def _with_rows(self, new: AffineMap, targets: Tensor, part: Part | None) -> Self:
        earlier, outputs = self._posterior(), kernel_outputs(self.covar_module)
        # Maps are copied only for their parameters, since a fantasy's own hold tensors that cannot be.
        is_learned = self.observed.definition is not None and any(True for _ in self.observed.parameters())
        shared = {} if is_learned else {id(self.observed): self.observed}
        model = copy.deepcopy(self, {**shared, id(self.train_targets): self.train_targets})
        parts = parts_of(model.likelihood, self._shape_of(self.observed))
        part = model._own_noise(new) if part is None else (part[0].to(self.train_targets.device), part[1])
        model.observed, model.train_targets, model.likelihood = with_rows(
            model.observed, model.train_targets, parts, new, targets, part, outputs
        )
        model.eval()._keeps_graph = self._keeps_graph or targets.requires_grad or new.definition is not None
        with torch.set_grad_enabled(model._keeps_graph and torch.is_grad_enabled()):
            model._keep(model._averaged(lambda member, number: member._conditioned(True, earlier.members[number])))
        return model

    def _own_noise(self, new: AffineMap) -> Part:
        parts = parts_of(self.likelihood, self._shape_of(self.observed))
        return likelihood_of_new_rows(parts, new, self._shape_of(new), self.train_targets)

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        check_noise(self.likelihood, targets.shape)
        if self.trend is not None:
            check_identified(self.trend, observed.rows(targets.device), outputs, ~targets.isnan().flatten())

    @torch.no_grad()
    def _users_noise(self) -> Tensor | None:
        if not holds_user_code(self.likelihood):
            return None
        return noise_of(self.likelihood, self._shape_of(self.observed)).diagonal().clone()

    def _conditioned(self, detached: bool, earlier: ModelPosterior | None = None) -> ModelPosterior:
        """``earlier`` is the posterior given the first rows, whose prior and factorisation are reused."""
        rows, noise = self._rows(self.observed), noise_of(self.likelihood, self._shape_of(self.observed))
        prior, solved = earlier or (self._frozen_prior(rows) if detached else self._prior(), None)
        data = frozen(noise) if detached else noise, self._flat_targets(), prior.mean_of(rows), prior.basis_of(rows)
        return ModelPosterior(prior, Posterior(prior.terms, rows, *data, solved))


@torch.no_grad()
def _sampled(rows: Functionals) -> Tensor:
    """The rows' values for one rough function, by which equal maps are told from others."""
    return rows.evaluate(lambda part: (part.points @ generic_vector(rows.dimension, part.points)).sin())
