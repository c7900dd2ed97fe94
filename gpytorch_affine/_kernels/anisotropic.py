"""Geometric anisotropy: a kernel on linearly mapped inputs."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from torch import Tensor, nn

from .._support.arrays import as_finite
from .stock import COMBINERS, OF_DISTANCE, STATIONARY


class AnisotropicKernel(Kernel):
    """k(x, y) = base(M x, M y), for a learned matrix M that rotates and stretches 2 or 3 coordinates.

    M starts as the identity and keeps det M = 1, so the base's lengthscale is the geometric mean of ``lengthscales``.
    It is Q U D: D scales each axis, U is a unit upper triangle that shears them, and Q rotates. So a change of an
    axis's unit only changes D, and the likelihood has a gradient to every direction at isotropy. ``raw_stretch`` holds
    log D on its diagonal, asinh U above it, and Q's Cayley parameters below it. 2-D uses only its 2 × 2 corner.

    Args:
        base: Any kernel. If it has ``active_dims``, only those coordinates are mapped. With None, pass the result as a
            model's ``kernel`` to get the default kernel with its Matérn rotated: ``fit`` then learns the variance, the
            order and the fine-scale term too. Anywhere else, None is a Matérn-3/2.
        kwargs: ``active_dims`` and ``batch_shape``, as for any ``Kernel``.

    >>> import gpytorch
    >>> kernel = AnisotropicKernel(gpytorch.kernels.MaternKernel()).set_axes([8.0, 2.0], angle=30)
    >>> print(kernel.extra_repr())
    lengthscales=[8, 2], angle=30°
    """

    active_dims: Tensor | None
    batch_shape: torch.Size

    has_default_base = False

    def __init__(self, base: Kernel | None = None, **kwargs: Any) -> None:
        if base is None and kwargs:
            raise ValueError(
                f"AnisotropicKernel got {sorted(kwargs)} and no base; expected no options, since the default kernel "
                "reads every coordinate and has no batch. Give a base, as in `AnisotropicKernel(MaternKernel(), ...)`."
            )
        is_default, base = base is None, MaternKernel(1.5) if base is None else base
        if not isinstance(base, Kernel):
            raise TypeError(
                f"AnisotropicKernel got a {type(base).__name__}; expected a GPyTorch kernel, as in "
                "`AnisotropicKernel(MaternKernel())`."
            )
        super().__init__(**kwargs)
        self.base_kernel, self.has_default_base = base, is_default
        if base.active_dims is not None:  # Taken over, as by a ScaleKernel.
            outer = self.active_dims
            self.active_dims = base.active_dims.clone() if outer is None else outer.to(base.device)[base.active_dims]
        self.batch_shape = self.batch_shape  # Each element of the base's batch gets its own M.
        like = next(base.parameters(), torch.empty(0))
        self.register_parameter("raw_stretch", nn.Parameter(like.new_zeros(*self.batch_shape, 3, 3)))
        # The routes work on copies, which share this, so the first use by any of them is seen here.
        self._inputs = SimpleNamespace(dimension=None)
        if known := self.ard_num_dims or base.ard_num_dims or (self.active_dims is not None and len(self.active_dims)):
            self._set_dimension(known)

    @property
    def dimension(self) -> int | None:
        """The number of coordinates that are mapped, or None until the first use."""
        return self._inputs.dimension

    def _set_dimension(self, dimension: int) -> None:
        if dimension not in (2, 3):
            raise ValueError(
                f"AnisotropicKernel got {dimension} coordinate{'s' * (dimension != 1)}; expected 2 or 3. Choose them "
                "with `active_dims`, or use the base kernel alone."
            )
        if self.dimension not in (None, dimension):
            raise ValueError(
                f"AnisotropicKernel got {dimension} coordinates; expected {self.dimension}, as before or as in its "
                "base. Use a kernel for each dimension, or set `active_dims`."
            )
        self._inputs.dimension = dimension

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.dimension or 0)

    def set_extra_state(self, state: Tensor) -> None:
        self._inputs.dimension = int(state) or None

    def stretch(self, dimension: int | None = None) -> Tensor:
        """M, of shape (..., D, D). Before the kernel's first use, D must be given."""
        if dimension is not None:
            self._set_dimension(dimension)
        if self.dimension is None:
            raise ValueError(
                "This AnisotropicKernel has not been used yet, so it does not know whether its inputs have 2 or 3 "
                "coordinates. Fit or call it first, or use `set_axes`."
            )
        raw = self.raw_stretch[..., : self.dimension, : self.dimension]
        identity = torch.eye(self.dimension, dtype=raw.dtype, device=raw.device)
        logs, lower = raw.diagonal(dim1=-2, dim2=-1).unsqueeze(-2), raw.tril(-1) / 2
        skew = lower - lower.mT
        rotation = identity + 2 * (skew + skew @ skew) / (1 + lower.square().sum((-2, -1), keepdim=True))
        return rotation @ (identity + raw.triu(1).sinh()) * (logs - logs.mean(-1, keepdim=True)).exp()

    def mapped(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        """M x₁ and M x₂. For a stationary base they are measured from the first point, which keeps their digits."""
        matrix = self.stretch(x1.shape[-1]).to(x1.dtype).mT
        origin = x1.detach()[..., :1, :] if x1.shape[-2] and is_stationary(self.base_kernel) else 0
        first = (x1 - origin) @ matrix
        return first, first if x2 is x1 else (x2 - origin) @ matrix

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if last_dim_is_batch:
            raise ValueError(
                "AnisotropicKernel was asked for a kernel on each coordinate, as KISS-GP and GridKernel do; expected "
                "all coordinates together. Put the AnisotropicKernel outside that kernel."
            )
        return self.base_kernel.forward(*self.mapped(x1, x2), diag=diag, **params)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    @property
    def is_stationary(self) -> bool:
        return self.base_kernel.is_stationary

    def _around(self, base: Kernel) -> AnisotropicKernel:
        """A kernel with this very M and another base."""
        other = object.__new__(type(self))
        other.__dict__ = {**vars(self), "_modules": {**self._modules, "base_kernel": base}}
        other.ard_num_dims = base.ard_num_dims
        return other

    @property
    def _distance_kernel(self) -> Kernel | None:
        """The base without its output scales, if that is a function of one distance."""
        base = self.base_kernel
        while type(base) is ScaleKernel:
            base = base.base_kernel
        return base if type(base) in OF_DISTANCE else None

    @torch.no_grad()
    def _axes(self) -> tuple[Tensor, Tensor]:
        """The lengths and directions of the semi-axes of the ellipsoid |M x / lengthscale| = 1, the longest first."""
        matrix, base = self.stretch(), self._distance_kernel
        _, rates, directions = torch.linalg.svd(matrix.double() / (1 if base is None else base.lengthscale.mT))
        signs = directions.gather(-1, directions.abs().argmax(-1, keepdim=True)).sign()
        return rates.flip(-1).reciprocal().to(matrix), (signs * directions).flip(-2).to(matrix)

    @property
    def lengthscales(self) -> Tensor:
        """The lengthscale along each of the ``directions``, (..., D), in the inputs' units.

        For a base with no one lengthscale, such as a sum, they are the factors on each of its own.
        """
        return self._axes()[0]

    @property
    def directions(self) -> Tensor:
        """The principal axes as unit vectors in rows, (..., D, D), from the longest lengthscale to the shortest."""
        return self._axes()[1]

    @property
    def ratio(self) -> Tensor:
        """The longest lengthscale over the shortest."""
        lengths = self.lengthscales
        return lengths[..., 0] / lengths[..., -1]

    @property
    def angle(self) -> Tensor:
        """In 2-D, the longest axis's direction in degrees from the first coordinate to the second, in (−90, 90]."""
        directions = self.directions
        if self.dimension != 2:
            raise ValueError("This AnisotropicKernel has 3 coordinates; an angle needs 2. Read `directions`.")
        return 90 - (90 - torch.atan2(directions[..., 0, 1], directions[..., 0, 0]).rad2deg()) % 180

    @torch.no_grad()
    def set_axes(self, lengthscales: Any, *, angle: Any = None, directions: Any = None) -> AnisotropicKernel:
        """Set the lengthscales along some axes, which become the base's coordinates in turn. Returns the kernel.

        Args:
            lengthscales: (..., D). For a base with no one lengthscale, such as a sum, only their ratios are used.
            angle: In 2-D, the direction of the first lengthscale, in degrees from the first coordinate to the second.
            directions: In place of ``angle``, perpendicular vectors in rows, (..., D, D). The default is no rotation.
        """
        lengths, axes = _checked_axes(lengthscales, angle, directions, self.raw_stretch.shape[:-2])
        mean, size = lengths.log().mean(-1, keepdim=True).exp(), lengths.shape[-1]
        if self.dimension is not None:
            self._set_dimension(size)
        if (base := self._distance_kernel) is not None:
            means = mean.unsqueeze(-1).to(base.raw_lengthscale)
            if torch.broadcast_shapes(means.shape, base.raw_lengthscale.shape) != base.raw_lengthscale.shape:
                raise ValueError(
                    f"Got lengthscales of shape {tuple(lengths.shape)} for a base of batch shape "
                    f"{tuple(base.batch_shape)}; expected that batch shape. Give the base the `batch_shape`."
                )
            base.lengthscale = means.expand_as(base.raw_lengthscale)
        self._set_dimension(size)
        self.raw_stretch[..., :size, :size] = raw_stretch_of(axes * (mean / lengths).unsqueeze(-1)).to(self.raw_stretch)
        return self

    def extra_repr(self) -> str:
        if self.dimension is None or self.batch_shape or not self.stretch().isfinite().all():
            return ""
        name = "lengthscales" if self._distance_kernel is not None else "lengthscale_factors"
        lengths = f"{name}=[{', '.join(f'{each:.3g}' for each in self.lengthscales.tolist())}]"
        if self.dimension == 2:
            return f"{lengths}, angle={round(float(self.angle), 1) + 0:g}°"
        return f"{lengths}, directions={[[round(each, 2) + 0 for each in row] for row in self.directions.tolist()]}"


def is_stationary(kernel: Kernel) -> bool:
    """Whether a kernel is known to be a function of x − y."""
    known = (*STATIONARY, *COMBINERS, AnisotropicKernel)
    return all(type(part) in known for part in kernel.modules() if isinstance(part, Kernel))


def unstretched(kernel: Kernel) -> Kernel:
    """The base of an ``AnisotropicKernel``, and any other kernel itself."""
    return kernel.base_kernel if type(kernel) is AnisotropicKernel else kernel


def raw_stretch_of(matrix: Tensor) -> Tensor:
    """The (..., D, D) corner of ``raw_stretch`` that gives this M, up to a factor and the sign of each row."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    rotation, triangle = torch.linalg.qr(matrix)
    scales = triangle.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
    rotation, shear = rotation * scales.sign(), triangle * scales.sign().mT / scales.abs()
    # The signs of the rows that turn least: the Cayley transform cannot reach half a turn.
    cosines = rotation.diagonal(dim1=-2, dim2=-1)
    signs = torch.where(cosines < 0, -1.0, 1.0).to(matrix)
    reflects = (torch.linalg.det(rotation) * signs.prod(-1)).unsqueeze(-1) < 0
    signs = torch.where(reflects & (identity[cosines.abs().argmin(-1)] > 0), -signs, signs)
    rotation = rotation * signs.unsqueeze(-1)
    skew = torch.linalg.solve(rotation + identity, rotation - identity)
    return 2 * skew.tril(-1) + identity * scales.abs().log() + shear.triu(1).asinh()


def _checked_axes(lengthscales: Any, angle: Any, directions: Any, batch_shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The arguments of ``set_axes`` as float64 lengths, (..., D), and orthonormal rows, (..., D, D)."""
    lengths = as_finite(lengthscales, "lengthscales").double()
    if lengths.shape[-1:] not in ((2,), (3,)) or (lengths <= 0).any():
        raise ValueError(f"Got lengthscales {lengths.tolist()}; expected 2 or 3 positive numbers, one for each axis.")
    size = lengths.shape[-1]
    axes = identity = torch.eye(size).to(lengths)
    if angle is not None and (directions is not None or size == 3):
        raise ValueError(
            "Got an angle with directions or with 3 lengthscales; expected it alone, in 2-D. Leave it out."
        )
    if angle is not None:
        turn = as_finite(angle, "angle").to(lengths) * (math.pi / 180)
        axes = torch.stack([turn.cos(), turn.sin(), -turn.sin(), turn.cos()], -1).unflatten(-1, (2, 2))
    elif directions is not None:
        given = as_finite(directions, "directions").to(lengths)
        axes = nn.functional.normalize(given, dim=-1) if given.dim() > 1 else given
        if axes.shape[-2:] != (size, size) or (axes @ axes.mT - identity).abs().max() > 0.02:
            raise ValueError(
                f"Got directions {given.tolist()}; expected {size} perpendicular vectors, one in each row."
            )
    for shape in (lengths.shape[:-1], axes.shape[:-2]):
        if shape not in ((), batch_shape):
            raise ValueError(f"Got axes of batch shape {tuple(shape)}; expected none, or {tuple(batch_shape)}.")
    return lengths, axes
