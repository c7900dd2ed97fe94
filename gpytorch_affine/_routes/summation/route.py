"""The route, and the covariance that takes fast summation or an exact route, whichever serves."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from linear_operator import LinearOperator
from torch import Tensor

from ... import settings
from ..._covariances.algebra import Sandwich
from ..._covariances.alternatives import Alternatives
from ..._covariances.base import Covariance, S
from ..._covariances.structure import LocalForm
from ..._matrices.base import entry_count
from ..._matrices.sparse import Identity
from ..._support.cost import TYPICAL_VECTORS, Cost, rates_on
from ...maps._grid import Grid
from ..base import Block, Route
from ..tiles.any_kernel import tiled_route
from .geometry import Recent, kept_with
from .interpolated import GivesWay, InterpolatedKernel, InterpolationError, Options, summation_cost

# Where no solver judges the error, the kernel's accuracy is this share of `settings.summation_tolerance`.
_UNJUDGED = 1e-8
_FEWEST_POINTS = 12_000  # Fewer do not repay the checks.
_LONG_SERIES = 5000  # Rows on a line. Sums there are cheap at any accuracy, and spare a factorisation.
_WITH_CHECKS = 1.5  # The time of a sum and of judging its error, over that of the sum.
_CHECKS_IN_SPACE = 3.0  # The same for products in three dimensions, where a node more on each axis doubles the time.


class SummationRoute(Route):
    """Fast summation over a tree of boxes. ``exactly`` builds a block by the routes that it may give way to."""

    name, is_exact = "summation", False

    def __init__(self, exactly: Callable[[Block], Covariance]) -> None:
        self._exactly = exactly

    def _is_forced(self) -> bool:
        return settings.covariance_route.value() == self.name

    def cost(self, block: Block) -> Cost | None:
        leaf, left, right = block
        supports, dimension = (left.support, right.support), left.dimension
        is_series = dimension == 1 and right is left and left.matrix.shape[-2] >= _LONG_SERIES
        fewest = _LONG_SERIES if is_series else _FEWEST_POINTS
        if left.matrix.shape[-1] * right.matrix.shape[-1] < fewest**2 and not self._is_forced():
            return None
        if dimension > 3 or leaf.stateful or any(map(_has_gradients, supports)):
            return None
        batch = leaf.batch_shape.numel()
        return summation_cost(left.matrix, right.matrix, dimension, _options(block), tiled_route(leaf).effort, batch)

    def build(self, block: Block) -> Covariance:
        left, kernel, right = tiled_route(block.leaf).factors(block)
        exact, always = self._exactly(block), self._is_forced()
        seconds = math.inf if always else exact.own_cost.of_products(1, TYPICAL_VECTORS)
        options = replace(_options(block), seconds=seconds / (_CHECKS_IN_SPACE if kernel.first.shape[-1] == 3 else 1))
        return FastSummation(Sandwich(left, InterpolatedKernel(kernel, options=options), right), exact, always=always)


def _has_gradients(support: Grid | Tensor) -> bool:
    return any(each.requires_grad for each in (support.axes if isinstance(support, Grid) else [support]))


def _options(block: Block) -> Options:
    leaf, left, right = block
    grid, other = left.support, right.support
    steps = grid.steps if isinstance(grid, Grid) and isinstance(other, Grid) and grid == other else None
    return Options(
        accuracy=_UNJUDGED * settings.summation_tolerance.value(),
        stationary=leaf.stationary,
        steps=None if steps is None else tuple(steps.abs().tolist()),
        # A query's tree must not outlive the query.
        kept=kept_with(left.matrix) if right is left else Recent(),
    )


class FastSummation(Alternatives):
    """A K Bᵀ, as ``fast`` around an ``InterpolatedKernel`` and as ``exact``.

    Sandwiches and products take the first if it should be cheaper, or ``always``, unless it gives way. All else comes
    from the second.
    """

    def __init__(self, fast: Sandwich, exact: Covariance, *, always: bool) -> None:
        Covariance.__init__(self, fast, exact, always=always)
        assert isinstance(fast.inner, InterpolatedKernel)
        self.fast = self.for_dense = fast
        self._kernel = fast.inner
        self.exact = self.for_products = exact
        self.is_psd, self.is_fast, self._always = exact.is_psd, exact.is_fast, always
        self._was_formed_exactly = False

    def _fast_with(self, **options: Any) -> Sandwich:
        return Sandwich(self.fast.left, self._kernel.changed(**options), self.fast.right)

    def _pays(self, seconds: Callable[[Cost], float]) -> bool:
        """Whether fast summation is forced, or with its checks takes fewer of these seconds than the exact route."""
        return self._always or _WITH_CHECKS * seconds(self.fast.own_cost) < seconds(self.exact.own_cost)

    def _multiplies(self) -> bool:
        return self._pays(lambda cost: cost.of_products(1, TYPICAL_VECTORS))

    def _forms(self) -> bool:
        return self._pays(lambda cost: cost.dense)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        fast, exact = self.fast.cost(left, right), self.exact.cost(left, right)
        products = min(fast, exact, key=lambda cost: cost.of_products(1, TYPICAL_VECTORS))
        return fast if self._always else products._replace(dense=min(fast.dense, exact.dense))

    def routes(self) -> set[str]:
        return (self.fast if self._multiplies() else self.exact).routes()

    def when_formed(self) -> Covariance:
        return FastSummation(self.fast, self.exact, always=True) if self._forms() else self.exact.when_formed()

    def approximated(self, accuracy: float) -> Covariance:
        if not accuracy:
            return self.exact
        return FastSummation(self._fast_with(accuracy=accuracy), self.exact, always=self._always)

    def gridded(self) -> Covariance:
        gridded = self.fast.gridded() if self._multiplies() else self.fast
        return self if gridded is self.fast else gridded

    def error(self, formed: bool) -> Covariance | None:
        forms, kernel = formed and self._forms(), self._kernel
        if (formed and self._was_formed_exactly) or not (forms or self._multiplies()):
            return None
        options = replace(kernel.options, seconds=math.inf) if forms else kernel.options
        return Sandwich(self.fast.left, InterpolationError(kernel.exact, options=options), self.fast.right)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        seconds = math.inf if self._always else self.exact.cost(left, right).dense / _WITH_CHECKS
        if self.fast.cost(left, right).dense < seconds:
            with suppress(GivesWay):
                return self._fast_with(seconds=seconds).sandwich(left, right)
        self._was_formed_exactly |= isinstance(left, Identity) and isinstance(right, Identity)
        return self.exact.sandwich(left, right)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self._multiplies():
            with suppress(GivesWay):
                return self.fast._matmul(rhs)
        return self.exact._matmul(rhs)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """Exact, unless the rows are so long that the whole matrix is cheaper."""
        first, second = self.fast._composed(left, right)
        values = entry_count(first) * entry_count(second) / max(1, first.shape[-2])
        if self.fast.cost(left, right).dense < rates_on(self.device).kernel * values:
            return self.sandwich(left, right).diagonal(dim1=-2, dim2=-1).clone()
        return self.exact.sandwich_diagonal(left, right)

    def _diagonal(self) -> Tensor:
        everything = Identity.of(self.shape[-1], self)
        return self.sandwich_diagonal(everything, everything).expand(self.shape[:-1])

    def scaled_table(self, factor: Tensor) -> None:
        return None

    def structure(self, kind: type[S]) -> S | None:
        return self.fast.structure(kind) if kind is LocalForm else self.exact.structure(kind)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return self.exact.forms_rows_against(right)
