"""A BoTorch model that is trained on A f. Importing this module imports BoTorch, which changes GPyTorch's settings."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling.pathwise import SamplePath, draw_kernel_feature_paths, gaussian_update
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor, nn

from ._covariances.algebra import Diagonal, Sum
from ._covariances.base import Covariance
from ._fit.fit import fit
from ._fit.inputs import row_centres
from ._gpytorch import pathwise  # noqa: F401  # It registers the wrapped kernels with BoTorch.
from ._gpytorch.distributions import LikelihoodWithGaps, MultiOutputGaussian, gaussian
from ._gpytorch.private import fit_as_botorch_would
from ._models.exact import ExactAffineGP
from ._models.likelihood import AveragedNoise, KnownNoiseLikelihood, Part, noise_of
from ._models.paths import PosteriorPaths
from ._priors.terms import kernel_outputs
from ._support.arrays import as_finite
from .maps._functionals import Functionals
from .maps._map import AffineMap

__all__ = ["BoTorchAffineGP"]

# Takes designs of shape (..., q, d), and returns a map with one row for each.
View = Callable[[Tensor], AffineMap]


class BoTorchAffineGP(ExactAffineGP, GPyTorchModel, FantasizeMixin):
    """An ``ExactAffineGP`` for BoTorch's acquisition functions. It works in the data's units and needs no transforms.

    Args:
        observed: What has been measured, as for ``ExactAffineGP``.
        targets: Its values.
        objective: What ``posterior(X)`` is of: a function from designs (..., q, d) to a map with q rows, such as
            ``lambda X: maps.boxes(X - h, X + h)``. The default is f at X.
        measurement: What an experiment at X reads, for ``fantasize`` and ``condition_on_observations``. The default
            is the objective.
        options: ``kernel``, ``mean``, ``noise``, ``likelihood`` and ``trend``, as for ``ExactAffineGP``.

    >>> from gpytorch_affine import maps
    >>> def window(X):
    ...     return maps.boxes(X - 0.1, X + 0.1)
    >>> X = torch.tensor([[0.2], [0.7]])
    >>> model = BoTorchAffineGP(window(X), [1.0, 3.0], objective=window, noise=0)
    >>> model.posterior(X).mean.round(decimals=3).tolist()
    [[1.0], [3.0]]
    """

    _is_optimised = True

    _subset: list[int] | None = None  # The outputs that `subset_output` has kept.

    # BoTorch's version reads the training inputs as a tensor, to apply transforms that this model does not have.
    load_state_dict = nn.Module.load_state_dict

    def __init__(
        self,
        observed: Any,
        targets: Any,
        *,
        objective: View = AffineMap,
        measurement: View | None = None,
        **options: Any,
    ) -> None:
        for name, view in (("objective", objective), ("measurement", measurement or objective)):
            if not callable(view) or isinstance(view, AffineMap):
                raise TypeError(f"{name} is {view!r}; expected a function from designs X to a map, as `lambda X: ...`.")
        super().__init__(observed, targets, **options)
        self.objective, self.measurement = objective, measurement or objective

    @property
    def batch_shape(self) -> torch.Size:
        return self.train_targets.shape[: -len(self._shape_of(self.observed))]

    @ExactAffineGP.train_inputs.getter  # type: ignore[attr-defined]
    def train_inputs(self) -> tuple[Tensor]:
        """The observed rows' centres, for acquisition functions that compare candidates with the designs so far.

        With several outputs they are repeated for each, as in ``SingleTaskGP``. The tensor carries the map, so that
        ``model(*model.train_inputs)`` is of what was measured.
        """
        centres: Any = row_centres(self._rows(self.observed)).to(self.train_targets.dtype, copy=True)
        if self.num_outputs > 1:
            centres = centres.unsqueeze(-3).expand(*centres.shape[:-2], self.num_outputs, -1, -1)
        centres.observed = self.observed
        return (centres,)

    def _rows(self, query: Any) -> Functionals:
        return super()._rows(getattr(query, "observed", query) if isinstance(query, Tensor) else query)

    def subset_output(self, idcs: list[int]) -> BoTorchAffineGP:
        """A copy whose objective and measurement have only these outputs. It still knows all of the data."""
        kept, model = _among(self._subset or list(range(self.num_outputs)), idcs), copy.deepcopy(self)
        if self.num_outputs > 1:
            model._subset = kept
        return model

    @property
    def num_outputs(self) -> int:
        if self._subset is not None:
            return len(self._subset)
        if kernel_outputs(self.covar_module) is None:
            return 1
        sample = self.train_targets.new_zeros(1, self.observed.dimension)
        return self._shape_of(self._viewed(self.objective, sample))[1:].numel()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """The posterior of the objective at X, with BoTorch's usual arguments."""
        posterior = self._posterior_through(self.objective, X, output_indices, observation_noise)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> BoTorchAffineGP:
        """The model that has also measured Y, of shape (..., q, m), at X. ``noise`` holds their known variances."""
        new = self._viewed(self.measurement, X)
        shape = self._shape_of(new)
        if Y.shape[-2:] != (expected := (len(new), len(self._shown(new)))):
            raise ValueError(f"Y has shape {tuple(Y.shape)}; expected it to end in {expected}.")
        Y = self._for_every_output(new, Y, torch.nan)
        return self._with_rows(new, Y.reshape(*Y.shape[:-2], *shape), self._noise_for(new, noise))

    def fantasize(
        self, X: Tensor, sampler: Any, observation_noise: Tensor | None = None, propagate_grads: bool = False
    ) -> BoTorchAffineGP:
        """A batch of models, each conditioned on one of the sampler's draws of the measurements at X.

        Gradients reach the designs of earlier fantasies, whatever ``propagate_grads`` is.
        """
        noise = True if observation_noise is None else observation_noise
        draws = sampler(self._posterior_through(self.measurement, X, None, noise))
        return self.condition_on_observations(X, draws, observation_noise)

    def custom_fit(self, mll: Any, **options: Any) -> Any:
        """What ``fit_gpytorch_mll`` calls: this package's ``fit``, unless it was given options for BoTorch's."""
        if type(mll) is not LikelihoodWithGaps or any(option is not None for option in options.values()):
            return fit_as_botorch_would(mll, **options)
        fit(self, progress=False)
        return mll.eval()

    @property
    def _supports_cache_root(self) -> bool:
        return self.num_outputs == 1  # BoTorch's cache takes outputs to be independent.

    @property
    def _predicts_with_gradients(self) -> bool:
        return False  # BoTorch asks for them to reach a fantasy's inputs, which they do anyway.

    def _viewed(self, view: View, designs: Tensor) -> AffineMap:
        result = view(as_finite(designs, "X"))
        if not isinstance(result, AffineMap) or len(result) != designs.shape[-2]:
            raise ValueError(f"Got {result!r} for {designs.shape[-2]} designs; expected a map with a row for each.")
        return result

    def _posterior_through(
        self, view: View, designs: Tensor, chosen: list[int] | None, noise: bool | Tensor
    ) -> GPyTorchPosterior:
        query = self._viewed(view, designs)
        outputs = self._shape_of(query)[1:].numel()
        mean, covariance = self.eval()._posterior().at(self._rows_by_member(query))
        if noise is not False:
            covariance = Sum.of(covariance, self._added_noise(query, noise))
        chosen = self._shown(query) if chosen is None else _among(self._shown(query), chosen)
        if chosen != list(range(outputs)):
            places = torch.arange(mean.shape[-1], device=mean.device).view(-1, outputs)[:, chosen].flatten()
            mean, covariance, outputs = mean[..., places], covariance._select(places, places), len(chosen)
        if outputs == 1:
            return GPyTorchPosterior(gaussian(mean, covariance, designs.dtype))
        return _MultiOutputPosterior(gaussian(mean, covariance, designs.dtype, outputs))

    def _shown(self, query: AffineMap) -> list[int]:
        """The outputs of a query that BoTorch sees."""
        outputs = self._shape_of(query)[1:].numel()
        return self._subset if self._subset is not None and outputs > 1 else list(range(outputs))

    def _for_every_output(self, query: AffineMap, values: Tensor, fill: float) -> Tensor:
        """Values (..., q, m) of the outputs that are ``_shown``, with ``fill`` for the others."""
        shown, outputs = self._shown(query), self._shape_of(query)[1:].numel()
        if shown == list(range(outputs)) or values.shape[-1:] != (len(shown),):
            return values
        result = values.new_full((*values.shape[:-1], outputs), fill)
        return result.index_copy(-1, torch.tensor(shown, device=values.device), values)

    def _added_noise(self, query: AffineMap, noise: bool | Tensor) -> Covariance:
        if not isinstance(noise, Tensor):
            likelihood, own_shape = self._noise_for(query, None) or self._own_noise(query)
            averaged = self._posterior().likelihoods if isinstance(likelihood, AveragedNoise) else {}
            return noise_of(averaged.get(likelihood, likelihood), own_shape).detach()
        shape, noise = (len(query), self._shape_of(query)[1:].numel()), self._for_every_output(query, noise, 1.0)
        if noise.dim() < 2 or any(
            given not in (1, wanted) for given, wanted in zip(noise.shape[-2:], shape, strict=True)
        ):
            raise ValueError(f"The noise has shape {tuple(noise.shape)}; expected it to end in {shape}.")
        return Diagonal(noise.double().expand(*noise.shape[:-2], *shape).flatten(-2))

    def _noise_for(self, new: AffineMap, noise: Tensor | None) -> Part | None:
        """Known noise for new rows. As in BoTorch, it is the mean of the model's if that is known row by row."""
        shape = self._shape_of(new)
        if noise is None and isinstance(self.likelihood, KnownNoiseLikelihood | FixedNoiseGaussianLikelihood):
            own = noise_of(self.likelihood, self._shape_of(self.observed)).diagonal().detach()
            by_output = self._shape_of(self.observed)[1:] == shape[1:]
            noise = own.view(len(self.observed), -1).mean(0, keepdim=True) if by_output else own.mean().view(1, 1)
        if noise is None:
            return None
        variances = self._added_noise(new, noise).diagonal()
        variances = variances.reshape(variances.shape[:-1].numel(), *shape)
        if (variances != variances[0]).any():
            raise ValueError("The noise differs between batch elements; expected the same for each.")
        return KnownNoiseLikelihood(variances[0], variances[0]), shape


