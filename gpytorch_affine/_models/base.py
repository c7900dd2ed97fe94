"""What the ready models share: their data, their prior, and a posterior that is cached until anything changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, Literal, NamedTuple, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .. import settings
from .._covariances.algebra import Scaled
from .._gpytorch.distributions import gaussian
from .._inference.posterior import agree
from .._kernels.anisotropic import AnisotropicKernel
from .._matrices.algebra import outer_split
from .._priors.covariates import Covariates
from .._priors.sphere import StoresSphere, check_active_dims, in_space, on_sphere
from .._priors.terms import (
    KernelTerm,
    Prior,
    check_comparable,
    flatten_kernel,
    frozen_terms,
    kernel_outputs,
    mean_outputs,
)
from .._priors.trend import TrendLike, check_query, coefficient_names
from .._support.arrays import concatenated
from .._support.autograd import outside_inference_mode
from .._support.fingerprint import Fingerprint
from .._support.modules import frozen
from ..maps._functionals import Functionals
from ..maps._grid import Grid
from ..maps._groups import group_numbers
from ..maps._labels import is_labelled
from ..maps._layout import Layout
from ..maps._map import AffineMap, as_map, as_maps, as_support, row_labels_of
from .coefficients import Coefficients, named
from .covariates import as_trend
from .data import as_data_sets, flat_targets, is_list_of_maps, joined_maps
from .defaults import default_kernel, default_mean, with_rotated_matern
from .ensemble import Ensemble
from .field_kernel import FieldKernel
from .likelihood import ByRow, DataSetsLikelihood, likelihood_for
from .posterior import AveragedPosterior, ModelPosterior
from .summary import summary


class _Cached(NamedTuple):
    posterior: AveragedPosterior
    fingerprint: Fingerprint
    settings: tuple[object, ...]
    noise: Tensor | None

    def is_of(self, model: AffineModel) -> bool:
        """Whether neither the model, the settings nor what the user's own code gives has changed since."""
        unchanged = self.settings == settings.snapshot() and self.fingerprint.matches(model)
        unchanged = unchanged and agree(self.noise, model._users_noise())
        return unchanged and self.posterior.members[0].is_current()  # The members share the user's code.


