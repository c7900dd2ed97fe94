"""A K Bᵀ, K v and their gradients, from the panels of a tree. Blocks of K are evaluated again for gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._support import memory, parallel
from ..._support.autograd import Function, cut_from_graph, first_order
from ..._support.cost import shown
from ..tiles.kernel_matrix import KernelEvaluator
from ..tiles.loop import plus_transpose
from .links import add_to, gathered, with_padding
from .moments import Tables
from .panels import Contribution, Interactions, Panel
from .tree import Nodes, Orders, Tree

T = TypeVar("T")
Totals = list[tuple[Tensor, Tensor]]  # Tensors, each with a sum of gradients to it.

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
            fields = panel.fields(kernel, moments, self.orders)
            return torch.tensordot(_at_targets(panel, moments), fields, ([0, 2], [0, 2]))

        half = sum(self._each(share), vectors.new_zeros(vectors.shape[1], vectors.shape[1]))
        self.team.add_up_(half)
        return half + half.mT

    def _kernel(
        self, tensors: Sequence[Tensor], rows: Nodes, columns: Nodes, targets: Tensor, sources: Tensor
    ) -> Tensor:
        first = self.tree.targets.nodes(rows, targets, self.orders).add_(self.origin)
        second = self.tree.sources.nodes(columns, sources, self.orders).add_(self.origin)
        if self.batches:
            return self.formula.block(first, second, *tensors)
        return torch.stack([self.formula.block(*pair, *tensors) for pair in zip(first, second, strict=True)])

    def _each(self, work: Callable[[Panel], T]) -> Iterator[T]:
        panels = self.team.share(self.interactions.panels(self.orders, self.direct))
        device = self.tree.frame.origin.device
        at_once = min(_PANELS_AT_ONCE, memory.small_share(memory.tile_size(device) ** 2, on=device))
        with shown(self.seconds, "Evaluating the kernel") as advance:
            for span in memory.spans(len(panels), at_once):
                # The workers end first, since the caller's own threads would compete with them.
                for result in list(parallel.each(work, panels[span], device, self.formula.is_thread_safe)):
                    advance(1 / len(panels))
                    yield result


class _KernelGradients:
    """The kernel's tensors in a backward pass, and the sums of their gradients over the panels."""

    def __init__(self, saved: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self.tensors, self._needs = cut_from_graph(saved), needs
        self.totals = self.zeros()

    def zeros(self) -> Totals:
        return [(each, torch.zeros_like(each)) for each, need in zip(self.tensors, self._needs, strict=True) if need]

    def add(self, parts: Totals) -> None:
        for (_, total), (_, part) in zip(self.totals, parts, strict=True):
            total += part

    def with_others(self, team: parallel.Team, *others: Tensor | None) -> list[Tensor | None]:
        """The gradients of other inputs and then of these tensors, added up over the ranks."""
        found = (total for _, total in self.totals)
        results = [*others, *(next(found) if need else None for need in self._needs)]
        team.add_up_(*(each for each in results if each is not None))
        return results


def _scatter(tables: Tables, parts: Sequence[Contribution]) -> None:
    for kind, slots, values in parts:
        add_to(tables[kind], slots, values)


class _Sandwich(Function):
    """Each target box adds (its left moments) (its fields)ᵀ to the result."""

    @staticmethod
    def forward(ctx: Any, plan: Summation, left: Tensor, right: Tensor, *tensors: Tensor) -> Tensor:
        sides, kernel = plan.interactions, partial(plan._kernel, tensors)
        first = sides.left.upward(left.unsqueeze(-1), plan.orders)
        second = first if sides.half else sides.right.upward(right.unsqueeze(-1), plan.orders)
        ctx.plan, ctx.moments = plan, (first, second)
        ctx.save_for_backward(*tensors)

        def blocks(panel: Panel) -> list[tuple[Tensor, Tensor, Tensor]]:
            own, fields = first[panel.kind], panel.fields(kernel, second, plan.orders)
            return [
                (rows, columns, gathered(own, slots) @ gathered(fields, places).mT)
                for slots, places, rows, columns in panel.blocks(own.shape[-1])
            ]

        result = memory.empty((sides.left.rows, sides.right.rows), left).zero_()
        for parts in plan._each(blocks):
            for rows, columns, values in parts:
                result.view(-1).scatter_add_(0, _flat(rows, columns, result), values.flatten())
        plan.team.add_up_(result)
        return plus_transpose(result, result) if sides.half else result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (first, second), (_, needs_left, needs_right, *needs) = ctx.plan, ctx.moments, ctx.needs_input_grad
        sides, gradients = plan.interactions, _KernelGradients(ctx.saved_tensors, needs)
        kernel = partial(plan._kernel, gradients.tensors)
        grad = plus_transpose(grad, memory.empty(grad.shape, grad)) if sides.half else grad.contiguous()

        def pull(panel: Panel) -> tuple[list[Contribution], list[Contribution], Totals]:
            own, weights, kept = first[panel.kind], panel.zeros(second, plan.orders), []
            for slots, places, rows, columns in panel.blocks(own.shape[-1]):
                block = grad.view(-1).index_select(0, _flat(rows, columns, grad)).view(*rows.shape, -1)
                add_to(weights, places, block.mT @ gathered(own, slots))
                if needs_left:
                    kept.append((slots, places, block))
            weights[-1].zero_()  # Padding has added to it.
            fields, totals = torch.zeros_like(weights), gradients.zeros()
            into = fields if needs_left else None
            to_right = panel.interact(kernel, second, weights, into=into, transposed=needs_right, gradients=totals)
            to_left = [(panel.kind, slots, block @ gathered(fields, places)) for slots, places, block in kept]
            return to_left, to_right, totals

        lefts, rights = sides.left.zeros(int(needs_left), plan.orders), sides.right.zeros(int(needs_right), plan.orders)
        for to_left, to_right, totals in plan._each(pull):
            _scatter(lefts, to_left)
            _scatter(rights, to_right)
            gradients.add(totals)
        left_grad = sides.left.downward(lefts, 1, plan.orders).squeeze(-1) if needs_left else None
        right_grad = sides.right.downward(rights, 1, plan.orders).squeeze(-1) if needs_right else None
        return None, *gradients.with_others(plan.team, left_grad, right_grad)


def _flat(rows: Tensor, columns: Tensor, matrix: Tensor) -> Tensor:
    """The positions in a contiguous matrix of blocks with these (G, r) rows and (G, s) columns."""
    return ((rows * matrix.shape[1]).unsqueeze(-1) + columns.unsqueeze(-2)).flatten()


class _Product(Function):
    """The fields of the moments of ``rhs``, interpolated to the targets."""

    @staticmethod
    def forward(ctx: Any, plan: Summation, rhs: Tensor, *tensors: Tensor) -> Tensor:
        ctx.plan, sides, kernel, vectors = plan, plan.interactions, partial(plan._kernel, tensors), rhs.shape[1]
        ctx.save_for_backward(rhs, *tensors)
        moments, results = sides.right.upward(rhs, plan.orders), sides.left.zeros(vectors, plan.orders)

        def fields_of(panel: Panel) -> list[Contribution]:
            fields = panel.zeros(moments, plan.orders)
            weights = _at_targets(panel, moments) if sides.half else fields
            mirrored = panel.interact(kernel, moments, weights, into=fields, transposed=sides.half)  # K v = U v + Uᵀ v.
            return [(panel.kind, panel.target_slots, fields[:-1]), *mirrored]

        for parts in plan._each(fields_of):
            _scatter(results, parts)
        result = sides.left.downward(results, vectors, plan.orders)
        plan.team.add_up_(result)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (rhs, *tensors), (_, needs_rhs, *needs) = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad
        sides, gradients, vectors = plan.interactions, _KernelGradients(tensors, needs), grad.shape[1]
        kernel, transposed = partial(plan._kernel, gradients.tensors), needs_rhs and not sides.half
        # gᵀ K v = gᵀ U v + vᵀ U g.
        left, right = (torch.cat([grad, rhs], 1), torch.cat([rhs, grad], 1)) if sides.half else (grad, rhs)
        first, second = sides.left.upward(left, plan.orders), sides.right.upward(right, plan.orders)

        def pull(panel: Panel) -> tuple[list[Contribution], Totals]:
            totals, weights = gradients.zeros(), _at_targets(panel, first)
            return panel.interact(kernel, second, weights, transposed=transposed, gradients=totals), totals

        results = sides.right.zeros(vectors * transposed, plan.orders)
        for to_sources, totals in plan._each(pull) if transposed or any(needs) else ():
            _scatter(results, to_sources)
            gradients.add(totals)
        rhs_grad = sides.right.downward(results, vectors, plan.orders) if transposed else None
        rhs_grad, *grads = gradients.with_others(plan.team, rhs_grad)
        return None, plan.product(grad, tensors) if needs_rhs and sides.half else rhs_grad, *grads


def _at_targets(panel: Panel, moments: Tables) -> Tensor:
    """The moments of a single row, in the slots of a panel's fields."""
    return with_padding(moments[panel.kind], panel.target_slots)
