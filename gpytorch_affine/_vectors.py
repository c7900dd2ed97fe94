"""Affine transforms of Gaussian vectors, and conditioning on them."""

from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ._covariances.algebra import Diagonal, Sandwich, transformed
from ._covariances.base import Covariance, to_float64
from ._covariances.noise import as_noise, noise_covariance
from ._gpytorch.distributions import gaussian, with_noise_of
from ._gpytorch.private import is_interleaved
from ._inference.observations import Observations
from ._matrices.algebra import compose
from ._matrices.base import multiply, times_vector
from ._matrices.convert import as_matrix, is_operator
from ._matrices.sparse import Identity, Sparse
from ._planning.plan import Solvers
from ._solvers.base import System
from ._support.arrays import as_finite, as_targets, as_tensor
from .maps._labels import by_column, by_label_of, check_same_order, index_of, map_of

# Mapping the noise through A⁻¹ squares A's condition number; mapping only the targets does not.
_CONDITION_LIMITS = {"noisy": 1e3, "exact": 1e12}
_LARGEST_INVERTED = 2000


def transform(distribution: MultivariateNormal, matrix: Any, offset: Any = None) -> MultivariateNormal:
    """The distribution of A x + b, for x from any GPyTorch Gaussian. Nothing is factorised or evaluated yet.

    Args:
        distribution: A prior or posterior, exact or variational.
        matrix: A. A number or a vector scales elementwise. For a multi-output x of shape (n, T), a vector of T
            scales the outputs, and a matrix acts on ``x.flatten()``, whichever way the distribution is stored.
        offset: b, a number or one value for each row of the result.

    >>> x = MultivariateNormal(torch.zeros(2), torch.eye(2))
    >>> total = transform(x, [[1.0, 1.0]], offset=5.0)
    >>> total.mean, total.variance
    (tensor([5.]), tensor([2.]))
    """
    mean, covariance = moments(distribution)
    matrix, (offset,) = _matched(distribution, matrix, offset=offset)
    operator, shape = _as_operator(matrix, distribution)
    mean = times_vector(operator, mean) + _per_row(0.0 if offset is None else offset, "offset", shape, mean)
    return with_noise_of(
        distribution, gaussian(mean, Sandwich(operator, covariance), distribution.loc.dtype, *shape[1:])
    )


def condition(
    distribution: MultivariateNormal, matrix: Any, targets: Any, *, offset: Any = None, noise: Any = 0.0
) -> MultivariateNormal:
    """The distribution of x given A x + b + ε = targets.

    If A is a non-zero scale or an invertible square matrix, this is x given x + A⁻¹ε = A⁻¹(targets − b), and
    A C Aᵀ is never formed.

    Args:
        distribution: The distribution of x.
        matrix: A, as for ``transform``.
        targets: One value for each row of A. NaN is a gap.
        offset: b.
        noise: The covariance of ε: one variance, one for each row, or a matrix. 0 makes a row exact.

    >>> x = MultivariateNormal(torch.zeros(2), torch.eye(2))
    >>> condition(x, [[1.0, 1.0]], [4.0]).mean
    tensor([2., 2.])
    """
    mean, covariance = moments(distribution)
    matrix, (targets, offset, noise) = _matched(distribution, matrix, targets=targets, offset=offset, noise=noise)
    operator, shape = _as_operator(matrix, distribution)
    shift = _per_row(0.0 if offset is None else offset, "offset", shape, mean)
    values = as_targets(targets, "targets").to(mean.device)
    values = values.reshape(shape) if values.dim() == 0 and shape.numel() == 1 else values
    if values.shape[-len(shape) :] != shape:
        raise ValueError(f"targets has shape {tuple(values.shape)}; expected {tuple(shape)}, one value for each row.")
    values = values.flatten(-len(shape))
    variances = as_noise(noise, shape, missing=values.isnan().reshape(-1, shape.numel()).all(0)).to(mean.device)
    errors = noise_covariance(variances, shape.numel())
    result = partial(gaussian, dtype=distribution.loc.dtype, outputs=next(iter(distribution.event_shape[1:]), None))
    everything = Identity.of(mean.shape[-1], mean)

    exact = not variances.any() and not variances.requires_grad
    inverse = None if values.isnan().any() else _inverse(operator, _CONDITION_LIMITS["exact" if exact else "noisy"])
    if inverse is not None:
        values, shift = times_vector(inverse, values - shift), torch.zeros_like(mean)
        if exact and bool((covariance.diagonal() > 0).all()):
            # A lazy covariance may be singular, and so rule the targets out, unless it is a full-rank kernel's.
            routes = covariance.routes()
            full_rank = routes and "native" not in routes and covariance.unconditioned() is covariance
            if distribution.islazy and not full_rank and mean.shape[-1] <= _LARGEST_INVERTED:
                Observations(Solvers(System.of(covariance)), values.to(distribution.loc.dtype), mean, job="likelihood")
            return result(values, Diagonal(torch.zeros_like(mean)))
        operator, errors = everything, Sandwich(inverse, errors)

    system = System.of(transformed(operator, covariance, operator), errors)
    observations = Observations(Solvers(system), values, times_vector(operator, mean) + shift)
    cross = transformed(everything, covariance, operator)
    draws = partial(_joint_draws, covariance, operator, errors)
    return result(*observations.posterior(mean, covariance, cross, draws))


