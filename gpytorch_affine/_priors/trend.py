"""The basis of a trend whose coefficients are integrated out."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from .._covariances.mixed import kron
from .._matrices.base import generic_vector
from .._matrices.gaps import evaluated_with_gaps, multiply_with_gaps
from .._support.arrays import as_tensor, listing, refuse_entries
from .._support.autograd import Promoting
from ..maps._functionals import FunctionalPart, Functionals
from ..maps._sphere import Sphere
from .covariates import Covariates
from .outputs import OutputSelection

TrendLike = str | Callable[[Tensor], Any]


@dataclass(frozen=True)
class LinearInSpace:
    """The basis of a linear trend on the sphere: 1 and a kernel's coordinates. Longitude itself would have a seam."""

    sphere: Sphere
    names: tuple[Hashable, ...]

    @staticmethod
    def of(sphere: Sphere, coordinates: Sequence[Hashable]) -> "LinearInSpace":
        return LinearInSpace(sphere, ("constant", *sphere.with_space("xyz", coordinates)))

    def __call__(self, points: Tensor) -> Tensor:
        return _at_points("linear", self.sphere.cartesian(points))


def trend_basis(trend: TrendLike, rows: Functionals, outputs: int | None, roughened: bool = False) -> Tensor:
    """H, the rows applied to each basis function, and for several outputs to each output: (rows, p × outputs)."""
    reading = OutputSelection.of(rows, outputs)

    def applied(term: FunctionalPart) -> Tensor:
        if not roughened and isinstance(trend, Covariates):
            return trend.applied_by(term)
        if not roughened:
            return term.applied_to(partial(_at_points, trend))
        values = _at_points(trend, term.points)
        return multiply_with_gaps(term.matrix, values * generic_vector(values.shape[-2], values).unsqueeze(-1))

    basis = reduce(torch.add, map(applied, reading.rows.parts))
    if outputs is None:
        return basis
    basis = kron(basis, torch.eye(outputs, dtype=basis.dtype, device=basis.device))
    return basis if reading.outer is None else multiply_with_gaps(reading.outer, basis)


def _at_points(trend: TrendLike, points: Tensor) -> Tensor:
    if isinstance(trend, str):
        return torch.nn.functional.pad(points if trend == "linear" else points[..., :0], (1, 0), value=1.0)
    return evaluated_with_gaps(partial(_evaluated, trend), points, columns=True)


def _evaluated(trend: Callable[[Tensor], Any], points: Tensor) -> Tensor:
    with Promoting():
        values = as_tensor(trend(points), "The trend function's result").to(points)
    values = values.unsqueeze(-1) if values.shape == points.shape[:-1] else values
    if values.shape[:-1] != points.shape[:-1]:
        raise ValueError(
            f"The trend function returned shape {tuple(values.shape)} for points of shape {tuple(points.shape)}; "
            "expected one row of basis values for each point."
        )
    return values


def coefficient_names(trend: TrendLike, count: int, coordinates: Sequence[Hashable]) -> Sequence[Hashable]:
    """A name for each of ``count`` basis functions. ``coordinates`` are the points' own names, if they have any."""
    if isinstance(trend, str):
        return ["constant", *(coordinates or (f"coordinate_{number}" for number in range(count)))][:count]
    return (
        trend.names if isinstance(trend, Covariates | LinearInSpace) else [f"basis_{number}" for number in range(count)]
    )


def check_defined(trend: TrendLike, basis: Tensor, present: Tensor) -> None:
    """Raise if a row that has a target reads a point where the trend's basis is not finite."""
    advice = "Expected a finite value wherever a row with a target reads it: fill it there, or make that target NaN"
    _refuse_unknown(trend, ~basis.isfinite() & present.to(basis.device).unsqueeze(-1), "the row", advice)


@torch.no_grad()
def check_query(trend: Covariates, rows: Functionals) -> None:
    """Raise if a query reads a point where a covariate is not known."""
    advice = (
        "Expected a value wherever a query reads it. Ask only where it is known, as with `AffineMap(grid)[mask]`, or "
        "give `trend` there too: as a larger raster or series, or a table that is indexed by the coordinates"
    )
    _refuse_unknown(trend, ~reduce(torch.add, map(trend.applied_by, rows.parts)).isfinite(), "the query", advice)


def _refuse_unknown(trend: TrendLike, unknown: Tensor, where: str, advice: str) -> None:
    name, problem = "The trend function's result", "NaN or infinite"
    if isinstance(trend, Covariates) and unknown.any():
        lacking = unknown.flatten(0, -2).any(0).view(len(trend.names), -1).any(-1).tolist()
        names = [name for name, lacks in zip(trend.names, lacking, strict=True) if lacks]
        name, problem = f"The trend's covariate {listing(names)}", "unknown"
    refuse_entries(unknown.any(-1), name, f"{problem} in {where}", advice)


@torch.no_grad()
def check_identified(trend: TrendLike, rows: Functionals, outputs: int | None, present: Tensor) -> None:
    """Raise if some combination of coefficients leaves no trace in the rows that have targets."""
    # A map that cancels a basis function leaves rounding error, so sizes come from a version that it cannot cancel.
    basis, rough = (trend_basis(trend, rows, outputs, roughened) for roughened in (False, True))
    check_defined(trend, basis, present)
    basis, rough = basis[present], rough[present]
    sizes = torch.maximum(basis.norm(dim=0), rough.nan_to_num().norm(dim=0)).clamp_min(1e-300)
    padded = torch.nn.functional.pad(basis / sizes, (0, 0, 0, max(0, basis.shape[1] - len(basis))))
    _, singular, directions = torch.linalg.svd(padded, full_matrices=False)
    lost = (directions[singular < 1e-10].abs() > 1e-3).any(0).nonzero().squeeze(-1).tolist()
    if lost:
        known = trend.names if isinstance(trend, Covariates) else range(basis.shape[1])
        names = listing([known[i] if outputs is None else (known[i // outputs], i % outputs) for i in lost])
        raise ValueError(
            f"The data cannot identify the trend: its coefficients {names}"
            f"{' (basis function, output)' * bool(outputs)} "
            f"can change without changing any of the {len(basis)} observed rows. Use a smaller trend, or add rows "
            "that see them."
        )
