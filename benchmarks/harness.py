"""Runs each side of a comparison in a fresh process, and prints time, peak memory and agreement."""

import multiprocessing
import os
import re
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

HEADER = "| Work | Ours | Rival | Faster | Less memory | Difference | Target |\n|" + " --- |" * 7


class Workload(NamedTuple):
    """`ours` and `rival` build their inputs and return the function to time, which returns arrays to compare.

    They build with the chosen device as torch's default. A model of NumPy data needs `.to(torch.get_default_device())`.
    `scores` formats our first array, for work that is judged against the truth and has no rival.
    """

    name: str
    target: str
    ours: Callable
    rival: Callable | None = None
    scores: str = ""


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch_memory(device):
    """A function that gives the most memory that has been added on this device since now."""
    if device.type == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = memory("VmRSS")
        return lambda: memory("VmHWM") - before
    return partial(torch.accelerator.max_memory_allocated, device)  # A fresh process holds none yet.


def clock(device):
    """The time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Measurement(NamedTuple):
    """The median time after a first call, the memory that building and all calls add at their peak, and the answer.

    `note` marks work that stayed on the CPU, as NumPy's does. Its memory is then the host's.
    """

    seconds: float
    peak: int
    answer: list[np.ndarray]
    note: str

    def __str__(self):
        return f"{self.seconds:.3g} s, {self.peak / 1e6:.0f} MB{self.note}"


def measure(build, device):
    device = torch.device(device)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    peaks = {each.type: watch_memory(each) for each in (torch.device("cpu"), device)}
    with device:  # Only while building, since a default device slows every torch call.
        run = build()
    times = []
    while len(times) < 2 or (sum(times) < 3 and len(times) < 16):
        start = clock(device)
        answer = run()
        times.append(clock(device) - start)
        if times[0] > 20 and device.type == "cpu":  # A GPU's first call also loads its libraries.
            break
    used = answer[0].device.type if isinstance(answer[0], torch.Tensor) else "cpu"
    peak = peaks[used]()
    arrays = [np.ravel(part.detach().cpu() if isinstance(part, torch.Tensor) else part) for part in answer]
    return Measurement(statistics.median(times[1:] or times), peak, arrays, " on the CPU" * (used != device.type))


def in_fresh_process(build, device, seconds=None):
    """The measurement, or a `TimeoutError` if it takes over so many seconds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = pool.submit(os.getpid).result()
        future = pool.submit(measure, build, device)
        if not wait([future], seconds).done:
            os.kill(worker, signal.SIGKILL)
            raise TimeoutError(f"stopped after {max(seconds, 0):.0f} s")
        return future.result()


def compared(workload, device="cpu", seconds=None):
    """The workload's line of a table. Its sides share the `seconds` evenly."""
    builds = [each for each in (workload.ours, workload.rival) if each]
    ours, *rivals = (in_fresh_process(build, device, seconds and seconds / len(builds)) for build in builds)
    cells = [str(ours), "", "", "", workload.scores.format(*ours.answer[0][:4])]
    for theirs in rivals:
        pairs = zip(ours.answer, theirs.answer, strict=True)
        cells[1:] = [
            str(theirs),
            f"{theirs.seconds / ours.seconds:.1f}×",
            f"{theirs.peak / ours.peak:.1f}×",
            f"{max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs):.0e}",
        ]
    return "| " + " | ".join([workload.name, *cells, workload.target]) + " |"


def report(workloads, device="cpu"):
    print(HEADER)
    for workload in workloads:
        print(compared(workload, device), flush=True)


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
