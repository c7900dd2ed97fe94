"""Users' arrays, converted and checked once, at the edge."""

import math
from collections.abc import Sequence
from numbers import Complex, Number, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .decode import decoded


def as_tensor(values: Any, name: str) -> Tensor:
    """A real floating tensor. Gaps become NaN, float32 stays float32, and integers become float64."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(_as_floats(values, name))
    if values.is_complex():
        raise TypeError(f"{name} is complex; expected real numbers. Only a complex map has complex targets.")
    if values.dtype in (torch.float32, torch.float64):
        return values
    return values.float() if values.is_floating_point() else values.double()


def has_complex_dtype(values: Any) -> bool:
    if isinstance(values, Number):
        return not isinstance(values, Real) and isinstance(values, Complex)
    if isinstance(values, list | tuple):
        return any(map(has_complex_dtype, values))
    dtypes = getattr(values, "dtypes", ()) if hasattr(values, "columns") else [getattr(values, "dtype", None)]
    return any("complex" in str(dtype) for dtype in dtypes)


def real_and_imaginary(values: Any) -> tuple[Any, Any]:
    """Both parts, with any labels. Where either is NaN, both are."""
    if hasattr(values, "iloc"):
        real, imaginary = (type(values)(part, *values.axes) for part in real_and_imaginary(values.to_numpy()))
        return real, imaginary
    values = (values if hasattr(values, "ndim") else np.asarray(values)) + 0j
    return values.real + 0 * values.imag, values.imag + 0 * values.real


def as_finite(values: Any, name: str) -> Tensor:
    """Like ``as_tensor``, refusing gaps and infinities."""
    tensor = as_tensor(values, name)
    if not has_finite_sum(tensor):
        refuse_entries(~tensor.isfinite(), name, "NaN or infinite", "Expected finite numbers: remove or fill them")
    return tensor


def as_targets(values: Any, name: str) -> Tensor:
    """Like ``as_tensor``, refusing infinities."""
    tensor = as_tensor(values, name)
    if not has_finite_sum(tensor):
        refuse_entries(tensor.isinf(), name, "infinite", "Expected finite numbers, with NaN for a missing one")
    return tensor


def has_finite_sum(tensor: Tensor) -> bool:
    """A one-pass test that all entries are finite. It may also be False because their sum overflows."""
    return math.isfinite(tensor.sum().item())


def concatenated(parts: Sequence[Any]) -> Tensor:
    """The targets of several data sets, checked and joined into one vector."""
    return torch.cat([as_targets(part, "targets").flatten() for part in parts])


def as_points(values: Any, name: str = "points") -> Tensor:
    """Finite coordinates of shape (..., N, D); a vector is N points on a line."""
    points = as_finite(values, name)
    if points.dim() == 0:
        raise ValueError(f"{name} is a single number; expected shape (N,) or (N, D). Pass [x] for one point.")
    return points.unsqueeze(-1) if points.dim() == 1 else points


def whole_numbers(values: Any, name: str, axes: int) -> tuple[int, ...]:
    """One positive integer for each axis, from one for all or one for each."""
    numbers = as_tensor(values, name)
    if numbers.shape not in ((), (axes,)) or not ((numbers >= 1) & (numbers % 1 == 0)).all():
        raise ValueError(f"{name} is {values!r}; expected a whole number of at least 1, or {axes}, one for each axis.")
    return tuple(int(number) for number in numbers.expand(axes))


def tail_probability(level: Any) -> float:
    """The probability in each tail outside a central interval of this level."""
    if not hasattr(level, "__float__") or not 0 < float(level) < 1:
        raise ValueError(f"level is {level!r}; expected a probability between 0 and 1, such as 0.95.")
    return (1 - float(level)) / 2


def as_numpy(values: Any) -> np.ndarray:
    """A NumPy view of a tensor, or of anything that NumPy reads."""
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asanyarray(values)


def common_device(*parts: Any) -> torch.device:
    """The first accelerator that holds one of these parts, or else the CPU, where NumPy input always starts."""
    return next((part.device for part in parts if part.device.type != "cpu"), torch.device("cpu"))


def refuse_entries(bad: Tensor, name: str, problem: str, advice: str) -> None:
    """Raise an error that says where ``bad`` is true, if it is anywhere."""
    if bad.any():
        places = torch.atleast_1d(bad).nonzero().squeeze(-1)
        raise ValueError(f"{name} is {problem} at index {listing(places[:9].tolist(), len(places))}. {advice}.")


def listing(items: Sequence[Any], total: int | None = None) -> str:
    """The first few items, for a message."""
    hidden = (len(items) if total is None else total) - 8
    return ", ".join(map(repr, items[:8])) + (f" and {hidden} more" if hidden > 0 else "")


def is_missing(value: Any) -> bool:
    """Whether one Python object is None, NaN, NaT or pandas' NA."""
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _as_floats(values: Any, name: str) -> np.ndarray:
    """A float32 or float64 copy of anything but a tensor, with NaN for masked and missing values."""
    array = decoded(values, name)
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations ({array.dtype}); expected numbers. Choose a unit, for example "
            "`durations / np.timedelta64(1, 'D')`."
        )
    if array.dtype.kind == "O" and array.ndim:
        gaps = np.array([is_missing(item) for item in array.flat], dtype=bool).reshape(array.shape)
        gaps |= np.ma.getmaskarray(array)
        array = np.array(np.where(gaps, np.nan, array).tolist())
    if array.dtype.kind not in "biuf":
        first = next(iter(array.flat), None)
        raise TypeError(f"{name} holds {type(first).__name__} values; expected real numbers. Convert it first.")
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.asarray(np.ma.filled(array.astype(np.float32 if single else np.float64, order="C"), np.nan))
