"""The evidence lower bound on some rows, summed over chunks of them and over ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._gpytorch.variational import divergence
from .._support import memory, parallel
from .._support.autograd import KnownGradients

# Takes the mean and covariance of the whitened inducing values, and returns some rows' expected log likelihood.
Expectation = Callable[[Tensor, Tensor], Tensor]

_CHUNK_ENTRIES = 2**21
_HELD_ENTRIES = 2**25


class Bound:
    """The bound at an ``InducedModel``'s current hyperparameters, as estimated from the rows at ``positions``.

    With ``reused``, what does not depend on the inducing values' distribution is kept, if it is small.
    """

    def __init__(self, model: Any, positions: Tensor, weight: float = 1.0, reused: bool = False) -> None:
        self._model, self._weight = model, weight
        self._team, self._tracked = parallel.current_team(), torch.is_grad_enabled()
        self._team.check_same(positions, model.train_targets[positions], *model.parameters())
        with parallel.alone():
            self._posterior = model._conditioned(detached=False)
        width = model._features_for_each_row() * self._posterior.conditioned.factor.shape[-1]
        # Gaps add nothing, and may read cells where the prior is not defined.
        gaps = model.train_targets[positions].isnan()
        positions = positions[~(gaps.all(-1) if gaps.dim() > 1 else gaps)]
        mine = positions.tensor_split(self._team.size)[self._team.rank]
        entries = min(_CHUNK_ENTRIES, memory.small_share(on=mine.device))
        self._chunks = [chunk for chunk in mine.split(max(1, int(entries / width))) if len(chunk)]
        self._holds = reused and len(mine) * width <= min(_HELD_ENTRIES, 4 * memory.small_share(on=mine.device))
        self._held: dict[int, Expectation] = {}

    def value(self, mean: Tensor, root: Tensor) -> Tensor:
        """The bound for whitened inducing values N(mean, root rootᵀ), with gradients to the model's parameters."""
        covariance = root @ root.mT
        if len(self._chunks) == 1 and self._team.size == 1:
            return self._weight * self._expectation(0)(mean, covariance) - divergence(mean, root)
        learned = [parameter for parameter in self._model.parameters() if parameter.requires_grad and self._tracked]
        total, *grads = self._summed(mean, covariance, learned)
        return KnownGradients.apply(total, grads, *learned) - divergence(mean, root)

    @torch.enable_grad()
    def slopes(self, mean: Tensor, root: Tensor, parameters: Sequence[Tensor] = ()) -> list[Tensor]:
        """The bound, then the expected log likelihood's gradients to the mean, the covariance and these parameters."""
        moments = [each.detach().requires_grad_() for each in (mean, root @ root.mT)]
        total, *grads = self._summed(moments[0], moments[1], [*moments, *parameters])
        return [total - divergence(mean, root).detach(), *grads]

    def _expectation(self, index: int) -> Expectation:
        if index in self._held:
            return self._held[index]
        with torch.set_grad_enabled(self._tracked):
            expectation = self._model._expectation(self._posterior, self._chunks[index])
        if self._holds:
            self._held[index] = expectation
        return expectation

    def _summed(self, mean: Tensor, covariance: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The weighted expectation and its gradients. Each chunk's are taken at once, so that one is held at a time."""
        sums, failure = [mean.new_zeros(()), *map(torch.zeros_like, inputs)], None
        try:
            with parallel.alone():
                for index in range(len(self._chunks)):
                    part = self._weight * self._expectation(index)(mean, covariance)
                    wanted = inputs and part.requires_grad
                    grads = torch.autograd.grad(part, inputs, retain_graph=True, allow_unused=True) if wanted else ()
                    for total, addend in zip(sums, (part.detach(), *grads), strict=False):
                        total += 0 if addend is None else addend
        except ValueError as error:  # `fit` goes on after one, so every rank must see it.
            failure = error
        failures = mean.new_tensor(float(failure is not None))
        self._team.add_up_(failures, *sums)
        if failures:
            raise failure or ValueError("The bound could not be evaluated on another rank's rows; see its error.")
        return sums
