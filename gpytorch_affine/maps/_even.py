"""The even axis that rounded coordinates stand for."""

from collections.abc import Iterator

import numpy as np

_LARGEST_SHIFT = 0.02  # In steps. Coarser rounding cannot be told from uneven spacing.
_FEWEST_POINTS = 8  # Fewer may lie near a line by chance, when given to a few decimals.
_MOST_DECIMALS = 12


def even_axis(given: np.ndarray) -> np.ndarray | None:
    """start + step × (0, 1, …) in float64, if ``given`` is that rounded to float32 or to some decimals.

    None if it is even already, or truly uneven. Round numbers are preferred for the step and the start, so that
    windows of one axis agree with each other and with its float64 original.
    """
    values, counts = given.astype(np.float64), np.arange(len(given), dtype=np.float64)
    # Whole numbers, such as the days of years, are exact, unless they are too large for float32 to hold them all.
    if len(values) < 3 or not ((values % 1).any() or (given.dtype == np.float32 and np.abs(values).max() > 2**24)):
        return None
    centred = counts - counts.mean()
    step = (centred * (values - values[0])).sum() / (centred * centred).sum()
    start = values[0] + (values - values[0] - step * counts).mean()
    error, size = np.abs(values - start - step * counts).max(), np.abs(values).max()
    if error <= max(1e-10 * abs(step), 4 * np.spacing(size)) or error > _LARGEST_SHIFT * abs(step):
        return None
    rounding, allowed = _rounding(given, size, abs(step))
    if error > allowed:
        return None
    bound = 1.000001 * (rounding if error <= 1.5 * rounding else 1.5 * error)
    bound = min(bound, max(4 * error, 1e-6 * abs(step)))
    for simple_step in _simple_steps(step):
        starts = values - simple_step * counts
        low, high = starts.max() - bound, starts.min() + bound
        if low <= high:
            middle = (low + high) / 2
            simple = [
                round(2 * middle / simple_step) * simple_step / 2,
                *(round(middle, d) for d in range(_MOST_DECIMALS)),
                middle,
            ]
            return next(each for each in simple if low <= each <= high) + simple_step * counts
    return start + step * counts


def _rounding(given: np.ndarray, size: float, step: float) -> tuple[float, float]:
    """The most that rounding has moved a coordinate, and how far from a fitted line that may leave it."""
    single = float(np.spacing(np.float32(size))) if size < 1e38 and (given.astype(np.float32) == given).all() else 0.0
    noise = 2 * max(single * (given.dtype == np.float32), float(np.spacing(size)))
    values, unit = given.astype(np.float64), 0.0
    if len(given) >= _FEWEST_POINTS:
        decimals = next((d for d in range(_MOST_DECIMALS + 1) if np.abs(values - values.round(d)).max() <= noise), 0)
        is_fine = decimals >= 3 or (decimals > 0 and 10.0**-decimals < 1e-3 * step)
        unit = 10.0**-decimals if is_fine and 10.0**-decimals > 10 * noise else 0.0
    # Arithmetic in float32 rounds more than once.
    return (single + unit) / 2, 2 * single + 0.75 * unit


def _simple_steps(step: float) -> Iterator[float]:
    for digits in range(7):
        yield float(f"{step:.{digits}e}")
        if digits == 1 and abs(step) < 1:
            yield 1 / round(1 / step)
