"""Targets and noise, matched to the rows of a map."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._matrices.convert import is_operator
from .._priors.outputs import with_every_output
from .._support.arrays import as_targets, as_tensor, common_device, has_complex_dtype, real_and_imaginary
from .._support.decode import in_unit, is_convertible, unit_of
from ..maps._grid import Grid
from ..maps._labels import by_label, is_labelled, is_pandas, negative_advice
from ..maps._layout import UNKNOWN, Layout
from ..maps._map import AffineMap, as_maps, stack


class DataSet(NamedTuple):
    observed: AffineMap
    targets: Tensor
    noise: Any
    likelihood: Any
    is_reordered: bool = False  # Whether a user's likelihood came with targets that were in another order.


def is_list_of_maps(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, AffineMap | Grid) for each in value)


def as_data_sets(
    observed: Any,
    targets: Any,
    noise: Any,
    likelihood: Any,
    outputs: int | None,
    layout: Layout | None = None,
    columns: list[Any] | None = None,
) -> list[DataSet]:
    """One data set, or several if ``observed`` lists maps, or lists arrays and ``targets`` does too.

    ``layout`` and ``columns`` describe an existing model's points and outputs. A new model takes the unit and the
    order of columns of its first targets.
    """
    lists_arrays = all(
        isinstance(each, list | tuple) and len(each) and all(getattr(item, "ndim", 0) for item in each)
        for each in (observed, targets)
    )
    if not is_list_of_maps(observed) and not lists_arrays:
        observed, targets, noise, likelihood = [observed], [targets], [noise], [likelihood]
    given = {"targets": targets, "noise": noise, "likelihood": likelihood}
    for name, value in given.items():
        if value is None or (name == "noise" and (isinstance(value, Real) or getattr(value, "ndim", 1) == 0)):
            given[name] = [value] * len(observed)
        elif not isinstance(value, list | tuple) or len(value) != len(observed):
            raise ValueError(f"Got {len(observed)} observed maps; expected {name} as a list with one entry for each.")
    sets, units = [], [unit for unit in map(unit_of, given["targets"]) if unit is not None and layout is None]
    for each, values, variance, own in zip(as_maps(observed, layout or UNKNOWN), *given.values(), strict=True):
        if variance is not None and own is not None:
            raise ValueError("Got both `noise` and `likelihood`; expected one, since a likelihood holds its own noise.")
        if units and (unit := unit_of(values)) is not None:
            unit = next(first for first in units if is_convertible(values, first))
            values, variance = in_unit(values, unit, "targets"), in_unit(variance, unit**2, "noise")
        values = _in_column_order(values, columns or output_columns(targets))
        variance = _in_column_order(variance, output_columns(values))
        matched = _targets_for(values, each, outputs)
        is_reordered = (
            own is not None
            and is_labelled(values)
            and not has_complex_dtype(values)
            and not _in_same_order(values, matched)
        )
        sets.append(DataSet(each, matched, noise_for(variance, each), own, is_reordered))
    parts = [part for each in sets for part in (each.targets, each.observed.offset)]
    device = common_device(*parts)
    if all(part.device == device for part in parts):
        return sets
    return [each._replace(observed=each.observed.to(device), targets=each.targets.to(device)) for each in sets]


def _in_same_order(given: Any, matched: Tensor) -> bool:
    values = as_tensor(given, "targets").flatten()
    return len(values) == matched.numel() and torch.allclose(values, matched.flatten(), 0, 0, equal_nan=True)


def output_columns(targets: Any) -> list[Any] | None:
    """The names of the outputs: the columns of the first DataFrame among these targets."""
    tables = targets if isinstance(targets, list | tuple) else [targets]
    return next((list(table) for table in tables if is_pandas(table) and table.ndim == 2), None)


def _in_column_order(table: Any, columns: list[Any] | None) -> Any:
    has_them = columns and is_pandas(table) and table.ndim == 2 and set(table) == set(columns)
    return table[columns] if has_them and table.columns.is_unique else table


def noise_for(noise: Any, observed: AffineMap) -> Any:
    """Noise in the order of a map's rows. Like targets, variances may be a raster."""
    if (rows := observed.provenance.complex) and np.shape(noise) in (rows.shape, (rows.length,)):
        return as_tensor(by_label(noise, rows, "noise"), "noise").flatten().repeat(2).unsqueeze(-1)
    is_by_row = is_labelled(noise) and (observed.labels is not None or observed.grid is not None)
    noise = by_label(noise, observed, "noise")
    if is_by_row and noise.shape == (len(observed),):  # As a column, it cannot be taken for one variance an output.
        return as_tensor(noise, "noise").unsqueeze(-1)
    if noise is None or len(observed.shape) == 1 or is_operator(noise) or getattr(noise, "requires_grad", False):
        return noise
    values, axes = as_tensor(noise, "noise"), len(observed.shape)
    return values.flatten(0, axes - 1) if values.shape[:axes] == observed.shape else noise


def _targets_for(targets: Any, observed: AffineMap, outputs: int | None) -> Tensor:
    """One value for each row, or one for each row and output. A raster is read row by row, and a series by label."""
    if (rows := observed.provenance.complex) and not _are_parts(targets, observed):
        return torch.cat([_on_rows(part, rows, observed, outputs) for part in real_and_imaginary(targets)])
    return _on_rows(targets, observed, observed, outputs)


def _are_parts(values: Any, observed: AffineMap) -> bool:
    """Whether these are real numbers for the real and imaginary parts of a complex map, one after another."""
    return not has_complex_dtype(values) and getattr(values, "shape", ())[:1] == (len(observed),)


def _on_rows(targets: Any, rows: Any, observed: AffineMap, outputs: int | None) -> Tensor:
    values, count = as_targets(by_label(targets, rows, "targets"), "targets"), rows.shape.numel()
    columns = () if outputs is None or observed.names_outputs else (outputs,)
    shapes = [(count, *columns), (*rows.shape, *columns)]
    if values.shape not in shapes + ([] if columns else [(count, 1)] + [()] * (count == 1)):
        advice = ", and each output. For one output, give the map `output=`" * bool(columns)
        if outputs is None and values.dim() == 2 and len(values) == count:
            advice = (
                ". For several outputs, pass a kernel that has them, such as an AffineKernel with a Mixing. For a "
                "stack of series in an ExactAffineGP, pass an array with the series along its first axis"
            )
        if observed.provenance.negative and values.dim() and len(values) > len(observed):
            advice = f". {negative_advice(observed.provenance)}"
        raise ValueError(
            f"targets has shape {tuple(values.shape)}; expected {shapes[1]}, one value for each row of the "
            f"observed map{advice}."
        )
    return values.reshape(shapes[0]).clone()


def joined_maps(maps: list[AffineMap], outputs: int | None) -> AffineMap:
    """One map for several data sets, with a row for each of their values."""
    if len(maps) == 1:
        return maps[0]
    if outputs is None and not any(each.definition for each in maps):  # Stored parameters are named as below.
        return stack(maps)
    return stack([_with_every_output(each, outputs) for each in maps])


def _with_every_output(observed: AffineMap, outputs: int | None) -> AffineMap:
    result = AffineMap._built_by(with_every_output, rows=observed, outputs=outputs)
    if len(result) == len(observed):
        result.labels, result.grid, result.provenance = observed.labels, observed.grid, observed.provenance
    return result


def flat_targets(sets: list[DataSet]) -> Tensor:
    return sets[0].targets if len(sets) == 1 else torch.cat([each.targets.flatten() for each in sets])
