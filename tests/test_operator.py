"""AffineCovariance against dense algebra, with every kind of matrix and covariance."""

import numpy as np
import pylops
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from gpytorch import kernels
from linear_operator import operators, to_dense

import gpytorch_affine as ga

from .oracle import assert_close, assert_same_gradients, gram, log_density, matern, peak_megabytes

MATRICES = {
    "tensor": lambda a: a,
    "numpy": lambda a: a.numpy(),
    "reversed numpy": lambda a: a.flip(0).numpy()[::-1],
    "list": lambda a: a.tolist(),
    "coo": lambda a: a.to_sparse(),
    "csr": lambda a: a.to_sparse_csr(),
    "scipy matrix": lambda a: scipy.sparse.csc_matrix(a.numpy()),
    "scipy array": lambda a: scipy.sparse.lil_array(a.numpy()),
    "operator": operators.DenseLinearOperator,
    "lazy product": lambda a: operators.MatmulLinearOperator(a, torch.eye(a.shape[1])),
    "matrix-free": lambda a: scipy.sparse.linalg.aslinearoperator(a.numpy()),
    "pylops": lambda a: pylops.MatrixMult(a.numpy()),
}


def sparse_values(rows, columns):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", MATRICES)
@pytest.mark.parametrize("lazy", [False, True])
def test_every_kind_of_matrix(kind, lazy, small_tiles):
    points, kernel, left, right = torch.rand(40, 2), matern(), sparse_values(11, 40), sparse_values(6, 40)
    dense = gram(kernel, points)
    covariance, parameters = kernel(points) if lazy else dense, list(kernel.parameters())
    symmetric = ga.AffineCovariance(MATRICES[kind](left), covariance)
    cross = ga.AffineCovariance(MATRICES[kind](left), covariance, MATRICES[kind](right))
    vectors = torch.randn(2, 6, 3)
    assert_same_gradients(symmetric.to_dense(), left @ dense @ left.T, parameters)
    assert_same_gradients(symmetric.diagonal(), (left @ dense @ left.T).diagonal(), parameters)
    assert_same_gradients(cross @ vectors, left @ dense @ right.T @ vectors, parameters)
    assert_close(cross.mT[1:, ::2].to_dense(), (right @ dense @ left.T)[1:, ::2])
    assert symmetric.float().to_dense().dtype == torch.float32
    assert_close(symmetric.float().double().to_dense(), left @ dense @ left.T, 1e-6)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kernel", [kernels.MaternKernel, kernels.PeriodicKernel])
def test_gradients_reach_the_entries_and_the_points(sparse, kernel, small_tiles):
    points, kernel = torch.rand(37, 2, requires_grad=True), kernel()
    places = [sparse_values(rows, 37).to_sparse().indices() for rows in (9, 5)]
    values = [torch.randn(each.shape[1], requires_grad=True) for each in places]
    left, right = (
        torch.sparse_coo_tensor(*each, (rows, 37), check_invariants=True)
        for *each, rows in zip(places, values, (9, 5), strict=True)
    )
    a, b = left.to_dense(), right.to_dense()
    left, right = (left, right) if sparse else (a, b)
    inputs, dense = [points, *values, *kernel.parameters()], gram(kernel, points)
    assert_same_gradients(ga.AffineCovariance(left, kernel(points)).to_dense(), a @ dense @ a.T, inputs, 1e-6)
    assert_same_gradients(ga.AffineCovariance(left, kernel(points), right).to_dense(), a @ dense @ b.T, inputs, 1e-6)
    assert_same_gradients(ga.AffineCovariance(left, kernel(points)).sum(-1), (a @ dense @ a.T).sum(-1), inputs, 1e-6)


MASK = torch.tensor([True, False, True, True, False, False, True])
INDICES = [0, -1, slice(None), slice(-4, -1), slice(1, None, 3), torch.tensor([5, -7, 5, 2]), MASK]


