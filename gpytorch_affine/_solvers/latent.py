"""S = U C Uᵀ + D with fewer columns in U than rows, solved in the space of those columns."""

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.structure import LatentForm
from .._matrices.algebra import Product, scale_rows, take_rows
from .._matrices.base import entry_count, generic_vector, is_sparse, multiply, multiply_transposed
from .._matrices.sparse import Identity, explicit
from .._support import memory
from .._support.autograd import with_gradient_of
from .._support.cholesky import cholesky_inverse, cholesky_or_none, solve_triangular
from .._support.cost import rates_on
from .base import WITH_GRADIENT, Job, Offer, Solver, System, Whitener

# The Gram matrix squares U's condition number. Below this relative pivot, QR is used instead.
_GRAM_PIVOT = 1e-4


class LatentSolver(Solver):
    """Compresses the rows to sufficient statistics P y, with P D Pᵀ = I, whose covariance is I + T C Tᵀ for T = P U.

    Then S⁻¹ = D⁻¹ − PᵀP + Pᵀ (I + T C Tᵀ)⁻¹ P. No step inverts or factorises C, which may be singular.
    """

    name = "latent"
    needs = "a map with a matrix, or a low-rank kernel, and independent, positive noise on every row"

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        form = system.signal.structure(LatentForm)
        if form is None or not form.width or not (system.noise > 0).all():
            return None
        copies = 10 if system.covariance().requires_grad and torch.is_grad_enabled() else 6
        rates, rows, width = system.rates, system.rows, form.width
        pairs = sum(entry_count(factor) for factor in {factor for factor, _ in form.terms}) ** 2 / max(1, rows)
        gram = min(6 * rates.lookup * pairs, rows * width * (2 * rates.flop * width + rates.entry))
        seconds = gram + width**2 * (rates.flop * (8 * width + 4 * job.size) + 20 * rates.entry)
        passes = WITH_GRADIENT if job.kind == "likelihood" else 1
        # The kernel is evaluated for C, and again for a product with S. A small one's cost is that of the calls.
        overhead = max(150 * rates.call, 2 * passes * system.cost().setup)
        seconds = seconds * system.batch_shape.numel() * passes + overhead
        dense = (copies, *system.batch_shape, width, width)
        return Offer(seconds, lambda _: LatentSolver(system, *form.joined()), dense)

    def __init__(self, system: System, factor: LinearOperator, core: Tensor) -> None:
        super().__init__(system)
        noise = system.noise
        self._factor, self._core, self._noise = factor, core, noise
        self._gram = _gram(factor, noise)
        with torch.no_grad():
            self._compress, self._reduced = _compression(factor.detach(), noise, self._gram)
            covariance = self._reduced @ core @ self._reduced.mT
            covariance.diagonal(dim1=-2, dim2=-1).add_(1)
            self._root = torch.linalg.cholesky(covariance)

    def _solve_once(self, rhs: Tensor) -> Tensor:
        statistics = multiply(self._compress, rhs)
        unexplained = statistics - torch.cholesky_solve(statistics, self._root)
        return rhs / self._noise.unsqueeze(-1) - multiply_transposed(self._compress, unexplained)

    def _solve(self, rhs: Tensor) -> Tensor:
        # With little noise the two terms nearly cancel; one step of refinement recovers the lost digits.
        solution = self._solve_once(rhs)
        signal = multiply(self._factor, self._core @ multiply_transposed(self._factor, solution))
        return solution + self._solve_once(rhs - signal - self._noise.unsqueeze(-1) * solution)

    def logdet(self) -> Tensor:
        value = 2 * self._root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        if self._tracks_operator:
            with torch.no_grad():
                precision = self._reduced.mT @ cholesky_inverse(self._root) @ self._reduced
                posterior = self._core - self._core @ precision @ self._core
            value = with_gradient_of(value, (precision * self._core + posterior * self._gram).sum((-2, -1)))
        return value + self._noise.log().sum(-1)

    def inverse_diagonal(self) -> Tensor:
        def lost(rows: slice) -> Tensor:
            compress = take_rows(self._compress.mT, rows).to_dense().mT
            kept = solve_triangular(self._root, compress, upper=False)
            return compress.square().sum(-2) - kept.square().sum(-2)

        chunks = memory.spans(
            self._noise.shape[-1], memory.small_share(self._root[..., 0].numel(), on=self._root.device)
        )
        return 1 / self._noise - memory.in_chunks(lost, chunks, dim=-1, requires_grad=False)

    def weights_for(self, cross: Covariance, residuals: Tensor, weights: Tensor) -> Tensor:
        if self._tracks_operator or not self._spans(cross):
            return weights
        # Most of S⁻¹ r is noise that `cross` would have to cancel, at the cost of many digits.
        return multiply_transposed(
            self._compress, torch.cholesky_solve(multiply(self._compress, residuals), self._root)
        )

    def _whitener(self, cross: Covariance) -> Whitener | None:
        if not self._spans(cross):
            return None
        everything = Identity.of(cross.shape[-2], cross)

        def whiten(rows: slice) -> Tensor:
            compressed = cross.sandwich(take_rows(everything, rows), self._compress)
            return solve_triangular(self._root, compressed.mT, upper=False)

        return whiten

    def _variance_seconds(self, cross: Covariance) -> float:
        compressed = cross.cost(Identity.of(cross.shape[-2], cross), self._compress).dense
        return compressed + rates_on(cross.device).flop * cross.shape[-2] * self._root.numel()

    def _chunks(self, cross: Covariance) -> list[slice]:
        if not self._spans(cross) or self._tracks_operator:
            return super()._chunks(cross)
        return memory.spans(cross.shape[-2], memory.chunk_length(self._root[..., 0].numel(), cross.device))

    @torch.no_grad()
    def _spans(self, cross: Covariance) -> bool:
        """Whether a generic combination of the rows of ``cross`` lies in the range of U."""
        generic = generic_vector(cross.shape[-2], cross)
        probe = multiply(cross.mT, generic.unsqueeze(-1))
        inside = self._noise.unsqueeze(-1) * multiply_transposed(self._compress, multiply(self._compress, probe))
        return bool((probe - inside).norm() <= 1e-9 * probe.norm())


