"""Kernels on the sphere. They are evaluated at Cartesian coordinates, so their distances are chords, in km."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import nn

from .._support.autograd import outside_inference_mode
from ..maps._functionals import Boxes, FunctionalPart, Functionals, dimension_of
from ..maps._grid import Grid
from ..maps._products import ProductBoxes, factor_boxes, factor_spheres
from ..maps._sphere import Sphere
from .outputs import OutputSelection
from .terms import KernelTerm, Step, selects_coordinates

_LARGEST_TAPER = 0.02  # How much narrower a box may be at one end than at the other.
_AS_A_PLANE = "pass `sphere=False` to the Grid, and tables of stations as `.to_numpy()`"

# Searches and routes recognise rows that they have seen by their identity.
_in_space: WeakKeyDictionary[FunctionalPart, dict[Sphere, FunctionalPart]] = WeakKeyDictionary()


def on_sphere(terms: list[KernelTerm], sphere: Sphere | None) -> list[KernelTerm]:
    """The terms for functionals in degrees. Transforms get degrees, as a mean's do, and ``active_dims`` gets km."""
    if sphere is None:
        return terms

    def with_step(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        place = next((place for place, step in enumerate(steps) if selects_coordinates(step)), len(steps))
        return (*steps[:place], _step(sphere), *steps[place:])

    return [replace(term, steps=with_step(term.steps)) for term in terms]


@cache
def _step(sphere: Sphere) -> Step:
    def step(selection: OutputSelection) -> OutputSelection:
        return selection._replace(rows=in_space(selection.rows, sphere))

    return step


def in_space(rows: Functionals, sphere: Sphere) -> Functionals:
    """Functionals of f(latitude, longitude) as functionals of f(x, y, z)."""
    return replace(rows, parts=tuple(_recalled(part, sphere) for part in rows.parts))


@outside_inference_mode
def _recalled(part: FunctionalPart, sphere: Sphere) -> FunctionalPart:
    if not isinstance(part.support, Grid) and part.support.requires_grad:
        return _embedded(part, sphere)
    known = _in_space.setdefault(part, {})
    if sphere not in known:
        known[sphere] = _embedded(part, sphere)
    return known[sphere]


def _embedded(part: FunctionalPart, sphere: Sphere) -> FunctionalPart:
    support = part.support
    dimension = dimension_of(support)
    if dimension <= max(sphere):
        raise ValueError(f"Got points with {dimension} coordinates; expected at least {max(sphere) + 1}, on a sphere.")
    if part.boxes is not None and part.boxes.is_plain:
        _check_narrow(part.boxes, sphere)
    if part.order and any(part.order[axis] for axis in sphere):
        raise ValueError(
            "Got an exact derivative in latitude or longitude, on the sphere; expected one along another coordinate. "
            f"Use `maps.difference`, or for a plane in degrees, {_AS_A_PLANE}."
        )
    order = part.order and tuple(sphere.with_space((0, 0, 0), part.order))
    grid = support if isinstance(support, Grid) and support.sphere else None
    points = sphere.cartesian(part.points) if grid is None else grid.cartesian
    boxes = None if part.boxes is None else part.boxes.then(_box_step(sphere), may_learn=False)
    if factors := factor_boxes(part):  # Only one of the two is on the sphere, so they stay a product.
        spheres = factor_spheres(sphere, factors[0].dimension)
        boxes = ProductBoxes.of(*(_embedded(f, own) if own else f for f, own in zip(factors, spheres, strict=True)))
    return replace(part, support=points, spacing=None, boxes=boxes, order=order, cells_of=grid)


def _check_narrow(boxes: Boxes, sphere: Sphere) -> None:
    """Raise unless the means over these boxes in degrees are nearly means by area."""
    south, north = (corner[..., sphere.latitude].deg2rad() for corner in (boxes.lower, boxes.upper))
    if ((north - south) * torch.maximum(south.abs(), north.abs()).tan().abs() > _LARGEST_TAPER).any():
        raise ValueError(
            "Got `maps.boxes` that span much latitude, on the sphere; expected means by area. Use "
            f"`maps.regions(shapely.box(west, south, east, north))`, or for a plane in degrees, {_AS_A_PLANE}."
        )


@cache
def _box_step(sphere: Sphere) -> Any:
    return partial(_embedded, sphere=sphere)


def check_active_dims(kernel: nn.Module, sphere: Sphere | None) -> None:
    """Raise if a kernel reads only some of x, y and z, as one that was written for two coordinates in degrees would."""
    if sphere is None or getattr(kernel, "sphere", None):  # The default kernel is made for it.
        return
    if isinstance(kernel, Kernel) and kernel.active_dims is None and kernel.ard_num_dims == 2:
        raise ValueError(
            f"The {type(kernel).__name__} has ard_num_dims=2; expected one lengthscale in km, or one for each of x, y "
            f"and z, since the points are on a sphere. To work in degrees on a plane, {_AS_A_PLANE}."
        )
    if not isinstance(kernel, Kernel) or kernel.active_dims is None:
        for part in kernel.children():
            check_active_dims(part, sphere)
        return
    space = range(sphere.space.start, sphere.space.stop)
    if len(set(space) & set(kernel.active_dims.tolist())) in (1, 2):
        raise ValueError(
            f"The {type(kernel).__name__} has active_dims={kernel.active_dims.tolist()}; expected all or none of "
            f"{list(space)}, which are x, y and z in km, since the points are on a sphere. Later coordinates move up "
            f"by one. To work in degrees on a plane, {_AS_A_PLANE}."
        )


class StoresSphere(gpytorch.Module):
    """A module whose ``state_dict`` says if its kernel is on a sphere, so that degrees are never loaded as km."""

    _sphere: Sphere | None = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        if self._sphere is not None:
            destination[f"{prefix}sphere"] = torch.tensor(self._sphere)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        is_stored = state.pop(f"{prefix}sphere", None) is not None
        has_kernel = any(name.startswith((f"{prefix}covar_module.", f"{prefix}base_kernel.")) for name in state)
        if has_kernel and self._sphere is not None and not is_stored:
            raise ValueError(
                "The state is of a model in degrees on a plane; expected one in km on the sphere, as this model is. "
                f"Fit again, or to predict as it did, {_AS_A_PLANE}."
            )
        if is_stored and self._sphere is None:
            raise ValueError(
                "The state is of a model in km on the sphere; expected one on a plane, as this model is. Build the "
                "model on a Grid with `sphere=True`, as the stored one was."
            )
        super()._load_from_state_dict(state, prefix, *args, **kwargs)
