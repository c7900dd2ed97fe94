"""A kernel k₁(x₁, x₁′) k₂(x₂, x₂′) on the rows of ``maps.outer``: (A₁ K₁ B₁ᵀ) ⊗ (A₂ K₂ B₂ᵀ).

Each factor is an ordinary covariance, which takes its own route and its own quadrature rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpytorch.kernels import ConstantKernel, Kernel, ProductKernel, RBFKernel
from torch import Tensor

from .._covariances.algebra import Sum, transformed
from .._covariances.base import Covariance
from .._covariances.outer import OuterCovariance, RowwiseKronecker
from .._kernels.factors import factor_kernels
from .._matrices.algebra import outer_split
from .._routes.places import places_of_products
from .._routes.tiles.evaluate import evaluate
from .._support.cost import rates_on
from ..maps._functionals import FunctionalPart, Functionals
from ..maps._products import Factored, factor_boxes, factored, is_cut_at
from ..maps._quadrature import QuadratureError
from .amplitudes import with_amplitudes_outside
from .integrals import Nodes, Variances
from .outputs import OutputSelection
from .remembered import remembered_nodes
from .terms import CovarianceTerm, KernelTerm, both, flatten_kernel, kernel_terms, pull_back, total_covariance

_MOST_LEVELS = 6
_FEWEST_IN_TABLE, _LONGEST_LIST = 2000, 2048


class Piece(NamedTuple):
    """A summand of some rows, and for each of the two factors the rows of each of its terms, on nodes."""

    factored: Factored
    rows: list[list[Functionals]]


class Factors(NamedTuple):
    """The terms of a kernel on the coordinates before ``split``, and those of a kernel on the rest."""

    split: int
    terms: tuple[list[KernelTerm], list[KernelTerm]]

    def pieces(self, rows: Functionals) -> list[Piece]:
        rule = rows.rule if isinstance(rows, _WithRule) else _Rule()
        found = (each for part in rows.parts for each in factored(part, self.split))
        return [Piece(each, [self._on_nodes(each, side, rule) for side in (0, 1)]) for each in found]

    def _on_nodes(self, summand: Factored, side: int, rule: _Rule) -> list[Functionals]:
        def on_nodes(term: KernelTerm, selection: OutputSelection) -> Functionals:
            if not CovarianceTerm(term, selection, selection).has_boxes:
                return selection.rows
            if rule.beside is None:
                choose = partial(_on_nodes, term, selection.rows, None, rule)
                return remembered_nodes(term.leaf, selection.rows, rule.level, choose)
            (observed,) = pull_back([term], factored(rule.beside, self.split)[0].factors[side])
            return _on_nodes(term, selection.rows, term.nodes(observed.rows), rule)

        return list(map(on_nodes, self.terms[side], pull_back(self.terms[side], summand.factors[side])))

    def parts(self, side: int, left: list[Functionals], right: list[Functionals]) -> list[CovarianceTerm]:
        """The terms of one factor's covariance, from the rows of each."""
        terms = zip(self.terms[side], left, right, strict=True)
        return [CovarianceTerm(term, *both(OutputSelection, *rows)) for term, *rows in terms]

    def covariance(self, side: int, left: list[Functionals], right: list[Functionals]) -> Covariance:
        """One factor's covariance. It is exact, since no solver would see an approximation in it to judge that."""
        return total_covariance(self.parts(side, left, right)).approximated(0.0)


def _on_nodes(term: KernelTerm, rows: Functionals, beside: Nodes | None, rule: _Rule) -> Functionals:
    return term.nodes(rows, beside).rows(rule.level, rule.shared_level)


