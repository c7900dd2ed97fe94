"""What a route is: one way to form and multiply by A K Bᵀ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

from .._covariances.base import Covariance
from .._support.cost import Cost
from ..maps._functionals import FunctionalPart
from .traits import Leaf

# The first four are traits of the `Leaf`. The next two say how many supports are grids. The last are of the kernel.
Requirement = Literal["stationary", "separable", "radial", "structured", "grids", "one grid", "batched", "unbatched"]


class Block(NamedTuple):
    """A K Bᵀ for one kernel between two supports. ``right is left`` if it is symmetric."""

    leaf: Leaf
    left: FunctionalPart
    right: FunctionalPart


class Route(ABC):
    """A way to compute a ``Block``. It is considered once it is listed in ``_planning/routes.py``.

    Attributes:
        name: What ``settings.covariance_route`` calls it.
        requires: What must hold of a block before the route is asked for its cost.
        is_exact: If not, what it builds must hold an exact route to give way to, and estimate its ``error``.
        is_lazy: If not, ``build`` itself takes much of its cost, so no other route holds it in reserve.
    """

    name: ClassVar[str]
    requires: ClassVar[frozenset[Requirement]] = frozenset()
    is_exact: ClassVar[bool] = True
    is_lazy: ClassVar[bool] = True

    @abstractmethod
    def cost(self, block: Block) -> Cost | None:
        """The cost of what ``build`` would return, whatever the hyperparameters. None if it does not apply."""

    @abstractmethod
    def build(self, block: Block) -> Covariance:
        """A K Bᵀ, lazy. Its ``routes()`` should hold this route's name."""

    def is_factorised(self, block: Block) -> bool:
        """Whether the result has a form that a solver inverts directly, which is worth more than cheaper products."""
        return False
