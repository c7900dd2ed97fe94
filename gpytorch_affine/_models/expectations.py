"""What a variational model needs to know of its likelihood."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import torch
from gpytorch import likelihoods
from torch import Tensor
from torch.distributions.constraints import Constraint, real

from .._covariances.algebra import Diagonal
from .._gpytorch.private import GaussianLikelihoodBase
from .._support.arrays import refuse_entries
from .likelihood import DataSetsLikelihood, check_noise, is_plain_gaussian, noise_of, own_terms
from .row_data import at_places, row_data

_PROBED_ROWS = 8


def data_sets(likelihood: Any, targets: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Each data set's likelihood and targets."""
    if not isinstance(likelihood, DataSetsLikelihood):
        return iter([(likelihood, targets)])
    return zip(likelihood.likelihoods, likelihood.split(targets), strict=True)


def is_gaussian(likelihood: Any) -> bool:
    parts = likelihood.likelihoods if isinstance(likelihood, DataSetsLikelihood) else [likelihood]
    return all(isinstance(part, GaussianLikelihoodBase) for part in parts)


@torch.no_grad()
def check_likelihood(likelihood: Any, targets: Tensor) -> list[tuple[str, ...]]:
    """Raise unless the bound is a sum over these targets, and each of them is possible.

    Return, for each data set, the names of its likelihood's arrays that look like ``row_data`` and are not.
    """
    shared = []
    for part, values in data_sets(likelihood, targets):
        if isinstance(part, GaussianLikelihoodBase):
            check_noise(part, values.shape)
            noise = noise_of(part, values.shape)
            if not isinstance(noise, Diagonal) or not (noise.variances > 0).all():
                raise ValueError(
                    "Got noise that is zero or correlated; a variational model expects independent noise of positive "
                    "variance. Use an ExactAffineGP."
                )
        elif not isinstance(part, likelihoods.Likelihood) or isinstance(part, likelihoods.SoftmaxLikelihood):
            raise TypeError(f"likelihood is {part!r}; expected a GPyTorch likelihood of one value at a time, or None.")
        shared.append(() if is_plain_gaussian(part) else _checked(part.to(values.device), values).shared)
    return shared


