"""S = Σ Cⱼ ⊗ WⱼWⱼᵀ + I ⊗ D: all outputs observed at the same places, with one noise variance for each."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._covariances.algebra import Diagonal, Scaled, Sum
from .._covariances.base import Covariance, WrappedOperator
from .._covariances.kronecker import KroneckerCovariance
from .._covariances.mixed import Mixed
from .._covariances.structure import KroneckerForm, OutputForm
from .._matrices.base import fold_batch
from .._matrices.sparse import Identity, explicit, is_selection
from .._support import memory
from .._support.autograd import with_gradient_of
from .base import Job, Offer, Solver, System
from .cholesky import CholeskySolver, factorisation_seconds
from .sampling import sampled_inverse_diagonal

# Past this many independent problems, one eigendecomposition is cheaper than a Cholesky factor for each.
_MOST_FACTORISATIONS = 5
_BRIEF = 0.02  # Seconds in which a kernel is formed once for all parts, whatever its structure.


class OutputSolver(Solver):
    """Rotates the whitened outputs so that only as many as there are latents hold any signal, and solves for those.

    The rotation is held fixed in gradients. That is exact to first order, since S⁻¹ is block diagonal in it.
    """

    name = "outputs"
    needs = "a multi-output prior with every output in each row, and one positive noise variance for each"

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        form = None if system.batch_shape or not system.rows else system.signal.structure(OutputForm)
        if form is None or not isinstance(form.outer, Identity) or any(v is not w for _, v, w in form.terms):
            return None
        by_output = system.noise.view(-1, len(form.terms[0][1]))
        if not ((by_output == by_output[0]) & (by_output > 0)).all():
            return None
        latents = sum(weights.shape[1] for _, weights, _ in form.terms)
        (places, outputs), cost, rates = by_output.shape, system.cost(), system.rates
        kept = min(latents, outputs)
        parts, size = (kept, places) if len(form.terms) == 1 else (1, kept * places)
        # The parts are planned in their turn, so this is only the cheaper of two guesses at them.
        direct = cost.dense / outputs + parts * factorisation_seconds(size, job, rates)
        seconds = 150 * rates.call + min(direct, cost.of_products(20, min(job.size, 100)) + 500 * rates.call)
        build = partial(OutputSolver, system, form, by_output.mean(0))
        return Offer(seconds if size < system.rows else torch.inf, build)

    def __init__(self, system: System, form: OutputForm, noise: Tensor, solve: Callable[[System], Solver]) -> None:
        super().__init__(system)
        self._noise, self._places = noise, form.terms[0][0].shape[-1]
        weights = torch.cat([weights for _, weights, _ in form.terms], -1).detach()
        scales = noise.detach().rsqrt()
        rotation = torch.linalg.svd(weights * scales.unsqueeze(-1)).U.mT * scales
        self._statistics, self._rest = rotation[: weights.shape[1]], rotation[weights.shape[1] :]
        self._signal, reduced, self._scales = _reduced(form, self._statistics, noise)
        self._statistics = self._statistics * self._scales.detach().rsqrt().unsqueeze(-1)
        self._parts = [solve(System.of(reduced[0]))]
        if isinstance(self._parts[0], CholeskySolver):  # Each part keeps its factor, and its matrix for gradients.
            copies, what = len(reduced) * (1 + self._tracks_operator) + 1, f"Factorising {len(reduced)} covariances"
            memory.require(
                copies, *reduced[0].shape, on=noise.device, what=what, advice="Use fewer latents, merge rows"
            )
        self._parts += [solve(System.of(part)) for part in reduced[1:]]
        self._source = self.operator

    def _product(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        if self.operator is not self._source:
            return super()._product(rhs)
        return self._signal._matmul(rhs) + self._noise.repeat(self._places).unsqueeze(-1) * rhs

    def _solve(self, rhs: Tensor) -> Tensor:
        def solve(columns: Tensor) -> Tensor:
            values = columns.unflatten(0, (self._places, len(self._noise)))
            pieces = (self._statistics @ values).chunk(len(self._parts), 1)
            solved = [
                part._solve(each.flatten(0, 1)).reshape(each.shape)
                for part, each in zip(self._parts, pieces, strict=True)
            ]
            return (self._statistics.mT @ torch.cat(solved, 1) + self._rest.mT @ (self._rest @ values)).flatten(0, 1)

        return fold_batch(solve, rhs)

    def logdet(self) -> Tensor:
        outside = with_gradient_of(self._noise.log().sum(), (self._rest.square() @ self._noise).sum())
        return self._places * (outside + self._scales.log().sum()) + sum(part.logdet() for part in self._parts)

    @property
    def _is_decoupled(self) -> bool:
        return len(self._parts) == len(self._statistics) and not self._tracks_operator

    @property
    def is_iterative(self) -> bool:  # type: ignore[override]
        return any(part.is_iterative for part in self._parts)

    def inverse_diagonal(self) -> Tensor:
        if not self._is_decoupled:
            return sampled_inverse_diagonal(self) if self.is_iterative else super().inverse_diagonal()
        diagonals = torch.stack([part.inverse_diagonal() for part in self._parts], -1)
        return (diagonals @ self._statistics.square() + self._rest.square().sum(0)).flatten()

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        form = left.structure(OutputForm) if left is right and self._is_decoupled else None
        if form is None or len(form.terms) > 1 or not is_selection(form.outer):
            return super().cross_inv_quad_diagonal(left, right)
        cross, asked, observed = form.terms[0]
        shares = torch.stack([part.cross_inv_quad_diagonal(cross, cross) for part in self._parts], -1)
        explained = shares @ (self._statistics @ observed @ asked.mT).square()
        return explicit(form.outer).squared()._matmul(explained.reshape(-1, 1)).squeeze(-1)


def _reduced(form: OutputForm, statistics: Tensor, noise: Tensor) -> tuple[Covariance, list[Covariance], Tensor]:
    """The signal with small kernels evaluated once, and the covariances of ``statistics`` of the noisy outputs.

    With one term the statistics are uncorrelated, and come as one problem each. Each statistic's covariance
    is still to be multiplied by its entry of the last result.
    """
    size = form.terms[0][0].shape[-1]
    cheap = all(inner.own_cost.is_evaluated_whole or inner.own_cost.dense < _BRIEF for inner, _, _ in form.terms)
    dense = cheap and memory.fits(16, size, size, on=noise.device) and form.terms[0][0].structure(KroneckerForm) is None
    terms = [(WrappedOperator(inner.to_dense()) if dense else inner, weights) for inner, weights, _ in form.terms]
    signal = Sum.of(*(Mixed(inner, weights) for inner, weights in terms))
    variances = statistics.square() @ noise
    ones = torch.ones_like(variances)
    if len(terms) > 1:
        between = (statistics * noise) @ statistics.mT
        identity = Diagonal(variances.new_ones(size))
        mixed = [Mixed(inner, statistics @ weights) for inner, weights in terms]
        return signal, [Sum(*mixed, Mixed(identity, between, torch.diag(ones)))], ones
    inner, weights = terms[0]
    gains = (statistics @ weights).square().sum(-1)
    if dense and len(gains) > _MOST_FACTORISATIONS:
        product = KroneckerCovariance(inner.to_dense(), torch.diag(gains), symmetric=True)
        return signal, [Sum(product, Diagonal(with_gradient_of(ones, variances).repeat(size)))], ones
    if gains.min() > 1e-6:  # Dividing the noise spares passes over the matrix, unless the gain is nearly zero.
        return signal, [Sum(inner, Diagonal(ratio.expand(size))) for ratio in variances / gains], gains
    parts = [Sum(Scaled.of(inner, gain), Diagonal(v.expand(size))) for gain, v in zip(gains, variances, strict=True)]
    return signal, list(parts), ones
