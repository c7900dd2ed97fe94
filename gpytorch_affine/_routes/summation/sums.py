"""A K Bᵀ, K v and their gradients, from the panels of a tree. Blocks of K are evaluated again for gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._support import memory, parallel
from ..._support.autograd import cut_from_graph, first_order
from ..._support.cost import shown
from ..tiles.kernel_matrix import KernelEvaluator
from ..tiles.loop import plus_transpose
from .links import add_to, gathered
from .moments import Tables
from .panels import Interactions, Panel
from .tree import Nodes, Orders, Tree

T = TypeVar("T")

_PANELS_AT_ONCE = 24  # Their results wait in memory until they are added up.


@dataclass(frozen=True)
class Summation:
    """One approximation of K, and the two patterns that it is summed between.

    Attributes:
        direct: Whether the pairs that are summed exactly are included. They have no share in the error.
        batches: Whether the kernel can be evaluated on a batch of points.
        origin: What to add to the nodes' offsets for the kernel.
        seconds: The expected time of one pass.
    """

    tree: Tree
    interactions: Interactions
    orders: Orders
    formula: KernelEvaluator
    batches: bool
    origin: Tensor | float
    direct: bool = True
    seconds: float = 0.0
    team: parallel.Team = parallel.ALONE

    def sandwich(self, left: Tensor, right: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """A K Bᵀ, from the values of A and B and the kernel's tensors."""
        return _Sandwich.apply(self, left, right, *tensors)

    def product(self, rhs: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """K rhs, if each pattern is one row that reads every point."""
        return _Product.apply(self, rhs, *tensors)

    def forms(self, vectors: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """Vᵀ K V without gradients, for a symmetric K. It takes half the work of K V, and no downward pass."""
        kernel, moments = partial(self._kernel, tensors), self.interactions.right.upward(vectors, self.orders)

        def share(panel: Panel) -> Tensor:
            fields = panel.zeros(vectors.shape[1], self.orders, vectors)
            panel.interact(kernel, moments, into=fields)
            return torch.tensordot(_at_targets(panel, moments), fields, ([0, 2], [0, 2]))

        half = sum((part for _, part in self._each(share)), vectors.new_zeros(vectors.shape[1], vectors.shape[1]))
        self.team.add_up_(half)
        return half + half.mT

    def _kernel(
        self, tensors: Sequence[Tensor], rows: Nodes, columns: Nodes, targets: Tensor, sources: Tensor
    ) -> Tensor:
        tree = self.tree
        first, second = (
            tree.targets.nodes(rows, targets, self.orders),
            tree.sources.nodes(columns, sources, self.orders),
        )
        first, second = first.add_(self.origin), second.add_(self.origin)
        if self.batches:
            return self.formula.block(first, second, *tensors)
        return torch.stack([self.formula.block(*pair, *tensors) for pair in zip(first, second, strict=True)])

    def _each(self, work: Callable[[Panel], T]) -> Iterator[tuple[Panel, T]]:
        panels = self.team.share(self.interactions.panels(self.orders, self.direct))
        device = self.tree.frame.origin.device
        with shown(self.seconds, "Evaluating the kernel") as advance:
            for span in memory.spans(
                len(panels), min(_PANELS_AT_ONCE, memory.small_share(memory.tile_size(device) ** 2))
            ):
                results = parallel.each(work, panels[span], device, self.formula.is_thread_safe)
                for panel, result in zip(panels[span], results, strict=True):
                    advance(1 / len(panels))
                    yield panel, result


def _tracked(ctx: Any, skipped: int) -> tuple[list[Tensor], list[Tensor]]:
    """The kernel's saved tensors, cut from their graph, and those among them that need gradients."""
    saved, needs = ctx.saved_tensors[skipped:], ctx.needs_input_grad[skipped + 1 :]
    tensors = cut_from_graph(saved)
    return tensors, [each for each, need in zip(tensors, needs, strict=True) if need]


def _with_totals(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(each, torch.zeros_like(each)) for each in tensors]


def _accumulate(totals: Sequence[tuple[Tensor, Tensor]], parts: Sequence[tuple[Tensor, Tensor]]) -> None:
    for (_, total), (_, part) in zip(totals, parts, strict=True):
        total += part


def _scatter(tables: Tables, parts: Sequence[tuple[Nodes, Tensor, Tensor]]) -> None:
    for kind, slots, values in parts:
        add_to(tables[kind], slots, values)


def _in_order(needs: Sequence[bool], totals: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor | None]:
    found = (total for _, total in totals)
    return [next(found) if need else None for need in needs]


class _Sandwich(torch.autograd.Function):
    """Each target box adds (its left moments) (its fields)ᵀ to the result."""

    @staticmethod
    def _moments(plan: Summation, left: Tensor, right: Tensor) -> tuple[Tables, Tables]:
        first = plan.interactions.left.upward(left.unsqueeze(-1), plan.orders)
        return first, first if plan.interactions.half else plan.interactions.right.upward(
            right.unsqueeze(-1), plan.orders
        )

    @staticmethod
    def forward(ctx: Any, plan: Summation, left: Tensor, right: Tensor, *tensors: Tensor) -> Tensor:
        ctx.plan, sides, kernel = plan, plan.interactions, partial(plan._kernel, tensors)
        ctx.save_for_backward(left, right, *tensors)
        ctx.moments = first, second = _Sandwich._moments(plan, left, right)

        def blocks(panel: Panel) -> list[tuple[Tensor, Tensor, Tensor]]:
            fields, own = panel.zeros(1, plan.orders, left), first[panel.kind]
            panel.interact(kernel, second, into=fields)
            return [
                (rows, columns, gathered(own, slots) @ gathered(fields, places).mT)
                for slots, places, rows, columns in panel.blocks(own.shape[-1])
            ]

        result = memory.empty((sides.left.rows, sides.right.rows), left).zero_()
        for _, parts in plan._each(blocks):
            for rows, columns, values in parts:
                result.view(-1).scatter_add_(0, _flat(rows, columns, result), values.flatten())
        plan.team.add_up_(result)
        return plus_transpose(result, result) if sides.half else result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (first, second), (tensors, wanted) = ctx.plan, ctx.moments, _tracked(ctx, 2)
        sides, kernel, (_, needs_left, needs_right, *needs) = (
            plan.interactions,
            partial(plan._kernel, tensors),
            ctx.needs_input_grad,
        )
        grad = plus_transpose(grad, memory.empty(grad.shape, grad)) if sides.half else grad.contiguous()

        def pull(panel: Panel) -> tuple[list, list, list]:
            weights, own, totals = panel.zeros(1, plan.orders, grad), first[panel.kind], _with_totals(wanted)
            fields, kept = torch.zeros_like(weights) if needs_left else None, []
            for slots, places, rows, columns in panel.blocks(own.shape[-1]):
                block = grad.view(-1).index_select(0, _flat(rows, columns, grad)).view(*rows.shape, -1)
                add_to(weights, places, block.mT @ gathered(own, slots))
                kept += [(slots, places, block)] if needs_left else []
            weights[-1] = 0
            to_right = panel.interact(
                kernel, second, into=fields, weights=weights, transposed=needs_right, gradients=totals
            )
            to_left = [(panel.kind, slots, block @ gathered(fields, places)) for slots, places, block in kept]
            return to_left, to_right, totals

        lefts, rights = (
            side.zeros(int(need), plan.orders) for side, need in ((sides.left, needs_left), (sides.right, needs_right))
        )
        totals = _with_totals(wanted)
        for _, (to_left, to_right, parts) in plan._each(pull):
            _scatter(lefts, to_left)
            _scatter(rights, to_right)
            _accumulate(totals, parts)
        left_grad = sides.left.downward(lefts, 1, plan.orders).squeeze(-1) if needs_left else None
        right_grad = sides.right.downward(rights, 1, plan.orders).squeeze(-1) if needs_right else None
        results = left_grad, right_grad, *_in_order(needs, totals)
        plan.team.add_up_(*(each for each in results if each is not None))
        return None, *results


def _flat(rows: Tensor, columns: Tensor, matrix: Tensor) -> Tensor:
    """The positions in a contiguous matrix of blocks with these (G, r) rows and (G, s) columns."""
    return ((rows * matrix.shape[1]).unsqueeze(-1) + columns.unsqueeze(-2)).flatten()


class _Product(torch.autograd.Function):
    """The fields of the moments of ``rhs``, interpolated to the targets."""

    @staticmethod
    def forward(ctx: Any, plan: Summation, rhs: Tensor, *tensors: Tensor) -> Tensor:
        ctx.plan, sides, kernel, vectors = plan, plan.interactions, partial(plan._kernel, tensors), rhs.shape[1]
        ctx.save_for_backward(rhs, *tensors)
        moments, results = sides.right.upward(rhs, plan.orders), sides.left.zeros(vectors, plan.orders)

        def fields_of(panel: Panel) -> list[tuple[Nodes, Tensor, Tensor]]:
            fields = panel.zeros(vectors, plan.orders, rhs)
            weights = _at_targets(panel, moments) if sides.half else None
            mirrored = panel.interact(kernel, moments, into=fields, weights=weights, transposed=sides.half)
            return [(panel.kind, panel.target_slots, fields[:-1]), *mirrored]

        for _, parts in plan._each(fields_of):
            _scatter(results, parts)
        result = sides.left.downward(results, vectors, plan.orders)
        plan.team.add_up_(result)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, rhs, (tensors, wanted) = ctx.plan, ctx.saved_tensors[0], _tracked(ctx, 1)
        sides, kernel, (_, needs_rhs, *needs) = plan.interactions, partial(plan._kernel, tensors), ctx.needs_input_grad
        vectors = grad.shape[1]
        if sides.half:  # gᵀ K v = gᵀ U v + vᵀ U g.
            grad, rhs = torch.cat([grad, rhs], 1), torch.cat([rhs, grad], 1)
        first, second = sides.left.upward(grad, plan.orders), sides.right.upward(rhs, plan.orders)

        def pull(panel: Panel) -> tuple[list, list]:
            totals, weights = _with_totals(wanted), _at_targets(panel, first)
            return panel.interact(kernel, second, weights=weights, transposed=transposed, gradients=totals), totals

        transposed = needs_rhs and not sides.half
        results, totals = sides.right.zeros(vectors * transposed, plan.orders), _with_totals(wanted)
        for _, (to_sources, parts) in plan._each(pull) if transposed or wanted else ():
            _scatter(results, to_sources)
            _accumulate(totals, parts)
        rhs_grad = sides.right.downward(results, vectors, plan.orders) if transposed else None
        grads = _in_order(needs, totals)
        plan.team.add_up_(*(each for each in (rhs_grad, *grads) if each is not None))
        if needs_rhs and sides.half:
            rhs_grad = plan.product(grad[:, :vectors], tensors)
        return None, rhs_grad, *grads


def _at_targets(panel: Panel, moments: Tables) -> Tensor:
    """The moments of a single row, in the slots of a panel's fields."""
    table = moments[panel.kind]
    return torch.cat([table.index_select(0, panel.target_slots), table[-1:]])
