"""The covariance of functionals that read derivatives of f."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._covariances.algebra import Sum
from .._covariances.base import Covariance
from .._kernels.anisotropic import is_stationary
from .._planning.routes import route_covariance
from .._routes.tiles.derivatives import by_autograd, derivative_block, is_in_closed_form
from .._routes.tiles.evaluate import LabelledKernel
from .._routes.traits import Leaf
from .._support.arrays import as_numpy
from .._support.derivatives import Order, leibniz
from ..maps._functionals import FunctionalPart, Functionals, joined

_FEW_POINTS = 512
_DIAGONAL_BLOCK = 128
_STEPS = 2.0 ** torch.arange(-26, 10, dtype=torch.float64)  # Those that are tried, as shares of the points' range.


class DerivativeKernel(LabelledKernel):
    """The kernel of f and its derivatives. An input is a point, and then a place in the list of ``orders``."""

    def __init__(self, base: Kernel, orders: list[Order]) -> None:
        super().__init__()
        self.base_kernel, self.orders = base, orders

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        firsts, row_places = self._by_order(x1)
        if diag:
            return _joined([self._variances(x, order) for order, x in firsts], -1, row_places)
        seconds, column_places = (firsts, row_places) if x2 is x1 else self._by_order(x2)
        blocks: list[list[Tensor]] = []
        for alpha, x in firsts:
            mirrored = [row[len(blocks)].mT for row in blocks] if x2 is x1 else []
            rest = (derivative_block(self.base_kernel, x, y, alpha, beta) for beta, y in seconds[len(mirrored) :])
            blocks.append([*mirrored, *rest])
        return _joined([_joined(row, -1, column_places, dims=2) for row in blocks], -2, row_places, dims=2)

    def _by_order(self, inputs: Tensor) -> tuple[list[tuple[Order, Tensor]], Tensor | None]:
        """Each order with its points, and where the inputs lie among those, or None if that is their own order."""
        if not inputs.shape[-2]:
            return [((), inputs[..., :-1])], None
        labels = inputs.detach().flatten(0, -2)[: inputs.shape[-2], -1]
        numbers, points, places = as_numpy(labels).astype(int), inputs[..., :-1], None
        if (np.diff(numbers) < 0).any():
            ranking = labels.argsort(stable=True)
            points, places = points[..., ranking, :], ranking.argsort()
        present, counts = np.unique(numbers, return_counts=True)
        groups = points.split(counts.tolist(), -2)
        return [(self.orders[number], x) for number, x in zip(present, groups, strict=True)], places

    def _variances(self, points: Tensor, order: Order) -> Tensor:
        def diagonal(x: Tensor) -> Tensor:
            return derivative_block(self.base_kernel, x, x, order, order).diagonal(dim1=-2, dim2=-1)

        if is_stationary(self.base_kernel):
            return diagonal(points[..., :1, :]) + torch.zeros_like(points[..., 0])
        return torch.cat(list(map(diagonal, points.split(_DIAGONAL_BLOCK, -2))), -1)


def _joined(blocks: list[Tensor], dim: int, places: Tensor | None, dims: int = 1) -> Tensor:
    """Blocks with ``dims`` dimensions beyond their batches, concatenated and then put in the order of ``places``."""
    batch_shape = torch.broadcast_shapes(*(block.shape[:-dims] for block in blocks))
    whole = (
        blocks[0] if len(blocks) == 1 else torch.cat([b.expand(*batch_shape, *b.shape[-dims:]) for b in blocks], dim)
    )
    return whole if places is None else whole.index_select(dim, places)


def covariance_of_derivatives(leaf: Leaf, left: Functionals, right: Functionals) -> Covariance:
    """L K Rᵀ where some parts read derivatives. Values of f, if they are most of the points, keep their own routes."""
    if leaf.stateful:
        raise ValueError(
            f"Got a derivative of a {type(leaf.kernel).__name__}, whose values depend on all the points of a call; "
            "expected a function of two points. Use the kernel inside it, or call `.eval()` on a network."
        )
    parts = (*left.parts, *right.parts)
    orders = sorted({part.order for part in parts})
    if not is_in_closed_form(leaf.kernel):
        for part in {part.order: part for part in parts if part.order and part.points.numel()}.values():
            _check_differentiable(leaf.kernel, part)
    derived = Leaf.of(DerivativeKernel(leaf.kernel, orders))

    def numbered(rows: Functionals) -> Functionals:
        def with_number(part: FunctionalPart) -> FunctionalPart:
            points = torch.nn.functional.pad(part.points, (0, 1), value=orders.index(part.order))
            return FunctionalPart(points, part.matrix)

        return replace(rows, parts=(joined(list(map(with_number, rows.parts))),))

    def between(first: Functionals, second: Functionals) -> Covariance:
        if not (first.has_derivatives or second.has_derivatives):
            return route_covariance(leaf, first, second)
        inputs = numbered(first)
        return route_covariance(derived, inputs, inputs if second is first else numbered(second))

    firsts = _split(left)
    seconds = firsts if right is left else _split(right)
    return Sum.of(*(between(first, second) for first in firsts for second in seconds))


def _split(rows: Functionals) -> list[Functionals]:
    """The parts that read f and those that read its derivatives, or all together unless the first are far larger."""
    kinds = [tuple(part for part in rows.parts if bool(part.order) == is_derived) for is_derived in (False, True)]
    values, derivatives = (sum(part.matrix.shape[-1] for part in parts) for parts in kinds)
    return [replace(rows, parts=parts) for parts in kinds if parts] if values > _FEW_POINTS + derivatives else [rows]


@torch.no_grad()
def _check_differentiable(kernel: Kernel, part: FunctionalPart) -> None:
    """Raise unless autograd's Var ∂^α f, at one point, is what difference quotients settle on as their step shrinks.

    At zero distance autograd gives a wrong number for a kernel that is too rough, and for one that takes a root of 0.
    """
    points, order = part.points.detach().flatten(0, -2), part.order
    point, size = points[:1], float((points - points[:1]).abs().max()) or float(points.abs().max()) or 1.0
    terms = list(leibniz(order))
    weights = point.new_tensor([count * (-1) ** sum(rest) for count, _, rest in terms])
    steps = size * _STEPS.to(point)
    stencils = point + steps[:, None, None] * point.new_tensor([first or [0] * len(order) for _, first, _ in terms])
    values = by_autograd(kernel, stencils.flatten(0, 1), stencils.flatten(0, 1), (), ())
    blocks = values.reshape(-1, *values.shape[-2:])[0].reshape(stencils.shape[:2] * 2).diagonal(dim1=0, dim2=2)
    variances = torch.einsum("i,ijs,j->s", weights, blocks, weights)
    is_sound = variances > 1e-11 * weights.square().sum() * blocks.abs().amax((0, 1))
    quotients = (variances / steps ** (2 * sum(order)))[is_sound].tolist()
    found = float(derivative_block(kernel, point, point, order, order).flatten()[0])
    settled = ((fine, abs(coarse - fine)) for fine, coarse in pairwise(quotients) if abs(coarse - fine) < 0.25 * fine)
    limit, error = next(settled, (math.inf, 0.0))
    # With hardly a sound quotient the derivative is zero, as a linear kernel's second is.
    if len(quotients) > 2 and not abs(found - limit) < 0.01 * limit + 2 * error:
        raise ValueError(
            f"Got a derivative of order {order} of a {type(kernel).__name__} that cannot be differentiated so often "
            f"at zero distance: autograd gives it the variance {found:.3g}, and finite differences {limit:.3g}. If the "
            "kernel is too rough, use RBFKernel, RQKernel or a MaternKernel with nu above the order. If it is smooth, "
            "build it from those, or from squared distances (`covar_dist(..., square_dist=True)`) with no root."
        )