class AffineModel(StoresSphere):
    observed: AffineMap
    train_targets: Tensor
    likelihood: Any
    trend: TrendLike | None = None
    prediction_strategy: Any = None
    _columns: list[Any] | None = None  # The outputs' names, if the targets were a DataFrame.
    _is_optimised = False  # Whether acquisition functions climb the posterior, which must then have slopes.
    _is_stack = False  # Whether the targets were given with a first axis of images or series.
    _keeps_graph = False  # A fantasy's predictions have gradients to its new rows.
    # Until `train` or `eval` is called, a model is in training mode only by default. Once loaded, it then predicts.
    mode_origin: Literal["default", "loaded", "chosen"] = "default"

    def _set_up(
        self, observed: AffineMap, targets: Tensor, kernel: Kernel | None, mean: Mean | None, trend: Any = None
    ) -> None:
        """Take checked data, and start any default prior on their scale. The likelihood is in place already."""
        self.observed, self.train_targets, self._sphere = observed, targets, observed.layout.sphere
        # A module is registered, where the class's None would hide it.
        self.trend = self.__dict__["trend"] = as_trend(trend, observed)
        outputs = next(iter(targets.shape[1:]), None) if kernel is None else kernel_outputs(kernel)
        self._check_data(observed, targets, outputs)
        rows, values = self.pseudo_observations()
        if mean is None:
            mean = default_mean(rows, values, outputs).to(targets) if self.trend is None else ZeroMean()
        self.mean_module = mean
        split = max(outer_split(part.matrix) for part in rows.parts) if isinstance(self, ExactGP) else 0
        if kernel is None:
            kernel = default_kernel(rows, values, self._sphere, split).to(targets)
        elif isinstance(kernel, AnisotropicKernel) and kernel.has_default_base:
            kernel = with_rotated_matern(default_kernel(rows, values, self._sphere).to(targets), kernel)
        self.covar_module = kernel
        check_active_dims(self.covar_module, self._sphere)
        self.ensemble = Ensemble()
        for module in (self.mean_module, self.covar_module, self.likelihood):
            module.to(targets.device)  # The user's keep their dtype, since another model may share them.

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        """Raise unless the model can take these rows and targets."""
        raise NotImplementedError

    def pseudo_observations(self) -> tuple[Functionals, Tensor]:
        """Rows, and values that they roughly have under f: what starting values are taken from."""
        return self._rows(self.observed), self.train_targets

    def _conditioned(self, detached: bool) -> ModelPosterior:
        """The posterior at the present parameters: of frozen copies of the model's parts, or with gradients to them."""
        raise NotImplementedError

    def _conditioner(self, detached: bool) -> Callable[[Self, int], ModelPosterior]:
        """What gives each member's posterior in turn, for ``_averaged``."""
        return lambda member, _: member._conditioned(detached)

    def _members(self) -> list[tuple[float, Self]]:
        return self.ensemble.of(self)

    def _averaged(self, condition: Callable[[Self, int], ModelPosterior]) -> AveragedPosterior:
        """The posteriors under the sets of hyperparameters that ``fit`` left open, from each member and its number."""
        weights, members = zip(*self._members(), strict=True)
        posteriors = [condition(member, number) for number, member in enumerate(members)]
        orders = [member._smoothness() for member in members]
        return AveragedPosterior(weights, posteriors, self.ensemble.averaged_likelihoods(self), orders)

    def _smoothness(self) -> float:
        """The default kernel has the derivatives below this order, and none with detail in boxes. Others give ∞."""
        if not isinstance(kernel := self.covar_module, FieldKernel):
            return math.inf
        return 0.5 if kernel.has_fine_scale and self._rows(self.observed).has_boxes else kernel.matern.nu

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observed map, the targets or both. With ``strict``, the number of rows must not change."""
        outputs = kernel_outputs(self.covar_module)
        if inputs is None and isinstance(targets, list | tuple) and isinstance(self.likelihood, DataSetsLikelihood):
            if any(map(is_labelled, targets)):
                raise ValueError("Got labelled targets for several data sets; expected their maps too, to match them.")
            targets = concatenated(targets)
        given = self.observed if inputs is None else inputs, self.train_targets if targets is None else targets
        sets = as_data_sets(*given, None, None, outputs, self.observed.layout, self._columns)
        observed = joined_maps([each.observed for each in sets], outputs)
        observed.layout.check_sphere(self._sphere)
        values = flat_targets(sets).to(self.train_targets)
        if strict and len(observed) != len(self.observed):
            raise ValueError(f"Got {len(observed)} rows in place of {len(self.observed)}; pass `strict=False`.")
        self._check_data(observed, values, outputs)
        if isinstance(self.likelihood, ByRow):
            self.likelihood.on(observed, values.shape)
        self.observed, self.train_targets, self.prediction_strategy = observed.to(values.device), values, None

    def forward(self, query: Any) -> MultivariateNormal:
        """The prior of a map, a grid or points. A trend shows in its density, but not in its mean or variance."""
        return self._prior_of(self._rows(query), query)

    def components(self, query: Any) -> MultivariateNormal:
        """The joint posterior, (rows, terms), of the terms of a sum kernel or of the latents of a ``Mixing``.

        The terms of a sum add up to ``model(query)``: the first holds the mean, the trend and the query's offset.

        >>> from gpytorch_affine import ExactAffineGP
        >>> kernel = gpytorch.kernels.RBFKernel() + gpytorch.kernels.MaternKernel()
        >>> model = ExactAffineGP([0.0], [4.0], kernel=kernel, mean=ZeroMean(), noise=0)
        >>> model.components([0.0]).mean.round(decimals=6).tolist()
        [[2.0, 2.0]]
        """
        posterior = self._posterior()
        mean, covariance = posterior.at(self._rows_by_member(query), ModelPosterior.of_components)
        count = posterior.members[0].component_count
        return gaussian(mean, covariance, self.train_targets.dtype, count, row_labels=row_labels_of(query))

    def trend_coefficients(self) -> Coefficients:
        """The Gaussian posterior of the trend's coefficients, (p,) or (p, outputs), with the constant first.

        It also has their ``names``, ``interval(level)`` and ``to_pandas(level)``, and prints as a table.

        >>> from gpytorch_affine import ExactAffineGP
        >>> model = ExactAffineGP([0.0, 1.0, 2.0], [1.0, 9.0, 5.0], trend={"height": [0.0, 4.0, 2.0]})
        >>> coefficients = model.trend_coefficients()
        >>> coefficients.names, coefficients.mean.round(decimals=6).tolist()
        (('constant', 'height'), [1.0, 2.0])
        """
        if self.trend is None:
            raise ValueError("The model has no trend; build it with `trend=`, which a variational model lacks.")
        mean, covariance = self._posterior().moments(lambda member: member.conditioned.coefficients())
        outputs = kernel_outputs(self.covar_module)
        names = coefficient_names(self.trend, mean.shape[-1] // (outputs or 1), self.observed.layout.names)
        return named(gaussian(mean, covariance, self.train_targets.dtype, outputs), names, self._columns)

    def _prior_of(self, rows: Functionals, query: Any = None) -> MultivariateNormal:
        prior = self._prior()
        moments = prior.mean_of(rows), prior.covariance_of(rows)
        return gaussian(
            *moments, self.train_targets.dtype, self._outputs(rows), prior.basis_of(rows), row_labels_of(query)
        )

    def _posterior_of(self, rows: Functionals, query: Any) -> MultivariateNormal:
        posterior, dtype = self._posterior(), self.train_targets.dtype
        mean, covariance = posterior.at(self._rows_by_member(query, rows))
        if self._is_stack and not covariance.batch_shape:  # Draws, too, then take one root or sampler for all.
            covariance = Scaled(covariance, mean.new_ones(mean.shape[:-1]))
        result = gaussian(mean, covariance, dtype, self._outputs(rows), row_labels=row_labels_of(query))
        result.averaged_likelihoods = posterior.likelihoods
        return result

    def _rows(self, query: Any) -> Functionals:
        device, layout = self.train_targets.device, self.observed.layout
        if query is self.observed:
            return query.rows(device)
        if is_list_of_maps(query):
            query = joined_maps(as_maps(query, layout), kernel_outputs(self.covar_module))
        self._check_times(query)
        if isinstance(query, AffineMap | Grid):
            query = as_map(query, layout)
            query.layout.check_sphere(self._sphere)
            rows = query.rows(device)
        else:
            rows = Functionals.at(as_support(query, layout).to(device))
        if isinstance(self.trend, Covariates):
            check_comparable(rows, self.observed.rows(device))
            check_query(self.trend, rows)
        return rows

    def _rows_by_member(self, query: Any, rows: Functionals | None = None) -> Iterable[Functionals]:
        """A query's ``rows`` for each member. They differ if it shares a parameter with the observed map."""
        if is_list_of_maps(query):
            query = joined_maps(as_maps(query, self.observed.layout), kernel_outputs(self.covar_module))
        versions = [self._rows(each) for each in self.ensemble.versions_of(query, self)]
        return versions or repeat(self._rows(query) if rows is None else rows)

    def _check_times(self, query: Any) -> None:
        """Raise for times where the observed points are plain numbers. A grid's may be what those were taken from."""
        if self.observed.layout.clocks or isinstance(query, Grid | Tensor):
            return
        if isinstance(query, AffineMap):
            has_times = query.layout.clocks and not any(isinstance(part.support, Grid) for part in query.rows().parts)
        else:
            has_times = Layout.of(query).clocks
        if has_times:
            raise TypeError(
                "The query holds dates or durations, and the observed points are plain numbers; expected the same "
                "kind. Build the model on dates, or ask in its numbers."
            )

    def _outputs(self, rows: Functionals) -> int | None:
        return None if rows.names_outputs else kernel_outputs(self.covar_module)

    def _shape_of(self, query: AffineMap) -> torch.Size:
        """That of a map's values: (rows,), or (rows, outputs)."""
        outputs = kernel_outputs(self.covar_module)
        return torch.Size([len(query)] if outputs is None or query.names_outputs else [len(query), outputs])

    def _flat_targets(self) -> Tensor:
        return self.train_targets.flatten(-len(self._shape_of(self.observed)))

    def _flat_groups(self, labels: Any) -> Tensor | None:
        """A group's number for each flat target, from a label for each observed row. None stays None."""
        if labels is None:
            return None
        numbers = group_numbers(labels, self.observed).to(self.train_targets.device)
        return numbers.repeat_interleave(self._shape_of(self.observed)[1:].numel())

    def _terms(self) -> list[KernelTerm]:
        """Those of the kernel, for functionals in the coordinates of the observed points."""
        return on_sphere(flatten_kernel(self.covar_module), self._sphere)

    def _prior(self) -> Prior:
        return Prior(self.mean_module, self._terms(), kernel_outputs(self.covar_module), self.trend)

    def _log_prior(self) -> Tensor | float:
        return sum(prior.log_prob(closure(module)).sum() for _, module, prior, closure, _ in self.named_priors())

    def _frozen_prior(self, rows: Functionals) -> Prior:
        kernel, sphere = self.covar_module, self._sphere
        terms = on_sphere(frozen_terms(kernel, in_space(rows, sphere) if sphere else rows), sphere)
        return Prior(frozen(self.mean_module), terms, kernel_outputs(kernel), frozen(self.trend))

    @property
    def _predicts_with_gradients(self) -> bool:
        return gpytorch.settings.detach_test_caches.off() and torch.is_grad_enabled() and not self.training

    @outside_inference_mode
    def _posterior(self) -> AveragedPosterior:
        if self._predicts_with_gradients:
            return self._averaged(self._conditioner(detached=False))
        if self.prediction_strategy is None or not self.prediction_strategy.is_of(self):
            with torch.set_grad_enabled(self._keeps_graph):
                self._keep(self._averaged(self._conditioner(detached=True)))
        return self.prediction_strategy.posterior

    def _keep(self, posterior: AveragedPosterior) -> None:
        fingerprint = Fingerprint(self, lambda part: True)
        self.prediction_strategy = _Cached(posterior, fingerprint, settings.snapshot(), self._users_noise())

    def _users_noise(self) -> Tensor | None:
        """The noise variances that the posterior is solved with, if code of the user's gives them."""
        return None

    def train(self, mode: bool = True) -> Self:
        self.mode_origin = "chosen"
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.mode_origin == "default":
            self.mode_origin = "loaded"

    def _clear_cache(self) -> None:
        self.prediction_strategy = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.train_targets, self.prediction_strategy = fn(self.train_targets), None
        return nn.Module._apply(self, fn, recurse)

    def __repr__(self) -> str:
        return summary(self)

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy needs its own table of parts, or `set_train_data` on it would replace this model's map.
        return {**self.__dict__, "_modules": self._modules.copy(), "prediction_strategy": None}


