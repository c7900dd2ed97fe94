"""Times each workload against its rival."""

import argparse

import torch

from . import grids, outputs, polygons, scattered, summation, updates, variational
from .harness import report

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", help="run only the workloads whose names contain one of these")
parser.add_argument("--device", default="cpu", help="where torch computes, such as cuda or cuda:1")
options = parser.parse_intermixed_args()

accelerator = torch.accelerator.current_accelerator(check_available=True)
kinds = ["cpu", *([accelerator.type] if accelerator else [])]
if options.device.partition(":")[0] not in kinds:
    parser.error(f"--device is {options.device}; expected one that this machine has: {', '.join(kinds)}.")

modules = scattered, summation, grids, outputs, variational, updates, polygons
workloads = [each for module in modules for each in module.WORKLOADS]
report((each for each in workloads if any(word in each.name for word in options.words or [""])), options.device)
