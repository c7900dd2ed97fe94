"""Plots on Matplotlib axes. Matplotlib is imported only when one is drawn."""

from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from scipy import special

from ._labelled.dates import Clock
from ._labelled.frame import Dimension
from ._support.arrays import as_finite, as_numpy, as_tensor, tail_probability
from ._support.modules import predicting
from .maps._grid import Grid, nearest_index, rasters
from .maps._labels import by_cell
from .maps._map import AffineMap, as_support
from .maps._spans import Spans, observed_spans

__all__ = ["calibration", "curve", "field"]


def curve(
    model: Any,
    points: Any,
    *,
    ax: Any = None,
    output: int | None = None,
    level: float = 0.95,
    observations: bool = True,
    color: Any = None,
) -> Any:
    """The posterior of f on a line, with its band and the observations. Returns the axes.

    Each observed row is drawn over its support, at the constant f that would give it: (target − offset) / row sum.
    Gaps are left out, as are rows that cancel a constant, such as slopes, and rows that read another output.
    Counts are drawn as log rates. A row of one point is a dot. Any other is a line across its box, or across each
    unbroken run of its cells or sorted points. If the observed points are dates, so is the axis.

    Args:
        model: A model of f on a line. It is in eval mode for the call.
        points: Where to draw f: coordinates or a ``Grid``. They may be dates if the observed points are.
        ax: The axes to draw on. None makes a new figure.
        output: Which output of a multi-output prior to draw.
        level: The posterior probability within the band.
        observations: Whether to draw the observed rows.
        color: The colour of the mean and the band. None takes the axes' next.

    >>> from gpytorch_affine import ExactAffineGP, maps
    >>> model = ExactAffineGP(maps.boxes([0, 1], [1, 3]), [2.0, 5.0], noise=0)
    >>> curve(model, np.linspace(0, 3)).get_legend_handles_labels()[1]
    ['posterior mean', '95% band', 'observed']
    """
    half_width = -special.ndtri(tail_probability(level))
    rows = model.observed.rows()
    if rows.dimension != 1:
        raise ValueError(f"The model's points have {rows.dimension} coordinates; expected 1. For 2, use `plot.field`.")
    model._check_times(points)
    support, dimension = _on_a_line(points, model.observed)
    with predicting(model):
        posterior = model(AffineMap(support, output=output))
        mean, deviation = as_numpy(posterior.mean), as_numpy(posterior.stddev)
    line = as_numpy(support.axes[0] if isinstance(support, Grid) else support[:, 0])
    if mean.size != len(line):
        raise ValueError(
            f"The posterior has shape {mean.shape}; expected one value at each point. Choose an output with `output=`."
        )
    seen, values = model.pseudo_observations()
    spans = observed_spans(seen, values, output or 0) if observations else None

    ax, order = _new_axes() if ax is None else ax, line.argsort()
    x, mean, margin = _shown(line[order], dimension), mean.ravel()[order], half_width * deviation.ravel()[order]
    color = ax.plot(x, mean, color=color, label="posterior mean")[0].get_color()
    ax.fill_between(x, mean - margin, mean + margin, color=color, alpha=0.25, lw=0, label=f"{100 * level:g}% band")
    if spans is not None:
        _draw_spans(ax, spans, dimension)
    _name_axis(ax.xaxis, dimension)
    return ax


