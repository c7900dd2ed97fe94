"""Run on two threads by test_process.py: ordinary work must leave the process as it was."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import threadpoolctl
import torch
from gpytorch import kernels

import gpytorch_affine as ga


class Wrapper(kernels.Kernel):
    def __init__(self):
        super().__init__()
        self.inner = kernels.RQKernel(active_dims=[1])

    def forward(self, x1, x2, **params):
        return self.inner(x1, x2, **params)


def state():
    flags = (each for each in vars(gpytorch.settings).values() if isinstance(each, type))
    return {
        "threads": (torch.get_num_threads(), [each["num_threads"] for each in threadpoolctl.threadpool_info()]),
        "settings": [(getattr(each, "_state", None), getattr(each, "_global_value", None)) for each in flags],
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "filters": list(warnings.filters),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
    }


def work(kernel):
    grid, points = ga.Grid(np.arange(36), np.arange(40)), np.random.default_rng(0).uniform(0, 36, (2100, 2))
    zones = ga.maps.average(points, np.arange(2100) // 70)
    model = ga.ExactAffineGP(zones, np.sin(np.arange(30)), kernel=kernel, noise=0.1).eval()
    variances = [model(points[:600]).variance]
    ga.fit(ga.ExactAffineGP(points[:30], np.sin(points[:30, 0] / 9)), progress=False)
    with ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.2):
        variances.append(ga.ExactAffineGP(grid, np.ones(grid.shape), noise=0.3).eval()(grid).variance)
    return torch.cat(variances)


def refuse(count):
    raise AssertionError("torch.set_num_threads was called")


torch.set_num_threads = refuse
makers = [lambda: kernels.MaternKernel() * kernels.PeriodicKernel(), Wrapper] * 2
work(makers[1]())  # Whatever torch imports on first use may add warning filters of its own.
before = state()
with warnings.catch_warnings(record=True, action="default") as shown:
    alone = [(warnings.warn("once", stacklevel=1), work(make()))[1] for make in makers[:2]]
assert [str(each.message) for each in shown] == ["once"]
with ThreadPoolExecutor(4) as pool:
    for expected, together in zip(alone * 2, pool.map(lambda make: work(make()), makers), strict=True):
        torch.testing.assert_close(together, expected)
changed = {name: (before[name], value) for name, value in state().items() if value != before[name]}
assert not changed, changed
matrices = torch.randn(4, 200, 200, dtype=torch.float64)
torch.testing.assert_close(torch.linalg.inv(matrices) @ matrices, torch.eye(200).double().expand(4, -1, -1))
