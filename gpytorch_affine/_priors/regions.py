"""How many nodes each region gets, and what stands in for more where it is too many lengthscales wide for them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._matrices.sparse import Identity, Sparse
from .._routes.tiles.radial import Radial
from .._routes.traits import Leaf
from .._support import parallel
from ..maps._bisection import NODES_IN_A_PIECE, Pieces
from ..maps._functionals import Functionals
from ..maps._overlay import Regions
from ..maps._quadrature import rule

# The variance of a rule's error: over a region, as a share of that of f about its mean; over a piece, of the mean's.
_TOLERANCE, _PIECE_TOLERANCE = 1e-3, 0.03
_FEWEST_HALVINGS, _MOST_HALVINGS = 2, 10
_REACH = 12  # Lengthscales, past which a radial kernel is negligible.
_USUAL_NODES, _SPARE_NODES = 64, 4096  # The budget: so many for each region, and so many more to share.


@torch.no_grad()
def nodes_needed(regions: Regions, variances: Callable[[Functionals], Tensor]) -> Tensor:
    """The (P,) numbers of nodes for the regions' means under a prior, within a budget that the largest share.

    The errors of a region's n pieces are about independent, so that of its mean has 1 / n of the variance of theirs.
    """
    areas = (regions.upper - regions.lower).prod(-1)
    sizes = (areas.max() / areas).log2().round().long().clamp_max(64)  # In halvings of the largest.
    errors, of_means, within = _on_squares(regions, variances, int(sizes.max()) + _MOST_HALVINGS + 1)
    halvings = torch.arange(_FEWEST_HALVINGS, _MOST_HALVINGS + 1, device=sizes.device)
    pieces = sizes.unsqueeze(-1) + halvings
    allowed = torch.minimum(_TOLERANCE * within[sizes, None] * 2**halvings, _PIECE_TOLERANCE * of_means[pieces])
    is_too_coarse = errors[pieces] > allowed + 1e-12 * of_means[pieces]  # The last is for rounding error.
    wanted = NODES_IN_A_PIECE * 2.0 ** (_FEWEST_HALVINGS + is_too_coarse[:, :-1].sum(-1))
    caps = wanted.unique()
    is_affordable = wanted.minimum(caps.unsqueeze(-1)).sum(-1) <= _USUAL_NODES * len(wanted) + _SPARE_NODES
    return wanted.clamp_max(
        caps[is_affordable].max() if is_affordable.any() else _USUAL_NODES + _SPARE_NODES / len(wanted)
    )


def _on_squares(regions: Regions, variances: Callable[[Functionals], Tensor], count: int) -> tuple[Tensor, ...]:
    """Var(Q′f − Qf), Var Q′f and Var(Q′f − f(corner)) on squares whose area halves from that of the largest region.

    Q is the rule of 2 × 2 nodes, and Q′ that of 4 × 4. The squares lie in the middle of that region.
    """
    widths = regions.upper - regions.lower
    largest = widths.prod(-1).argmax()
    centre = (regions.lower[largest] + regions.upper[largest]) / 2
    halves = widths[largest].prod().sqrt() / 2 / math.sqrt(2) ** torch.arange(count, device=centre.device).unsqueeze(-1)
    lower, upper = (centre - halves).repeat(3, 1), torch.cat([centre + halves, centre + halves, centre - halves])
    nodes, weights = rule(lower, upper, lower.new_tensor([[2, 2], [4, 4], [1, 1]]).long().repeat_interleave(count, 0))
    if regions.shapes.on_sphere:
        nodes[:, 1].clamp_(-90, 90)
    rows = torch.arange(3 * count, device=centre.device)
    others, signs = rows[rows // count != 1], torch.ones_like(rows, dtype=torch.float64)
    entries = torch.cat([rows, others]), torch.cat([count + rows % count, others]), torch.cat([signs, -signs[others]])
    part = regions.part_on(nodes, Sparse.from_entries(*entries, (3 * count, 3 * count)).times_sparse(weights))
    with parallel.alone():
        found = variances(Functionals((part,), nodes.new_zeros(3 * count)))
    return found.reshape(-1, 3, count).nan_to_num().amax(0).unbind()


def sparse_node_factors(leaf: Leaf, regions: Regions, cells: Pieces, counts: Tensor) -> Tensor | None:
    """For cells with these (C,) numbers of nodes, factors that give the rules' means their true variance, or None.

    Nodes that are lengthscales apart are nearly independent, so a rule overstates the variance of a wide cell's mean.
    In lengthscales, with nodes h apart, the factor is √(∫ k g dx / (h² Σⱼ k(h j) g(h j))) over the square lattice,
    where g(r) = exp(−4 r / (π side)) is about the share of pairs at distance r that stay in the cell.
    """
    if not (leaf.radial and leaf.even) or leaf.batch_shape:
        return None
    like = regions.lower
    centres, areas = like.new_tensor(cells.centroids), like.new_tensor(cells.areas)
    steps = 1e-3 * areas.sqrt().view(-1, 1, 1) * like.new_tensor([[0, 0], [1, 0], [0, 1]])
    corners = (centres.unsqueeze(1) + steps * torch.where(centres > 0, -1, 1).unsqueeze(1)).flatten(0, 1)
    corners = regions.part_on(corners, Identity.of(len(corners), corners)).points.unflatten(0, (-1, 3))
    u, v = (1e3 * (corners[:, 1:] - corners[:, :1]) / leaf.kernel.lengthscale).unbind(1)
    squared_areas = u.square().sum(-1) * v.square().sum(-1) - (u * v).sum(-1).square()
    wide = ((squared_areas > counts**2) & (counts > 0)).nonzero().squeeze(-1)
    if not len(wide):
        return None
    sides = squared_areas[wide, None] ** 0.25
    spacings, formula = sides / counts[wide, None].sqrt(), Radial(leaf.smoothness or 0, torch.Size())

    def weighted_kernel(distances: Tensor) -> Tensor:
        values = formula.block(distances.reshape(-1, 1), like.new_zeros(1, 1), like.new_ones(1, 1))
        return values.view(distances.shape) * torch.exp(-4 / math.pi * distances / sides)

    radii, weights = rule(like.new_zeros(1, 1), like.new_full((1, 1), _REACH), like.new_full((1, 1), 32).long())
    integrals = 2 * math.pi * _REACH * (weighted_kernel(radii.mT) * radii.mT * weights.values).sum(-1)
    lattice = torch.arange(-_REACH, _REACH + 1).to(like)
    distances, repeats = torch.hypot(lattice, lattice.unsqueeze(-1)).unique(return_counts=True)
    sums = (spacings.square() * weighted_kernel(spacings * distances) * repeats).sum(-1)
    # Up to one lengthscale apart, nodes resolve the kernel. The factor sets in smoothly from there.
    onset = ((spacings.squeeze(-1) - 1).clamp(0, 1) * math.pi / 2).sin().square()
    return torch.ones_like(areas).index_put((wide,), (integrals / sums) ** (onset / 2))
