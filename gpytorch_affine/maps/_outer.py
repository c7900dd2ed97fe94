"""The outer product of two maps, such as zones by months."""

from typing import Any

import numpy as np

from ._complex import ComplexMap
from ._functionals import Functionals, total
from ._labels import RowLabels, as_objects
from ._map import AffineMap, as_map
from ._products import as_rows, product_grid, product_layout, product_part


def outer(first: Any, second: Any, *, output: int | None = None) -> AffineMap:
    """Every row of one map with every row of the other: (A₁ ⊗ A₂) f(X₁ × X₂), with the second fastest.

    A point has the coordinates of ``first`` and then those of ``second``. Targets may have the ``shape`` of the first
    followed by that of the second, and a table or DataArray is matched to the two by label.

    The default kernel of an ``ExactAffineGP`` is then a product of one kernel for each map. With any such product, only
    the two maps' own covariances are formed and factorised.

    Args:
        first: A map with no offset, a ``Grid`` or points.
        second: Another.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> from gpytorch_affine import Grid, maps
    >>> means = outer(maps.average([0.0, 1.0], ["north", "north"]), maps.pool(Grid([0, 1, 2, 3]), 2))
    >>> means.shape, means.apply([[1, 1, 5, 5], [3, 3, 9, 9]]).tolist()
    (torch.Size([1, 2]), [2.0, 7.0])
    """
    if isinstance(second, ComplexMap):
        return outer(first, second.real, output=output) + 1j * outer(first, second.imag, output=output)
    if isinstance(first, ComplexMap):  # Its real and imaginary rows stay one factor.
        return ComplexMap.of_stacked(outer(first.stacked, second, output=output), outer(first.real, second))
    one, two = as_map(first), as_map(second)
    layout = product_layout(one.layout, two.layout, (one.dimension, two.dimension))
    result = AffineMap._built_by(_product, _pairs(one.labels, two.labels), first=one, second=two)
    if one.grid is not None and two.grid is not None:
        result.grid = product_grid(one.grid, two.grid)
    result.layout = layout
    factors = tuple(RowLabels(len(each), each.labels, each.grid, each.provenance) for each in (one, two))
    result.provenance = result.provenance._replace(factors=factors)
    return result.of_output(output)


def _pairs(first: Any, second: Any) -> np.ndarray | None:
    if first is None or second is None:
        return None
    return np.frompyfunc(lambda *pair: pair, 2, 1).outer(as_objects(first), as_objects(second)).ravel()


def _product(first: Functionals, second: Functionals) -> Functionals:
    for name, rows in (("first", first), ("second", second)):
        if rows.offset.dim() > 1 or any(part.matrix.batch_shape or _is_batch(part.support) for part in rows.parts):
            raise ValueError(f"The {name} map is a batch; expected one map. Build `maps.outer` for each element.")
        if rows.offset.any():
            raise ValueError(f"The {name} map has an offset; expected none. Add it to the result of `maps.outer`.")
    if first.names_outputs and second.names_outputs:
        raise ValueError("Both maps name an output; expected at most one to. Give `output=` to `maps.outer` alone.")
    device = max(first.offset.device, second.offset.device, key=lambda each: each.type != "cpu")
    parts = first.to(device).parts, second.to(device).parts
    return total([as_rows(product_part(one, two)) for one in parts[0] for two in parts[1]])


def _is_batch(support: Any) -> bool:
    return getattr(support, "ndim", 2) > 2