@dataclass(frozen=True, eq=False)
class SeparableTerm(KernelTerm):
    """A term whose leaf may be a product over two groups of coordinates. Without an outer product it is as any term."""

    def factors(self, *sides: Functionals) -> Factors | None:
        """The leaf's factors, if they are those of an outer product among these rows."""
        parts = [part for rows in sides for part in rows.parts if outer_split(part.matrix)]
        if not parts and type(self.leaf.kernel) is ProductKernel:
            parts = _tables(sides)
        if not parts or self.leaf.batch_shape or self.leaf.stateful:
            return None
        parts = list(filter(factor_boxes, parts)) or parts
        for split in range(1, sides[0].dimension):
            kernels = factor_kernels(self.leaf.kernel, split, sides[0].dimension)
            if kernels and any(is_cut_at(split, part) for part in parts):
                first, second = map(flatten_kernel, kernels)
                is_plain = all(term.weights is None and not term.transforms for term in first + second)
                return Factors(split, (first, second)) if is_plain else None
        return None

    def between(self, left: Functionals, right: Functionals) -> Covariance:
        if (factors := self.factors(left, right)) is None:
            return super().between(left, right)
        firsts, seconds = both(factors.pieces, left, right)
        return self.scaled(Sum.of(*(self._block(factors, first, second) for first in firsts for second in seconds)))

    def _block(self, factors: Factors, left: Piece, right: Piece) -> Covariance:
        ours, theirs = left.factored, right.factored
        if not ours.is_product and not theirs.is_product:
            return KernelTerm(self.leaf).between(*both(Factored.rows, ours, theirs))
        if not theirs.is_product:
            return self._block(factors, right, left).mT
        first, second = (factors.covariance(side, left.rows[side], right.rows[side]) for side in (0, 1))
        if ours.is_product:
            kernel, lookups = partial(evaluate, self.leaf.kernel, selected=True), 2 * rates_on(first.device).lookup
            places = places_of_products(kernel, ours.factors, theirs.factors, lookups)
            return transformed(ours.outer, OuterCovariance(first, second, places=places), theirs.outer)
        return transformed(ours.outer, RowwiseKronecker(first.to_dense(), second.to_dense()), theirs.outer)

    def nodes(self, rows: Functionals, beside: Nodes | None = None) -> Nodes:
        if any(map(factor_boxes, rows.parts)) and self.factors(rows):
            return _FactorNodes(rows, self.variances, beside)
        return super().nodes(rows, beside)


@kernel_terms.register(ConstantKernel)
@kernel_terms.register(ProductKernel)
@kernel_terms.register(RBFKernel)
def _(kernel: Kernel) -> list[KernelTerm]:
    terms = kernel_terms.dispatch(Kernel)(kernel)
    if not terms[0].leaf.stateful and (term := with_amplitudes_outside(kernel)):
        return [term]
    is_stock = type(kernel) in (ConstantKernel, ProductKernel, RBFKernel)
    return [SeparableTerm(term.leaf) for term in terms] if is_stock else terms


def _tables(sides: Sequence[Functionals]) -> list[FunctionalPart]:
    """The parts that are tables, unless many rows would lose their neighbours, or many other points be paired."""
    parts = [part for rows in sides for part in rows.parts]
    tables = list(filter(_is_table, parts)) if min(map(len, sides)) <= 2 * _LONGEST_LIST else []
    others = (part for part in parts if part not in tables and isinstance(part.support, Tensor))
    return tables if tables and all(part.matrix.shape[-1] <= 2 * _LONGEST_LIST for part in others) else []


def _is_table(part: FunctionalPart) -> bool:
    """Whether many plain points are all pairs from two short lists, as in a table of stations by days."""
    points = part.support
    if not isinstance(points, Tensor) or points.dim() > 2 or len(points) < _FEWEST_IN_TABLE or part.boxes is not None:
        return False
    summands = (each for split in range(1, points.shape[-1]) for each in factored(part, split) if each.is_product)
    return any(all(1 < len(factor) <= _LONGEST_LIST for factor in each.factors) for each in summands)


class _Rule(NamedTuple):
    """The arguments of ``Nodes.rows``, and the observed part whose cells a query's boxes may share."""

    level: int = 0
    shared_level: int = 0
    beside: FunctionalPart | None = None


@dataclass(frozen=True, eq=False)
class _WithRule(Functionals):
    """Rows whose only boxes are those of factors, which each term of a factor will put on nodes by this rule."""

    rule: _Rule

    @property
    def has_boxes(self) -> bool:
        return False


class _FactorNodes(Nodes):
    """``Nodes`` that leaves the boxes of outer products to their factors, and so never joins the two sets of nodes."""

    def __init__(self, rows: Functionals, variances: Variances, beside: Nodes | None) -> None:
        self._products: tuple[FunctionalPart, ...] = tuple(filter(factor_boxes, rows.parts))
        self._observed = beside._products[0] if isinstance(beside, _FactorNodes) else None
        others = tuple(part for part in rows.parts if part not in self._products)
        super().__init__(replace(rows, parts=others), variances, beside)

    def rows(self, level: int = 0, shared_level: int = 0, faces: Sequence[Tensor] = ()) -> Functionals:
        if level > _MOST_LEVELS:
            raise QuadratureError(
                "The posterior is too sharp for any affordable rule over the boxes in `maps.outer`. Use smaller boxes, "
                "a smoother kernel or more noise, or accept a fixed rule with `maps.boxes(..., nodes=...)`."
            )
        others = super().rows(level, shared_level, faces)
        return _WithRule((*self._products, *others.parts), others.offset, _Rule(level, shared_level, self._observed))