def _gram(factor: LinearOperator, noise: Tensor) -> Tensor:
    """Uᵀ D⁻¹ U."""
    if is_sparse(factor):
        sparse = explicit(factor)
        rows, columns = sparse.shape[-2:]
        if len(sparse.pattern.rows) ** 2 < rows**2 * columns:  # Fewer pairs of entries than a dense U has entries.
            return sparse.mT.times_sparse(explicit(scale_rows(sparse, 1 / noise))).to_dense()
    what = f"Compressing {factor.shape[-2]:,} rows"
    memory.require(4, *factor.shape, on=factor.device, what=what, advice="Merge or drop rows")
    dense = factor.to_dense()
    return dense.mT @ (dense / noise.unsqueeze(-1))


def _compression(factor: LinearOperator, noise: Tensor, gram: Tensor) -> tuple[LinearOperator, Tensor]:
    """P, which takes the rows to their sufficient statistics with P D Pᵀ = I, and T = P U."""
    variances = gram.diagonal(dim1=-2, dim2=-1)
    root = cholesky_or_none(gram + torch.diag_embed(variances == 0), variances, _GRAM_PIVOT)
    if root is None:
        what = f"Compressing {factor.shape[-2]:,} rows"
        memory.require(5, *factor.shape, on=factor.device, what=what, advice="Merge or drop rows")
        deviations = noise.sqrt().unsqueeze(-1)
        basis, reduced = torch.linalg.qr(factor.to_dense() / deviations)
        return DenseLinearOperator((basis / deviations).mT), reduced
    inverse = torch.linalg.solve_triangular(root, torch.diag_embed(torch.ones_like(variances)), upper=False)
    weighted = explicit(scale_rows(factor, 1 / noise)).mT
    return Product(DenseLinearOperator(inverse), weighted), inverse @ gram
