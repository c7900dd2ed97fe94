"""Times each workload against its rival."""

import argparse

import torch

from . import grids, large, outputs, polygons, scattered, summation, updates, variational
from .harness import report

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", help="run only the workloads whose names contain one of these")
parser.add_argument("--device", default="cpu", help="where torch computes, such as cuda or cuda:1")
parser.add_argument("--large", action="store_true", help="run the workloads meant for a GPU, in place of the others")
parser.add_argument("--shrink", type=int, default=1, metavar="N", help="give those 1/N² of their points and rows")
options = parser.parse_intermixed_args()

accelerator = torch.accelerator.current_accelerator(check_available=True)
kinds = ["cpu", *([accelerator.type] if accelerator else [])]
if options.device.partition(":")[0] not in kinds:
    parser.error(f"--device is {options.device}; expected one that this machine has: {', '.join(kinds)}.")
if options.shrink not in ((1, 2, 4, 8, 16) if options.large else (1,)):
    parser.error(f"--shrink is {options.shrink}; expected 1, 2, 4, 8 or 16, with --large.")

modules = scattered, summation, grids, outputs, variational, updates, polygons
usual = [each for module in modules for each in module.WORKLOADS]
workloads = large.workloads(options.shrink) if options.large else usual
report((each for each in workloads if any(word in each.name for word in options.words or [""])), options.device)
