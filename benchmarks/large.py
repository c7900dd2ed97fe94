"""Workloads for a GPU."""

from functools import partial

from .grids import our_deblurring, zones
from .harness import Workload
from .scattered import dense_groups, our_groups


def workloads(shrink=1):
    """With `shrink`, each has 1 / shrink² of its points and rows, so that a CPU can run it."""

    def groups(count, rows, target, *sides):
        size = "Matérn-3/2", count // shrink**2, 2, rows // shrink**2
        return Workload(f"Groups: {size[1]:,} points in {size[3]:,}, step", target, *(partial(s, *size) for s in sides))

    side, blurred = 1024 // shrink, 2048 // shrink
    full_size = [
        groups(25_000, 1000, "10×, 10× less memory", our_groups, dense_groups),
        groups(1_000_000, 5000, "under 5 s and 8 GB", our_groups),
        *(zones((side, side), 2000 // shrink**2, predict, "under 2 s", rival=False) for predict in (False, True)),
        Workload(f"Deblurring: {blurred} × {blurred}, mean", "under 1 s", partial(our_deblurring, (blurred, blurred))),
    ]
    return full_size if shrink == 1 else [each._replace(target="") for each in full_size]
