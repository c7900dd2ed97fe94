"""Preconditioned conjugate gradients, for an S whose products are cheaper than its factorisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from .. import settings
from .._covariances.algebra import with_thin_blocks_formed
from .._covariances.base import Covariance
from .._matrices.base import fold_batch
from .._matrices.matrix_free import has_rounded_products
from .._support import memory, parallel, random, recall
from .._support.arrays import as_numpy
from .._support.autograd import with_gradient_of
from .._support.cost import TYPICAL_VECTORS, Cost, shown
from .base import MOST_ROOTED, Job, Offer, Solver, System
from .cholesky import factorisation_seconds
from .neighbours.factor import block_seconds
from .neighbours.layout import layout_of
from .preconditioners import Apply, PreconditionerPlan, plan_preconditioner
from .sampling import draws_needed, sampled_inverse_diagonal
from .stand_in import stand_in_for

_BLOCK = 256  # The most vectors that are solved for at once.
_CHECK_EVERY = 4  # Steps, on a device that the host would wait for.
_MOST_STEPS = 10_000
_PATIENCE = 1000  # Steps in which some residual must halve.
_MOST_RESTARTS = 3
# Probes for a log determinant need not be solved for more closely than they sample it.
_PROBE_TOLERANCE = 1e-5
# A search whose likelihood would take more seconds takes fewer probes, and solves for them less closely.
_LONG_LIKELIHOOD, _SEARCH_ECONOMY, _SEARCH_PROBE_TOLERANCE = 10.0, 4, 1e-3
_USUAL_WIDTH, _USUAL_DRAWS = 192, 24  # For variances from nearby rows.
# A mean that takes more seconds may also stop at a residual of so many noise deviations, times `cg_tolerance`.
_LONG_SOLVE, _IN_NOISE_DEVIATIONS = 2.0, 5e4
# A round of refinement with a stand-in for S is the last such if it leaves more of the residual, or takes more steps.
_QUICK_GAIN, _MOST_QUICK_STEPS = 0.2, 300
_DRAW_SHARE = 0.25  # Of the steps of a solve, those that a draw takes.


class NotConvergedError(RuntimeError):
    """An iterative solve did not reach its tolerance.

    >>> from gpytorch_affine import ExactAffineGP
    >>> model = ExactAffineGP(torch.arange(20.0), torch.arange(20.0).sin(), noise=0.1).eval()
    >>> with settings.solver_route("cg"), settings.cg_tolerance(1e-30):
    ...     model([0.5]).mean  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    NotConvergedError: ...
    """


class ConjugateGradientSolver(Solver):
    """Solves to ``settings.cg_tolerance``, and estimates log det S and its gradient from fixed probe vectors."""

    name, needs = "cg", "a model without batch dimensions"
    is_iterative = True

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        if system.batch_shape:
            return None
        preconditioner, tolerance = plan_preconditioner(system), settings.sampling_tolerance.value()
        solve, draws = _cost_of_solves(system, preconditioner), draws_needed(tolerance)
        layout = layout_of(system.signal) if job.kind in ("variances", "draws") else None
        is_sampled = job.kind == "variances" and job.size > draws // 2
        if job.kind == "likelihood":  # Probes and draws are solved for less closely.
            seconds = solve.of_products(1, 1) + solve.of_products(0.75, _probes_needed(tolerance))
        elif is_sampled:
            seconds = solve.of_products(0.6 * draws / _BLOCK, _BLOCK)
        else:
            seconds = solve.of_products(math.ceil(job.size / _BLOCK), min(job.size, _BLOCK))
        if is_sampled or job.kind == "draws":
            rooted = job.rooted if layout is None else min(job.rooted, MOST_ROOTED)
            seconds += factorisation_seconds(rooted, Job("mean"), system.rates)
        # Prior draws off a grid are kriged from it, to the sampling tolerance.
        is_estimate = is_sampled or job.kind == "likelihood" or (job.kind == "draws" and job.rooted > 0)
        if job.kind == "variances" and layout is not None:
            blocks = min(job.size, system.rows / _USUAL_WIDTH * 4) * block_seconds(_USUAL_WIDTH, layout, system.rates)
            nearby = blocks + solve.of_products(_DRAW_SHARE, _USUAL_DRAWS)
            if is_sampled or seconds > max(2 * nearby, 1.0):
                seconds, is_estimate = min(seconds, nearby), True
        offer = Offer(preconditioner.setup + seconds, lambda _: ConjugateGradientSolver(system))
        return offer._replace(result="estimated" if is_estimate else "iterated")

    def __init__(self, system: System) -> None:
        super().__init__(system)
        fixed = System(with_thin_blocks_formed(system.signal.detach()), system.noise.detach())
        self._fixed, self._noise = fixed.covariance(), fixed.noise
        self._tolerance, self._rounded = settings.cg_tolerance.value(), has_rounded_products(system.signal)
        plan = plan_preconditioner(fixed)
        self._cost, self.expected_steps, self.most_steps = _cost_of_solves(fixed, plan), plan.steps, _MOST_STEPS
        with torch.no_grad():
            self._preconditioner = plan.build()
            self._quick = stand_in_for(self._fixed, fixed, self._preconditioner, self.sampling_tolerance)
        self._quick_cost = _cost_of_solves(System.of(self._quick.matrix), plan)
        self._steps_of_draws: list[int] = []

    def stand_ins(self, cross: Covariance) -> tuple[Covariance, Covariance]:
        return self._quick.matrix, self._quick.like(cross)

    def _in_blocks(self, work: Callable[[slice], Tensor], count: int) -> Tensor:
        """Run a few vectors at a time to the end, so that they stay in cache."""
        size = memory.chunk_length(16 * self._fixed.shape[-1], self._fixed.device)
        # Tiles are evaluated once for as many vectors as there are, and are shared among threads and ranks.
        by_tiles = self._cost.setup > size * self._cost.product
        width = _BLOCK if by_tiles else max(size, self._preconditioner.least_vectors)
        blocks, results = memory.spans(count, width), []
        each = map if by_tiles or width > size else partial(parallel.each, device=self._fixed.device)
        with torch.no_grad(), shown(self._cost.of_products(len(blocks), count / len(blocks)), "Solving") as advance:
            for result in each(work, blocks):
                results.append(result)
                advance(1 / len(blocks))
        return torch.cat(results)

    def _variance_seconds(self, cross: Covariance) -> float:
        return cross.own_cost.dense + self._cost.of_products(cross.shape[-2] / _BLOCK, _BLOCK)

    def _solve(self, rhs: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        def solve(columns: Tensor) -> Tensor:
            return self._in_blocks(
                lambda some: self._converge(columns.mT[some].contiguous(), slack), columns.shape[1]
            ).mT

        return fold_batch(solve, rhs) if rhs.numel() else rhs

    def solve_for_means(self, residuals: Tensor) -> Tensor:
        is_tracked = self._tracks_operator or (residuals.requires_grad and torch.is_grad_enabled())
        if is_tracked or self._cost.of_products(1, 1) < _LONG_SOLVE:
            return self.solve(residuals)
        return self._within_noise(residuals, _IN_NOISE_DEVIATIONS * self._tolerance)

    def solve_for_variances(self, rhs: Tensor) -> Tensor:
        return self._within_noise(rhs, self.sampling_tolerance)

    def _within_noise(self, rhs: Tensor, share: float) -> Tensor:
        """A residual of this rms share of the noise's deviation moves a result by about that share of its own."""
        return self._solve(rhs, share * (len(self._noise) * self._noise.min()).sqrt())

    def solve_roughly(self, rhs: Tensor) -> Tensor:
        if not self._preconditioner.is_close:
            return self._solve(rhs)
        return fold_batch(lambda columns: self._preconditioner.solve(columns.mT).mT, rhs)

    def whitening_probes(self, white: Tensor) -> Tensor:
        if not self._preconditioner.is_close:
            return super().whitening_probes(white)
        return self._preconditioner.whiten_transposed(white.mT).mT

    def _solve_whitened(
        self, matrix: Covariance, white: Tensor, tolerance: float, on_residuals: Apply = torch.clone
    ) -> tuple[Tensor, list[Tensor]]:
        """CG on B = G S Gᵀ."""

        def product(vectors: Tensor) -> Tensor:
            return self._preconditioner.whiten(_times(matrix, self._preconditioner.whiten_transposed(vectors)))

        return _iterate(product, on_residuals, white, tolerance * white.norm(dim=-1), self.most_steps)

    def inverse_draws(self, count: int) -> Tensor:
        """Gᵀ B^(−1/2) z for white noise z, by Lanczos, if G is good enough for its few vectors to be kept."""
        if not self._preconditioner.is_close:
            return super().inverse_draws(count)
        # CG could never remove the noise in rows of G S Gᵀ that are zero.
        white = random.normal((count, self._fixed.shape[-1]), self._noise) * self._preconditioner.counted

        def work(some: slice) -> Tensor:
            basis: list[Tensor] = []

            def kept(residuals: Tensor) -> Tensor:
                basis.append(residuals.float() / residuals.norm(dim=-1, keepdim=True).clamp_min(1e-30).float())
                return residuals.clone()

            _, history = self._solve_whitened(self._quick.matrix, white[some], self.sampling_tolerance, kept)
            self._steps_of_draws.append(len(history))
            weights = white.new_tensor(
                np.stack([_lanczos(each, lambda values: values**-0.5) for each in _by_vector(history)])
            )
            total = sum(weight.unsqueeze(-1) * vector for weight, vector in zip(weights.mT, basis, strict=True))
            return self._preconditioner.whiten_transposed(total * white[some].norm(dim=-1, keepdim=True))

        return self._in_blocks(work, count).mT

    def draw_seconds(self) -> float:
        """By the steps that draws have taken so far, which grow with the noise and the density of the rows."""
        share = max(self._steps_of_draws, default=0) / self.expected_steps or _DRAW_SHARE
        return self._quick_cost.of_products(share / TYPICAL_VECTORS, TYPICAL_VECTORS)

    def inverse_diagonal(self) -> Tensor:
        return sampled_inverse_diagonal(self)

    def _converge(self, rhs: Tensor, slack: Tensor | float) -> Tensor:
        """Iterative refinement: CG on the quick S for as long as that helps, with residuals from S itself."""
        limits = (self._tolerance * rhs.norm(dim=-1)).clamp_min(slack)
        solution, residuals = torch.zeros_like(rhs), rhs
        matrix, restarts, sizes = self._quick.matrix, 0, rhs.norm(dim=-1)
        while restarts < _MOST_RESTARTS:
            is_exact, before = matrix is self._fixed, sizes
            aims = limits if is_exact else limits.maximum(self._quick.error * sizes)
            steps = self.most_steps if is_exact else min(self.most_steps, _MOST_QUICK_STEPS)
            with suppress(*() if is_exact else (NotConvergedError,)):  # A stand-in may be indefinite.
                solution += _iterate(partial(_times, matrix), self._preconditioner.solve, residuals, aims, steps)[0]
            residuals = rhs - _times(self._fixed, solution)  # The recurrence drifts from the true residual.
            sizes, restarts = residuals.norm(dim=-1), restarts + is_exact
            if self._rounded:
                limits = limits.maximum(self._harmless_residual(solution))
            if (sizes <= 2 * limits).all():
                return solution
            if not (sizes <= (_QUICK_GAIN * before).maximum(2 * limits)).all():
                matrix = self._fixed
        raise _not_converged(residuals, rhs)

    def _harmless_residual(self, solution: Tensor) -> Tensor:
        """For float32 products, which cannot reach the tolerance: a small share of what noise explains, Σ S⁻¹ rhs."""
        return self.sampling_tolerance / 4 * (solution * self._noise).norm(dim=-1)

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor, Tensor]:
        """log det S, and vectors u and w with tr(S⁻¹ dS) ≈ Σ wᵀ dS u.

        For B = G S Gᵀ, log det S is the preconditioner's plus Σ zᵀ log(B) z, by Lanczos quadrature.
        """
        preconditioner = self._preconditioner
        count, tolerance = _probes_needed(self.sampling_tolerance), _PROBE_TOLERANCE
        if recall.is_remembering() and self._cost.of_products(1, count) > _LONG_LIKELIHOOD:
            # With n probes, the variance of fitted hyperparameters grows by only about 1 / n.
            count, tolerance = math.ceil(count / _SEARCH_ECONOMY), _SEARCH_PROBE_TOLERANCE
        what = "Estimating the likelihood"
        memory.require(6, count, self._fixed.shape[-1], on=self._fixed.device, what=what, advice="Use fewer rows")
        probes = _coloured_signs(preconditioner.order, count)

        def work(some: slice) -> Tensor:
            solutions, history = self._solve_whitened(self._fixed, probes[some], tolerance)
            logs = [each[1, 0] * _lanczos(each, np.log)[0] for each in _by_vector(history)]
            return torch.cat(
                [preconditioner.whiten_transposed(solutions), solutions.new_tensor(logs).unsqueeze(-1)], -1
            )

        results = self._in_blocks(work, len(probes))
        return preconditioner.logdet + results[:, -1].sum(), preconditioner.whiten_transposed(probes), results[:, :-1]

    def logdet(self) -> Tensor:
        with torch.no_grad():
            value, u, solutions = self._probed
        if not self._tracks_operator:
            return value
        return with_gradient_of(value, (solutions.mT * self._product(u.mT)).sum())


