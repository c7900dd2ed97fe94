"""Maps that describe what is observed or asked."""

from ._boxes import boxes
from ._derivative import derivative
from ._groups import average, total
from ._lattice import convolve, difference, pool
from ._outer import outer
from ._polygons import polygons
from ._radon import radon
from ._rays import rays
from ._regions import regions

__all__ = [
    "average",
    "boxes",
    "convolve",
    "derivative",
    "difference",
    "outer",
    "polygons",
    "pool",
    "radon",
    "rays",
    "regions",
    "total",
]