def _joint_draws(
    covariance: Covariance, matrix: LinearOperator, noise: Covariance, count: int
) -> tuple[Tensor, Tensor]:
    """``count`` draws with zero mean of x, (..., N, count), and of A x + ε, (..., R, count)."""
    latent = covariance.draw(count)
    return latent, multiply(matrix, latent) + noise.draw(count)


def moments(distribution: MultivariateNormal) -> tuple[Tensor, Covariance]:
    """The float64 mean and covariance of the flattened values, outputs varying fastest."""
    if not isinstance(distribution, MultivariateNormal):
        raise TypeError(
            f"distribution is a {type(distribution).__name__}; expected a gpytorch MultivariateNormal. "
            "For a BoTorch posterior, pass its `.distribution`."
        )
    covariance = to_float64(distribution.lazy_covariance_matrix)
    if isinstance(distribution, MultitaskMultivariateNormal) and not is_interleaved(distribution):
        stored = torch.arange(covariance.shape[-1], device=covariance.device).view(distribution.event_shape[::-1])
        covariance = Sandwich(Sparse.selection(stored.mT.flatten(), stored.numel()), covariance)
    return distribution.mean.flatten(-len(distribution.event_shape)).double(), covariance


def _matched(distribution: MultivariateNormal, matrix: Any, **by_row: Any) -> tuple[Any, list[Any]]:
    """The matrix and the ``by_row`` values, with any labels put in the order of the distribution's rows.

    A matrix's columns are matched to those rows. Under an elementwise scale, the scale and the values are.
    """
    if is_operator(matrix) or (matrix if hasattr(matrix, "ndim") else as_tensor(matrix, "matrix")).ndim > 1:
        check_same_order(matrix=index_of(matrix), **{name: index_of(values) for name, values in by_row.items()})
        return by_column(matrix, map_of(distribution)), list(by_row.values())
    matched = [by_label_of(values, distribution, name) for name, values in by_row.items()]
    return matrix if len(distribution.event_shape) > 1 else by_label_of(matrix, distribution, "matrix"), matched


def _as_operator(matrix: Any, distribution: MultivariateNormal) -> tuple[LinearOperator, torch.Size]:
    """A, and the event shape of A x."""
    event_shape, like = distribution.event_shape, distribution.loc
    if not is_operator(matrix):
        matrix = as_finite(matrix, "matrix")
        scales_each_value = len(event_shape) == 2 and matrix.shape == event_shape and event_shape[0] > 1
        if matrix.dim() < 2 or scales_each_value:
            return Sparse.diagonal_of(_per_row(matrix, "matrix", event_shape, like)), event_shape
    operator = as_matrix(matrix, "matrix", torch.float64, like.device)
    if operator.shape[-1] != event_shape.numel():
        raise ValueError(
            f"matrix has shape {tuple(operator.shape)}; expected {event_shape.numel()} columns, one for each value "
            f"of a distribution of shape {tuple(event_shape)}. Is it transposed?"
        )
    return operator, operator.shape[-2:-1]


def _per_row(values: Any, name: str, shape: torch.Size, like: Tensor) -> Tensor:
    """Values broadcast to an event shape, and flattened."""
    tensor = as_finite(values, name).to(like.device, torch.float64)
    if any(given not in (1, wanted) for given, wanted in zip(tensor.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected a number or shape {tuple(shape[-1:])}.")
    return tensor.expand(*tensor.shape[: -len(shape)], *shape).flatten(-len(shape))


def _inverse(matrix: LinearOperator, condition_limit: float) -> LinearOperator | None:
    """A⁻¹, if A is a scale, or a square matrix that is safely invertible."""
    if isinstance(matrix, Sparse) and matrix.pattern.is_diagonal:
        return Sparse.diagonal_of(1 / matrix.values) if matrix.values.all() else None
    if not matrix.is_square or not 0 < matrix.shape[-1] <= _LARGEST_INVERTED:
        return None
    dense = matrix.to_dense()
    sizes = dense.detach().abs().amax(-1)  # Rows may be in different units.
    balanced = dense / sizes.unsqueeze(-1)
    inverse, info = torch.linalg.inv_ex(balanced)
    condition_number = torch.linalg.matrix_norm(balanced, 1) * torch.linalg.matrix_norm(inverse, 1)
    if info.any() or not (condition_number < condition_limit).all():
        return None
    return compose(DenseLinearOperator(inverse), Sparse.diagonal_of(1 / sizes))
