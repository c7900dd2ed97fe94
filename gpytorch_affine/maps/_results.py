"""A posterior as a pandas table."""

from typing import Any

import numpy as np
import torch

from .._labelled.dates import as_index
from .._labelled.xarray import unnamed_frame
from .._support.arrays import as_numpy
from ._grid import values_shape
from ._labels import RowLabels, map_of


def to_pandas(posterior: Any) -> Any:
    """A DataFrame of the ``mean`` and ``std`` of a model's result, indexed as the query was.

    The index is the map's labels, its grid's coordinates, or the dates or index of the points or bounds. Several
    outputs or components add a level to the columns.

    >>> import pandas as pd
    >>> from gpytorch_affine import ExactAffineGP, maps
    >>> model = ExactAffineGP(maps.boxes(["2024-01-01"], ["2024-03-01"], total=True), [120.0], noise=0).eval()
    >>> months = maps.boxes(pd.period_range("2024-01", "2024-02", freq="M"), total=True)
    >>> to_pandas(model(months))["mean"].round().to_dict()
    {Period('2024-01', 'M'): 62.0, Period('2024-02', 'M'): 58.0}
    """
    import pandas as pd

    if not isinstance(posterior, torch.distributions.Distribution):
        raise TypeError(f"Got a {type(posterior).__name__}; expected a distribution, such as `model(query)`.")
    if posterior.event_shape and posterior.batch_shape:
        raise ValueError(f"The posterior has the batch shape {tuple(posterior.batch_shape)}; expected none. Index it.")
    index, kind = _index(map_of(posterior)), pd.Series if len(values_shape(posterior)) == 1 else pd.DataFrame
    with torch.no_grad():
        columns = {"mean": posterior.mean, "std": posterior.stddev}
    return pd.concat({name: kind(np.array(as_numpy(values)), index) for name, values in columns.items()}, axis=1)


def _index(rows: RowLabels | None) -> Any:
    import pandas as pd

    if rows is None:
        return None
    if rows.labels is not None:
        return as_index(rows.labels)
    if rows.grid is None:
        return rows.provenance.table
    frame = rows.grid.frame or unnamed_frame(rows.grid.given)
    axes = [as_index(each.coordinates).rename(each.name) for each in frame.dimensions]
    return axes[0] if len(axes) == 1 else pd.MultiIndex.from_product(axes)
