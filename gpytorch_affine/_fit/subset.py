"""A dense likelihood on a subset of the data, which finds the amplitudes and noises that suit given lengthscales."""

from __future__ import annotations

import torch
from torch import Tensor

from .._covariances.base import to_float64
from .._models.defaults import positive_or
from .._solvers.neighbours.layout import layout_of
from .amplitudes import Amplitude, Noise, data_set_masks
from .parameters import Parameters
from .problem import Problem, fixed_uniform
from .residuals import Residuals
from .weights import mean_to

# Up to the first many values are taken whole. Of more, an eighth are taken, within the other two limits.
_ALL_VALUES, _FEWEST_VALUES, _MOST_VALUES = 128, 80, 192
_NEIGHBOURS = 13
_MANY_VALUES, _WIDE_SHARE = 2000, 1 / 16
_VALUES_FOR_VARIANCES = 8  # Of each output in each data set.
_ITERATIONS = 5
# Limits on the change in one iteration. A term that fell faster could reach a size at which it has no gradient.
_LEAST_TERM_RATIO, _LEAST_NOISE_RATIO, _GREATEST_RATIO = 0.2, 0.05, 100.0
_NOISE_SHARE = 0.1


class SubsetLikelihood:
    """The Gaussian likelihood of n ≤ 192 residuals, each divided by its output's standard deviation.

    Half are a random sample and half lie in tight clusters, so that both long and short lengthscales show in it.
    """

    def __init__(self, problem: Problem, parameters: Parameters, residuals: Residuals, centres: Tensor) -> None:
        """``centres`` says where each value lies, (V, D), in units of the domain."""
        self._problem, self._parameters = problem, parameters
        present = residuals.values.isfinite().reshape(-1, len(centres)).all(0)
        sets = torch.stack(list(data_set_masks(problem.model.likelihood, residuals.values).values()))
        groups = sets.argmax(0) * len(residuals.outputs) + residuals.outputs.argmax(0)
        # In this order the groups take turns, however unequal their sizes.
        _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
        keys = fixed_uniform(len(centres), like=centres) * sizes[groups]
        order = keys.masked_fill(~present, torch.inf).argsort()[: int(present.sum())]
        self._variance_places = order[: _VALUES_FOR_VARIANCES * len(sizes)].sort().values
        self._order = order = order[~torch.isin(order, _few_wide_rows(problem))]
        self._all_centres = centres
        half = min(_MOST_VALUES, max(_FEWEST_VALUES, len(order) // 8)) // 2
        self._places = (
            order.sort().values if len(order) <= _ALL_VALUES else self.sample(half, half // _NEIGHBOURS, _NEIGHBOURS)
        )
        self._variances, self._outputs, self._centres = residuals.variances, residuals.outputs, centres[self._places]
        self._deviations = residuals.variances[..., self._places].sqrt()
        self._values = residuals.values[..., self._places] / self._deviations

    def sample(self, scattered: int, clusters: int, size: int) -> Tensor:
        """The sorted places of some values at random, and of the ``size`` values around each of the first few."""
        centres = self._all_centres[self._order]
        near = [(centres - seed).norm(dim=-1).topk(size, largest=False).indices for seed in centres[:clusters]]
        return torch.cat([self._order[:scattered], self._order[torch.cat(near)]]).unique()

    def variances(self) -> Tensor:
        """Prior over residual variance, (..., few), for a few values of each output in each data set."""
        return self._problem.covariance(self._variance_places).diagonal() / self._variances[..., self._variance_places]

    def variances_by_output(self) -> Tensor:
        """The mean of ``variances`` for each output, (..., P)."""
        masks = self._outputs[:, self._variance_places]
        return self.variances() @ masks.mT / masks.sum(-1)

    def correlations(self) -> Tensor:
        """The outputs' correlations, (P, P), estimated by pairing each value with the nearest of every other output."""
        masks, values = self._outputs[:, self._places], self._values.reshape(-1, len(self._places))
        distances = torch.cdist(self._centres, self._centres)
        nearest = torch.stack([distances.masked_fill(mask == 0, torch.inf).argmin(-1) for mask in masks])
        products = (values.unsqueeze(-2) * values[:, nearest]).mean(0) @ masks.mT / masks.sum(-1).clamp_min(1)
        return ((products + products.mT) / 2).clamp(-1, 1).fill_diagonal_(1)

    def set_free_parameters(self, amplitudes: list[Amplitude], complete: bool, noises: list[Noise]) -> None:
        """Say what ``tune`` may change. ``complete`` means that the amplitudes' terms are the whole covariance."""
        self._amplitudes, self._complete, self._noises = amplitudes, complete, noises
        squares = self._deviations.square().unsqueeze(-2)
        self._masks = [noise.masks[:, self._places] / squares for noise in noises]
        self._first_noises = [_NOISE_SHARE * noise.variance for noise in noises]
        self._known_noise = torch.zeros_like(self._values)
        if self._problem.noise is not None:
            for noise, values in zip(noises, self._first_noises, strict=True):
                self._parameters[noise.parameter] = values
            total = self._problem.noise()[..., self._places] / self._deviations.square()
            learned = self._noise_variances([self._parameters[noise.parameter] for noise in noises])
            self._known_noise = torch.where(total - learned > 1e-12 * total, total - learned, 0.0)
        elif not noises:  # The targets only stand in for the rows, and differ from them by something.
            self._masks = [torch.ones_like(squares)]
            self._first_noises = [squares.new_full((1,), _NOISE_SHARE)]

    def tune(self) -> Tensor:
        """Set the amplitudes and noises for the other parameters, and return the log likelihood, less a constant.

        For S = Σ cⱼ Kⱼ and α = S⁻¹ r, MacKay's fixed-point iteration is cⱼ ← cⱼ αᵀKⱼα / tr(S⁻¹Kⱼ).
        """
        fixed, terms = self._split_covariance()
        sizes = map(_mean_variance, terms, self._amplitudes)
        factors = [1 / positive_or(len(terms) * size, 1.0) for size in sizes]
        noises = self._first_noises
        for iteration in range(_ITERATIONS + 1):
            marginal = sum((factor[..., None, None] * term for factor, term in zip(factors, terms, strict=True)), fixed)
            jitter = 1e-11 * marginal.diagonal(dim1=-2, dim2=-1).abs() + 1e-14
            root, failed = torch.linalg.cholesky_ex(marginal + torch.diag_embed(self._noise_variances(noises) + jitter))
            if failed.any() or not root.isfinite().all():
                return self._values.new_full(failed.shape, -torch.inf)
            solved = torch.cholesky_solve(self._values.unsqueeze(-1), root)
            if iteration == _ITERATIONS:
                break
            inverse, outer = torch.cholesky_inverse(root), solved * solved.mT
            factors = [
                factor
                * _update_ratio((outer * term).sum((-2, -1)), (inverse * term).sum((-2, -1)), factor, _LEAST_TERM_RATIO)
                for factor, term in zip(factors, terms, strict=True)
            ]
            observed, expected = (each.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) for each in (outer, inverse))
            noises = [
                noise * _update_ratio((observed * masks).sum(-1), (expected * masks).sum(-1), noise, _LEAST_NOISE_RATIO)
                for noise, masks in zip(noises, self._masks, strict=True)
            ]
        for amplitude, factor in zip(self._amplitudes, factors, strict=True):
            amplitude.multiply(self._parameters, factor)
        for noise, values in zip(self._noises, noises, strict=False):
            self._parameters[noise.parameter] = values
        return -(self._values * solved.squeeze(-1)).sum(-1) / 2 - root.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def _split_covariance(self) -> tuple[Tensor, list[Tensor]]:
        """F and the Kⱼ in S = F + Σ Kⱼ + learned noise, each (..., n, n). Amplitude j scales Kⱼ, and none scales F."""
        whole, terms = self._covariance(), []
        for amplitude in self._amplitudes[: -1 if self._complete else None]:
            with self._parameters.restored():
                amplitude.multiply(self._parameters, 2.0)
                terms.append(self._covariance() - whole)
        rest, noise = whole - sum(terms), torch.diag_embed(self._known_noise)
        return (noise, [*terms, rest]) if self._complete and self._amplitudes else (rest + noise, terms)

    def _covariance(self) -> Tensor:
        dense = self._problem.covariance(self._places).to_dense()
        return dense / self._deviations.unsqueeze(-1) / self._deviations.unsqueeze(-2)

    def _noise_variances(self, noises: list[Tensor]) -> Tensor:
        """The diagonal that these values of the noise parameters add to S, (..., n)."""
        parts = ((noise.unsqueeze(-1) * masks).sum(-2) for noise, masks in zip(noises, self._masks, strict=True))
        return sum(parts, torch.zeros_like(self._values))


def _few_wide_rows(problem: Problem) -> Tensor:
    """The places of a few wide rows among many local ones. A sample with one would read most of the points."""
    none = problem.targets.new_empty(0, dtype=torch.long)
    if problem.of_few is None or (count := int(problem.targets.isfinite().sum())) < _MANY_VALUES:
        return none
    layout = layout_of(to_float64(problem.prior().lazy_covariance_matrix))
    return layout.wide if layout and len(layout.wide) < _WIDE_SHARE * count else none


def _mean_variance(term: Tensor, amplitude: Amplitude) -> Tensor:
    return mean_to(term.diagonal(dim1=-2, dim2=-1).mean(-1), amplitude.batch_shape)


def _update_ratio(observed: Tensor, expected: Tensor, like: Tensor, least: float) -> Tensor:
    """αᵀKα / tr(S⁻¹K), each averaged over the batch elements that share a parameter, and clamped."""
    return (mean_to(observed, like.shape) / mean_to(expected, like.shape)).nan_to_num(1.0).clamp(least, _GREATEST_RATIO)
