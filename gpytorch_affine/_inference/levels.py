"""Observed rows, solved again for each finer rule over their boxes that a query needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._covariances.base import Covariance
from .._planning.plan import Solvers
from .._priors.terms import CovarianceTerm
from .._solvers.base import System
from .._support.autograd import outside_inference_mode
from .observations import Observations
from .refinement import Moments, with_true_integrals

T = TypeVar("T")


class ObservationsByLevel:
    """Targets with covariance Σ ``parts`` + ``rest``, given the observations ``first`` on the coarsest rules."""

    def __init__(self, first: Observations, parts: list[CovarianceTerm], rest: Covariance, *data: Any) -> None:
        self._parts, self._rest, self._data, self._known = parts, rest, data, {0: first}
        self._with_gradients = torch.is_grad_enabled()

    @outside_inference_mode
    def at(self, level: int) -> Observations:
        if level not in self._known:
            with torch.set_grad_enabled(self._with_gradients):
                system = System.of(*(part.on_nodes(level).covariance() for part in self._parts), self._rest)
                self._known[level] = Observations(Solvers(system), *self._data)
        return self._known[level]

    def read(self, statistic: Callable[[Observations], T], moments: Callable[[T], Moments]) -> T:
        """Something that the observed rows alone decide."""
        return with_true_integrals(self._parts, lambda _, level: statistic(self.at(level)), moments, sides=["observed"])
