"""``PositiveAffineGP``: totals or means of a field that cannot be negative."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._priors.outputs import with_every_output
from .._support.arrays import refuse_entries
from ..maps._map import AffineMap
from .base import check_unbatched, checked_data
from .data import output_columns
from .exposures import Exposures
from .likelihood import KnownNoiseLikelihood, check_noise, noise_of, parts_of
from .linearised import Data, Linearisation
from .log_link import LogLinkModel


class PositiveAffineGP(LogLinkModel):
    """Regression on targets = A exp f(points) + b + noise, as for population, rain or sales from totals or means.

    ``rate`` gives the posterior of the positive field exp f, or of maps of it. Calling the model gives that of f.

    Args:
        observed: What was measured. Weights and offsets must not be negative. For several data sets, pass lists here
            and as ``targets`` and ``noise``.
        targets: One value from 0 for each row, or (rows, outputs). NaN is a gap. A zero makes the rate exactly zero
            throughout its row, unless the row has a known noise above 0.
        kernel: The covariance of f. The default is as for ``ExactAffineGP``.
        mean: The mean of f. The default is a learned constant for each output, or zero if there is a trend.
        noise: None learns one variance for each output, in the targets' units. A number or a vector is known. With 0,
            the mean and every draw of ``rate`` keep the targets exactly.
        trend: Covariates of f, or any other trend, as for ``ExactAffineGP``.

    >>> from gpytorch_affine import fit, maps
    >>> model = PositiveAffineGP(maps.total([0.0, 1.0, 2.0, 3.0], [0, 0, 1, 1]), [8.0, 0.0], noise=0)
    >>> result = fit(model)
    >>> model.rate([0.0, 1.0, 2.0, 3.0]).mean.round(decimals=6).tolist()
    [4.0, 4.0, 0.0, 0.0]
    """

    def __init__(
        self,
        observed: Any,
        targets: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        noise: Any = None,
        trend: Any = None,
    ) -> None:
        self._columns = output_columns(targets)
        observed, targets, likelihood = checked_data(observed, targets, kernel, mean, noise, None)
        check_unbatched(kernel, mean)
        super().__init__()
        self.likelihood = likelihood.to(targets.device)
        self._set_up_with_level(observed, targets, kernel, mean, trend)

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        check_noise(self.likelihood, targets.shape)
        if not isinstance(noise_of(self.likelihood, targets.shape), Diagonal):
            raise ValueError("noise is a covariance matrix; expected one variance, or one for each row.")
        super()._check_data(observed, targets, outputs)
        with torch.no_grad():
            rows = with_every_output(observed.rows(targets.device), outputs)
            excess = targets.flatten() - rows.offset
            exposures, is_exact = Exposures(rows, ~excess.isnan()), self._variances(targets.shape) == 0
            is_zero = exposures.read_by(self._zero_rows(excess, targets.shape))
            sums = exposures.matrix @ (~is_zero).double()
        advice = "Expected at least the offset in an exact row: check the offset, or give the row some noise"
        refuse_entries((is_exact & (excess < 0)).view(targets.shape), "targets", "below the map's offset", advice)
        advice = "Expected some exposure that no zero covers: make one of them NaN, or give the zeros a known noise"
        lost = (excess > 0) & (sums == 0) & (is_exact | (rows.row_sums > 0))
        refuse_entries(lost.view(targets.shape), "targets", "positive where no rate can be", advice)

    def _zero_rows(self, excess: Tensor, shape: torch.Size) -> Tensor:
        # Noise would give exactly zero with probability zero, and a learned one would only shrink to fit such rows.
        parts = parts_of(self.likelihood, shape)
        is_known = [excess.new_full((own.numel(),), isinstance(part, KnownNoiseLikelihood)) for part, own in parts]
        return (excess == 0) & (torch.cat(is_known) * self._variances(shape) == 0)

    def _first_levels(self, excess: Tensor, sums: Tensor) -> Tensor:
        rates = (excess / sums)[(excess > 0) & (sums > 0)]
        return excess.where(~(excess <= 0), sums * (rates.min() / 2 if len(rates) else 1.0))

    def _variances(self, shape: torch.Size) -> Tensor:
        return noise_of(self.likelihood, shape).diagonal()

    def _noise(self, variances: Tensor, levels: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(levels), variances / levels / levels

    def _log_ratios(self, data: Data, about: Linearisation) -> Tensor:
        return -about.log_levels