class _Rows(NamedTuple):
    """A user's likelihood of one data set's targets, evaluated at some of their flat places."""

    likelihood: Any
    targets: Tensor
    shared: tuple[str, ...]

    @property
    def present(self) -> Tensor:
        return (~self.targets.isnan()).flatten().nonzero().squeeze(-1)

    def given(self, latent: Tensor, places: Tensor) -> Any:
        """p(y | g) at these places."""
        return at_places(self.likelihood, self.targets.shape, places, self.shared).forward(latent)

    def log_prob(self, latent: Tensor, places: Tensor) -> Tensor:
        return self.given(latent, places).log_prob(self.targets.flatten()[places])

    def possible(self, places: Tensor) -> Tensor:
        """Those of the places whose targets the likelihood allows."""
        if isinstance(self.likelihood, GaussianLikelihoodBase) or not len(places):
            return places
        values = self.targets.flatten()[places]
        places = places[_support(self.given(0 * values, places)).check(values)]
        return places[self.log_prob(values.new_zeros(len(places)), places).isfinite()] if len(places) else places

    def is_separable(self) -> bool:
        """Whether some rows have the same terms alone as they have together."""
        width = self.targets.shape[1] if isinstance(self.likelihood, likelihoods.MultitaskGaussianLikelihood) else 1
        whole = ~self.targets.isnan().view(-1, width).any(-1)
        rows = torch.arange(self.targets.numel(), device=whole.device).view(-1, width)[whole]
        rows = self.possible(rows[:: len(rows) // _PROBED_ROWS + 1].flip(0).flatten()).view(-1, width)
        if not len(rows):
            return True
        together, alone = self._terms(rows.flatten()), torch.cat([self._terms(row) for row in rows])
        return together.shape == alone.shape == (rows.numel(),) and torch.allclose(together, alone, equal_nan=True)

    def _terms(self, places: Tensor) -> Tensor:
        zeros = self.targets.new_zeros(len(places), dtype=torch.float64)
        if type(self.likelihood).expected_log_prob is likelihoods.Likelihood.expected_log_prob:  # It would sample.
            return self.log_prob(zeros.to(self.targets), places)
        values = self.targets.flatten()[places].double()
        return own_terms(self.likelihood, self.targets.shape, places, values, zeros, zeros + 1e-12, False, self.shared)


def _support(distribution: Any) -> Constraint:
    """That of a distribution, which a user's own need not state."""
    try:
        return distribution.support or real
    except (AttributeError, NotImplementedError):
        return real


def _checked(likelihood: Any, targets: Tensor) -> _Rows:
    """The likelihood with the fewest ``shared`` arrays that make it a product over rows. Raises on a bad target."""
    names, failures = row_data(likelihood, targets.shape), []
    for shared in (each for count in range(len(names) + 1) for each in combinations(names, count)):
        rows = _Rows(likelihood, targets, shared)
        try:
            if rows.is_separable():
                break
        except (RuntimeError, ValueError, IndexError) as error:  # Arrays of the wrong length meet.
            failures.append(error)
    else:
        raise ValueError(
            f"The {type(likelihood).__name__} cannot be evaluated on some of the {len(targets)} rows alone"
            f"{f' ({failures[0]})' if failures else ''}; expected each target to depend on its own row. Hold any data "
            f"for each row as a buffer, array or Series of length {len(targets)}, in the order of the map's rows."
        ) from next(iter(failures), None)
    impossible = (~targets.isnan()).flatten().index_fill(0, rows.possible(rows.present), False)
    if impossible.any():
        support = _support(rows.given(targets.new_zeros(1), impossible.nonzero()[0]))
        advice = f"A {type(likelihood).__name__} expects values inside {support}, or NaN for a missing one"
        refuse_entries(impossible.view(targets.shape), "targets", "impossible", advice)
    return rows


@torch.no_grad()
def on_latent_scale(likelihood: Any, targets: Tensor, shared: list[tuple[str, ...]]) -> Tensor:
    """Roughly what A f + b would be, given these targets. ``shared`` is what ``check_likelihood`` returned."""
    sets = (_Rows(*each, own) for each, own in zip(data_sets(likelihood, targets), shared, strict=True))
    return torch.cat([_latent_guess(rows).flatten() for rows in sets]).view(targets.shape)


def _latent_guess(rows: _Rows) -> Tensor:
    """The targets through whichever common link makes them likeliest."""
    likelihood, targets, present = rows.likelihood, rows.targets.flatten(), rows.present
    if isinstance(likelihood, GaussianLikelihoodBase) or not len(present):
        return targets
    if isinstance(likelihood, likelihoods.BernoulliLikelihood):
        return 2 * targets - 1
    values = targets[present]

    def fits(guess: Tensor) -> Tensor:
        try:
            return rows.log_prob(guess.expand_as(values), present).nan_to_num(-math.inf)
        except ValueError:  # This link gives the distribution impossible parameters.
            return torch.full_like(values, -math.inf)

    guesses = [values, (values + 0.5).log(), values.logit(1e-3)]
    if set(row_data(likelihood, rows.targets.shape)) - set(rows.shared):  # Trials or exposures enter the link.
        guesses.append(_searched(fits, values))
    return targets.index_copy(0, present, max(guesses, key=lambda guess: float(fits(guess).sum())))


def _searched(fits: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """For each row, the log rate or log odds nearest to the pooled one that is within half a nat of the row's best.

    The best itself is infinite for a count of zero.
    """
    levels, best, totals = torch.arange(-16, 16.1, 0.5).to(like), torch.full_like(like, -math.inf), []
    for own in map(fits, levels):
        best = best.maximum(own)
        totals.append(own.sum())
    guess, pooled = torch.zeros_like(like), levels[torch.stack(totals).argmax()]
    for level in levels[(levels - pooled).abs().argsort(descending=True)]:
        guess = torch.where(fits(level) >= best - 0.5, level, guess)
    return guess
