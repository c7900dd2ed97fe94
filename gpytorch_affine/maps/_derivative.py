"""Exact partial derivatives of f."""

from collections.abc import Mapping
from typing import Any

from .._support.arrays import as_tensor
from .._support.derivatives import Order
from ._functionals import Functionals
from ._map import AffineMap


def derivative(points: Any, order: Any, *, output: int | None = None) -> AffineMap:
    """The exact partial derivative ∂^α f at each point. Sums of multiples give any linear differential operator.

    The kernel must be smooth enough: a Matérn of order ν has derivatives of total order below ν. The default kernel is
    made so for the derivatives that are observed.

    Args:
        points: (N, D) coordinates, N coordinates on a line, or a ``Grid``.
        order: α, how many times to differentiate along each coordinate, such as ``(2, 0)``. On a line it may be a
            number, and for named coordinates a dict, such as ``{"x": 2}``.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> inside = [[0.2, 0.5], [0.7, 0.5]]
    >>> laplacian = derivative(inside, (2, 0)) + derivative(inside, (0, 2))
    >>> len(laplacian)
    2
    """
    if isinstance(points, AffineMap):
        raise TypeError(
            "maps.derivative got a map; expected points or a Grid. For a derivative of a derivative, add the orders: "
            "`maps.derivative(points, 2)`, or `(1, 1)` for a mixed one. To combine its rows, use `B @ derivative`."
        )
    values = AffineMap(points, output=output)
    return values._row_for_row(_differentiated, order=_checked(order, values))


def _differentiated(source: Functionals, order: Order) -> Functionals:
    return source.derived(order)


def _checked(order: Any, values: AffineMap) -> Order:
    given, names = order, values.layout.names
    if isinstance(order, Mapping):
        if not set(order) <= set(names):
            raise ValueError(
                f"order is {given!r}, but the points' coordinates are {list(names) or 'unnamed'}; expected their "
                "names, or a tuple with one order for each."
            )
        order = [order.get(name, 0) for name in names]
    numbers = None if order is None else as_tensor(order, "order").reshape(-1)
    if numbers is None or len(numbers) != values.dimension or not ((numbers >= 0) & (numbers % 1 == 0)).all():
        example = (1,) + (0,) * (values.dimension - 1)
        raise ValueError(
            f"order is {given!r}; expected a whole number of at least 0 for each of the {values.dimension} "
            f"coordinates, such as {example}."
        )
    return tuple(map(int, numbers))
