"""The variances that the data explain at many compact rows, in time linear in those rows.

Within a cluster of query rows, the cross-covariance X with the observed rows that lie well away is smooth. So it is
interpolated, as Φ F, from its values F on a few of the cluster's rows. With N its columns for the observed rows nearby,

    X = [Φ N] [F; I],   and   diag X S⁻¹ Xᵀ = the squared row norms of [Φ N] Tᵀ,   where Q T = L⁻¹ [Fᵀ Iᵀ].

Only the few columns of [Fᵀ Iᵀ] are solved for. The error is estimated from a Φ of lower order, and rows whose
variances cannot bear it are computed again, at a higher order or directly.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import settings
from .._covariances.base import Covariance
from .._covariances.structure import LocalForm
from .._matrices.algebra import compacted, explicit_once, take_rows
from .._matrices.base import EVERYTHING, multiply
from .._routes.summation import chebyshev
from .._solvers.base import Solver
from .._solvers.cholesky import CholeskySolver
from .._support import memory, parallel
from .._support.cost import rates_on, require_time, shown
from .accuracy import LEAST_VARIANCE

_ORDERS = {1: (16, 32), 2: (10, 14), 3: (6, 9)}  # At first, and for the rows that fail.
_OBSERVED_PER_CLUSTER = 128
_CLUSTER_SIZES = (2, 32)  # The fewest and most query rows, in sides of a tile.
_GAP = 0.5  # Between a cluster and the rows that are far from it, in its longest side.
_CALLS, _PASSES = 2500, 6000  # For each cluster, and entries of memory for each query row.
_MARGIN = 2.0

# A cluster's query rows, and the observed rows that are near it.
Cluster = tuple[Tensor, Tensor]


def explained_variances(solver: Solver, cross: Covariance, prior: Tensor) -> Tensor:
    """diag X S⁻¹ Xᵀ. ``prior`` holds the rows' prior variances, since errors are judged by what is left of them."""
    (queries, observed), tile = cross.shape[-2:], memory.tile_size(cross.device)
    fewest, most = (tile * each for each in _CLUSTER_SIZES)
    most = min(most, memory.small_share(observed // 8, on=cross.device))
    size = min(max(_OBSERVED_PER_CLUSTER * queries / max(1, observed), fewest), most)
    tracked = torch.is_grad_enabled() and (cross.requires_grad or solver.operator.requires_grad)
    is_large = queries > 2 * size and not cross.batch_shape and not solver.operator.batch_shape
    if not isinstance(solver, CholeskySolver) or tracked or not is_large or cross.error(formed=True) is None:
        return solver.cross_inv_quad_diagonal(cross, cross)

    exact, rates = cross.approximated(0.0), rates_on(cross.device)
    overhead = _CALLS * rates.call * queries / size + _PASSES * rates.entry * queries
    if settings.covariance_route.value() == "auto" and solver._variance_seconds(exact) < overhead:
        return solver.cross_inv_quad_diagonal(exact, exact)
    form = cross.structure(LocalForm)
    if form is None or not form.units:
        return solver.cross_inv_quad_diagonal(cross, cross)
    clusters = _Clusters(solver, cross, form)
    pending = clusters.split(size)
    if 2 * sum(len(near) for _, near in pending) > observed * len(pending):  # As with rays, most rows are near.
        return solver.cross_inv_quad_diagonal(cross, cross)
    return _by_clusters(solver, cross, prior, clusters, pending, overhead)


def _by_clusters(
    solver: Solver, cross: Covariance, prior: Tensor, clusters: _Clusters, pending: list[Cluster], overhead: float
) -> Tensor:
    result, orders, queries = torch.empty_like(prior), _ORDERS[clusters.dimension], len(prior)
    seconds, tolerance = overhead + clusters.seconds(pending, orders[0]), settings.summation_tolerance.value()
    require_time(seconds, f"Computing {queries:,} variances", "Ask for fewer, or only for the mean")
    direct = []
    with shown(seconds, "Computing variances") as advance:
        for order in orders:
            failed = []
            for (rows, near), explained, coarser in clusters.explain(pending, order):
                result[rows], variances = explained, prior[rows]
                left = (variances - explained).abs() + LEAST_VARIANCE * variances
                error = (explained - coarser).abs().max()  # On any one row, the two may agree by chance.
                wrong = rows[~(_MARGIN * error <= tolerance * left)]
                advance((len(rows) - len(wrong)) / queries)
                if order != orders[-1] and len(wrong) > 2 * orders[-1] ** clusters.dimension:
                    failed.append((wrong, near))
                else:
                    direct.append(wrong)
            pending = failed
    if len(rows := torch.cat(direct)):
        part = cross._select(rows, EVERYTHING)
        result[rows] = solver.cross_inv_quad_diagonal(part, part)
    return result


class _Clusters:
    def __init__(self, solver: CholeskySolver, cross: Covariance, form: LocalForm) -> None:
        self._solver, self._cross, self._form = solver, cross, form
        self._left, self.dimension = explicit_once(form.left), form.first.shape[-1]
        self._low, self._high = _extents(form.left, form.first)

    def split(self, size: float) -> list[Cluster]:
        """Clusters of at most this size, from halving along the longest side in lengthscales."""
        centres = ((self._low + self._high) / self._form.units[0]).nan_to_num(0, 0, 0).mT.contiguous()
        lows, highs = zip(*(_extents(*side) for side in self._form.rights), strict=True)
        low, high = reduce(torch.minimum, lows), reduce(torch.maximum, highs)

        def halved(rows: Tensor, places: Tensor) -> Iterator[Tensor]:
            if len(rows) <= size:
                yield rows.sort().values
                return
            least, most = places.aminmax(dim=-1)
            for half in places[(most - least).argmax()].argsort(stable=True).chunk(2):
                yield from halved(rows[half], places[:, half])

        clusters = []
        for rows in halved(torch.arange(len(self._low), device=low.device), centres):
            first, last = self._box(rows)
            gap = _GAP * reduce(
                torch.maximum, (unit * ((last - first) / unit).nan_to_num().max() for unit in self._form.units)
            )
            clusters.append((rows, ((high >= first - gap) & (low <= last + gap)).all(-1).nonzero().squeeze(-1)))
        return clusters

    def _box(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._low[rows].amin(0), self._high[rows].amax(0)

    def seconds(self, clusters: list[Cluster], order: int) -> float:
        rates, observed, nodes = rates_on(self._cross.device), self._cross.shape[-1], order**self.dimension
        operations = sum(
            2 * nodes * observed**2 + 4 * (len(rows) + observed) * (nodes + len(near)) ** 2 for rows, near in clusters
        )
        share = sum(len(rows) * len(near) for rows, near in clusters) / self._cross.shape.numel()
        return rates.flop * (operations + observed**3) + share * self._cross.own_cost.dense

    def _interpolation(self, rows: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """Some of these rows, and the Φ that interpolates polynomials from them.

        For the rows' moments V = P L U, they are the pivots (discrete Leja points), and Φ = P L L₁⁻¹.
        """
        matrix, used = compacted(take_rows(self._left, rows))
        low, high = self._box(rows)
        basis = chebyshev.lagrange(((self._form.first[used] - low) / (high - low)).nan_to_num(), [order] * len(low))
        factors, swaps, _ = torch.linalg.lu_factor_ex(multiply(matrix, basis.mT))
        places = list(range(len(rows)))
        for place, swap in enumerate(swaps.tolist()):
            places[place], places[swap - 1] = places[swap - 1], places[place]
        pivots, count = rows.new_tensor(places), len(swaps)
        lower = factors[:, :count].tril(-1).fill_diagonal_(1)
        weights = torch.linalg.solve_triangular(lower[:count], lower, upper=False, left=False, unitriangular=True)
        return rows[pivots[:count]], weights[pivots.argsort()]

    def explain(self, clusters: list[Cluster], order: int) -> Iterator[tuple[Cluster, Tensor, Tensor]]:
        """Each cluster with its explained variances at this order, and at a lower one."""
        if not clusters:
            return
        cross, whiten, observed = self._cross, self._solver.whiten, self._cross.shape[-1]
        inverse_root = whiten(torch.eye(observed, dtype=cross.dtype, device=cross.device))

        def explain_one(job: tuple[Cluster, list[tuple[Tensor, Tensor]], Tensor]) -> tuple[Cluster, Tensor, Tensor]:
            (rows, near), interpolations, whole = job
            nearby, results = cross._select(rows, near).to_dense(), []
            fars = whiten(whole.index_fill(1, near, 0).mT).split([len(picks) for picks, _ in interpolations], -1)
            for far, (_, weights) in zip(fars, interpolations, strict=True):
                triangle = torch.linalg.qr(torch.cat([far, inverse_root[:, near]], -1), mode="r").R
                results.append((torch.cat([weights, nearby], -1) @ triangle.mT).square_().sum(-1))
            return job[0], results[0], results[1]

        # Whole rows of X take a pass over every observed point, so those of many clusters are formed together.
        entries = order**self.dimension * (observed + max(len(rows) for rows, _ in clusters))
        for span in memory.spans(len(clusters), memory.small_share(entries // 2, on=cross.device)):
            group = clusters[span]
            plans = [[self._interpolation(rows, each) for each in (order, order - 1)] for rows, _ in group]
            wanted = [torch.cat([picks for picks, _ in plan]) for plan in plans]
            wholes = cross._select(torch.cat(wanted), EVERYTHING).to_dense().split(list(map(len, wanted)))
            yield from parallel.each(explain_one, list(zip(group, plans, wholes, strict=True)), cross.device)


def _extents(matrix: LinearOperator, points: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper corners of the points that each row reads. An empty row has an empty box."""
    pattern = explicit_once(matrix).pattern
    values, places = points[pattern.columns], pattern.rows.unsqueeze(-1).expand(-1, points.shape[-1])
    low, high = (
        points.new_full((pattern.shape[0], points.shape[-1]), start).scatter_reduce_(0, places, values, how)
        for start, how in ((torch.inf, "amin"), (-torch.inf, "amax"))
    )
    return low, high