def checked_data(
    observed: Any, targets: Any, kernel: Any, mean: Any, noise: Any, likelihood: Any, channels: int | None = None
) -> tuple[AffineMap, Tensor, Any]:
    """One map, its targets and one likelihood, from a model's arguments for one data set or several.

    ``channels`` is the number of outputs that the default kernel is to have.
    """
    outputs = checked_outputs(kernel, mean, channels)
    sets = as_data_sets(observed, targets, noise, likelihood, outputs)
    observed = joined_maps([each.observed for each in sets], outputs)
    targets = in_model_precision(flat_targets(sets), kernel, mean, *(each.likelihood for each in sets))
    return observed, targets, likelihood_for(sets, observed, targets.dtype)


def checked_outputs(kernel: Any, mean: Any, channels: int | None = None) -> int | None:
    """The number of outputs of a prior, once its parts have been checked."""
    for name, value, kind in (("kernel", kernel, Kernel), ("mean", mean, Mean)):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r}; expected an instance of a GPyTorch {kind.__name__}, or None.")
    outputs = channels if kernel is None else kernel_outputs(kernel)
    if mean is not None and mean_outputs(mean) not in (None, outputs):
        raise ValueError(f"The mean has {mean_outputs(mean)} outputs and the kernel {outputs or 1}; expected the same.")
    return outputs


def check_unbatched(kernel: Kernel | None, mean: Mean | None) -> None:
    if any(module is not None and getattr(module, "batch_shape", ()) for module in (kernel, mean)):
        raise ValueError("The kernel or mean has a batch shape; expected none. Use one model for each element.")


def in_model_precision(targets: Tensor, *given: Any) -> Tensor:
    """The targets, in float64 if any module that the user gave is."""
    parameters = (parameter for each in given if isinstance(each, nn.Module) for parameter in each.parameters())
    return targets.double() if any(parameter.dtype == torch.float64 for parameter in parameters) else targets
