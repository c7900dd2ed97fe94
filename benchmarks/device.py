"""Runs the device tests and the workloads that are meant for a GPU, and writes a report."""

import argparse
import os
import platform
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from . import rows
from .grids import our_deblurring, zones
from .harness import HEADER, Workload, compared
from .scattered import dense_groups, our_groups
from .summation import steps


def workloads(shrink=1):
    """The longest are last. With `shrink`, each has 1 / shrink² of its points and rows, so that a CPU can run it."""
    share, side, blurred = shrink**2, 1024 // shrink, 2048 // shrink
    few, stations = ("Matérn-3/2", 25_000 // share, 2, 1000 // share), 10**6 // share
    deblurring = f"Deblurring: {blurred} × {blurred}", partial(our_deblurring, (blurred, blurred))
    full_size = [
        Workload(
            f"Groups: {few[1]:,} points in {few[3]:,} rows, step",
            "10×, 10× less memory",
            *(partial(each, *few) for each in (our_groups, dense_groups)),
        ),
        steps(10**6 // share, 5000 // share, "uniform", None, "0.5 s"),
        *(zones((side, side), 2000 // share, predict, "1 s", rival=False) for predict in (False, True)),
        Workload(f"{deblurring[0]}, mean", "1 s", deblurring[1]),
        steps(10**7 // share, 5000 // share, "uniform", None, "5 s"),
        Workload(
            f"Stations: {stations:,}, fit, means and variances",
            "20 s",
            partial(rows.scored, partial(rows.stations, stations), rows.ours),
            scores="RMS error {1:.3g}, coverage {2:.1%}",
        ),
        Workload(f"{deblurring[0]}, mean and variances", "30 s", partial(deblurring[1], call="variance")),
    ]
    return full_size if shrink == 1 else [each._replace(target="") for each in full_size]


def machine(device):
    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU ({platform.machine()})"
    versions = ", ".join(f"{each} {version(each)}" for each in ("torch", "gpytorch", "linear_operator"))
    return f"{name}, {torch.get_num_threads()} threads, float64. Python {platform.python_version()}, {versions}."


def run_tests(device, seconds):
    """Whether they passed, and pytest's summary. Where CUDA is hidden, they simulate a device."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--disable-warnings", "tests/test_devices.py"]
    variables = os.environ | ({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=variables, cwd=Path(__file__).parents[1]
        )
    except subprocess.TimeoutExpired:
        return False, f"Stopped after {seconds:.0f} s."
    return not done.returncode, (done.stdout + done.stderr).strip()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="where torch computes")
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4, 8, 16], default=1, help="divide sizes by its square")
    parser.add_argument("--minutes", type=float, default=10, help="for all of it: a part that runs over is stopped")
    parser.add_argument("--output", type=Path, default=Path("device-report.md"), help="where the report goes")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the command without one, pass --device cpu --shrink 16.")
    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}; expected a positive number.")
    end, table = time.monotonic() + 60 * options.minutes, workloads(options.shrink)

    with options.output.open("w", encoding="utf-8") as report:

        def write(*paragraphs):
            for stream in (sys.stdout, report):
                print(*paragraphs, sep="\n\n", file=stream, flush=True)

        write("# Device report", machine(options.device), "## Tests\n")
        has_passed, summary = run_tests(options.device, 24 * options.minutes)
        write(f"```text\n{summary}\n```", "## Benchmarks", HEADER)
        for workload in table:
            seconds = (end - time.monotonic()) * (1 if workload is table[-1] else 0.5)
            try:
                write(compared(workload, options.device, seconds))
            except Exception as error:  # Such as a card's lack of memory. The other workloads may still run.
                has_passed, message = False, " ".join(f"{type(error).__name__}: {error}".split())
                write(f"| {workload.name} | {message} | | | | | {workload.target} |")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
