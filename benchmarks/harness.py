"""Runs each side of a comparison in a fresh process, and prints time, peak memory and agreement."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Workload(NamedTuple):
    """`ours` and `rival` build their inputs and return the function to time, which returns arrays to compare."""

    name: str
    target: str
    ours: Callable
    rival: Callable | None = None


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(build):
    """The median time after a first call, the memory that building and all calls add at their peak, and the answer."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    run = build()
    times = []
    while len(times) < 2 or (sum(times) < 3 and len(times) < 16):
        start = time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - start)
        if times[0] > 20:
            break
    arrays = [np.ravel(part.detach() if isinstance(part, torch.Tensor) else part) for part in answer]
    return statistics.median(times[1:] or times), memory("VmHWM") - before, arrays


def in_fresh_process(build):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, build).result()


def report(workloads):
    print("| Work | Ours | Rival | Faster | Less memory | Difference | Target |\n|" + " --- |" * 7)
    for workload in workloads:
        seconds, peak, answer = in_fresh_process(workload.ours)
        cells = [f"{seconds:.3g} s, {peak / 1e6:.0f} MB", "", "", "", ""]
        if workload.rival:
            their_seconds, their_peak, theirs = in_fresh_process(workload.rival)
            difference = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(answer, theirs, strict=True))
            cells[1:] = [
                f"{their_seconds:.3g} s, {their_peak / 1e6:.0f} MB",
                f"{their_seconds / seconds:.1f}×",
                f"{their_peak / peak:.1f}×",
                f"{difference:.0e}",
            ]
        print("| " + " | ".join([workload.name, *cells, workload.target]) + " |", flush=True)


def step(loss, *modules):
    """A function that returns `loss()` and its gradient to the modules' parameters."""
    parameters = [parameter for module in modules for parameter in module.parameters()]

    def run():
        value = loss()
        return value, torch.cat([grad.flatten() for grad in torch.autograd.grad(value, parameters)])

    return run


def log_density(covariance, residuals):
    """The log likelihood for each row, as a careful user writes it."""
    factor = torch.linalg.cholesky(covariance)
    white = torch.linalg.solve_triangular(factor, residuals[:, None], upper=False)
    return -0.5 * (white.square().mean() + np.log(2 * np.pi)) - factor.diagonal().log().mean()
