"""Likelihoods with no floor on the noise, for one data set or several."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from gpytorch import likelihoods
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._covariances.algebra import Diagonal, Sandwich, Sum
from .._covariances.base import Covariance, to_float64
from .._covariances.noise import as_noise, noise_covariance
from .._gpytorch.distributions import gaussian
from .._gpytorch.operator import with_output_dtype
from .._gpytorch.private import GaussianLikelihoodBase, noise_covariance_of
from .._matrices.sparse import Sparse
from .._support.arrays import listing
from .._support.modules import in_float64, is_stock
from ..maps._labels import by_label_of, map_of
from ..maps._map import AffineMap
from .data import DataSet
from .defaults import level_and_variance
from .field_kernel import log_scale
from .heavy_tails import expected_log_density, has_heavy_tails
from .row_data import at_places, in_row_order, row_data

# A likelihood, and the shape of the targets that it covers.
Part = tuple[Any, torch.Size]


def likelihood_for(sets: list[DataSet], observed: AffineMap, dtype: torch.dtype) -> Any:
    parts, shapes = [_likelihood_of(each, dtype) for each in sets], [each.targets.shape for each in sets]
    return parts[0] if len(parts) == 1 else DataSetsLikelihood(parts, shapes).on(observed, torch.Size([len(observed)]))


def _likelihood_of(data: DataSet, dtype: torch.dtype) -> Any:
    """The user's likelihood, one for known noise, or one that learns a variance for each output."""
    if data.likelihood is not None:
        if not isinstance(data.likelihood, likelihoods.Likelihood):
            raise TypeError(f"likelihood is {data.likelihood!r}; expected a GPyTorch likelihood, or None.")
        held = (
            data.is_reordered
            and not is_plain_gaussian(data.likelihood)
            and row_data(data.likelihood, data.targets.shape, labelled=False)
        )
        if held:
            raise ValueError(
                f"The targets were reordered to the map's rows by label, and the likelihood's {listing(held)} has no "
                "labels; expected both in the map's order. Sort the table first, as with `.loc[observed.labels]`."
            )
        return in_row_order(data.likelihood, data.observed)
    if data.noise is not None:
        known = KnownNoiseLikelihood(data.noise, data.targets).on(data.observed, data.targets.shape)
        return known if isinstance(data.noise, nn.Parameter) else known.to(dtype)
    variance = 0.1 * level_and_variance(data.observed.rows(), data.targets)[1]
    if data.targets.dim() == 1:
        likelihood = LearnedNoise(noise_constraint=log_scale()).to(variance)
        likelihood.noise = variance
        return likelihood.to(dtype)
    options = {"noise_constraint": log_scale(), "has_global_noise": False}
    likelihood = LearnedNoises(data.targets.shape[1], **options).to(variance)
    likelihood.task_noises = variance
    return likelihood.to(dtype)


class AveragedNoise:
    """Adds to a fitted model's posterior the noise that the members of its ensemble have on average."""

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        averaged = getattr(function_dist, "averaged_likelihoods", {}).get(self, self)
        return super(AveragedNoise, averaged).marginal(function_dist, *params, **kwargs)  # type: ignore[misc]


class LearnedNoise(AveragedNoise, likelihoods.GaussianLikelihood):
    """One learned variance."""


class LearnedNoises(AveragedNoise, likelihoods.MultitaskGaussianLikelihood):
    """One learned variance for each output."""


def check_noise(likelihood: GaussianLikelihoodBase, shape: torch.Size) -> None:
    """Raise unless the likelihood has noise for targets of this shape. GPyTorch's would silently give none."""
    if not isinstance(likelihood, GaussianLikelihoodBase):
        raise TypeError(
            f"Got a {type(likelihood).__name__}; expected a Gaussian likelihood. Use a VariationalAffineGP."
        )
    if isinstance(likelihood, DataSetsLikelihood):
        for part, own_shape in zip(likelihood.likelihoods, likelihood.shapes, strict=True):
            check_noise(part, own_shape)
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood) and likelihood.noise.shape[-1:] != shape:
        raise ValueError(
            f"The fixed noise has shape {tuple(likelihood.noise.shape)}; "
            f"expected one value for each of {shape[0]} rows."
        )
    if noise_of(likelihood, shape).shape[-1] != shape.numel():
        raise ValueError(
            f"A {type(likelihood).__name__} does not suit targets of shape {tuple(shape)}. Use GaussianLikelihood for "
            "one value in each row, and MultitaskGaussianLikelihood for several outputs."
        )


def noise_of(likelihood: GaussianLikelihoodBase, shape: torch.Size) -> Covariance:
    """The float64 covariance of the noise on targets of this shape, flattened."""
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood) and len(shape) == 1:
        shape = torch.Size((*shape, likelihood.num_tasks))
    likelihood = in_float64(likelihood) if is_stock(likelihood) else likelihood
    return to_float64(noise_covariance_of(likelihood, shape))


