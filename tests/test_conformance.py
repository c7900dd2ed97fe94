"""The suites that linear_operator and GPyTorch publish for their extensions."""

import unittest

import gpytorch
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from gpytorch.test.base_mean_test_case import BaseMeanTestCase
from linear_operator.test import linear_operator_test_case as suites

import gpytorch_affine as ga


def covariance(*shape):
    root = torch.randn(*shape, shape[-1]) / 3
    return (root @ root.mT + torch.eye(shape[-1])).requires_grad_()


class Evaluated:
    seed = 0

    def evaluate_linear_op(self, operator):
        return operator.left.to_dense() @ operator.covariance.to_dense() @ operator.right.to_dense().mT


class TestSymmetric(Evaluated, suites.LinearOperatorTestCase, unittest.TestCase):
    should_test_sample = True
    should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = False
    left_batch = batch = ()

    def left(self):
        return (torch.eye(4, 7) + torch.randn(*self.left_batch, 4, 7) / 5).requires_grad_()

    def create_linear_op(self):
        return ga.AffineCovariance(self.left(), covariance(*self.batch, 7))


class TestBatchedCovariance(TestSymmetric):
    batch = (3,)


class TestBroadcastBatches(TestSymmetric):
    left_batch, batch = (2, 1), (3,)


class TestSparse(TestSymmetric):
    def left(self):
        return (torch.eye(4, 7) + 0.3 * torch.eye(7)[3:]).to_sparse()


class TestRectangular(Evaluated, suites.RectangularLinearOperatorTestCase, unittest.TestCase):
    batch = ()

    def create_linear_op(self):
        return ga.AffineCovariance(torch.randn(4, 7), torch.randn(*self.batch, 7, 6), torch.randn(5, 6).to_sparse())


class TestRectangularBatches(TestRectangular):
    batch = (2, 3)


def amplitude(x):
    return x[..., 0].cos()


class TestPointwiseKernel(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, **options):
        return ga.AffineKernel(gpytorch.kernels.RBFKernel(**options), ga.Pointwise(-2.0))

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **options)


class TestKernelWithOwnOptions(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, **options):
        return ga.AffineKernel(gpytorch.kernels.PeriodicKernel(), ga.Pointwise(amplitude), **options)


class TestBlockKernel(unittest.TestCase, BaseKernelTestCase):
    """The suite's inputs become a mix of points and rows, which differs between batch elements."""

    def setUp(self):
        self.observed = ga.AffineMap(torch.randn(9, 10), torch.randn(6, 9) / 3)

    def create_kernel_no_ard(self, **options):
        return ga.AffineKernel(gpytorch.kernels.MaternKernel(**options), ga.Block(self.observed))

    def inputs(self, *shape):
        return torch.cat([torch.randn(*shape, 10), torch.randint(7, (*shape, 1))], -1)

    def create_data_no_batch(self):
        return self.inputs(50)

    def create_data_single_batch(self):
        return self.inputs(2, 3)

    def create_data_double_batch(self):
        return self.inputs(3, 2, 50)

    def check_active_dims(self, dims):
        # The suite slices columns off the inputs; a Block's last column has to stay.
        kernel, inputs = self.create_kernel_no_ard(active_dims=dims), self.inputs(50)
        narrow = ga.Block(ga.AffineMap(self.observed.points[:, dims], self.observed.matrix))
        expected = ga.AffineKernel(gpytorch.kernels.MaternKernel(), narrow)(inputs[:, [*dims, 10]])
        self.assertAllClose(kernel(inputs).to_dense(), expected.to_dense())

    def test_active_dims_list(self):
        self.check_active_dims([0, 2, 4, 6])

    def test_active_dims_range(self):
        self.check_active_dims(list(range(3, 9)))


class TestPointwiseMean(BaseMeanTestCase, unittest.TestCase):
    def create_mean(self):
        base = gpytorch.means.ConstantMean(batch_shape=self.batch_shape or torch.Size())
        return ga.AffineMean(base, ga.Pointwise(amplitude, 1.0))


class TestBatchedMean(TestPointwiseMean):
    batch_shape = torch.Size([3])


class AtPoints(ga.AffineMean):
    def forward(self, x):
        return super().forward(self.transform.inputs(x))


class TestBlockMean(BaseMeanTestCase, unittest.TestCase):
    def create_mean(self):
        return AtPoints(gpytorch.means.ConstantMean(), ga.Block())
