"""Usage: python -m benchmarks [word ...], which runs the workloads whose names contain any of the words."""

import sys

from . import grids, outputs, scattered
from .harness import report

words = sys.argv[1:] or [""]
report(
    each
    for module in (scattered, grids, outputs)
    for each in module.WORKLOADS
    if any(word in each.name for word in words)
)
