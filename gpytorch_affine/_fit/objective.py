"""The loss that a search minimises."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from .._solvers.cg import NotConvergedError
from .._support import parallel
from .._support.arrays import as_numpy
from .._support.cost import TimeLimitError
from .._support.progress import Progress
from .coordinates import values_of
from .parameters import restore, state_of

# What parameters under which the data are impossible may raise.
IMPOSSIBLE = (ValueError, NotConvergedError, NanError, NotPSDError, torch.linalg.LinAlgError)


class Objective:
    """A negative log likelihood divided by ``count`` values, which records the best parameters that it is evaluated at.

    Ranks round differently, so each takes the first rank's parameters and loss.

    Attributes:
        best, lowest: The best state of ``parameters`` so far, and its loss.
        failure: The first error that made a loss infinite.
        fraction: How much of its ``portion`` of the progress bar, a start and a length, is full.
        precision: A descent may end once no coordinate's slope is over this many nats. With 0 it runs to the end.
    """

    def __init__(self, loss: Callable[[], Tensor], parameters: list[nn.Parameter], count: int, bar: Progress) -> None:
        self.loss, self.parameters, self.count, self.bar = loss, parameters, count, bar
        self.best, self.lowest, self._tally = state_of(parameters), math.inf, [0]
        self.failure: Exception | None = None
        self.fraction, self.portion = 0.0, (0.0, 1.0)
        self.precision, self.team = 0.0, parallel.current_team()

    @property
    def evaluations(self) -> int:
        return self._tally[0]

    def beside(self, loss: Callable[[], Tensor], count: int, parameters: list[nn.Parameter] | None = None) -> Objective:
        """Another loss in the same fit. The two count their evaluations together."""
        other = Objective(loss, parameters or self.parameters, count, self.bar)
        other._tally = self._tally
        return other

    @contextmanager
    def keeping_the_best(self) -> Iterator[None]:
        """On leaving, even by an interrupt, set the parameters to the best state so far."""
        try:
            yield
        finally:
            restore(self.parameters, self.best)

    @torch.no_grad()
    def without_gradients(self) -> float:
        return self().item()

    def anew(self) -> float:
        """The loss at the present parameters, which become the best so far, after the loss itself has changed."""
        self.lowest, self.failure = math.inf, None
        if not math.isfinite(self.without_gradients()):
            raise self.failure or ValueError("The likelihood is not finite at the best parameters that were found.")
        return self.lowest

    def from_first_rank(self, values: np.ndarray) -> np.ndarray:
        """The first rank's values, sent through the parameters' device."""
        message = torch.from_numpy(values).to(self.parameters[0].device)
        self.team.follow_(message)
        return as_numpy(message)

    def __call__(self) -> Tensor:
        """The loss at the model's parameters; infinite where they make the data impossible."""
        self._tally[0] += 1
        self.bar.update(self.portion[0] + self.portion[1] * self.fraction, f"evaluation {self.evaluations}")
        self.team.follow_(*map(values_of, self.parameters))
        try:
            loss = self.loss().nan_to_num(math.inf, math.inf, math.inf)
        except (parallel.MismatchError, TimeLimitError):
            raise
        except IMPOSSIBLE as error:  # As outside a prior's support.
            self.failure = self.failure or error
            loss = torch.tensor(math.inf, dtype=torch.float64)
        if self.team.size > 1 and self.parameters:
            loss = loss.to(self.parameters[0].device)
            shared = loss.detach() * (self.team.rank == 0) if loss.isfinite() else loss.detach().clone()
            self.team.add_up_(shared)  # It is infinite if it is so on any rank.
            loss.data = shared
        if loss.item() < self.lowest:
            self.best, self.lowest = state_of(self.parameters), loss.item()
        return loss
