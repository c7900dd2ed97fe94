"""Tells whether the prior of an own model's training rows is still the one that was solved."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import Likelihood
from gpytorch.likelihoods.noise_models import Noise
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._inference.posterior import signature
from .._priors.terms import flatten_kernel, kernel_outputs, pull_back
from .._support.fingerprint import Fingerprint
from .._support.modules import holds_user_code, is_stock
from ..maps._functionals import Functionals
from .lazy import leaves

_PROBED_POINTS = 8  # A kernel that cannot be taken apart is evaluated between so many points and all.


class PriorState:
    """The values of the kernels and the likelihood, the training mean, the kernels' inputs, and their signatures.

    ``noise`` holds the training rows' present noise variances, if the likelihood has code of the user's.
    """

    def __init__(self, mean: Tensor, covariance: LinearOperator, likelihood: nn.Module, noise: list[Tensor]) -> None:
        self._computed = [each.clone() for each in (*_computed(mean, covariance), *noise)]
        self._fingerprints = [Fingerprint(each, _has_settings) for each in (likelihood, *kernels_of(covariance))]

    def forget(self) -> None:
        self._fingerprints = []

    def matches(self, mean: Tensor, covariance: LinearOperator, likelihood: nn.Module, noise: list[Tensor]) -> bool:
        modules = [likelihood, *kernels_of(covariance)]
        for part in (part for module in modules for part in module.modules() if isinstance(part, InducingPointKernel)):
            part.training = False  # GPyTorch leaves a fantasy's copy of one in training mode.
        if len(modules) != len(self._fingerprints) or not all(map(Fingerprint.matches, self._fingerprints, modules)):
            return False
        computed = [*_computed(mean, covariance), *noise]
        return len(computed) == len(self._computed) and all(map(_is_close, computed, self._computed))


def kernels_of(covariance: LinearOperator) -> list[Kernel]:
    return [leaf.kernel for leaf in leaves(covariance) if isinstance(leaf, LazyEvaluatedKernelTensor)]


def unrepeated(batch_shape: torch.Size, values: Any, event_dims: int) -> Any:
    """The values without the batch dimensions that a query has added to ``batch_shape``, if they only repeat."""
    added = values.dim() - event_dims
    if not added:
        return values
    first = values[tuple(slice(size) if size else 0 for size in ((0,) * added + tuple(batch_shape))[-added:])]
    return values if isinstance(values, Tensor) and not _is_close(values, first) else first


def _has_settings(part: nn.Module) -> bool:
    return is_stock(part) or isinstance(part, Likelihood | Noise)


@torch.no_grad()
def _computed(mean: Tensor, covariance: LinearOperator) -> list[Tensor]:
    values = [mean]
    for leaf in leaves(covariance):
        if not isinstance(leaf, LazyEvaluatedKernelTensor):
            values.append(leaf.diagonal() if isinstance(leaf, LinearOperator) else leaf)
            continue
        values.append(leaf.x1.mT)
        is_flattened = getattr(leaf.kernel, "is_flattened", False) or not (leaf.params or kernel_outputs(leaf.kernel))
        if not holds_user_code(leaf.kernel):
            continue
        if is_flattened:
            terms = flatten_kernel(leaf.kernel, selected=True)
            pulled = [each.rows for each in pull_back(terms, Functionals.at(leaf.x1))]
            values += (each.mT if each.dim() > 1 else each for each in signature(terms, pulled))
        else:
            few = leaf.x1[..., :: leaf.x1.shape[-2] // _PROBED_POINTS + 1, :]
            values.append(type(leaf)(few, leaf.x1, leaf.kernel, **leaf.params).to_dense())
    return values


def _is_close(now: Tensor, before: Tensor) -> bool:
    """Equality up to broadcasting and rounding: a network's last bits for one row depend on the number of rows."""
    sizes = zip(now.shape[::-1], before.shape[::-1], strict=False)
    if now.device != before.device or now.dtype != before.dtype or not all(a == b or 1 in (a, b) for a, b in sizes):
        return False
    if (equal := bool((now == before).all())) or not (before.is_floating_point() and before.dim()):
        return equal
    lowest, highest = before.nan_to_num().aminmax(dim=-1, keepdim=True)
    allowed = torch.finfo(before.dtype).eps * (2 * (highest.abs() + lowest.abs()) + 64 * (highest - lowest))
    return bool(((now.nan_to_num() - before.nan_to_num()).abs() <= allowed).all())
