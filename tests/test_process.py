"""The process, and users' objects, are left as they were."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from gpytorch import kernels
from linear_operator.operators import ToeplitzLinearOperator

import gpytorch_affine as ga

from .oracle import assert_close, assert_posterior, constant, gram, matern, regression


def test_work_on_two_threads_leaves_a_fresh_process_as_it_was():
    done = subprocess.run(
        [sys.executable, "-m", "tests.process_program"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert done.returncode == 0, done.stderr


def test_estimates_and_their_gradients_never_set_the_global_generator(monkeypatch, small_tiles):
    monkeypatch.setattr(torch, "set_rng_state", None)
    grid, state = ga.Grid(np.arange(40)), torch.get_rng_state()
    model = ga.ExactAffineGP(grid, np.ones(40), noise=0.3).eval()
    with ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.2):
        first = model.leave_one_out().variance, model(grid).variance
        assert torch.equal(torch.get_rng_state(), state)
        torch.manual_seed(1)
        assert all(map(torch.equal, first, (model.leave_one_out().variance, model(grid).variance)))
    query = torch.rand(600, 1, requires_grad=True)
    model(query).variance.sum().backward()
    assert query.grad.any()


class Solitary:
    """A context that fails if two threads are in it at once."""

    lock = threading.Lock()

    def __enter__(self):
        assert self.lock.acquire(blocking=False)
        time.sleep(1e-5)

    def __exit__(self, *details):
        self.lock.release()


class Buffered:
    """A matrix whose products are written into buffers of its own, in this precision."""

    def __init__(self, matrix, dtype):
        self.matrix, self.shape = matrix.astype(dtype), matrix.shape
        self.buffer = np.empty(len(matrix), dtype)

    def matvec(self, vector, transposed=False):
        with Solitary():
            matrix = self.matrix.T if transposed else self.matrix
            return np.matmul(matrix, vector.astype(matrix.dtype), out=self.buffer)

    def rmatvec(self, vector):
        return self.matvec(vector, transposed=True)


class OwnToeplitz(ToeplitzLinearOperator):
    def _matmul(self, rhs):
        with Solitary():
            return super()._matmul(rhs)


@pytest.mark.parametrize(
    ("wrap", "tolerance"),
    [
        (lambda matrix: Buffered(matrix, np.float64), 1e-5),
        (lambda matrix: Buffered(matrix, np.float32), 1e-2),
        (lambda matrix: OwnToeplitz(torch.tensor(matrix[0])), 1e-5),
    ],
)
def test_conjugate_gradients_take_an_operator_with_buffers_or_in_float32(wrap, tolerance, small_tiles):
    grid, matrix = ga.Grid(np.arange(40)), scipy.linalg.toeplitz(np.r_[0.5, 0.25, np.zeros(38)])
    kernel, targets, query = matern(1.5, 5.0), torch.arange(40).div(6).sin(), torch.arange(8.0)[:, None] * 4.5
    with ga.settings.solver_route("cg"), ga.settings.covariance_route("fft"):
        observed = ga.AffineMap(grid, wrap(matrix))
        model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0), noise=1e-3).eval()
        assert_posterior(
            model(query), *regression(kernel, 0, grid.points, torch.tensor(matrix), targets, 1e-3, query)[1:], tolerance
        )


def test_a_kernel_that_keeps_things_on_itself_is_right_on_two_threads(small_tiles):
    class Keeping(kernels.Kernel):
        def forward(self, x1, x2, **params):
            self.squares = (x1 - x2.mT).square()
            time.sleep(1e-4)
            return 1 / (1 + self.squares)

    points = torch.rand(60, 1)
    assert_close(ga.AffineCovariance(torch.eye(60), Keeping()(points)).to_dense(), gram(Keeping(), points))


def test_choosing_rows_leaves_each_part_in_its_own_mode():
    model = ga.ExactAffineGP([0.0, 1.0], [1.0, 2.0], kernel=matern().eval())
    ga.design.select(model, [0.5, 0.7], 1, target=[0.6], noise=0.1)
    assert [part.training for part in (model, model.mean_module, model.covar_module)] == [True, True, False]