def _times(matrix: Covariance, vectors: Tensor) -> Tensor:
    return matrix._matmul(vectors.mT).mT


def _cost_of_solves(system: System, preconditioner: PreconditionerPlan) -> Cost:
    """The cost of products with S⁻¹."""
    (_, setup, product), rates, steps = system.cost(), system.rates, preconditioner.steps
    each = product + preconditioner.each + 10 * rates.entry * system.rows
    return Cost(math.inf, steps * (setup + 20 * rates.call), steps * each)


def _probes_needed(tolerance: float) -> int:
    return math.ceil(0.64 / tolerance)


def _iterate(
    product: Apply, precondition: Apply, rhs: Tensor, limits: Tensor, most_steps: int
) -> tuple[Tensor, list[Tensor]]:
    """CG from zero until each residual is below its limit. Also returns each step's coefficients."""
    solution, residuals = torch.zeros_like(rhs), rhs.clone()
    history: list[Tensor] = []
    direction, previous = torch.zeros_like(rhs), torch.ones_like(limits)
    lowest = milestone = rhs.norm(dim=-1)
    for step in range(most_steps):
        norms = residuals.norm(dim=-1)
        active, lowest = norms > limits, torch.minimum(lowest, norms)
        if step and (rhs.is_cpu or step % _CHECK_EVERY == 0) and not active.any():
            if not norms.isfinite().all():
                break
            return solution, history
        if step % _PATIENCE == 0:
            if step and not (lowest < 0.5 * milestone)[active].any():
                break
            milestone = lowest
        preconditioned = precondition(residuals)
        energy = torch.linalg.vecdot(residuals, preconditioned)
        direction = preconditioned.addcmul_(direction, torch.where(active, energy / previous, 0.0).unsqueeze(-1))
        image = product(direction)
        length = torch.where(active, energy / torch.linalg.vecdot(direction, image), 0.0)
        history.append(torch.stack([length, energy]))
        solution.addcmul_(direction, length.unsqueeze(-1))
        residuals.addcmul_(image, length.unsqueeze(-1), value=-1)
        previous = energy
    raise _not_converged(residuals, rhs)