@pytest.mark.parametrize("rows", INDICES, ids=str)
@pytest.mark.parametrize("columns", INDICES, ids=str)
@pytest.mark.parametrize("batch", [(), (1,), (torch.tensor([1, 0, 0, -1]),)], ids=str)
def test_indexing_is_that_of_a_tensor(rows, columns, batch):
    points, left = torch.rand(12, 3), sparse_values(7, 12)
    kernel = kernels.CosineKernel(batch_shape=torch.Size([2]), active_dims=[2]) + matern(active_dims=[0, 2])
    kernel.kernels[0].period_length = torch.tensor([0.5, 2.0]).view(2, 1, 1)
    index = (*batch, ..., rows, columns)
    expected = (left @ gram(kernel, points) @ left.T)[index]
    actual = to_dense(ga.AffineCovariance(left.to_sparse(), kernel(points))[index])
    assert_same_gradients(actual, expected, kernel.parameters())


def test_sums_and_multiples_stay_exact_above_800_rows():
    points, left = torch.rand(1000, 2), torch.eye(900, 1000) + torch.eye(1000)[100:]
    kernel, targets, extra = matern(), torch.randn(900), torch.randn(900, 3)
    operator = (2 * ga.AffineCovariance(left, kernel(points)) + operators.RootLinearOperator(extra)).add_jitter(1e-3)
    dense = 2 * left @ gram(kernel, points) @ left.T + extra @ extra.T + 1e-3 * torch.eye(900)
    quadratic, logdet = operator.inv_quad_logdet(targets[:, None], logdet=True)
    actual = -0.5 * (quadratic + logdet + 900 * np.log(2 * np.pi))
    assert_same_gradients(actual, log_density(dense, targets), kernel.parameters())
    assert_same_gradients(operator.solve(targets), torch.linalg.solve(dense, targets), kernel.parameters())
    assert_close(operator.root_decomposition().to_dense(), dense)


def test_no_operation_forms_the_covariance():
    # The 10,000 × 10,000 covariance would take 800 MB.
    program = """
        points, kernel = torch.rand(10_000, 2), gpytorch.kernels.RBFKernel()
        weights = torch.rand(10_000, requires_grad=True)
        places = torch.stack([torch.randint(50, (10_000,)), torch.arange(10_000)])
        operator = ga.AffineCovariance(torch.sparse_coo_tensor(places, weights, (50, 10_000)), kernel(points))
        parts = [operator.mT @ torch.ones(50), operator.diagonal(), operator[3:9].to_dense(), operator.float()[0]]
        sum(part.sum() for part in parts).backward()
        assert weights.grad.all() and kernel.raw_lengthscale.grad.all()
    """
    assert peak_megabytes(program) < 550


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 4), torch.eye(3)), ValueError, "expected 3 columns"),
        ((torch.ones(3), torch.eye(3)), ValueError, "expected a matrix"),
        ((torch.ones(2, 3), torch.ones(3, 4)), ValueError, "needs a square"),
        ((torch.ones(2, 2, 3), torch.ones(3, 3, 3)), ValueError, "broadcast"),
        (([[1, np.nan, 0]], torch.eye(3)), ValueError, r"NaN or infinite at index \[0, 1\]"),
        ((scipy.sparse.csr_array([[1, np.inf, 0]]), torch.eye(3)), ValueError, r"infinite at index \[0, 1\]"),
        ((np.ones((1, 3), complex), torch.eye(3)), TypeError, "real numbers"),
        (("A", torch.eye(3)), TypeError, "str"),
        ((scipy.sparse.linalg.LinearOperator((3, 3), matvec=np.cumsum), torch.eye(3)), TypeError, "rmatvec"),
        ((scipy.sparse.linalg.LinearOperator((3, 3), np.cumsum, np.cumsum), torch.eye(3)), ValueError, "adjoint"),
    ],
)
def test_bad_input_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        ga.AffineCovariance(*arguments)
