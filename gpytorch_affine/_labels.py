"""pandas and xarray objects, put in the order of a map's rows."""

from typing import Any

import numpy as np

from ._arrays import as_numpy, listing
from ._grid import by_coordinate
from ._xarray import is_xarray


def by_label(values: Any, observed: Any, name: str) -> Any:
    """A pandas or xarray object in the order of the map's labels or grid, if it has either. Anything else as it is."""
    if is_xarray(values) and observed.grid is not None and observed.grid.frame is not None:
        # One variance may serve a whole row or column of a raster, but one target may not.
        raster = by_coordinate(values, observed.grid, name, broadcast=name != "targets")
        return np.moveaxis(raster.reshape(*raster.shape[: -len(observed.shape)], -1), -1, 0)
    if is_xarray(values) and observed.labels is not None and values.dims and next(iter(values.dims)) in values.indexes:
        values = values.to_pandas()
    if observed.labels is None or not hasattr(values, "reindex") or not hasattr(values, "iloc"):
        return values
    labels, index = as_numpy(observed.labels), values.index
    if index.has_duplicates:
        repeated = index[index.duplicated()].unique().tolist()
        raise ValueError(f"{name} repeats the label {listing(repeated)}; expected one value for each. Aggregate them.")
    places = index.get_indexer(labels)
    if (places < 0).any():
        raise ValueError(
            f"{name} has no value for the label {listing(labels[places < 0].tolist())}; its index holds "
            f"{listing(index.tolist())}. Index it by the map's labels, or pass `.to_numpy()` to match by position."
        )
    return values.iloc[places]


def is_labelled(values: Any) -> bool:
    return is_xarray(values) or hasattr(values, "iloc")


def remember_rows(distribution: Any, query: Any) -> Any:
    """Note the map on the mean's tensor, which is all that GPyTorch's likelihoods pass on besides the covariance."""
    if hasattr(query, "labels"):
        _owner(distribution).rows_of = query
    return distribution


def by_label_of(values: Any, distribution: Any, name: str) -> Any:
    """``by_label``, for the map that a distribution is of, if that is known."""
    query = getattr(_owner(distribution), "rows_of", None) if is_labelled(values) else None
    return values if query is None or len(query) != distribution.event_shape[0] else by_label(values, query, name)


def _owner(distribution: Any) -> Any:
    return distribution.loc if distribution.loc._base is None else distribution.loc._base