def _coloured_signs(order: Tensor, count: int) -> Tensor:
    """Vectors of fixed random signs on disjoint sets of positions, dealt out in this order.

    Their quadratic forms add up to a trace, with errors only from pairs of positions that share a vector. The global
    modes, which decide the hyperparameters, come first and so share none.
    """
    signs = torch.as_tensor(np.random.default_rng(0).choice([-1.0, 1.0], len(order)), device=order.device)
    vectors = signs.new_zeros(min(count, len(order)), len(order))
    vectors[torch.arange(len(order), device=order.device) % len(vectors), order] = signs
    return vectors


def _by_vector(history: list[Tensor]) -> np.ndarray:
    """The history of ``_iterate`` as (vectors, step length or energy, steps)."""
    return as_numpy(torch.stack(history, -1).movedim(0, 1))


def _lanczos(steps: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """f(B) z / |z| in the basis of CG's unit residuals, from its steps on B and z, which give B in that basis."""
    lengths, energies = steps[:, steps[0] > 0]
    ratios = energies[1:] / energies[:-1]
    values, vectors = eigh_tridiagonal(
        1 / lengths + np.append(0, ratios / lengths[:-1]), -np.sqrt(ratios) / lengths[:-1]
    )
    return np.pad(vectors @ (function(values) * vectors[0]), (0, steps.shape[1] - len(lengths)))


def _not_converged(residuals: Tensor, rhs: Tensor) -> NotConvergedError:
    return NotConvergedError(
        f"Conjugate gradients stopped at a relative residual of {residuals.norm() / rhs.norm():.2g}, short of "
        "settings.cg_tolerance. The rows are nearly dependent, or contradict each other: give them more noise, "
        "loosen the tolerance, or use settings.solver_route('cholesky') if they fit in memory."
    )