class ByRow(GaussianLikelihoodBase):
    """A likelihood that differs from row to row, and reads from a variational model's output which rows it is of."""

    _map_name, _shape = "", torch.Size()
    shared: Sequence[Collection[str]] = ()  # As for `log_likelihood_terms`.

    def on(self, observed: AffineMap, shape: torch.Size) -> Self:
        self._map_name, self._shape = next(iter(observed.origins)), shape
        return self

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        kwargs = {name: by_label_of(value, function_dist, name) for name, value in kwargs.items()}
        return super().marginal(function_dist, *params, **kwargs)

    def expected_log_prob(self, target: Tensor, input: MultivariateNormal, *params: Any, **kwargs: Any) -> Tensor:
        terms = None if kwargs else self._by_row(target, input, marginal=False)
        return super().expected_log_prob(target, input, *params, **kwargs) if terms is None else terms

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> Tensor:
        terms = None if kwargs else self._by_row(observations, function_dist, marginal=True)
        return super().log_marginal(observations, function_dist, *params, **kwargs) if terms is None else terms

    def _by_row(self, target: Tensor, latent: MultivariateNormal, marginal: bool) -> Tensor | None:
        """Each row's term, or None if it is not known which rows these are."""
        rows = self._positions(latent, len(target))
        if rows is None:
            return None
        rows = rows.to(target.device)
        moments = latent.mean.flatten().double(), latent.variance.flatten().double()
        terms = log_likelihood_terms(self, self._shape, rows, target, *moments, marginal=marginal, shared=self.shared)
        return terms.view(len(rows), -1).sum(-1).to(latent.mean)

    def _positions(self, latent: MultivariateNormal, length: int) -> Tensor | None:
        """Which of the observed rows a distribution is of, if it is known to be of those."""
        query = None if latent.batch_shape else map_of(latent)
        if query is None or self._map_name not in query.origins:
            return None
        positions = query.origins[self._map_name]
        return torch.arange(self._shape[0]) if positions is None else positions


class KnownNoiseLikelihood(ByRow):
    """Noise of known variance or covariance, which may be zero. For other rows, call it with ``noise=``."""

    def __init__(self, noise: Any, targets: Tensor) -> None:
        super().__init__(noise_covar=None)
        self._outputs = targets.shape[1:]
        checked = as_noise(noise, targets.shape, missing=targets.isnan())
        if not isinstance(noise, nn.Parameter):
            self.register_buffer("noise", checked.clone(), persistent=False)
            return
        self.noise = noise
        if checked.dim() < 2:
            self.register_constraint("noise", Positive(transform=None))

    @property
    def is_constant_diagonal(self) -> bool:
        return self.noise.dim() < 2 and not self.noise.requires_grad

    def _shaped_noise_covar(
        self, base_shape: torch.Size, *params: Any, noise: Any = None, **kwargs: Any
    ) -> LinearOperator:
        shape = base_shape[-2:] if self._outputs and base_shape[-1:] == self._outputs else base_shape[-1:]
        if noise is not None or isinstance(self.noise, nn.Parameter):
            noise = as_noise(self.noise if noise is None else noise, shape).to(self.noise)
        elif self.noise.dim() and len(self.noise) != shape.numel():
            raise ValueError(
                f"The likelihood knows the noise of {len(self.noise)} values, but got {shape.numel()}. For new rows, "
                "give theirs: `likelihood(posterior, noise=...)`."
            )
        return with_output_dtype(
            noise_covariance(self.noise if noise is None else noise, shape.numel()), self.noise.dtype
        )


