"""Every private name of GPyTorch, linear_operator's utilities and BoTorch that this package relies on.

It imports nothing from the package, so any layer may use it.
"""

from __future__ import annotations

from operator import attrgetter, methodcaller
from typing import Any

import torch
from gpytorch.likelihoods import _GaussianLikelihoodBase as GaussianLikelihoodBase
from gpytorch.models import ExactGP
from gpytorch.variational import _VariationalStrategy as VariationalStrategyBase
from linear_operator.utils.generic import _to_helper as device_and_dtype
from torch import Tensor, nn

__all__ = ["GaussianLikelihoodBase", "VariationalStrategyBase", "device_and_dtype"]

is_interleaved = attrgetter("_interleaved")  # Of a MultitaskMultivariateNormal.
was_made_with_gradients = attrgetter("_is_grad_enabled")  # Of a lazy kernel.
own_batch_shape = attrgetter("_batch_shape")  # Of a kernel's own parameters, without its parts'.
clear_cache = methodcaller("_clear_cache")  # Drops what an SGPR or KISS-GP kernel computed from earlier parameters.
distribution_module = attrgetter("_variational_distribution")  # Holds a variational strategy's q(u).
given_jitter = attrgetter("_jitter_val")  # A variational strategy's jitter, or None unless the user has set it.


def fit_as_botorch_would(mll: Any, **options: Any) -> Any:
    from botorch.fit import _fit_fallback  # Importing BoTorch changes GPyTorch's settings.

    return _fit_fallback(mll, **options)


def noise_covariance_of(likelihood: Any, shape: torch.Size) -> Any:
    return likelihood._shaped_noise_covar(shape)


def has_predicted(grid_kernel: nn.Module) -> bool:
    """Whether a KISS-GP kernel has been called since it entered eval mode."""
    return hasattr(grid_kernel, "_cached_kernel_mat")


def slices_its_joint_prior(model: Any) -> bool:
    """Whether an ``ExactGP`` takes a query's prior from that of the training inputs and the query together."""
    return type(model)._get_test_prior_mean_and_covariances is ExactGP._get_test_prior_mean_and_covariances


def training_mean(test_mean: Tensor, count: int) -> Tensor | None:
    """``joint[..., :count]``, given the view ``joint[..., count:]``. ``ExactGP`` passes on only the latter."""
    start = test_mean.storage_offset() - count * test_mean.stride(-1)
    joint = test_mean if test_mean._base is None else test_mean._base
    return None if start < 0 else joint.as_strided((*test_mean.shape[:-1], count), test_mean.stride(), start)
