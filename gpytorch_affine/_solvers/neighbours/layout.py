"""Whether a covariance's rows are local, and where they lie."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._covariances.base import Covariance
from ..._covariances.places import Places, centres_and_widths
from ..._matrices.base import cache_of
from ..._support.arrays import as_numpy
from ..._support.cost import rates_on

_FEWEST_ROWS, _MOST_WIDE_ROWS = 512, 2048
# A row is wide if its box would hold more of evenly spread rows. Rays are, and totals over many stations.
_MOST_OVERLAPPED, _LARGEST_SHARE = 1024, 1 / 16
_STANDING_OUT, _FEW_ROWS = 64, 256  # So are a few rows whose boxes are this many times the usual size.


class Layout:
    """The places of a covariance's rows.

    Attributes:
        local, wide: The positions of the rows that lie in one small place, and of the others.
        effort: The time of an entry among the local ones, in values of a radial kernel.
    """

    def __init__(self, covariance: Covariance, places: Places) -> None:
        self._places, (self._centres, widths) = places, centres_and_widths(places.rows())
        self.dimension = places.dimension
        self._extent = (self._centres + widths / 2).amax(0) - (self._centres - widths / 2).amin(0)
        overlapped = self._overlapped(widths)
        is_wide, stands_out = overlapped > self._most_overlapped, overlapped > _STANDING_OUT * overlapped.median()
        is_wide |= stands_out & (stands_out.sum() <= _FEW_ROWS)
        self.local, self.wide = (mask.nonzero().squeeze(-1) for mask in (~is_wide, is_wide))
        has_both = len(self.local) and len(self.wide)
        among_local = covariance._select(self.local, self.local).structure(Places) if has_both else None
        self.effort = (among_local or places).entry_seconds / rates_on(covariance.device).kernel

    @property
    def _most_overlapped(self) -> float:
        return min(_MOST_OVERLAPPED, _LARGEST_SHARE * len(self._centres))

    def _overlapped(self, widths: Tensor) -> Tensor:
        """How many rows a box of each of these widths would hold, if they were evenly spread."""
        count, shares = len(self._centres), (widths / self._extent).nan_to_num(0, 0, 0)
        return count * (shares + count ** (-1 / self.dimension)).prod(-1)

    @cached_property
    def unit(self) -> Tensor:
        return self._places.unit()

    def centres(self) -> np.ndarray:
        """The centres of the local rows, in units in which the kernel is about isotropic."""
        return as_numpy(self._centres[self.local] / self.unit)

    def centres_of(self, others: Places) -> tuple[Tensor, np.ndarray]:
        """Which of some other rows are local, and their centres in the same units."""
        centres, widths = centres_and_widths(others.rows())
        local = (self._overlapped(widths) <= self._most_overlapped).nonzero().squeeze(-1)
        return local, as_numpy(centres[local] / self.unit)


@torch.no_grad()
def layout_of(covariance: Covariance) -> Layout | None:
    """The covariance's cached ``Layout``. None unless it has many rows and no batch, and all but a few are local."""
    kept = cache_of(covariance)
    if "layout" not in kept:
        applies = covariance.shape[-1] >= _FEWEST_ROWS and not covariance.batch_shape
        places = covariance.structure(Places) if applies else None
        layout = None if places is None else Layout(covariance, places)
        kept["layout"] = layout if layout and len(layout.wide) <= min(len(layout.local), _MOST_WIDE_ROWS) else None
    return kept["layout"]