class DataSetsLikelihood(AveragedNoise, ByRow):
    """Independent noise for several data sets, one after another. ``likelihood[i]`` is that of one data set."""

    def __init__(self, parts: list[GaussianLikelihoodBase], shapes: list[torch.Size]) -> None:
        super().__init__(noise_covar=None)
        self.likelihoods = nn.ModuleList(parts)
        self.shapes = shapes

    def __getitem__(self, index: int) -> GaussianLikelihoodBase:
        return self.likelihoods[index]

    def split(self, values: Tensor) -> list[Tensor]:
        """One value for each of the data sets' targets, in their shapes."""
        self._check_length(values.shape[-1])
        parts = values.split([shape.numel() for shape in self.shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _positions(self, latent: MultivariateNormal, length: int) -> Tensor:
        positions = super()._positions(latent, length)
        if positions is None:  # Then they must be all of the rows, in order.
            self._check_length(length)
        return torch.arange(length) if positions is None else positions

    def _check_length(self, length: int) -> None:
        if length != (expected := sum(shape.numel() for shape in self.shapes)):
            raise ValueError(
                f"The likelihood covers the {expected} values of {len(self.shapes)} data sets, but got {length}. For "
                "new rows like those of data set i, use `model.likelihood[i]`; for a minibatch, `model.elbo(rows)`."
            )

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> LinearOperator:
        self._check_length(length := base_shape[-1])
        variances, correlated, start = [], [], 0
        for likelihood, shape in zip(self.likelihoods, self.shapes, strict=True):
            noise = noise_of(likelihood, shape)
            if not isinstance(noise, Diagonal):
                rows = torch.arange(start, start + shape.numel(), device=noise.device)
                correlated.append(Sandwich(Sparse.selection(rows, length).mT, noise))
            variances.append(noise.diagonal() * isinstance(noise, Diagonal))
            start += shape.numel()
        return with_output_dtype(Sum.of(Diagonal(torch.cat(variances)), *correlated), torch.float64)


def parts_of(likelihood: Any, shape: torch.Size) -> list[Part]:
    if isinstance(likelihood, DataSetsLikelihood):
        return list(zip(likelihood.likelihoods, likelihood.shapes, strict=True))
    return [(likelihood, shape)]


def log_likelihood_terms(
    likelihood: Any,
    shape: torch.Size,
    rows: Tensor,
    values: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    marginal: bool = False,
    shared: Sequence[Collection[str]] = (),
) -> Tensor:
    """E log p(y | g), flat, for the values in some rows of targets of this shape, with g ~ N(mean, variance).

    With ``marginal``, log E p(y | g). Gaps give 0. ``shared`` holds that argument of ``at_places`` for each data set.
    """
    outputs = shape[1:].numel()
    places = (rows.unsqueeze(-1) * outputs + torch.arange(outputs, device=rows.device)).flatten()
    values, result, start = values.flatten().double(), torch.zeros_like(mean), 0
    for number, (part, own) in enumerate(parts_of(likelihood, shape)):
        chosen = ((places >= start) & (places < start + own.numel()) & ~values.isnan()).nonzero().squeeze(-1)
        errors, spread = values[chosen] - mean[chosen], variance[chosen].clamp_min(1e-300)
        if is_plain_gaussian(part):
            noise = _noise_at(part, own, places[chosen] - start)
            noise, spread = (noise + spread, 0 * spread) if marginal else (noise, spread)
            terms = -((errors.square() + spread) / noise + (2 * math.pi * noise).log()) / 2
        elif has_heavy_tails(part) and not marginal:
            terms = expected_log_density(part, errors, spread)
        elif len(chosen):
            moments, whole = (mean[chosen], spread), shared[number] if shared else ()
            terms = own_terms(part, own, places[chosen] - start, values[chosen], *moments, marginal, whole)
        else:
            terms = errors
        result, start = result.index_copy(0, chosen, terms.to(result)), start + own.numel()
    return result


def is_plain_gaussian(likelihood: Any) -> bool:
    """Whether the closed forms apply: it is Gaussian, and no subclass has replaced its expectations."""
    return all(
        getattr(type(likelihood), name, None) in (getattr(GaussianLikelihoodBase, name), getattr(ByRow, name))
        for name in ("expected_log_prob", "log_marginal")
    )


def own_terms(
    likelihood: Any,
    shape: torch.Size,
    places: Tensor,
    values: Tensor,
    mean: Tensor,
    variance: Tensor,
    marginal: bool,
    shared: Collection[str],
) -> Tensor:
    """The terms of the flat values at ``places``, by the likelihood's own method, with its data for those alone."""
    outputs, options = None, {}
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
        outputs = likelihood.num_tasks
        if not torch.equal(
            places % outputs, torch.arange(outputs, device=places.device).repeat(len(places) // outputs)
        ):
            raise ValueError(
                f"A {type(likelihood).__name__} with its own expectation got rows that lack some outputs; expected "
                "whole rows. Make such a row a gap in every output, or give each output a likelihood of its own."
            )
        shape, places = shape[:1], places[::outputs] // outputs
    likelihood = at_places(likelihood, shape, places, shared)
    if not isinstance(likelihood, GaussianLikelihoodBase):  # Its quadrature nodes must be float64.
        likelihood = in_float64(likelihood)
    elif isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        options["noise"] = likelihood.noise_covar.noise.double()
    method = likelihood.log_marginal if marginal else likelihood.expected_log_prob
    latent = gaussian(mean, Diagonal(variance), torch.float64, outputs)
    terms = method(values.view(latent.event_shape), latent, **options)
    return terms if outputs is None else terms.repeat_interleave(outputs) / outputs


def _noise_at(likelihood: Any, shape: torch.Size, places: Tensor) -> Tensor:
    """The variances of some of the flattened values, at a cost that the others do not add to."""
    if isinstance(likelihood, KnownNoiseLikelihood):
        noise = likelihood.noise
        return (noise.diagonal() if noise.dim() == 2 else noise.flatten().expand(shape.numel()))[places].double()
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        return (likelihood.noise_covar.noise[places] + likelihood.second_noise).double()
    by_output = noise_of(likelihood, torch.Size([1, *shape[1:]])).diagonal()
    return by_output[places % len(by_output)]
