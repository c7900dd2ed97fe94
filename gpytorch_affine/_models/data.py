"""Targets and noise, matched to the rows of a map."""

from typing import Any

from torch import Tensor

from .._arrays import as_finite, as_numpy, listing
from .._map import AffineMap


def as_targets(targets: Any, observed: AffineMap) -> Tensor:
    """One finite value for each row. A raster is read row by row, and a labelled series by label."""
    values = as_finite(by_label(targets, observed, "targets"), "targets")
    if values.shape not in (
        (len(observed),),
        (len(observed), 1),
        observed.shape,
        *([()] if len(observed) == 1 else []),
    ):
        raise ValueError(
            f"targets has shape {tuple(values.shape)}; expected {tuple(observed.shape)}, one value for each row of "
            "the observed map."
        )
    return values.reshape(-1).clone()


def by_label(values: Any, observed: AffineMap, name: str) -> Any:
    """A pandas object in the order of the map's labels, if it has any. Anything else is returned as it is."""
    if observed.labels is None or not hasattr(values, "reindex") or not hasattr(values, "index"):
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