def _among(outputs: list[int], positions: list[int]) -> list[int]:
    if not len(positions) or not all(-len(outputs) <= each < len(outputs) for each in positions):
        raise ValueError(f"Got the output indices {positions}; expected some of the {len(outputs)} outputs.")
    return [outputs[each] for each in positions]


class _MultiOutputPosterior(GPyTorchPosterior):
    @property
    def mvn(self) -> MultivariateNormal:
        """The distribution with one output after another, as predictive entropy search takes it to be."""
        joint = self.distribution
        order = torch.arange(joint.event_shape.numel(), device=joint.loc.device).view(joint.event_shape).mT.flatten()
        return MultiOutputGaussian(joint.mean, joint.lazy_covariance_matrix._select(order, order), interleaved=False)


class _ObjectivePaths(SamplePath):
    """Draws of a model's objective as functions of designs (..., q, d), in the shapes of a ``SingleTaskGP``'s paths."""

    def __init__(self, model: BoTorchAffineGP, sample_shape: torch.Size) -> None:
        super().__init__()
        self.model, self._paths = model, PosteriorPaths(model.eval()._posterior(), sample_shape)

    def forward(self, x: Tensor) -> Tensor:
        model, has_outputs = self.model, self.model.num_outputs > 1
        if has_outputs and x.dim() > 2:
            if x.shape[-3] != 1:
                raise ValueError(f"X has shape {tuple(x.shape)}; expected (..., 1, q, d), the same for all outputs.")
            x = x.squeeze(-3)
        query = model._viewed(model.objective, x)
        values = self._paths(model._rows_by_member(query))
        values = values.unflatten(-1, (len(query), -1))[..., model._shown(query)].to(x.dtype)
        return values.mT if has_outputs else values.squeeze(-1)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Nothing changes: each path has drawn its own hyperparameters."""


@DrawMatheronPaths.register(BoTorchAffineGP)
def _(model: BoTorchAffineGP, *, sample_shape: torch.Size, prior_sampler: Any, update_strategy: Any) -> SamplePath:
    if prior_sampler is not draw_kernel_feature_paths or update_strategy is not gaussian_update:
        raise ValueError(
            "Got a prior_sampler or update_strategy for a BoTorchAffineGP; expected the defaults, since BoTorch's "
            "parts take the data to be at points. To use them, give a SingleTaskGP an AffineKernel with a Block."
        )
    return _ObjectivePaths(model, torch.Size(sample_shape))
