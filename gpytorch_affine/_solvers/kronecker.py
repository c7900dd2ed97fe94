"""S = C₁ ⊗ C₂ ⊗ … + σ² I, solved by an eigendecomposition of each factor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.structure import KroneckerForm
from .._matrices.lattice import along_axes, outer_product
from .._matrices.sparse import Identity, explicit, is_selection
from .._support.autograd import with_gradient_of
from .._support.cost import Rates
from .base import AGREEMENT, ContradictionError, Job, Offer, Solver, System


def eigenbasis(factors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Each factor's eigenvectors, and the eigenvalues of the product, largest first."""
    values, vectors = zip(*(torch.linalg.eigh(factor.detach()) for factor in factors), strict=True)
    return [each.flip(1) for each in vectors], outer_product([each.flip(0).clamp_min(0) for each in values])


def eigenbasis_seconds(factors: Sequence[Tensor], rates: Rates) -> float:
    return sum(20 * rates.call + 12 * rates.flop * len(factor) ** 3 for factor in factors)


def solves_for(job: Job) -> int:
    """How many solves a job is worth in an eigenbasis. Variances on a grid take one for all, and others one each."""
    return 4 if job.kind == "likelihood" else min(job.size, 100) if job.kind == "variances" else job.size


def _whole_form(system: System) -> KroneckerForm | None:
    form = None if system.batch_shape else system.signal.structure(KroneckerForm)
    return form if form is not None and isinstance(form.left, Identity) and form.right is form.left else None


class KroneckerSolver(Solver):
    """S = Q Λ Qᵀ with Q = Q₁ ⊗ Q₂ ⊗ …. Eigenvalues that are only rounding error are left out."""

    name = "kronecker"

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        if (form := _whole_form(system)) is None or not (system.noise == system.noise[0]).all():
            return None
        seconds = eigenbasis_seconds(form.factors, system.rates) + 2 * solves_for(job) * system.cost().product
        return Offer(seconds, lambda _: KroneckerSolver(system, form.factors, system.noise))

    def __init__(self, system: System, factors: Sequence[Tensor], noise: Tensor) -> None:
        super().__init__(system)
        self._factors, self._noise = factors, noise
        self._vectors, signal = eigenbasis(factors)
        self._values = (signal + noise.detach()[0]).reshape(-1, 1)
        self._kept = self._values > 4 * torch.finfo(signal.dtype).eps * self._values.max()
        self._inverse = torch.where(self._kept, 1 / self._values, 0.0)

    @property
    def rank(self) -> Tensor:
        return self._kept.sum()

    def _coefficients(self, rhs: Tensor) -> Tensor:
        return along_axes([vectors.mT for vectors in self._vectors], rhs)

    def _solve(self, rhs: Tensor) -> Tensor:
        return along_axes(self._vectors, self._inverse * self._coefficients(rhs))

    def inverse_diagonal(self) -> Tensor:
        return along_axes([vectors.square() for vectors in self._vectors], self._inverse).squeeze(-1)

    def logdet(self) -> Tensor:
        value = torch.where(self._kept, self._values, 1.0).log().sum()
        if not self._tracks_operator:
            return value
        # With Q held fixed, diag(Qᵀ C Q) has the eigenvalues' gradient; autograd through `eigh` is unstable.
        pairs = zip(self._vectors, self._factors, strict=True)
        signal = outer_product([(vectors * (factor @ vectors)).sum(0) for vectors, factor in pairs])
        return with_gradient_of(value, signal.flatten() @ self._inverse[:, 0] + self._noise @ self.inverse_diagonal())

    @torch.no_grad()
    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        if self._kept.all():
            return
        mismatch = along_axes(self._vectors, ~self._kept * self._coefficients(residuals)).abs()
        if (mismatch > AGREEMENT * residuals.abs().max() + 4 * torch.as_tensor(rounding).max()).any():
            raise ContradictionError(
                f"The noise-free rows contradict each other under this prior, most of all around row "
                f"{int(mismatch.amax(-1).argmax()) % mismatch.shape[-2]}, by {mismatch.max():.3g}: the kernel is too "
                "smooth for them. Shorten its lengthscale, use a Matérn, or give the rows some noise."
            )

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        whole = self.explained_on_grid(left) if left is right and not self._tracks_operator else None
        return super().cross_inv_quad_diagonal(left, right) if whole is None else whole

    def explained_on_grid(self, cross: Covariance) -> Tensor | None:
        """``explained_by_axes``, if X has such a form."""
        form = cross.structure(KroneckerForm)
        return None if form is None or not isinstance(form.right, Identity) else self.explained_by_axes(form)

    def explained_by_axes(self, form: KroneckerForm) -> Tensor | None:
        """The diagonal of X S⁻¹ Xᵀ, if X is some rows of a Kronecker product on this lattice."""
        if not is_selection(form.left) or [factor.shape[1] for factor in form.factors] != list(map(len, self._vectors)):
            return None
        squares = [(factor @ vectors).square() for factor, vectors in zip(form.factors, self._vectors, strict=True)]
        explained = along_axes(squares, self._inverse)
        return (explained if isinstance(form.left, Identity) else explicit(form.left).squared() @ explained).squeeze(-1)


def with_even_noise(system: System, tolerance: float) -> KroneckerSolver | None:
    """The solver for one level of noise, if its posterior deviations are all within half this relative tolerance.

    Posterior variances rise with each row's noise, and at most in proportion to all of it. So a level within a factor c
    of every row's gives deviations within √c, and likewise for the diagonal of S⁻¹.
    """
    least, most = system.noise.detach().aminmax()
    if not 0 < most <= least * (1 + tolerance / 2) ** 4:
        return None
    even = System(system.signal.detach(), (least * most).sqrt().expand(system.rows))
    form = _whole_form(even)
    return None if form is None else KroneckerSolver(even, form.factors, even.noise)
