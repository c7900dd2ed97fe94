"""The posterior of a trend's coefficients, with their names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import Any

from torch import Tensor

from .._gpytorch.distributions import Gaussian, MultiOutputGaussian
from .._support.arrays import as_numpy, tail_probability


class _Named:
    """Names, intervals and a table, for a Gaussian of shape (p,) or (p, outputs)."""

    mean: Any
    stddev: Any
    names: tuple[Hashable, ...] = ()
    output_names: Sequence[Hashable] | None = None

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each coefficient's central interval."""
        reach = -NormalDist().inv_cdf(tail_probability(level)) * self.stddev
        return self.mean - reach, self.mean + reach

    def to_pandas(self, level: float = 0.95) -> Any:
        """A DataFrame of ``mean``, ``std``, ``lower`` and ``upper``, indexed by name, and by output if several."""
        import pandas as pd

        index = pd.Index(self.names, name="coefficient", tupleize_cols=False)
        if isinstance(self, MultiOutputGaussian):
            outputs = self.output_names or range(self.num_tasks)
            index = pd.MultiIndex.from_product([index, outputs], names=["coefficient", "output"])
        columns = zip(("mean", "std", "lower", "upper"), (self.mean, self.stddev, *self.interval(level)), strict=True)
        return pd.DataFrame({name: as_numpy(values).ravel() for name, values in columns}, index)

    def __repr__(self) -> str:
        if not self.names or self.mean.shape[0] != len(self.names):
            return super().__repr__()
        rows = (each.detach().reshape(len(self.names), -1).tolist() for each in (self.mean, *self.interval()))
        lines = ["Coefficients (means and 95% intervals):"]
        for name, *values in zip(self.names, *rows, strict=True):
            shown = (f"{mean:.4g} ({lower:.4g} to {upper:.4g})" for mean, lower, upper in zip(*values, strict=True))
            lines.append(f"  {name}: {'; '.join(shown)}")
        return "\n".join(lines)


class Coefficients(_Named, Gaussian):
    """The Gaussian posterior of a trend's coefficients, with their ``names``."""


class MultiOutputCoefficients(_Named, MultiOutputGaussian):
    """The same for several outputs, of shape (p, outputs)."""


def named(posterior: Any, names: Sequence[Hashable], output_names: Sequence[Hashable] | None) -> Any:
    """The same Gaussian as ``Coefficients``."""
    kind = MultiOutputCoefficients if isinstance(posterior, MultiOutputGaussian) else Coefficients
    result = kind(posterior.mean, posterior.lazy_covariance_matrix)
    result.names, result.output_names = tuple(names), output_names
    return result
