"""The basis of a trend whose coefficients are integrated out."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_finite, listing
from .._autograd import Promoting
from .._matrices.base import generic_vector, multiply
from .._operators.mixed import kron
from .._priors.outputs import Reading
from .._rows import Rows, Term

TrendLike = str | Callable[[Tensor], Any]


def check_trend(trend: Any) -> None:
    if trend is not None and not callable(trend) and not (isinstance(trend, str) and trend in ("constant", "linear")):
        raise ValueError(
            f"trend is {trend!r}; expected 'constant', 'linear', or a function from (N, D) points to (N, p)."
        )


def trend_basis(trend: TrendLike, rows: Rows, outputs: int | None, roughened: bool = False) -> Tensor:
    """H, the rows applied to each basis function, and for several outputs to each output: (rows, p × outputs)."""
    reading = Reading.of(rows, outputs)

    def applied(term: Term) -> Tensor:
        values = _at_points(trend, term.points)
        return multiply(
            term.matrix, values * generic_vector(values.shape[-2], values).unsqueeze(-1) if roughened else values
        )

    basis = reduce(torch.add, map(applied, reading.rows.terms))
    if outputs is None:
        return basis
    basis = kron(basis, torch.eye(outputs, dtype=basis.dtype, device=basis.device))
    return basis if reading.outer is None else multiply(reading.outer, basis)


def _at_points(trend: TrendLike, points: Tensor) -> Tensor:
    if isinstance(trend, str):
        return torch.nn.functional.pad(points if trend == "linear" else points[..., :0], (1, 0), value=1.0)
    with Promoting():
        values = as_finite(trend(points), "The trend function's result").to(points)
    values = values.unsqueeze(-1) if values.shape == points.shape[:-1] else values
    if values.shape[:-1] != points.shape[:-1]:
        raise ValueError(
            f"The trend function returned shape {tuple(values.shape)} for points of shape {tuple(points.shape)}; "
            "expected one row of basis values for each point."
        )
    return values


@torch.no_grad()
def check_identified(trend: TrendLike, rows: Rows, outputs: int | None, present: Tensor) -> None:
    """Raise if some combination of coefficients leaves no trace in the rows that have targets."""
    # A map that cancels a basis function leaves rounding error, so sizes come from a version that it cannot cancel.
    basis, rough = (trend_basis(trend, rows, outputs, roughened)[present] for roughened in (False, True))
    sizes = torch.maximum(basis.norm(dim=0), rough.norm(dim=0)).clamp_min(1e-300)
    padded = torch.nn.functional.pad(basis / sizes, (0, 0, 0, max(0, basis.shape[1] - len(basis))))
    _, singular, directions = torch.linalg.svd(padded, full_matrices=False)
    lost = (directions[singular < 1e-10].abs() > 1e-3).any(0).nonzero().squeeze(-1).tolist()
    if lost:
        names = listing(lost if outputs is None else [divmod(index, outputs) for index in lost])
        raise ValueError(
            f"The data cannot identify the trend: its coefficients {names}"
            f"{' (basis function, output)' * bool(outputs)} "
            f"can change without changing any of the {len(basis)} observed rows. Use a smaller trend, or add rows "
            "that see them."
        )
