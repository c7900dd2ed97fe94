"""Every private name of GPyTorch, linear_operator's utilities and BoTorch that this package relies on."""

from __future__ import annotations

from typing import Any

import gpytorch
from gpytorch.models import ExactGP
from torch import Tensor, nn


def clear_caches(module: nn.Module) -> None:
    """Drop what SGPR and KISS-GP kernels have computed from earlier parameters."""
    for part in module.modules():
        if isinstance(part, gpytorch.Module):
            part._clear_cache()


def slices_its_joint_prior(model: Any) -> bool:
    """Whether an ``ExactGP`` takes a query's prior from that of the training inputs and the query together."""
    return type(model)._get_test_prior_mean_and_covariances is ExactGP._get_test_prior_mean_and_covariances


def training_mean(test_mean: Tensor, count: int) -> Tensor | None:
    """``joint[..., :count]``, given the view ``joint[..., count:]``. ``ExactGP`` passes on only the latter."""
    start = test_mean.storage_offset() - count * test_mean.stride(-1)
    joint = test_mean if test_mean._base is None else test_mean._base
    return None if start < 0 else joint.as_strided((*test_mean.shape[:-1], count), test_mean.stride(), start)
