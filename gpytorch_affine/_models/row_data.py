"""Data that a user's likelihood holds for each row, such as numbers of trials or detection limits."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D
from torch import Tensor, nn

from .._support.arrays import as_numpy
from .._support.modules import twin
from ..maps._labels import by_label, is_pandas


def row_data(likelihood: nn.Module, shape: torch.Size, labelled: bool = True) -> list[str]:
    """The names of the tensors, arrays and ``labelled`` Series with an entry for each row of targets of this shape."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, part in likelihood.named_modules()
        if not isinstance(part, GaussHermiteQuadrature1D | Interval | Prior)
        for store in _stores(part)
        for name, value in store.items()
        if isinstance(value, Tensor | np.ndarray) or (labelled and _is_series(value))
        if value.ndim and _has_rows(value, shape)
    ]


def in_row_order(likelihood: Any, observed: Any) -> Any:
    """The likelihood with its Series matched to a map's rows. If it has any, a copy with the same parameters."""
    matched = {
        (path, name): by_label(value, observed, f"The likelihood's {name}")
        for path, part in likelihood.named_modules()
        for name, value in vars(part).items()
        if _is_series(value) and len(value) >= len(observed)
    }
    copy = twin(likelihood, lambda tensor: tensor) if matched else likelihood
    for (path, name), value in matched.items():
        setattr(copy.get_submodule(path), name, value.reset_index(drop=True) if is_pandas(value) else value)
    return copy


def _is_series(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 1


def at_places(likelihood: Any, shape: torch.Size, places: Tensor, shared: Collection[str] = ()) -> Any:
    """The likelihood of the flattened targets at ``places``: a shallow copy that holds only their data.

    ``shared`` names the arrays that just happen to be as long as the targets, and are kept whole.
    """
    names = [name for name in row_data(likelihood, shape) if name not in shared]
    copy = twin(likelihood, lambda tensor: tensor) if names else likelihood
    for path, _, name in (each.rpartition(".") for each in names):
        store = next(each for each in _stores(copy.get_submodule(path)) if name in each)
        store[name] = _selected(store[name], shape, places)
    return copy


def _stores(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)


def _has_rows(data: Any, shape: torch.Size) -> bool:
    return len(data) == shape[0] or torch.Size(data.shape).numel() == shape.numel()


def _selected(data: Any, shape: torch.Size, places: Tensor) -> Any:
    if _is_series(data):  # Torch reads a Series by its labels, so those are positions.
        return type(data)(_selected(data.to_numpy(), shape, places), name=data.name)
    if data.shape[: len(shape)] == shape:
        data = data.reshape(shape.numel(), *data.shape[len(shape) :])
    elif len(data) == shape[0]:  # One entry serves all of a row's outputs.
        data, places = data.reshape(-1) if data.shape[1:] == (1,) else data, places // shape[1]
    else:  # A raster.
        data = data.reshape(-1)
    return data[places.to(data.device)].to(places.device) if isinstance(data, Tensor) else data[as_numpy(places)]
