"""Every private name of GPyTorch, linear_operator's utilities and BoTorch that this package relies on.

It imports nothing from the package, so any layer may use it.
"""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from gpytorch.likelihoods import _GaussianLikelihoodBase as GaussianLikelihoodBase
from gpytorch.models import ExactGP
from gpytorch.variational import _VariationalStrategy as VariationalStrategyBase
from linear_operator.utils.generic import _to_helper as device_and_dtype
from torch import Tensor, nn

__all__ = ["GaussianLikelihoodBase", "VariationalStrategyBase", "device_and_dtype"]


def fit_as_botorch_would(mll: Any, **options: Any) -> Any:
    from botorch.fit import _fit_fallback  # Importing BoTorch changes GPyTorch's settings.

    return _fit_fallback(mll, **options)


def noise_covariance_of(likelihood: Any, shape: torch.Size, *inputs: Any) -> Any:
    return likelihood._shaped_noise_covar(shape, *inputs)


def is_interleaved(distribution: Any) -> bool:
    return distribution._interleaved


def was_made_with_gradients(lazy_kernel: Any) -> bool:
    return lazy_kernel._is_grad_enabled


def own_batch_shape(kernel: Any) -> torch.Size:
    """That of the kernel's own parameters. ``batch_shape`` includes its parts'."""
    return kernel._batch_shape


def distribution_module(strategy: Any) -> Any:
    """The module that holds q(u)'s parameters."""
    return strategy._variational_distribution


def given_jitter(strategy: Any) -> float | None:
    """``jitter_val``, if the user has set it."""
    return strategy._jitter_val


def clear_cache(part: nn.Module) -> None:
    """Drop what an SGPR or KISS-GP kernel has computed from earlier parameters."""
    if isinstance(part, gpytorch.Module):
        part._clear_cache()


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
