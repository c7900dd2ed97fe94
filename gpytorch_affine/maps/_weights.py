"""Weighted sums and means of f, over the points that each row holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._matrices.sparse import Pattern, Sparse
from .._support.arrays import as_numpy, as_tensor, listing, refuse_entries
from .._support.decode import without_unit
from ._functionals import Functionals, Support
from ._grid import Grid
from ._labels import by_cell
from ._map import as_support


class RowNames(NamedTuple):
    """How error messages refer to rows: their labels, a noun such as "group", and how to leave one out."""

    labels: np.ndarray
    kind: str
    how_to_leave_out: str


def as_weights(weights: Any, support: Support, normalise: bool) -> Any:
    """The user's weights in the order of the points. Their unit is dropped if it cancels, as in a mean."""
    return by_cell(without_unit(weights, "weights") if normalise else weights, support, "weights", broadcast=True)


def is_mask(weights: Any) -> bool:
    """Whether weights only say which points count: they are None, or fixed and all 0 or 1 where not missing."""
    if weights is None:
        return True
    values = as_tensor(weights, "weights").nan_to_num()
    return not values.requires_grad and bool(((values == 0) | (values == 1)).all())


def weighted(
    points: Any, weights: Any, pattern: Pattern, shares: Tensor, names: RowNames, normalise: bool
) -> Functionals:
    """The rows Σⱼ sᵢⱼ wⱼ f(xⱼ), each divided by Σⱼ sᵢⱼ wⱼ if ``normalise``.

    The share sᵢⱼ of point j in row i is a sparse matrix, with the values ``shares`` on ``pattern``.
    """
    support = as_support(points)
    source = Functionals.at(support)
    pattern, values = pattern.on(support.device), shares.to(support.device)
    if weights is not None:
        given = as_tensor(weights, "weights").to(support.device, torch.float64)
        given = given.expand(pattern.shape[1]) if given.dim() == 0 else one_for_each_point(given, "weights", support)
        used = torch.zeros_like(given, dtype=torch.bool).index_fill(0, pattern.columns, True)
        advice = f"Expected a finite weight for each point of a {names.kind}: fill it, or {names.how_to_leave_out}"
        refuse_entries(used & ~given.isfinite(), "weights", "NaN or infinite", advice)
        values = values * given[pattern.columns]
    if normalise:
        sums = values.new_zeros(pattern.shape[0]).index_add(0, pattern.rows, values)
        if not sums.all():
            raise ValueError(
                f"The weights of {names.kind} {listing(names.labels[as_numpy(sums == 0)].tolist())} add up to 0, "
                f"so it has no average. Give it a positive weight, or {names.how_to_leave_out}."
            )
        values = values / sums[pattern.rows]
    return source.after(Sparse(values, pattern=pattern))


def one_for_each_point(values: Any, name: str, support: Support) -> Any:
    """The values as a flat vector, after checking that their shape is that of the grid or points."""
    shape = tuple(support.shape if isinstance(support, Grid) else support.shape[-2:-1])
    count = int(np.prod(shape))
    if tuple(values.shape) not in (shape, (1, *shape), (count,), (count, 1)):
        hint = " Its axes are in the reverse order: transpose it." if tuple(values.shape) == shape[::-1] else ""
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {shape}, one for each point.{hint}")
    return values.reshape(-1)
