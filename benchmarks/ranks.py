"""Usage: torchrun --standalone --nproc-per-node=2 -m benchmarks.ranks, which times one rank and then all of them."""

import statistics
import time
from contextlib import nullcontext

import torch
from torch import distributed

import gpytorch_affine as ga

from .scattered import our_groups


def timed(run, context):
    times = []
    for _ in range(6):
        start = time.perf_counter()
        with context():
            answer = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), answer[1]


torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
distributed.init_process_group("gloo")
for count in (8000, 24_000):
    torch.manual_seed(0)
    run = our_groups("Matérn-3/2, ARD", count, 2)
    together, gradient = timed(run, ga.share_work)
    if distributed.get_rank() == 0:
        alone, expected = timed(run, nullcontext)
        difference = (gradient - expected).abs().max() / expected.abs().max()
        times = f"{alone:.3g} s alone, {together:.3g} s shared, {alone / together:.2f}×"
        print(f"{count:,} points: {times}, difference {difference:.0e}")
    distributed.barrier()
distributed.destroy_process_group()
