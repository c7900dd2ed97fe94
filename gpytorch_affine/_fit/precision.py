"""Fitting in float64 whatever the model's dtype, since a line search needs more digits than float32 has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from .._models.base import AffineModel

_ROUNDED_MEAN = 1e-3  # The most that rounding may move the prior mean, in standard deviations of the residuals.


@contextmanager
def in_double_precision(model: Any) -> Iterator[None]:
    """Within this, the model's parameters, buffers and data are float64.

    Afterwards each has its own dtype again, and a tensor that was not changed is the same object as before.
    """
    dtypes = {parameter: parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    replaced = [
        (table, name, original, copy)
        for table in _tensor_dicts(model)
        for name, original in table.items()
        if (copy := _float64_copy(original, is_targets=original is model.train_targets)) is not original
    ]
    narrow = [(part, set(part._buffers)) for part in model.modules() if _dtype_of(part) != torch.float64]
    float64_results = isinstance(model, AffineModel) and model.train_targets.dtype == torch.float64
    try:
        for parameter in dtypes:  # The parameters stay the same objects, since closures and optimisers hold them.
            if parameter.is_inference():
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.data.clone(), parameter.requires_grad))
            parameter.data = parameter.data.double()
        for table, name, _, copy in replaced:
            table[name] = copy
        yield
    finally:
        _restore_dtypes(model, dtypes, float64_results)
        for table, name, original, copy in replaced:
            now = table.get(name)
            if now is copy and _is_unchanged(copy, original):
                table[name] = original
            elif isinstance(now, Tensor):
                table[name] = now.to(original.dtype)
        for part, names in narrow:  # Such as the features that an RFFKernel draws on first use.
            for name, buffer in part._buffers.items():
                if name not in names and buffer is not None and buffer.is_floating_point():
                    part._buffers[name] = buffer.to(_dtype_of(part))


def _is_unchanged(copy: Any, original: Any) -> bool:
    """By value, since batch normalisation and ``ScaleToBounds`` write without raising a tensor's version."""
    if not isinstance(copy, Tensor) or copy.layout != torch.strided:
        return not getattr(copy, "_version", 0)
    return copy.shape == original.shape and torch.allclose(copy, original.to(copy), rtol=0, atol=0, equal_nan=True)


def _tensor_dicts(model: nn.Module) -> Iterator[dict[str, Any]]:
    """The dicts in which a model holds tensors other than parameters."""
    for part in model.modules():
        yield part._buffers
        if isinstance(part, gpytorch.Module):  # These hold data, fixed noise and quadrature nodes as attributes.
            yield vars(part)


def _float64_copy(value: Any, is_targets: bool = False) -> Any:
    """A tensor, or a tuple of them, in float64 and fit for autograd. A tensor that is so already is not copied."""
    if type(value) is tuple and any(isinstance(each, Tensor) for each in value):
        return tuple(map(_float64_copy, value))
    if not isinstance(value, Tensor):
        return value
    if is_targets and value.requires_grad:  # They may have been simulated through a learned map.
        return value.detach().to(torch.float64, copy=True)
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    return value.to(dtype, copy=value.is_inference())  # Autograd cannot keep a tensor from inference mode.


def _dtype_of(part: nn.Module) -> torch.dtype:
    return next((parameter.dtype for parameter in part.parameters(recurse=False)), torch.float64)


@torch.no_grad()
def _restore_dtypes(model: Any, dtypes: dict[nn.Parameter, torch.dtype], float64_results: bool) -> None:
    """Round the parameters to their own dtypes.

    One stays float64 if it would overflow. So do the mean's, if the model gives float64 results and rounding would
    move the prior mean by more than ``_ROUNDED_MEAN``.
    """
    wide = {parameter: parameter.data for parameter, dtype in dtypes.items() if dtype != torch.float64}
    coefficients = [each for each in model.mean_module.parameters() if each in wide] if float64_results else []
    before = _prior_mean(model) if coefficients else None
    for parameter, values in wide.items():
        rounded = values.to(dtypes[parameter])
        overflows = values.layout == torch.strided and (rounded.isinf() & values.isfinite()).any()
        parameter.data = values if overflows else rounded
    if before is not None:
        residuals = (model._flat_targets() - before).square().nanmean()
        if (_prior_mean(model) - before).abs().max() > _ROUNDED_MEAN * residuals.sqrt():
            for parameter in coefficients:
                parameter.data = wide[parameter]


def _prior_mean(model: AffineModel) -> Tensor:
    return model._prior().mean_of(model._rows(model.observed))