def field(
    posterior: Any,
    grid: Grid,
    *,
    axes: Any = None,
    output: int | Literal["rgb"] | None = None,
    mask: Any = None,
    vmin: Any = None,
    vmax: Any = None,
    at: Mapping[Hashable, Any] | None = None,
) -> Any:
    """The mean and standard deviation of a distribution on a 2-D grid or slice, side by side. Returns the two axes.

    The grid's first axis runs up and its second to the right, unless they are named as (x, y). Both
    increase that way, and are to scale unless one holds times or is over ten times as long as the other.

    Args:
        posterior: The result of ``model(grid)`` or ``model.components(grid)``.
        grid: The grid that it lies on.
        axes: Two axes to draw on. None makes a new figure.
        output: Which output or component to draw, if there are several. "rgb" draws three as a colour image, beside
            their root mean square deviation.
        mask: True at the cells to draw, in the shape of the grid or of the slice, or as a DataArray.
            The others do not affect the colour scale.
        vmin: The value at the bottom of the mean's colour scale, or a pair for the mean and the deviation.
        vmax: That at the top. None takes the least or greatest value drawn.
        at: Where to slice a volume: for each axis to drop, by name or number, a coordinate. The nearest cell is taken.

    >>> from gpytorch_affine import ExactAffineGP
    >>> grid, model = Grid([1, 0], [0, 1, 2]), ExactAffineGP([[0, 0], [1, 2]], [2.0, 5.0]).eval()
    >>> [ax.get_title() for ax in field(model(grid), grid)]
    ['Mean', 'Standard deviation']
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"grid is a {type(grid).__name__}; expected the Grid that the posterior lies on.")
    index = _slice_of(grid, at or {})
    kept = [axis for axis, each in enumerate(index) if isinstance(each, slice)]
    if len(kept) != 2:
        raise ValueError(
            f"The grid has shape {tuple(grid.shape)}; expected two axes, or two that `at` leaves. For one, use "
            "`plot.curve`. Slice a volume with `at={axis: coordinate}`."
        )
    if axes is not None and np.size(axes) != 2:
        raise ValueError(f"Got {np.size(axes)} axes; expected 2, as from `plt.subplots(1, 2)`.")
    limits = list(zip(_for_each_panel(vmin, "vmin"), _for_each_panel(vmax, "vmax"), strict=True))
    shown = _cells_to_draw(mask, grid, index)
    mean, deviation = (_one_image(each, posterior, output, index) for each in rasters(posterior, grid))
    if output == "rgb":
        mean, deviation = _as_colours(mean, shown, *limits[0]), np.sqrt(np.mean(deviation**2, -1))
    images = mean if output == "rgb" else np.ma.masked_where(~shown, mean), np.ma.masked_where(~shown, deviation)

    dimensions = [None if grid.frame is None else grid.frame.dimensions[axis] for axis in kept]
    keys = [grid.axis_keys[axis] if grid.axis_keys else None for axis in kept]
    is_x_first = grid.has_x_first if len(grid.shape) == 2 else keys[0] == "x" or keys[1] == "y"
    across, up = (0, 1) if is_x_first else (1, 0)
    faces = [as_numpy(grid.faces_along(axis)) for axis in kept]
    x, y = (_shown(faces[axis], dimensions[axis]) for axis in (across, up))
    # Axes of very different lengths are taken to be in different units.
    to_scale = not any(each and each.holds_times for each in dimensions) and 0.1 <= np.divide(*map(np.ptp, faces)) <= 10

    axes = _new_axes(ncols=2, figsize=(11, 4.5), sharex=True, sharey=True) if axes is None else np.ravel(axes)
    panels = zip(axes, images, ("Mean", "Standard deviation"), (None, "magma"), limits, strict=True)
    for ax, image, title, colours, (low, high) in panels:
        mesh = ax.pcolormesh(x, y, image.swapaxes(0, up), cmap=colours, vmin=low, vmax=high, rasterized=True)
        if image.ndim == 2:
            ax.figure.colorbar(mesh, ax=ax)
        ax.set(title=title, aspect="equal" if to_scale else "auto")
        _name_axis(ax.xaxis, dimensions[across])
        _name_axis(ax.yaxis, dimensions[up])
    return axes


def calibration(model: Any, *, ax: Any = None, level: float = 0.95) -> Any:
    """Standardised leave-one-out residuals against normal quantiles. Returns the axes.

    With honest error bars the points follow the diagonal. A steeper line means that the bars are too narrow.

    Args:
        model: An exact model.
        ax: The axes to draw on. None makes a new figure.
        level: The probability of the intervals whose coverage the title gives, and of the band around the diagonal,
            which holds each point that often if the residuals are independent.

    >>> from gpytorch_affine import ExactAffineGP
    >>> calibration(ExactAffineGP([0, 1, 2], [1.0, 2.0, 2.5], noise=1.0)).get_title()
    '95% intervals hold 100% of 3 values'
    """
    tail = tail_probability(level)
    if not hasattr(model, "leave_one_out"):
        raise TypeError(f"Got a {type(model).__name__}; expected a model with `leave_one_out`, an ExactAffineGP.")
    residuals = as_numpy(model.leave_one_out().standardised)
    residuals = np.sort(residuals[np.isfinite(residuals)])
    count, ranks = len(residuals), np.arange(1, len(residuals) + 1)
    if not count:
        raise ValueError("No target can be predicted from the others; expected at least one that is not a gap.")
    # The normal CDF of the k-th smallest of n is Beta(k, n + 1 − k).
    low, middle, high = special.ndtri(special.betaincinv(ranks, count + 1 - ranks, [[tail], [0.5], [1 - tail]]))
    covered = np.mean(np.abs(residuals) <= -special.ndtri(tail))

    ax = _new_axes() if ax is None else ax
    ax.fill_between(middle, low, high, color="0.85", lw=0, label=f"{100 * level:g}% band")
    ax.plot(middle, middle, color="0.4", lw=1, label="calibrated")
    ax.plot(middle, residuals, ".", label="residuals")
    title = f"{100 * level:g}% intervals hold {100 * covered:.3g}% of {count:,} values"
    ax.set(title=title, xlabel="Normal quantile", ylabel="Leave-one-out residual, in standard deviations")
    return ax


def _new_axes(**options: Any) -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(layout="compressed", **options)[1]


def _on_a_line(points: Any, observed: AffineMap) -> tuple[Grid | torch.Tensor, Dimension | None]:
    """The points as numbers, and the dimension that they or the observed rows lie along, if it is known."""
    if isinstance(points, AffineMap):
        raise TypeError("points is an AffineMap; expected the coordinates or the Grid at which to draw f.")
    supports = [points, *(term.support for term in observed.rows().parts)]
    dimension = next((each.frame.dimensions[0] for each in supports if isinstance(each, Grid) and each.frame), None)
    if dimension is None and (clock := next(iter(observed.layout.clocks), None)):
        dimension = Dimension("time", clock.from_numbers(np.zeros(1)), {}, clock.unit)
    return as_support(points, observed.layout), dimension


def _shown(numbers: np.ndarray, dimension: Dimension | None) -> np.ndarray:
    """Coordinates as an axis should show them: as dates, if the dimension holds dates."""
    clock = _plotted_clock(dimension)
    return numbers if clock is None else clock._replace(zone=None).from_numbers(numbers)


def _plotted_clock(dimension: Dimension | None) -> Clock | None:
    """The dimension's clock, if it has dates that Matplotlib can show, which cftime's are not."""
    clock = None if dimension is None else dimension.clock
    return clock if clock and clock.holds_dates and clock.calendar is None else None


def _name_axis(axis: Any, dimension: Dimension | None) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if dimension is None:
        return
    unit = dimension.attributes.get("units")
    if clock := _plotted_clock(dimension):
        axis.set_major_locator(AutoDateLocator(clock.zone))
        axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator(), clock.zone))
    elif dimension.holds_times:
        unit = f"units of {dimension.time_unit.item()}".removesuffix(", 0:00:00")
    axis.set_label_text(f"{dimension.name} ({unit})" if unit else str(dimension.name), parse_math=False, usetex=False)


def _draw_spans(ax: Any, spans: Spans, dimension: Dimension | None) -> None:
    """Draw each observed row as a level line over its support, or as a dot if it is at one point."""
    lower, upper, wide = _shown(spans.lower, dimension), _shown(spans.upper, dimension), spans.upper > spans.lower
    if wide.any():
        ax.hlines(spans.level[wide], lower[wide], upper[wide], color="0.15", lw=1.5, label="observed")
    if not wide.all():
        ax.plot(lower[~wide], spans.level[~wide], "o", color="0.15", ms=3.5, label="observed at a point")


def _slice_of(grid: Grid, at: Mapping[Hashable, Any]) -> tuple[int | slice, ...]:
    """The index of the cells nearest to these coordinates, and of all along the other axes."""
    if not isinstance(at, Mapping):
        raise TypeError(f"at is {at!r}; expected a dict from axes to coordinates, such as `{{0: 2.5}}`.")
    index: list[int | slice] = [slice(None)] * len(grid.shape)
    numbers: dict[Hashable, int] = {axis: axis % len(index) for axis in range(-len(index), len(index))}
    numbers |= {name: axis for axis, name in enumerate(grid.names)}
    for name, coordinate in at.items():
        if (axis := numbers.get(name)) is None:
            raise ValueError(f"at names the axis {name!r}; expected one of {[*grid.names, *range(len(index))]}.")
        dimension, line = None if grid.frame is None else grid.frame.dimensions[axis], grid.axes[axis].cpu()
        value = as_finite([coordinate], "at") if dimension is None else dimension.to_numbers([coordinate], "at")
        index[axis] = place = int(nearest_index(line, value.cpu()))
        if len(line) > 1 and abs(value - line[place]) > line.diff().abs().max():
            raise ValueError(f"at has {coordinate!r} for the axis {name!r}; expected a coordinate within {grid}.")
    return tuple(index)


def _for_each_panel(limit: Any, name: str) -> tuple[Any, Any]:
    if np.shape(limit) not in ((), (2,)):
        raise ValueError(f"{name} is {limit!r}; expected a number for the mean, or a pair for it and the deviation.")
    return tuple(limit) if np.ndim(limit) else (limit, None)


def _cells_to_draw(mask: Any, grid: Grid, index: tuple[int | slice, ...]) -> np.ndarray:
    everything = np.ones(grid.shape, dtype=bool)[index]
    if mask is None:
        return everything
    values = as_numpy(as_tensor(by_cell(mask, grid, "mask", broadcast=True), "mask"))
    values = values.reshape(grid.shape)[index] if values.shape in (grid.shape, (len(grid),)) else values
    if values.shape != everything.shape or not np.isin(values[~np.isnan(values)], (0, 1)).all():
        raise ValueError(f"mask has shape {values.shape}; expected {everything.shape} booleans, True at cells to draw.")
    return values == 1


def _as_colours(values: np.ndarray, shown: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """RGBA values, on one scale for all three channels."""
    low, high = values[shown].min() if low is None else low, values[shown].max() if high is None else high
    return np.dstack([np.clip((values - low) / (high - low or 1), 0, 1), shown])


def _one_image(values: np.ndarray, posterior: Any, output: Any, index: tuple[int | slice, ...]) -> np.ndarray:
    """The chosen output's 2-D image, from values of the grid's shape with or without a last axis of outputs."""
    if posterior.batch_shape and posterior.event_shape:
        raise ValueError(f"The posterior has the batch shape {tuple(posterior.batch_shape)}; expected one. Index it.")
    images = np.atleast_3d(values[index])
    count = images.shape[-1]
    if output == "rgb" and count == 3:
        return images
    if not (output is None and count == 1) and not (isinstance(output, Integral) and 0 <= int(output) < count):
        raise ValueError(f"output is {output!r}, and the posterior has {count}; choose one with `output=`, from 0.")
    return images[..., output or 0]
