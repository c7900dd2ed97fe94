"""S = C₁ ⊗ C₂ ⊗ … + D₁ ⊗ D₂ ⊗ …, for diagonal Dₐ, solved by an eigendecomposition of each factor."""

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

_ROUNDING = 1 + 1e-13
_MOST_UNEVEN = 1e4  # Eigenvalues are rounded on the scale of the row with the least noise.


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
    """The signal's Kronecker form, if the rows are all of its lattice, in order."""
    form = None if system.batch_shape else system.signal.structure(KroneckerForm)
    return form if form is not None and isinstance(form.left, Identity) and form.right is form.left else None


def _profiles(noise: Tensor, factors: Sequence[Tensor]) -> list[Tensor]:
    """The diagonals of the Dₐ, if the noise is σ² D₁ ⊗ D₂ ⊗ … with σ² its first entry."""
    ratios = (noise / noise[0]).nan_to_num(1.0).view(*map(len, factors))
    return [ratios.movedim(axis, -1)[(0,) * (len(factors) - 1)] for axis in range(len(factors))]


def _separated(noise: Tensor, factors: Sequence[Tensor], within: float) -> Tensor | None:
    """A product over the factors' axes that is within this factor of each row's noise, if one is found."""
    noise = noise.detach()
    least, most = noise.aminmax()
    if most <= least * within**2:
        return (least if most == least else least * (most / least).sqrt()).expand_as(noise)
    if not most <= _MOST_UNEVEN * least:
        return None
    product = outer_product(_profiles(noise, factors)).flatten()
    least, most = (noise / product).aminmax()
    return product * least * (most / least).sqrt() if most <= least * within**2 else None


class KroneckerSolver(Solver):
    """S⁻¹ = Q Λ⁻¹ Qᵀ with Q = Q₁ ⊗ Q₂ ⊗ … and QₐᵀDₐQₐ = I. Eigenvalues that are only rounding error are left out."""

    name = "kronecker"

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        if (form := _whole_form(system)) is None or _separated(system.noise, form.factors, _ROUNDING) is None:
            return None
        seconds = eigenbasis_seconds(form.factors, system.rates) + 2 * solves_for(job) * system.cost().product
        return Offer(seconds, lambda _: KroneckerSolver(system, form.factors, system.noise))

    def __init__(self, system: System, factors: Sequence[Tensor], noise: Tensor) -> None:
        super().__init__(system)
        self._factors, self._noise = factors, noise
        scales = [each.rsqrt().unsqueeze(-1) for each in _profiles(noise.detach(), factors)]
        vectors, signal = eigenbasis([scale * each * scale.mT for scale, each in zip(scales, factors, strict=True)])
        self._vectors = list(map(torch.mul, scales, vectors))
        self._row_scales = outer_product([scale[:, 0] for scale in scales])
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
        value = torch.where(self._kept, self._values, 1.0).log().sum() - 2 * self._row_scales.log().sum()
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
        mismatch = mismatch / self._row_scales.view(-1, 1).square()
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


def with_separable_noise(system: System, tolerance: float) -> KroneckerSolver | None:
    """The solver for the nearest separable noise, if its posterior deviations are all within half this tolerance.

    Posterior variances rise with each row's noise, and at most in proportion to all of it. So a noise within a factor c
    of every row's gives deviations within √c, and likewise for the diagonal of S⁻¹.
    """
    form = _whole_form(system)
    if form is None or (noise := _separated(system.noise, form.factors, (1 + tolerance / 2) ** 2)) is None:
        return None
    return KroneckerSolver(System(system.signal.detach(), noise), [each.detach() for each in form.factors], noise)
